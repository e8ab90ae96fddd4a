"""Import the front end of an srt-slurm recipe as a router."""

from __future__ import annotations

from typing import Any

from slurm_bench.interop import translate
from slurm_bench.interop.draft import Draft
from slurm_bench.interop.srt.document import section
from slurm_bench.stack.routers import ROUTERS
from slurm_bench.stack.routers.dynamo import NATS_MAX_PAYLOAD_MB, REPLICA_SYNC, sets_replica_sync

_ROUTER_BY_TYPE = {"sglang": "sglang-router", "vllm": None, "trtllm_serve": None}
_DEFAULT_DYNAMO_VERSION = "0.8.0"
"""The Dynamo release that srt-slurm installs if a recipe in the older format names none."""
_DEFAULT_ADDITIONAL_FRONT_ENDS = 9
_DEDICATED_NODES = {
    "infra": "etcd_nats_dedicated_node",
    "frontend": "dedicated_node",
    "benchmark": "client_dedicated_node",
}
"""The key in each section with which srt-slurm reserves a node that has no workers."""


def _is_on(value: object) -> bool:
    return str(value).lower() not in ("false", "none")


def read_head_node(config: dict[str, Any], draft: Draft) -> bool:
    """Return whether a recipe reserves a node for its services, its front end or its client."""
    is_reserved = any(_is_on(section(config, name).get(key)) for name, key in _DEDICATED_NODES.items())
    if is_reserved:
        draft.note("The source's dedicated node is the head node here, and runs the front ends, services and client.")
    infra = section(config, "infra")
    is_covered = int(infra.get("nats_max_payload_mb") or 0) <= NATS_MAX_PAYLOAD_MB
    draft.note_unread("infra.", infra, [_DEDICATED_NODES["infra"], *(["nats_max_payload_mb"] if is_covered else [])])
    return is_reserved


def _front_end_count(frontend: dict[str, Any], worker_nodes: int) -> int:
    """Return how many front ends srt-slurm starts: at most one on each node that has workers and no nginx."""
    if frontend.get("type") == "trtllm_serve" or not _is_on(frontend.get("enable_multiple_frontends", True)):
        return 1
    wanted = 1 + int(frontend.get("num_additional_frontends", _DEFAULT_ADDITIONAL_FRONT_ENDS))
    free_nodes = worker_nodes if _is_on(frontend.get("dedicated_node")) else worker_nodes - 1
    return max(min(wanted, free_nodes), 1)


def frontend_name(config: dict[str, Any]) -> str | None:
    """Return the name of a recipe's front end, or None if the engine's own server is the front end."""
    kind = str(section(config, "frontend").get("type", "dynamo"))
    return _ROUTER_BY_TYPE.get(kind, kind)


def _dynamo_version(config: dict[str, Any], draft: Draft) -> str | None:
    dynamo = section(config, "dynamo")
    draft.note_unread("dynamo.", dynamo, ("install", "version", "wheel", "hash", "request_plane", "event_plane"))
    if str(dynamo.get("install", True)).lower() == "false":
        return None
    by_default = None if dynamo.get("top_of_tree") or "schema" in config else _DEFAULT_DYNAMO_VERSION
    given = dynamo.get("hash") or dynamo.get("wheel") or dynamo.get("version") or by_default
    return translate.dynamo_version(given, draft) if given else None


def _dynamo_fields(config: dict[str, Any], args: dict[str, Any], draft: Draft) -> dict[str, Any]:
    """Return the fields of a Dynamo router. Flags that become fields are removed from `args`."""
    dynamo, policy = section(config, "dynamo"), args.pop("router-mode", None)
    plane = args.pop("request-plane", None) or dynamo.get("request_plane")
    return {
        "version": _dynamo_version(config, draft),
        "policy": policy,
        "request_plane": None if plane == "tcp" else plane,
        "event_plane": args.pop("event-plane", None) or dynamo.get("event_plane"),
        "kv_events": False if policy == "kv" else None,  # The workers' own flags say which of them report.
    }


def _trtllm_router_args(frontend: dict[str, Any]) -> dict[str, Any]:
    sides = {"context_servers": frontend.get("ctx_router"), "generation_servers": frontend.get("gen_router")}
    routers = {side: {"router": router} for side, router in sides.items() if router}
    return translate.flags_from_yaml({**routers, **(frontend.get("server_config_extra") or {})})


def read_router(
    config: dict[str, Any], engine: str, roles: dict[str, Any], worker_nodes: int, transfer: str | None, draft: Draft
) -> dict[str, Any] | None:
    """Return the `router` section for a recipe, or None if its workers need no router.

    `worker_nodes` is the number of nodes that the source gives its workers.
    """
    frontend, name = section(config, "frontend"), frontend_name(config)
    router = translate.choose_router(engine, name, roles, draft)
    is_kept = translate.router_kind(name, draft) or (frontend.get("type") == "trtllm_serve" and "decode" in roles)
    if not (router and is_kept):
        draft.note_unread("frontend.", frontend, ("type", "dedicated_node"))
        draft.note_unread("dynamo.", section(config, "dynamo"))
        return router
    args, env = translate.flags_from_yaml(frontend.get("args")), frontend.get("env") or {}
    read = ["type", "args", "env", "dedicated_node", "enable_multiple_frontends", "num_additional_frontends"]
    if router["kind"] == "dynamo":
        router |= _dynamo_fields(config, args, draft)
        env = {**(config.get("environment") or {}), **env}
    elif router["kind"] == "trtllm-router":
        args |= _trtllm_router_args(frontend)
        read += ["ctx_router", "gen_router", "server_config_extra"]
    else:
        router["policy"] = args.pop("policy", "cache_aware")  # The default of sglang-router and vllm-router.
        draft.note("The router runs without retries or a circuit breaker, so that no fault is hidden.")
    count = _front_end_count(frontend, worker_nodes)
    if count > 1 and (reason := ROUTERS[router["kind"]].why_only_one(transfer)):
        draft.note(f"One front end runs where the source asks for {count}, because {reason}.")
    elif count > 1:
        router["count"] = count
        read += [key for key in frontend if key.startswith("nginx_")]
        draft.note(
            "The source's front ends each have a node, behind nginx. Here they share the first node, and the client "
            "spreads its load over them and keeps each session on one."
        )
        if router.get("policy") == "kv" and not sets_replica_sync(args, env):
            args[REPLICA_SYNC] = False  # The planner would turn it on, and the source runs without it.
    draft.note_unread("frontend.", frontend, read)
    for flag in sorted(args.keys() & ROUTERS[router["kind"]].owned.keys()):
        draft.note(f"The router's --{flag} ({args.pop(flag)}) is chosen when the job starts.")
    return {**router, "args": args, "env": env}
