"""The MoE backends, by kind: what is true of each whichever engine uses it. Their flags are the engines'."""

from __future__ import annotations

from slurm_bench.errors import FieldError
from slurm_bench.spec.backends import MoE
from slurm_bench.stack import fabric
from slurm_bench.stack.base import Role


class MoEStack:
    title: str
    vendor: str | None = None
    needs_fabric = False
    env: dict[str, str] = {}

    def validate(self, moe: MoE, role: Role) -> list[str]:
        """Raise `FieldError` for what cannot work. Return warnings for what is only unusual."""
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
            if tokens & (tokens - 1):
                raise FieldError(role.path("moe", "max_tokens_per_rank"), "must be a power of two for MegaMoE on AMD.")
            warnings.append(f"MegaMoE on {role.deployment.hardware} needs a recent image.")
        elif not (role.hardware.architecture or "sm_10").startswith("sm_10"):
            warnings.append(f"MegaMoE is written for Blackwell, and may not run on {role.deployment.hardware}.")
        return warnings


MOE_BACKENDS: dict[str, MoEStack] = {"mori": MoRIStack(), "megamoe": MegaMoEStack(), "deepep": DeepEPStack()}


def mode(chosen: str | None, role: Role) -> str:
    """The kernels that suit the role, unless the recipe chose."""
    return chosen or ("high_throughput" if role.name == "prefill" else "low_latency")
