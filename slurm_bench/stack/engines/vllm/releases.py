"""This module tells which release of vLLM a recipe runs, and lists what its releases get wrong."""

from __future__ import annotations

from slurm_bench.errors import FieldPath
from slurm_bench.spec.engines import VLLM
from slurm_bench.stack.base import Role, version_key
from slurm_bench.stack.engines.vllm import backends, flags
from slurm_bench.stack.releases import KnownFault, Product, Release, in_image_name


def detect_release(role: Role) -> Release:
    """Return vLLM's release from `engine.version`, the image's name or its alias. It is empty if unknown."""
    engine = role.deployment.engine
    if isinstance(engine, VLLM) and engine.version:
        return version_key(engine.version)
    # The tag of Dynamo's vllm-runtime is a release of Dynamo.
    return in_image_name(r"vllm(?:-openai[a-z-]*)?[:_+-]v?(\d+\.\d+\.\d+)", role.image, role.aliases)


def _prefill_dp_over_mori(role: Role) -> FieldPath | None:
    return role.path("dp") if backends.mori_transfer(role) and role.name == "prefill" and role.workers.dp > 1 else None


def _dp_and_tp_over_mori(role: Role) -> FieldPath | None:
    return role.path("dp") if backends.mori_transfer(role) and min(role.workers.dp, role.workers.tp) > 1 else None


def _aiter_megamoe(role: Role) -> FieldPath | None:
    if not role.workers.moe or flags.json_value(role.args, "kernel-config").get("moe_backend"):
        return None
    kernel = backends.moe(role.workers.moe, role).args.get("kernel-config", {}).get("moe_backend")
    return role.path("moe") if kernel == backends.AITER_MEGAMOE else None


_VLLM = Product("vLLM", detect_release)
FAULTS = (
    KnownFault(
        _VLLM,
        (0, 35),
        _dp_and_tp_over_mori,
        combination="is above 1 beside tp, over MoRI",
        effect="gives several ranks the same port",
        workaround="give the worker only one of dp and tp",
    ),
    KnownFault(
        _VLLM,
        (0, 28),
        _prefill_dp_over_mori,
        combination="is above 1 over MoRI",
        effect="decodes from the KV cache of rank 0, whichever rank prefilled",
        workaround="use several prefill workers with dp: 1",
    ),
    KnownFault(
        _VLLM,
        (0, 32),
        _aiter_megamoe,
        combination="is MegaMoE on AMD",
        effect=f"lacks the kernel {backends.AITER_MEGAMOE}",
        workaround="name the image's own kernel in moe.backend",
    ),
)
