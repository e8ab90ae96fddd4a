"""This module starts vLLM as a Dynamo worker."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from slurm_bench.contract.placeholders import LOOPBACK, host, port
from slurm_bench.errors import FieldError
from slurm_bench.stack.base import Launch, Member, Role, owned_flags
from slurm_bench.stack.engines import dynamo
from slurm_bench.stack.engines.vllm import VLLMStack, offloading

_SETTINGS_CHECK = """import sys
from dynamo.vllm.args import parse_args
def parse(argv):
    return parse_args()
def configure(parsed):
    parsed.engine_args.create_engine_config()
"""
_API_SERVER_FLAGS = """
    api-server-count chat-template chat-template-content-format default-chat-template-kwargs
    disable-access-log-for-endpoints disable-uvicorn-access-log enable-auto-tool-choice enable-force-include-usage
    enable-log-outputs enable-prompt-tokens-details enable-request-id-headers enable-server-load-tracking max-log-len
    middleware tool-call-parser uvicorn-log-level
"""
_LOCAL_EVENTS_SINCE = (1, 6)
"""The earliest release of Dynamo that was seen to subscribe to a Unix socket."""
_DYNAMO_EQUIVALENTS = {"tool-call-parser": "dyn-tool-call-parser", "chat-template": "custom-jinja-template"}


def _balances_by_node(member: Member) -> bool:
    """Return whether each node's DP ranks register as a separate worker, between which Dynamo then balances."""
    workers = member.role.workers
    return workers.dp > 1 and len(member.gpus) % (workers.tp * workers.pp) == 0


def _events_endpoint(member: Member) -> str:
    """Return a local endpoint if possible. KV events hold the prompts, and vLLM's TCP socket binds every interface."""
    if dynamo.detect_release(member.role) < _LOCAL_EVENTS_SINCE:
        return dynamo.tcp_events_endpoint(member)
    # An abstract Unix socket. vLLM adds a DP rank to the number at its end only if the name contains "tcp".
    return f"ipc://@slurm-bench-events-not-tcp:{port(member.name, 'events')}"


class DynamoVLLMStack(dynamo.DynamoWorker, VLLMStack):
    transfers = ("nixl", "mooncake")  # MoRI's workers find each other through vllm-router.
    owned = VLLMStack.owned | owned_flags(prefill=["disaggregation-mode"], dp=["data-parallel-hybrid-lb"])
    routes = {**dynamo.ROUTES, "flush": "/engine/flush_cache"}
    settings_check = _SETTINGS_CHECK
    known_faults = (*VLLMStack.known_faults, *dynamo.FAULTS)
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
            local_ranks = role.workers.dp // len(member.nodes)
            launch.args |= {
                "data-parallel-size-local": local_ranks,
                "data-parallel-start-rank": member.rank * local_ranks,
                "data-parallel-hybrid-lb": True,
            }
        return launch

    def with_user_args(self, launch: Launch, user_args: Mapping[str, Any], member: Member) -> Launch:
        launch = super().with_user_args(launch, user_args, member)
        return dynamo.with_events(launch, member, _events_endpoint(member), enable_kv_cache_events=True)

    def predict_rejection(self, role: Role) -> None:
        if flag := next(filter(role.args.get, _API_SERVER_FLAGS.split()), None):
            fix = f"Use {_DYNAMO_EQUIVALENTS[flag]}." if flag in _DYNAMO_EQUIVALENTS else "Remove it."
            raise FieldError(role.arg_path(flag), f"is a flag of vLLM's own API server, which Dynamo replaces. {fix}")
        super().predict_rejection(role)

    def unflushed_cache(self, role: Role) -> str | None:
        """Dynamo's flush route does not reach vLLM's KV connectors."""
        flushed = any(service.flush for service in role.deployment.services.values())
        return "The offloaded cache of Dynamo's vLLM" if offloading.connectors(role) and not flushed else None
