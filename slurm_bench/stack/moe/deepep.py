"""DeepEP."""

from __future__ import annotations

from slurm_bench.spec.backends import DeepEP
from slurm_bench.stack.base import Launch, Role
from slurm_bench.stack.moe.base import MoEStack, mode


class DeepEPStack(MoEStack):
    title = "DeepEP"

    def tokens_per_rank(self, role: Role, concurrency: int) -> int | None:
        return super().tokens_per_rank(role, concurrency) if role.name == "decode" else None

    def rounded(self, tokens: int, role: Role) -> int:
        # SGLang's default is 128, and it refuses more than 1024.
        return min(1024, -(-tokens // 128) * 128)

    def sglang(self, moe: DeepEP, role: Role) -> Launch:
        chosen = "auto" if role.name == "worker" and not moe.mode else mode(moe, role)
        launch = Launch(args={"moe-a2a-backend": "deepep", "deepep-mode": chosen.replace("high_throughput", "normal")})
        if moe.max_tokens_per_rank:
            launch.env["SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK"] = str(moe.max_tokens_per_rank)
        return launch

    def vllm(self, moe: DeepEP, role: Role) -> Launch:
        return Launch(args={"all2all-backend": f"deepep_{mode(moe, role)}"})

    def check(self, moe: DeepEP, role: Role) -> list[str]:
        unusual = ["DeepEP on AMD needs an image with its ROCm port; MoRI is the usual choice."]
        return super().check(moe, role) + (unusual if role.hardware.vendor == "amd" else [])
