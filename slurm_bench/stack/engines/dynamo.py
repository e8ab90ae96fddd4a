"""What the engines share as Dynamo's workers. Each has one port, for control and metrics, and none for requests."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from slurm_bench.contract.placeholders import port
from slurm_bench.contract.profiles import Routes
from slurm_bench.spec.routers import Dynamo
from slurm_bench.stack.base import Launch, Member, Role, as_mapping

ROUTES = {"health": "/health", "metrics": "/metrics"}
EVENTS = "kv-events-config"
_PREDICTING = ("no-router-kv-events", "no-kv-events")
_FLAGS = """
    custom-jinja-template dump-config-to endpoint endpoint-types engine-request-limit health-check-payload namespace
    response-plane enable-multimodal
"""
_OWN_FLAGS = frozenset(_FLAGS.split())


def is_own_flag(name: str) -> bool:
    """Dynamo's, in a worker of any engine."""
    return name.startswith("dyn-") or name in _OWN_FLAGS


def router_of(role: Role) -> Dynamo:
    assert isinstance(role.deployment.router, Dynamo)
    return role.deployment.router


def reports_cache(role: Role) -> bool:
    """Whether the router is to hear of the role's KV events. It chooses a decode worker by its load alone."""
    router = router_of(role)
    listens = router.policy == "kv" and not any(router.args.get(flag) for flag in _PREDICTING)
    return role.name != "decode" and (listens if router.kv_events is None else router.kv_events)


def with_events(launch: Launch, member: Member, **settings: Any) -> Launch:
    """Each DP rank adds its index to the port."""
    given = as_mapping(launch.args.get(EVENTS))
    if not given and not reports_cache(member.role):
        return launch
    config = {"publisher": "zmq", "topic": "kv-events", **settings, **given}
    config["endpoint"] = f"tcp://*:{port(member.name, 'events')}"
    return launch | Launch(args={EVENTS: config}, ports={"events": member.role.workers.dp})


def profile_routes(own: Routes) -> Routes:
    return replace(own, start=f"/engine/control{own.start}", stop=f"/engine/control{own.stop}")
