"""MegaMoE."""

from __future__ import annotations

from slurm_bench.errors import FieldError
from slurm_bench.spec.backends import MegaMoE
from slurm_bench.stack.base import Launch, Role
from slurm_bench.stack.moe.base import PREFILL_TOKENS, MoEStack


class MegaMoEStack(MoEStack):
    title = "MegaMoE"

    def rounded(self, tokens: int, role: Role) -> int:
        return max(128, 1 << (tokens - 1).bit_length())

    def sglang(self, moe: MegaMoE, role: Role) -> Launch:
        tokens = str(moe.max_tokens_per_rank or PREFILL_TOKENS)
        env = {"SGLANG_OPT_DEEPGEMM_MEGA_MOE_NUM_MAX_TOKENS_PER_RANK": tokens}
        if role.hardware.vendor == "amd":
            env |= {"SGLANG_AMD_FLYDSL_MEGA_MOE_MTPR": tokens, "SGLANG_USE_AITER": "1", "MORI_SHMEM_MODE": "VMM_HEAP"}
        return Launch(args={"moe-a2a-backend": "megamoe"}, env=env)

    def vllm(self, moe: MegaMoE, role: Role) -> Launch:
        if role.args.get("moe-backend"):
            return Launch()
        amd = role.hardware.vendor == "amd"
        backend = moe.backend or ("aiter_mega_moe" if amd else "deep_gemm_mega_moe")
        return Launch(args={"kernel-config": {"moe_backend": backend}}, env={"VLLM_ROCM_USE_AITER": "1"} if amd else {})

    def check(self, moe: MegaMoE, role: Role) -> list[str]:
        warnings, tokens = super().check(moe, role), moe.max_tokens_per_rank or 1
        if role.hardware.vendor == "amd":
            if tokens & (tokens - 1):
                raise FieldError(role.path("moe", "max_tokens_per_rank"), "must be a power of two for MegaMoE on AMD.")
            warnings.append(f"MegaMoE on {role.deployment.hardware} needs a recent image.")
            if role.deployment.engine.kind == "vllm" and role.workers.tp > 1:
                warnings.append("vLLM's MegaMoE on AMD is known to work only with tp: 1.")
        elif not (role.hardware.architecture or "sm_10").startswith("sm_10"):
            warnings.append(f"MegaMoE is written for Blackwell, and may not run on {role.deployment.hardware}.")
        return warnings
