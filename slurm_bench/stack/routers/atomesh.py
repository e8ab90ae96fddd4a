"""This module starts atomesh, the router that comes in ATOM's images."""

from slurm_bench.contract.processes import Tool
from slurm_bench.stack.base import AnyDeployment, Launch
from slurm_bench.stack.routers.base import RouterContext
from slurm_bench.stack.routers.gateway import GatewayStack


class AtomeshStack(GatewayStack):
    program = ("atomesh", "launch")
    engine = "atom"
    policies = ("random", "round_robin", "cache_aware", "power_of_two", "prefix_hash", "dp_sticky")
    stateful_policies = ("cache_aware", "power_of_two")
    in_engine_image = True
    simulated_as = "atomesh"
    takes_key = False

    def launch(self, context: RouterContext) -> Launch:
        return super().launch(context) | Launch(args={"backend": "atom", "disable-health-check": True})

    def supports(self, deployment: AnyDeployment) -> bool:
        return deployment.engine.kind == self.engine

    def tool(self, context: RouterContext) -> Tool:
        return Tool("atomesh", "atomesh")
