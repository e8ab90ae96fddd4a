"""This module describes each MoE backend, whichever engine uses it. The flags that select one are in `engines/`."""

from __future__ import annotations

from slurm_bench.errors import FieldError
from slurm_bench.spec.backends import MoE
from slurm_bench.stack import fabric
from slurm_bench.stack.base import Role


class MoEStack:
    title: str
    """The backend's name in messages."""
    vendor: str | None = None
    """The GPU vendor that the backend requires, or None if it runs on any."""
    needs_fabric = False
    """True if a multi-node job must have RDMA."""
    env: dict[str, str] = {}

    def validate(self, moe: MoE, role: Role) -> list[str]:
        """Raise `FieldError` if the role cannot use this backend. Return any warnings."""
        if role.workers.ep == 1:
            width = role.workers.tp * role.workers.dp
            fix = f"Set ep: {width}." if width > 1 else "Give the worker several GPUs, and set ep."
            raise FieldError(role.path("moe"), f"is {self.title}, which needs expert parallelism (EP). {fix}")
        return []


class MoRIStack(MoEStack):
    title = "MoRI"
    vendor = "amd"
    needs_fabric = True
    env = {**fabric.MORI, "MORI_EP_LAUNCH_CONFIG_MODE": "AUTO"}


class DeepEPStack(MoEStack):
    title = "DeepEP"

    def validate(self, moe: MoE, role: Role) -> list[str]:
        warnings = super().validate(moe, role)
        if role.hardware.vendor == "amd":
            warnings.append("DeepEP on AMD needs an image with its ROCm port; MoRI is the usual choice.")
        return warnings


class MegaMoEStack(MoEStack):
    title = "MegaMoE"

    def validate(self, moe: MoE, role: Role) -> list[str]:
        warnings = super().validate(moe, role)
        tokens = moe.max_tokens_per_rank or 1
        if role.hardware.vendor == "amd":
            if tokens.bit_count() != 1:
                raise FieldError(role.path("moe", "max_tokens_per_rank"), "must be a power of two for MegaMoE on AMD.")
            warnings.append(f"MegaMoE on {role.deployment.hardware} needs a recent image.")
        elif not (role.hardware.architecture or "sm_10").startswith("sm_10"):
            warnings.append(f"MegaMoE is written for Blackwell, and may not run on {role.deployment.hardware}.")
        return warnings


MOE_BACKENDS: dict[str, MoEStack] = {"mori": MoRIStack(), "megamoe": MegaMoEStack(), "deepep": DeepEPStack()}


def mode(requested: str | None, role: Role) -> str:
    """Return the kernel mode that the recipe requests, or else the one that suits the role."""
    return requested or ("high_throughput" if role.name == "prefill" else "low_latency")
