"""This module starts atomesh, the router that comes in ATOM's images."""

from collections.abc import Mapping

from slurm_bench.contract.plan import RouterNeeds
from slurm_bench.contract.processes import Tool
from slurm_bench.spec.deployment import Disaggregated
from slurm_bench.spec.load import PointLoad
from slurm_bench.stack.base import AnyDeployment, Launch
from slurm_bench.stack.routers.base import RouterContext
from slurm_bench.stack.routers.gateway import GatewayStack, PolicyFault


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

    def needs(self, deployment: AnyDeployment, load: PointLoad) -> RouterNeeds:
        is_sticky = "dp_sticky" in self.deciding_policies(deployment).values()
        return RouterNeeds(session_header="X-Session-ID" if is_sticky else None)

    def broken_policies(self, deployment: AnyDeployment) -> Mapping[str, PolicyFault]:
        no_load = "ATOM's builds of August 2026 do not tell atomesh their load, so it chooses at random"
        no_tokens = "atomesh gives that policy no tokens over HTTP, so it finds no worker"
        broken = {
            "power_of_two": PolicyFault(no_load, is_certain=False),
            "prefix_hash": PolicyFault(no_tokens, remedy="If a later build has the fix, name it in router.image."),
        }
        if isinstance(deployment, Disaggregated):
            no_tree = "with prefill and decode atomesh keeps no record of a worker's prompts, so it chooses at random"
            broken["cache_aware"] = PolicyFault(no_tree, False, "ATOM's builds from October 2026 mend this.")
        return broken

    def deciding_policies(self, deployment: AnyDeployment) -> dict[str, str]:
        if deployment.router and deployment.router.policy == "prefix_hash":  # It fails even with only one worker.
            return dict.fromkeys(deployment.roles, "prefix_hash")
        return super().deciding_policies(deployment)

    def supports(self, deployment: AnyDeployment) -> bool:
        return deployment.engine.kind == self.engine

    def tool(self, context: RouterContext) -> Tool:
        return Tool("atomesh", "atomesh")
