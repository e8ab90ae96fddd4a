"""This module runs any OpenAI-compatible server from the user's own command."""

from __future__ import annotations

import re
from collections.abc import Mapping

from slurm_bench.contract.placeholders import port
from slurm_bench.errors import FieldError
from slurm_bench.spec.engines import CustomEngine
from slurm_bench.stack.base import Member, Role, fill
from slurm_bench.stack.engines.base import EngineStack


def _engine(role: Role) -> CustomEngine:
    assert isinstance(role.deployment.engine, CustomEngine)
    return role.deployment.engine


class CustomStack(EngineStack):
    model = CustomEngine
    simulated_as = "custom"
    has_kebab_case_flags = False

    def program(self, member: Member, model_path: str) -> list[str]:
        values = {"model": model_path, "host": member.http_host, "port": port(member.name, "http")}
        return fill(_engine(member.role).command, values)

    def routes_for(self, role: Role) -> Mapping[str, str | None]:
        if health := _engine(role).health:
            return {"health": "/" + health.strip().lstrip("/"), "fallback": None, "metrics": "/metrics"}
        return {"health": "/health", "fallback": "/v1/models", "metrics": "/metrics"}

    def groups_tokens(self, role: Role) -> bool:
        return True  # How a custom engine streams is unknown.

    def unflushed_cache(self, role: Role) -> str | None:
        return "A custom engine's prefix cache"

    def loads_weights(self, role: Role) -> bool | None:
        return None if any("{model}" in word for word in _engine(role).command) else False

    def predict_rejection(self, role: Role) -> None:
        health = (_engine(role).health or "/").strip()
        if "://" in health or not re.fullmatch(r"[!-~]+", health):
            raise FieldError("deployment.engine.health", f'must be a path such as /health, not "{health}".')

    def validate(self, role: Role) -> list[str]:
        if not any("{port}" in word for word in _engine(role).command):
            raise FieldError("deployment.engine.command", "must hold {port}: the job chooses a free one.")
        if role.spans_nodes:
            limit = role.hardware.gpus_per_node
            problem = f"needs more than a node's {limit} GPUs; a custom engine cannot span nodes."
            raise FieldError(role.path("tp"), problem)
        return []
