"""This module starts and checks vllm-router."""

from __future__ import annotations

from slurm_bench.contract.placeholders import API_KEY, port
from slurm_bench.contract.processes import ROUTER
from slurm_bench.errors import FieldError
from slurm_bench.spec.backends import MoRI
from slurm_bench.spec.deployment import Disaggregated
from slurm_bench.spec.routers import RouterBase
from slurm_bench.stack import keys
from slurm_bench.stack.base import AnyDeployment, KeyUse, Launch, Member, Role, version_key
from slurm_bench.stack.engines import ENGINES
from slurm_bench.stack.routers.base import RouterContext, transfer_kind
from slurm_bench.stack.routers.gateway import GatewayStack

_DISCOVERY_SINCE = "0.1.15"
"""The first release with which workers can register, as they must over MoRI."""
_CONNECTORS = {"mori": "moriio", "nixl": "nixl", "mooncake": "mooncake"}


def _dp_size(deployment: AnyDeployment) -> int:
    """Return the one DP size that the router takes for all workers."""
    if isinstance(deployment, Disaggregated) and isinstance(deployment.transfer, MoRI):
        # The router addresses no rank here. It tells the side that moves the KV cache how many ranks its peer has.
        return deployment.prefill.dp if deployment.transfer.read_mode else deployment.decode.dp
    sizes = {workers.dp for workers in deployment.roles.values()}
    return sizes.pop() if len(sizes) == 1 else 1  # Where the roles differ, each engine balances its own ranks.


class VLLMRouterStack(GatewayStack):
    program = ("vllm-router",)
    disaggregation_flag = "--vllm-pd-disaggregation"
    engine = "vllm"
    version = "0.1.15"
    policies = ("random", "round_robin", "cache_aware", "power_of_two", "consistent_hash")
    stateful_policies = ("cache_aware", "power_of_two")

    def starts_first(self, deployment: AnyDeployment) -> bool:
        """Over MoRI, the workers register with the router."""
        return transfer_kind(deployment) == "mori"

    def why_only_one(self, transfer: str | None) -> str | None:
        return "over MoRI each worker registers with only one vllm-router" if transfer == "mori" else None

    def passes_key(self, deployment: AnyDeployment) -> bool:
        return super().passes_key(deployment) and not self.starts_first(deployment)

    def api_key_launch(self, context: RouterContext) -> Launch:
        """vllm-router has no key of its own. It tries a caller's key once on a worker, and caches the outcome."""
        launch = Launch(env={"OPENAI_API_KEY": API_KEY})
        engine = ENGINES[context.deployment.engine.kind]
        validators = [m for m in context.serving if m.key is KeyUse.REQUIRED and engine.takes_default_key(m.role)]
        # A router that starts before its workers would cache the failure of a worker that is not up yet.
        if not validators or self.starts_first(context.deployment):
            return launch
        launch.env["API_KEY_VALIDATION_URLS"] = ",".join(f"{member.url}/v1/models" for member in validators[:2])
        # An image holds the Rust binary, which reads that variable itself.
        return launch if context.router.image else launch | keys.patches()

    def predict_rejection(self, role: Role) -> None:
        router = role.deployment.router
        if not router or router.image or not self.starts_first(role.deployment):
            return
        if role.key_flags or router.args.get("api-key"):
            raise FieldError(
                role.arg_path(role.key_flags[0]) if role.key_flags else "deployment.router.args.api-key",
                "cannot work over MoRI: vllm-router sends no key to workers that register with it. "
                "Remove it, or use another transfer.",
            )

    def minimum_version(self, deployment: AnyDeployment) -> str:
        return _DISCOVERY_SINCE if self.starts_first(deployment) else "0.1.14"

    def launch(self, context: RouterContext) -> Launch:
        deployment = context.deployment
        # vllm-router accepts the flag, but obeys only the variable. A log line for each request would slow it.
        quiet = Launch(args={"log-level": "warning"}, env={"RUST_LOG": "warn"})
        launch = super().launch(context) | quiet
        if deployment.engine.kind == self.engine and (dp_size := _dp_size(deployment)) > 1:
            launch.args["intra-node-data-parallel-size"] = dp_size
        if kind := transfer_kind(deployment):
            launch.args["kv-connector"] = _CONNECTORS[kind]
        if self.starts_first(deployment):
            launch.args["vllm-discovery-address"] = f"{context.address(0)}:{port(ROUTER, 'discovery')}"
            launch.ports["discovery"] = 1
        return launch

    def needs_bootstrap_port(self, prefill: Member) -> bool:
        return transfer_kind(prefill.role.deployment) == "mooncake"

    def validate(self, router: RouterBase, deployment: AnyDeployment) -> list[str]:
        warnings = super().validate(router, deployment)
        version = router.version
        if version and version_key(version) < version_key(_DISCOVERY_SINCE) and self.starts_first(deployment):
            problem = f"is {version}, and vllm-router has MoRI's connector (moriio) only from {_DISCOVERY_SINCE}."
            if not router.image:
                raise FieldError("deployment.router.version", f"{problem} Pin a later one, or give a nightly's image.")
            warnings.append(f"deployment.router.version {problem} The image must hold a later nightly.")
        return warnings
