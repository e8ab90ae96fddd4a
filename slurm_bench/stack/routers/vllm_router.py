"""vllm-router."""

from __future__ import annotations

from slurm_bench.contract.placeholders import API_KEY, port
from slurm_bench.contract.processes import ROUTER
from slurm_bench.errors import FieldError
from slurm_bench.spec.deployment import Disaggregated
from slurm_bench.spec.routers import RouterBase
from slurm_bench.stack import keys
from slurm_bench.stack.base import AnyDeployment, KeyUse, Launch, Member, Role, version_key
from slurm_bench.stack.engines import ENGINES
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

    def passes_key(self, deployment: AnyDeployment) -> bool:
        return super().passes_key(deployment) and not self.starts_first(deployment)

    def protection(self, front: Front) -> Launch:
        """It has no key of its own. It tries a caller's key once on a worker, and remembers the answer."""
        launch = Launch(env={"OPENAI_API_KEY": API_KEY})
        engine = ENGINES[front.deployment.engine.kind]
        judges = [m for m in front.serving if m.key is KeyUse.REQUIRED and engine.takes_default_key(m.role)]
        if not judges or self.starts_first(front.deployment):  # It would remember a refusal by a worker that is not up.
            return launch
        launch.env["API_KEY_VALIDATION_URLS"] = ",".join(f"{member.url}/v1/models" for member in judges[:2])
        # An image holds the Rust binary, which reads that variable itself.
        return launch if front.router.image else launch | keys.patches()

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
            launch.args["vllm-discovery-address"] = f"{front.address(0)}:{port(ROUTER, 'discovery')}"
            launch.ports["discovery"] = 1
        return launch

    def bootstraps(self, prefill: Member) -> bool:
        return _transfer(prefill.role.deployment) == "mooncake"

    def validate(self, router: RouterBase, deployment: AnyDeployment) -> list[str]:
        warnings = super().validate(router, deployment)
        old = router.version and version_key(router.version) < version_key(_DISCOVERY_SINCE)
        if old and self.starts_first(deployment):
            problem = (
                f"is {router.version}, and vllm-router has MoRI's connector (moriio) only from {_DISCOVERY_SINCE}."
            )
            if not router.image:
                raise FieldError("deployment.router.version", f"{problem} Pin a later one, or give a nightly's image.")
            warnings.append(f"deployment.router.version {problem} The image must hold a later nightly.")
        return warnings
