"""vllm-router."""

from __future__ import annotations

from slurm_bench.contract.placeholders import host, port
from slurm_bench.contract.processes import ROUTER
from slurm_bench.errors import FieldError
from slurm_bench.spec.deployment import Disaggregated
from slurm_bench.spec.routers import RouterBase
from slurm_bench.stack.base import AnyDeployment, Launch, Member, Role, version_key
from slurm_bench.stack.routers.base import Front
from slurm_bench.stack.routers.gateway import GatewayStack

_DISCOVERY_SINCE = "0.1.15"
_CONNECTORS = {"mori": "moriio", "nixl": "nixl", "mooncake": "mooncake"}


def _transfer(deployment: AnyDeployment) -> str | None:
    return deployment.transfer.kind if isinstance(deployment, Disaggregated) and deployment.transfer else None


class VLLMRouterStack(GatewayStack):
    program = ("vllm-router",)
    split_flag = "--vllm-pd-disaggregation"
    engine = "vllm"
    version = "0.1.15"
    policies = ("random", "round_robin", "cache_aware", "power_of_two", "consistent_hash")

    def starts_first(self, deployment: AnyDeployment) -> bool:
        """Over MoRI, the workers announce themselves to it."""
        return _transfer(deployment) == "mori"

    def refuse(self, role: Role) -> None:
        router = role.deployment.router
        if role.key_flags and self.starts_first(role.deployment) and router and not router.image:
            raise FieldError(
                role.arg_path(role.key_flags[0]),
                "cannot work over MoRI: vllm-router sends no key to workers that register with it. "
                "Remove it, or use another transfer.",
            )

    def minimum(self, deployment: AnyDeployment) -> str:
        return _DISCOVERY_SINCE if self.starts_first(deployment) else "0.1.14"

    def launch(self, front: Front) -> Launch:
        deployment = front.deployment
        # It takes the flag, and heeds only the variable. A log line for each request would slow it.
        quiet = Launch(args={"log-level": "warning"}, env={"RUST_LOG": "warn"})
        launch = super().launch(front) | quiet
        widths = {workers.dp for workers in deployment.roles.values()}
        # It has one width for all workers. Where the roles differ, each engine balances its own ranks.
        if deployment.engine.kind == self.engine and len(widths) == 1 and widths != {1}:
            launch.args["intra-node-data-parallel-size"] = widths.pop()
        if kind := _transfer(deployment):
            launch.args["kv-connector"] = _CONNECTORS[kind]
        if self.starts_first(deployment):
            launch.args["vllm-discovery-address"] = f"{host(0)}:{port(ROUTER, 'discovery')}"
            launch.ports["discovery"] = 1
        return launch

    def bootstraps(self, prefill: Member) -> bool:
        return _transfer(prefill.role.deployment) == "mooncake"

    def check(self, router: RouterBase, deployment: AnyDeployment) -> list[str]:
        warnings = super().check(router, deployment)
        old = router.version and version_key(router.version) < version_key(_DISCOVERY_SINCE)
        if old and self.starts_first(deployment):
            problem = (
                f"is {router.version}, and vllm-router has MoRI's connector (moriio) only from {_DISCOVERY_SINCE}."
            )
            if not router.image:
                raise FieldError("deployment.router.version", f"{problem} Pin a later one, or give a nightly's image.")
            warnings.append(f"deployment.router.version {problem} The image must hold a later nightly.")
        return warnings
