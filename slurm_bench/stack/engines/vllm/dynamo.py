"""vLLM as a worker of Dynamo."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from slurm_bench.contract.placeholders import LOOPBACK, host, port
from slurm_bench.contract.profiling import Routes
from slurm_bench.errors import FieldError
from slurm_bench.spec.profile import Profile
from slurm_bench.stack.base import Launch, Member, Role, use
from slurm_bench.stack.engines import dynamo
from slurm_bench.stack.engines.vllm import VLLMStack, offloading

_SETTINGS_CHECK = """import sys
from dynamo.vllm.args import parse_args
def parse(argv):
    return parse_args()
def configure(parsed):
    parsed.engine_args.create_engine_config()
"""
_OF_THE_API_SERVER = """
    api-server-count chat-template chat-template-content-format default-chat-template-kwargs
    disable-access-log-for-endpoints disable-uvicorn-access-log enable-auto-tool-choice enable-force-include-usage
    enable-log-outputs enable-prompt-tokens-details enable-request-id-headers enable-server-load-tracking max-log-len
    middleware tool-call-parser uvicorn-log-level
"""
_LOCAL_EVENTS_SINCE = (1, 6)
"""The earliest release of Dynamo that was seen to subscribe to a Unix socket."""
_INSTEAD = {"tool-call-parser": "dyn-tool-call-parser", "chat-template": "custom-jinja-template"}


def _balances_by_node(member: Member) -> bool:
    """Each node's DP ranks register as a worker, and Dynamo chooses between them."""
    workers = member.role.workers
    return workers.dp > 1 and len(member.gpus) % (workers.tp * workers.pp) == 0


def _events_endpoint(member: Member) -> str:
    """KV events hold the prompts' token ids. Over TCP, vLLM publishes them only on every interface."""
    if dynamo.release_of(member.role) < _LOCAL_EVENTS_SINCE:
        return dynamo.tcp_events(member)
    # An abstract Unix socket. vLLM adds a DP rank to the number at its end only if the name contains "tcp".
    return f"ipc://@slurm-bench-events-not-tcp:{port(member.name, 'events')}"


class DynamoVLLMStack(VLLMStack):
    takes_key = False
    transfers = ("nixl", "mooncake")  # MoRI's workers find each other through vllm-router.
    owned = {**VLLMStack.owned, **use("prefill", "disaggregation-mode"), **use("dp", "data-parallel-hybrid-lb")}
    routes = {**dynamo.ROUTES, "flush": "/engine/flush_cache"}
    settings_check = _SETTINGS_CHECK
    parser_skips = 3

    def program(self, member: Member, model_path: str) -> list[str]:
        return ["python3", "-m", "dynamo.vllm", "--model", model_path]

    def serves(self, member: Member) -> bool:
        return member.rank == 0 or _balances_by_node(member)

    def launch(self, member: Member, model_path: str, startup_s: float) -> Launch:
        role, launch = member.role, super().launch(member, model_path, startup_s)
        launch.args |= {
            "host": None,
            "port": None,
            "served-model-name": role.deployment.model,
            "disaggregation-mode": role.name if role.name != "worker" else None,
            "headless": not self.serves(member),
        }
        if role.workers.dp > 1:
            launch.args["data-parallel-address"] = host(member.nodes[0]) if member.spans_nodes else LOOPBACK
        if _balances_by_node(member):
            local = role.workers.dp // len(member.nodes)
            launch.args |= {
                "data-parallel-size-local": local,
                "data-parallel-start-rank": member.rank * local,
                "data-parallel-hybrid-lb": True,
            }
        return launch

    def with_given(self, launch: Launch, given: Mapping[str, Any], member: Member) -> Launch:
        launch = super().with_given(launch, given, member)
        return dynamo.with_events(launch, member, _events_endpoint(member), enable_kv_cache_events=True)

    def peers_use_http_host(self, role: Role) -> bool:
        return not dynamo.can_close_system_port(role)

    def is_gated(self, role: Role) -> bool:
        return dynamo.can_close_system_port(role)

    def pins(self, role: Role, model_path: str, commits: Mapping[str, str]) -> dict[str, dict[str, Any]]:
        return {}  # Dynamo fetches the model by its name alone, whatever the engine's revision is.

    def profile_routes(self, profile: Profile, role: Role) -> Routes:
        return dynamo.profile_routes(super().profile_routes(profile, role))

    def predict_rejection(self, role: Role) -> None:
        for flag in (flag for flag in _OF_THE_API_SERVER.split() if role.args.get(flag)):
            fix = f"Use {_INSTEAD[flag]}." if flag in _INSTEAD else "Remove it."
            raise FieldError(role.arg_path(flag), f"is a flag of vLLM's own API server, which Dynamo replaces. {fix}")
        super().predict_rejection(role)

    def unflushed(self, role: Role) -> str | None:
        """Dynamo's route leaves the connectors out."""
        flushed = any(service.flush for service in role.deployment.services.values())
        return "The offloaded cache of Dynamo's vLLM" if offloading.connectors(role) and not flushed else None
