"""SGLang as a worker of Dynamo."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from slurm_bench.contract.placeholders import LOOPBACK
from slurm_bench.contract.profiling import Routes
from slurm_bench.spec.load import PointLoad
from slurm_bench.spec.profile import Profile
from slurm_bench.stack.base import Launch, Member, Role
from slurm_bench.stack.engines import dynamo
from slurm_bench.stack.engines.sglang import INCREMENTAL, SGLangStack, release_of

_SETTINGS_CHECK = """import asyncio
from dynamo.sglang.args import parse_args
def parse(argv):
    return asyncio.run(parse_args(argv))
def configure(parsed):
    getattr(parsed.server_args, "resolve_once", lambda: None)()
    parsed.server_args.check_server_args()
"""


def _stores(role: Role) -> bool:
    return bool(role.args.get("hicache-storage-backend"))


class DynamoSGLangStack(SGLangStack):
    takes_key = False
    routes = {**dynamo.ROUTES, "flush": "/engine/flush_cache"}
    dialect = "openai"
    port_purpose = "engine"
    settings_check = _SETTINGS_CHECK

    def program(self, member: Member, model_path: str) -> list[str]:
        return ["python3", "-m", "dynamo.sglang"]

    def launch(self, member: Member, model_path: str, startup_s: float) -> Launch:
        opened = ["flush_cache:tm", "clear_hicache_storage:tm"] if _stores(member.role) else ["flush_cache:tm"]
        own = Launch(
            args={
                "host": member.address if member.role.name == "prefill" else LOOPBACK,  # For its bootstrap server.
                INCREMENTAL: None,  # Dynamo chooses how it streams.
            },
            env={"DYN_SGLANG_ENGINE_ROUTES": " ".join(opened), "DYN_SKIP_SGLANG_LOG_FORMATTING": "1"},
        )
        return super().launch(member, model_path, startup_s) | own

    def with_given(self, launch: Launch, given: Mapping[str, Any], member: Member) -> Launch:
        return dynamo.with_events(super().with_given(launch, given, member), member, dynamo.tcp_events(member))

    def peers_use_http_host(self, role: Role) -> bool:
        return not dynamo.can_close_system_port(role)

    def is_gated(self, role: Role) -> bool:
        return dynamo.can_close_system_port(role)

    def routes_for(self, role: Role) -> Mapping[str, str | None]:
        return {**self.routes, "flush_offloaded": "/engine/clear_hicache_storage"} if _stores(role) else self.routes

    def pins(self, role: Role, model_path: str, commits: Mapping[str, str]) -> dict[str, dict[str, Any]]:
        return {}  # Dynamo fetches the model by its name alone, whatever the engine's revision is.

    def profile_routes(self, profile: Profile, role: Role) -> Routes:
        return dynamo.profile_routes(super().profile_routes(profile, role))

    def profile_access(self, role: Role) -> dict[str, Any]:
        return {}

    def validate(self, role: Role) -> list[str]:
        warnings = super().validate(role)
        if release_of(role) >= (1,) and not dynamo.router_of(role).version:
            warnings.append("Dynamo 1.6 cannot start SGLang 1.0. Unless the image has a later one, set router.version.")
        return warnings

    def load_warnings(self, role: Role, load: PointLoad) -> list[str]:
        return []
