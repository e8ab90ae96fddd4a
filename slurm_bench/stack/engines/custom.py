"""Any OpenAI-compatible server, from the user's own command."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from slurm_bench.errors import FieldError
from slurm_bench.spec.engines import CustomEngine
from slurm_bench.stack.base import Member, Role, fill, host, port
from slurm_bench.stack.engines.base import EngineStack


def _engine(role: Role) -> CustomEngine:
    assert isinstance(role.deployment.engine, CustomEngine)
    return role.deployment.engine


class CustomStack(EngineStack):
    disaggregates = False

    def program(self, member: Member, model_path: str) -> list[str]:
        values = {"model": model_path, "host": host(member.node), "port": port(member.name, "http")}
        return fill(_engine(member.role).command, values)

    def routes_for(self, role: Role) -> Mapping[str, Any]:
        health = _engine(role).health
        return {"health": health or "/health", "fallback": None if health else "/v1/models", "metrics": "/metrics"}

    def check(self, role: Role) -> list[str]:
        if not any("{port}" in word for word in _engine(role).command):
            raise FieldError("deployment.engine.command", "must hold {port}: the job chooses a free one.")
        if role.hardware.gpus_per_node and role.workers.gpus > role.hardware.gpus_per_node:
            limit = role.hardware.gpus_per_node
            raise FieldError(
                role.path("tp"), f"needs more than a node's {limit} GPUs; a custom engine cannot span nodes."
            )
        return []
