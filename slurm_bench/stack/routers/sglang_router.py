"""sglang-router."""

from __future__ import annotations

from collections.abc import Sequence

from slurm_bench.contract.signs import Signature, Signs
from slurm_bench.stack.base import Member, with_key_from_env
from slurm_bench.stack.routers.gateway import GatewayStack


class SGLangRouterStack(GatewayStack):
    program = ("python3", "-m", "sglang_router.launch_router")
    engine = "sglang"
    version = "0.3.2"
    policies = ("random", "round_robin", "cache_aware", "power_of_two", "manual")
    signs = Signs([Signature("image", r"No module named '?sglang_router")])
    in_engine_image = True

    def protected_program(self) -> Sequence[str]:
        return with_key_from_env(self.program[-1], ["api-key"])

    def bootstraps(self, prefill: Member) -> bool:
        return True
