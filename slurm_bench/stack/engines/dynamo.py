"""This module has what all engines share when they run as workers of NVIDIA Dynamo."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from slurm_bench.contract.placeholders import is_path, port
from slurm_bench.contract.profiling import ProfilerRoutes
from slurm_bench.errors import FieldPath
from slurm_bench.spec.profile import Profile
from slurm_bench.spec.routers import Dynamo
from slurm_bench.stack.base import AnyDeployment, Launch, Member, Role, as_mapping, version_key
from slurm_bench.stack.engines.base import EngineStack
from slurm_bench.stack.releases import KnownFault, Product, Release

VERSION = "1.6.1"
"""The release that is installed if the recipe pins none and the image does not contain Dynamo."""
RUNTIME_IMAGE = re.compile(r"ai-dynamo.\w+-runtime(?:[:_+-]v?(\d+\.\d+))?")
"""The name of one of NVIDIA's runtime images, which also contain etcd and NATS. The group is Dynamo's release."""
ROUTES = {"health": "/health", "metrics": "/metrics"}
EVENTS = "kv-events-config"
_CACHE_FIRST_SINCE = (1, 3)
"""The first release that takes a cached model without asking Hugging Face, whether or not HF_HUB_OFFLINE is set."""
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


def detect_release(role: Role) -> Release:
    """Return Dynamo's release, from the recipe or the image's name.

    It is empty if the image may hold an unnamed one.
    """
    names = f"{role.aliases.get(role.image or '', '')} {role.image or ''}"
    in_image = RUNTIME_IMAGE.search(names)
    default = "" if "dynamo" in names.lower() else VERSION
    return version_key(router_spec(role.deployment).version or (in_image and in_image[1]) or default)


def _fetches_model(role: Role) -> bool:
    """Return whether Dynamo is given a repository's name, which it looks up itself, and not a folder."""
    model = role.cluster.models.get(role.deployment.model, role.deployment.model)
    return not (is_path(model) or model.startswith("~/"))


def _offline_repository(role: Role) -> FieldPath | None:
    return ("deployment", "model") if _fetches_model(role) and role.has_variable("HF_HUB_OFFLINE") else None


FAULTS = (
    KnownFault(
        Product("Dynamo", detect_release, "router.version"),
        (1, 0),
        _offline_repository,
        combination="is a repository, with HF_HUB_OFFLINE set",
        effect="asks Hugging Face for it even if it is cached",
        workaround="list the model's folder in the cluster file's `models` (or, with the internet, unset the variable)",
    ),
)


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
    keeps_connections = True

    def has_extra_flag(self, name: str) -> bool:
        return is_dynamo_flag(name) or name == "exclude-tools-when-tool-choice-none"

    def validate(self, role: Role) -> list[str]:
        warnings = super().validate(role)
        may_be_offline = role.cluster.prefetch_on == "login" and not role.has_variable("HF_HUB_OFFLINE")
        if may_be_offline and _fetches_model(role) and () < detect_release(role) < _CACHE_FIRST_SINCE:
            warnings.append(
                "Dynamo before 1.3 asks Hugging Face even for a cached model. If the nodes cannot reach it, list the "
                "model's folder in the cluster file's `models`, or with Dynamo 1.0 or later set HF_HUB_OFFLINE."
            )
        return warnings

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
