"""This module has what all engines share when they run as workers of NVIDIA Dynamo."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from slurm_bench.contract.placeholders import port
from slurm_bench.contract.profiling import ProfilerRoutes
from slurm_bench.spec.profile import Profile
from slurm_bench.spec.routers import Dynamo
from slurm_bench.stack.base import AnyDeployment, Launch, Member, Role, as_mapping, version_key
from slurm_bench.stack.engines.base import EngineStack

VERSION = "1.6.1"
"""The release that is installed if the recipe pins none and the image does not contain Dynamo."""
RUNTIME_IMAGE = re.compile(r"ai-dynamo.\w+-runtime(?:[:_+-]v?(\d+\.\d+))?")
"""The name of one of NVIDIA's runtime images, which also contain etcd and NATS. The group is Dynamo's release."""
ROUTES = {"health": "/health", "metrics": "/metrics"}
EVENTS = "kv-events-config"
_NO_EVENTS_FLAGS = ("no-router-kv-events", "no-kv-events")
"""The front end's flags with which it predicts the workers' caches instead of reading their KV events."""
_FLAGS = """
    custom-jinja-template dump-config-to endpoint endpoint-types engine-request-limit health-check-payload namespace
    response-plane enable-multimodal
"""
_WORKER_FLAGS = frozenset(_FLAGS.split())


def is_dynamo_flag(name: str) -> bool:
    """Return whether a worker's flag belongs to Dynamo and not to the engine."""
    return name.startswith("dyn-") or name in _WORKER_FLAGS


def router_spec(deployment: AnyDeployment) -> Dynamo:
    assert isinstance(deployment.router, Dynamo)
    return deployment.router


def publishes_kv_events(role: Role) -> bool:
    """Return whether the role sends KV events to the router. Decode does not, as it is routed to by load alone."""
    router = router_spec(role.deployment)
    listens = router.policy == "kv" and not any(router.args.get(flag) for flag in _NO_EVENTS_FLAGS)
    return role.name != "decode" and (listens if router.kv_events is None else router.kv_events)


def detect_release(role: Role) -> tuple[int, ...]:
    """Return Dynamo's release, from the recipe or the image's name.

    It is empty if the image may hold an unnamed one.
    """
    names = f"{role.aliases.get(role.image or '', '')} {role.image or ''}"
    in_image = RUNTIME_IMAGE.search(names)
    default = "" if "dynamo" in names.lower() else VERSION
    return version_key(router_spec(role.deployment).version or (in_image and in_image[1]) or default)


def tcp_events_endpoint(member: Member) -> str:
    return f"tcp://*:{port(member.name, 'events')}"


def with_events(launch: Launch, member: Member, endpoint: str, **settings: Any) -> Launch:
    """Add the KV events configuration if the router or the recipe wants it. Each DP rank adds its index to the port."""
    user_config = as_mapping(launch.args.get(EVENTS))
    if not user_config and not publishes_kv_events(member.role):
        return launch
    config = {"publisher": "zmq", "topic": "kv-events", **settings, **user_config}
    config["endpoint"] = endpoint
    return launch | Launch(args={EVENTS: config}, ports={"events": member.role.workers.dp})


class DynamoWorker(EngineStack):
    """The overrides that every engine needs behind Dynamo. List this class before the engine's among the bases.

    A Dynamo worker has one HTTP port, its system port, for control and metrics. Requests do not arrive there.
    """

    takes_key = False

    def peers_use_http_host(self, role: Role) -> bool:
        return not self.is_gated(role)

    def is_gated(self, role: Role) -> bool:
        """The front end fetches the model's metadata from the system port, unless it can read the workers' files."""
        all_args = (role.args, *(workers.args for workers in role.deployment.roles.values()))
        has_template = any(args.get("custom-jinja-template") for args in all_args)
        return not router_spec(role.deployment).image and not has_template

    def revision_flags(self, role: Role, model_path: str, commits: Mapping[str, str]) -> dict[str, dict[str, Any]]:
        return {}  # Dynamo fetches the model by its name alone, whatever the engine's revision is.

    def profile_routes(self, profile: Profile, role: Role) -> ProfilerRoutes:
        routes = super().profile_routes(profile, role)
        if not routes.start:
            return routes
        return replace(routes, start=f"/engine/control{routes.start}", stop=f"/engine/control{routes.stop}")
