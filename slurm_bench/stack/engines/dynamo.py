"""What the engines share as Dynamo's workers. Each has one port, for control and metrics, and none for requests."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from slurm_bench.contract.placeholders import port
from slurm_bench.contract.profiling import Routes
from slurm_bench.spec.routers import Dynamo
from slurm_bench.stack.base import Launch, Member, Role, as_mapping, version_key

VERSION = "1.6.1"
"""What is installed where the recipe pins nothing and the image has none."""
OWN_IMAGE = re.compile(r"ai-dynamo.\w+-runtime(?:[:_+-]v?(\d+\.\d+))?")
"""NVIDIA's runtime images, which hold etcd and NATS too."""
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


def release_of(role: Role) -> tuple[int, ...]:
    """Dynamo's release, from the recipe or the image's name. Empty if the image may hold one that it does not name."""
    names = f"{role.aliases.get(role.image or '', '')} {role.image or ''}"
    in_image = OWN_IMAGE.search(names)
    default = "" if "dynamo" in names.lower() else VERSION
    return version_key(router_of(role).version or (in_image and in_image[1]) or default)


def can_close_system_port(role: Role) -> bool:
    """The front end fetches the model's metadata from that port, unless it can read the same files as the workers."""
    deployment = role.deployment
    templates = (
        args.get("custom-jinja-template") for args in (role.args, *(w.args for w in deployment.roles.values()))
    )
    return not router_of(role).image and not any(templates)


def tcp_events(member: Member) -> str:
    return f"tcp://*:{port(member.name, 'events')}"


def with_events(launch: Launch, member: Member, endpoint: str, **settings: Any) -> Launch:
    """Each DP rank adds its index to the port."""
    given = as_mapping(launch.args.get(EVENTS))
    if not given and not reports_cache(member.role):
        return launch
    config = {"publisher": "zmq", "topic": "kv-events", **settings, **given}
    config["endpoint"] = endpoint
    return launch | Launch(args={EVENTS: config}, ports={"events": member.role.workers.dp})


def profile_routes(own: Routes) -> Routes:
    return replace(own, start=f"/engine/control{own.start}", stop=f"/engine/control{own.stop}")
