"""This module starts SGLang as a Dynamo worker."""

from collections.abc import Mapping
from typing import Any

from slurm_bench.contract.placeholders import LOOPBACK
from slurm_bench.stack.base import Launch, Member, Role
from slurm_bench.stack.engines import dynamo
from slurm_bench.stack.engines.sglang import SGLangStack
from slurm_bench.stack.engines.sglang.releases import FAULTS, INCREMENTAL, detect_release

_SETTINGS_CHECK = """import asyncio
from dynamo.sglang.args import parse_args
def parse(argv):
    return asyncio.run(parse_args(argv))
def configure(parsed):
    getattr(parsed.server_args, "resolve_once", lambda: None)()
    parsed.server_args.check_server_args()
"""


class DynamoSGLangStack(dynamo.DynamoWorker, SGLangStack):
    routes = {**dynamo.ROUTES, "flush": "/engine/flush_cache"}
    storage_flush_route = "/engine/clear_hicache_storage"
    dialect = "openai"
    port_purpose = "engine"
    known_faults = (*FAULTS, *dynamo.FAULTS)
    settings_check = _SETTINGS_CHECK

    def program(self, member: Member, model_path: str) -> list[str]:
        return ["python3", "-m", "dynamo.sglang"]

    def launch(self, member: Member, model_path: str, startup_s: float) -> Launch:
        has_storage = member.role.args.get("hicache-storage-backend")
        exposed = "flush_cache:tm clear_hicache_storage:tm" if has_storage else "flush_cache:tm"
        overrides = Launch(
            args={
                "host": member.address if member.role.name == "prefill" else LOOPBACK,  # For its bootstrap server.
                INCREMENTAL: None,  # Dynamo chooses how it streams.
            },
            env={"DYN_SGLANG_ENGINE_ROUTES": exposed, "DYN_SKIP_SGLANG_LOG_FORMATTING": "1"},
        )
        return super().launch(member, model_path, startup_s) | overrides

    def with_user_args(self, launch: Launch, user_args: Mapping[str, Any], member: Member) -> Launch:
        return dynamo.with_events(
            super().with_user_args(launch, user_args, member), member, dynamo.tcp_events_endpoint(member)
        )

    def validate(self, role: Role) -> list[str]:
        warnings = super().validate(role)
        if detect_release(role) >= (1,) and not dynamo.router_spec(role.deployment).version:
            warnings.append("Dynamo 1.6 cannot start SGLang 1.0. Unless the image has a later one, set router.version.")
        return warnings
