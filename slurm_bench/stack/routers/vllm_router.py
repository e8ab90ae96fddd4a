"""This module starts and checks vllm-router."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from slurm_bench.contract.placeholders import API_KEY, port
from slurm_bench.contract.plan import RouterNeeds
from slurm_bench.contract.processes import ROUTER
from slurm_bench.errors import FieldError
from slurm_bench.spec.backends import MoRI
from slurm_bench.spec.deployment import Disaggregated
from slurm_bench.spec.load import AIPerf, PointLoad
from slurm_bench.spec.routers import RouterBase
from slurm_bench.stack import keys
from slurm_bench.stack.base import AnyDeployment, KeyUse, Launch, Member, Role, version_key
from slurm_bench.stack.engines import ENGINES
from slurm_bench.stack.routers.base import RouterContext, transfer_kind
from slurm_bench.stack.routers.gateway import GatewayStack, PolicyFault

_DISCOVERY_SINCE = "0.1.15"
"""The first release with which workers can register, as they must over MoRI."""
_INFORMED_SINCE = "0.1.17"
"""The first release that gives every policy the headers and the prompt, and counts an aggregated worker's requests."""
_UPGRADE = f"vllm-router {_INFORMED_SINCE} mends this: set router.version."
_CONNECTORS = {"mori": "moriio", "nixl": "nixl", "mooncake": "mooncake"}
_KEYED_POLICIES = {"consistent_hash", "rendezvous_hash"}
"""The policies that hash a session's id. Only the Rust binary offers the second."""
_GENERATE_FIELDS = """temperature top_p top_k min_p frequency_penalty presence_penalty repetition_penalty max_new_tokens
    stop stop_token_ids no_stop_trim ignore_eos skip_special_tokens json_schema regex ebnf"""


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
    generate_fields = frozenset(_GENERATE_FIELDS.split())

    def addresses_ranks(self, deployment: AnyDeployment) -> bool:
        return deployment.engine.kind == self.engine and _dp_size(deployment) > 1 and not self.starts_first(deployment)

    def _informs_policies(self, deployment: AnyDeployment) -> bool:
        assert deployment.router
        return version_key(deployment.router.version or self.version) >= version_key(_INFORMED_SINCE)

    def needs(self, deployment: AnyDeployment, load: PointLoad) -> RouterNeeds:
        policies = set(self.deciding_policies(deployment).values())
        is_keyed = bool(policies & _KEYED_POLICIES)
        needs = RouterNeeds(self.drops_extra_body(deployment, load), "X-Session-ID" if is_keyed else None)
        if self._informs_policies(deployment):
            return needs
        if is_keyed and self.starts_first(deployment):  # For workers that registered, the policy is given no headers.
            return replace(needs, session_in_body=True)
        if "cache_aware" in policies and not isinstance(deployment, Disaggregated):
            # The policy is given only the number of a prompt's token ids, and of a chat request only the session in
            # its body. SGLang would take that field for one of its own sessions.
            in_body = load.api == "chat" and deployment.engine.kind != "sglang"
            return replace(needs, text_prompts=True, session_in_body=in_body)
        return needs

    def _overlooked(self, deployment: AnyDeployment, load: PointLoad) -> str | None:
        """Return what the policy cannot see of this load in the releases before `_INFORMED_SINCE`."""
        in_body = self.needs(deployment, load).session_in_body
        is_agentx = isinstance(load.client, AIPerf) and load.client.scenario == "agentx"
        if in_body and is_agentx:
            return (
                "Here vllm-router reads a session's id only from the request's body, where aiperf cannot put it. "
                "A session's turns will go to any worker, and miss its prefix cache."
            )
        if "cache_aware" not in self.deciding_policies(deployment).values():
            return None
        shares_prefixes, has_sessions = load.shared_prefix or load.trace or load.prompts, load.turns > 1 or is_agentx
        if isinstance(deployment, Disaggregated):
            # The policy is given the whole body, with its keys sorted, so max_tokens comes before the prompt.
            lengths_vary = load.range_ratio < 1 or load.trace or load.prompts or is_agentx
            if lengths_vary and (shares_prefixes or has_sessions):
                return (
                    "With prefill and decode, vllm-router's cache_aware finds a shared prefix only between requests "
                    "of equal output length."
                )
        elif load.api == "chat" and (shares_prefixes or (has_sessions and not in_body)):
            return "vllm-router's cache_aware does not read chat messages, so it finds no shared prefix in them."
        return None

    def load_warnings(self, deployment: AnyDeployment, load: PointLoad) -> list[str]:
        warnings = super().load_warnings(deployment, load)
        if not self._informs_policies(deployment) and (overlooked := self._overlooked(deployment, load)):
            warnings.append(f"{overlooked} {_UPGRADE}")
        return warnings

    def broken_policies(self, deployment: AnyDeployment) -> Mapping[str, PolicyFault]:
        assert deployment.router
        is_informed = self._informs_policies(deployment)
        no_load = "vllm-router cannot read a worker's load, so it chooses at random"
        if not isinstance(deployment, Disaggregated):
            return {} if is_informed else {"power_of_two": PolicyFault(no_load, remedy=_UPGRADE)}
        is_known = version_key(deployment.router.version or self.version) <= version_key(_INFORMED_SINCE)
        broken = {"power_of_two": PolicyFault(f"with prefill and decode {no_load}", is_known)}
        if self.starts_first(deployment) and not is_informed:
            reason = "over MoRI vllm-router keeps no record of a worker's prompts, so it chooses at random"
            broken["cache_aware"] = PolicyFault(reason, remedy=_UPGRADE)
        return broken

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
        super().predict_rejection(role)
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
