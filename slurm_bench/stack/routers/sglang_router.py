"""This module starts sglang-router."""

from slurm_bench.contract.diagnostics import Diagnostics, Signature
from slurm_bench.stack import keys
from slurm_bench.stack.base import Launch, Member
from slurm_bench.stack.routers.base import RouterContext
from slurm_bench.stack.routers.gateway import GatewayStack


class SGLangRouterStack(GatewayStack):
    program = ("python3", "-m", "sglang_router.launch_router")
    engine = "sglang"
    version = "0.3.2"
    policies = ("random", "round_robin", "cache_aware", "power_of_two", "manual")
    stateful_policies = ("cache_aware", "power_of_two")
    diagnostics = Diagnostics([Signature("image", r"No module named '?sglang_router")])
    in_engine_image = True

    def api_key_launch(self, context: RouterContext) -> Launch:
        return keys.as_flags(["api-key"])

    def needs_bootstrap_port(self, prefill: Member) -> bool:
        return True
