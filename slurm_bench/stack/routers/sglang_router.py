"""This module starts sglang-router."""

from collections.abc import Mapping

from slurm_bench.contract.diagnostics import Diagnostics, Signature
from slurm_bench.contract.plan import RouterNeeds
from slurm_bench.spec.deployment import Disaggregated
from slurm_bench.spec.load import PointLoad
from slurm_bench.stack import keys
from slurm_bench.stack.base import AnyDeployment, Launch, Member, version_key
from slurm_bench.stack.engines.sglang import releases
from slurm_bench.stack.routers.base import RouterContext
from slurm_bench.stack.routers.gateway import GatewayStack, PolicyFault

_LOAD_PAGE_GONE = "0.5.21"
"""The first release of SGLang without /get_load, from which the router reads a worker's load."""
_PREFIX_TREE_SINCE = "0.5.13"
"""The first release of SGLang whose own router is sure to record prompts with prefill and decode."""
_KEYED_POLICIES = {"manual", "consistent_hashing"}
"""The policies that read a routing key from a header. Only later releases offer the second."""
_SAMPLING_FIELDS = """temperature top_p top_k min_p frequency_penalty presence_penalty repetition_penalty n stop
    stop_token_ids no_stop_trim ignore_eos skip_special_tokens regex ebnf sampling_seed"""
_CHAT_FIELDS = f"""{_SAMPLING_FIELDS} model stream stream_options max_tokens max_completion_tokens min_tokens seed
    logit_bias logprobs top_logprobs tools tool_choice parallel_tool_calls functions function_call response_format
    reasoning_effort separate_reasoning stream_reasoning chat_template_kwargs continue_final_message lora_path
    session_params return_hidden_states metadata modalities prompt_cache_key safety_identifier service_tier verbosity"""
"""The fields of a chat request that the router passes on. It passes on all of a completion's."""


class SGLangRouterStack(GatewayStack):
    program = ("python3", "-m", "sglang_router.launch_router")
    engine = "sglang"
    version = "0.3.2"
    policies = ("random", "round_robin", "cache_aware", "power_of_two", "manual")
    stateful_policies = ("cache_aware", "power_of_two")
    diagnostics = Diagnostics([Signature("image", r"No module named '?sglang_router")])
    in_engine_image = True
    generate_fields = frozenset(f"{_SAMPLING_FIELDS} max_new_tokens min_new_tokens json_schema".split())

    def needs(self, deployment: AnyDeployment, load: PointLoad) -> RouterNeeds:
        policies = set(self.deciding_policies(deployment).values())
        # Between aggregated workers, the policy is given token ids spelled as text.
        ignores_ids = "cache_aware" in policies and isinstance(deployment, Disaggregated)
        return RouterNeeds(
            text_prompts=ignores_ids or self.drops_extra_body(deployment, load),
            session_header="X-SMG-Routing-Key" if policies & _KEYED_POLICIES else None,
        )

    def load_warnings(self, deployment: AnyDeployment, load: PointLoad) -> list[str]:
        warnings = super().load_warnings(deployment, load)
        dropped = " and ".join(name for name in load.extra_body if name not in _CHAT_FIELDS.split())
        if load.api == "chat" and dropped:
            warnings.append(
                f"sglang-router {self.version} drops {dropped} of load.extra_body from a chat request. "
                "It passes all fields on with api: completions."
            )
        return warnings

    def broken_policies(self, deployment: AnyDeployment) -> Mapping[str, PolicyFault]:
        assert deployment.router
        pinned, title = deployment.router.version, f"sglang-router {self.version}"
        if version_key(pinned or self.version) > version_key(self.version):
            return {}
        if deployment.engine.kind != self.engine:
            return {"power_of_two": PolicyFault(f"{title} can read only SGLang's load, so it chooses at random")}
        sglang = releases.release(deployment.engine.image, {}, deployment.engine)
        is_bundled = not pinned and bool(deployment.engine.image)
        broken = {}
        if not sglang or sglang >= version_key(_LOAD_PAGE_GONE):
            reason = f"{title} cannot read the load of SGLang {_LOAD_PAGE_GONE} or later, and then chooses at random"
            broken["power_of_two"] = PolicyFault(reason, is_certain=bool(sglang) and not is_bundled)
        has_tree = is_bundled and sglang >= version_key(_PREFIX_TREE_SINCE)
        if isinstance(deployment, Disaggregated) and not has_tree:
            reason = f"with prefill and decode {title} keeps no record of a worker's prompts, so it chooses at random"
            remedy = (
                f"The router in SGLang's images from {_PREFIX_TREE_SINCE} mends this, if router.version is not set."
            )
            broken["cache_aware"] = PolicyFault(reason, not is_bundled and pinned in (None, self.version), remedy)
        return broken

    def api_key_launch(self, context: RouterContext) -> Launch:
        return keys.as_flags(["api-key"])

    def needs_bootstrap_port(self, prefill: Member) -> bool:
        return True
