"""The front end of an srt-slurm recipe."""

from __future__ import annotations

from typing import Any

from slurm_bench.interop import draft as shared
from slurm_bench.interop.draft import Draft
from slurm_bench.interop.srt.sections import flags_of, section
from slurm_bench.stack.routers import ROUTERS

_NAMES = {"sglang": "sglang-router", "vllm": None, "trtllm_serve": None}
_INSTALLED_BY_DEFAULT = "0.8.0"
_MANY = ("enable_multiple_frontends", "num_additional_frontends")


def name_of(config: dict[str, Any]) -> str | None:
    """None for the engine's own."""
    kind = str(section(config, "frontend").get("type", "dynamo"))
    return _NAMES.get(kind, kind)


def _release(config: dict[str, Any], draft: Draft) -> str | None:
    about = section(config, "dynamo")
    draft.leftovers("dynamo.", about, ("install", "version", "wheel", "hash", "request_plane", "event_plane"))
    if str(about.get("install", True)).lower() == "false":
        return None
    by_default = None if about.get("top_of_tree") or "schema" in config else _INSTALLED_BY_DEFAULT
    given = about.get("hash") or about.get("wheel") or about.get("version") or by_default
    return shared.dynamo_release(given, draft) if given else None


def _dynamo(config: dict[str, Any], args: dict[str, Any], draft: Draft) -> dict[str, Any]:
    about, policy = section(config, "dynamo"), args.pop("router-mode", None)
    plane = args.pop("request-plane", None) or about.get("request_plane")
    return {
        "version": _release(config, draft),
        "policy": policy,
        "request_plane": None if plane == "tcp" else plane,
        "event_plane": args.pop("event-plane", None) or about.get("event_plane"),
        "kv_events": False if policy == "kv" else None,  # The workers' own flags say which of them report.
    }


def _of_proxy(frontend: dict[str, Any]) -> dict[str, Any]:
    sides = {"context_servers": frontend.get("ctx_router"), "generation_servers": frontend.get("gen_router")}
    routers = {side: {"router": router} for side, router in sides.items() if router}
    return flags_of({**routers, **(frontend.get("server_config_extra") or {})})


def router(config: dict[str, Any], engine: str, roles: dict[str, Any], draft: Draft) -> dict[str, Any] | None:
    frontend, name = section(config, "frontend"), name_of(config)
    made = shared.router_for(engine, name, roles, draft)
    is_kept = shared.router_kind(name, draft) or (frontend.get("type") == "trtllm_serve" and "decode" in roles)
    if not (made and is_kept):
        draft.leftovers("frontend.", frontend, ("type",))
        draft.leftovers("dynamo.", section(config, "dynamo"))
        return made
    args, env = flags_of(frontend.get("args")), frontend.get("env") or {}
    read = ["type", "args", "env", *_MANY]
    if made["kind"] == "dynamo":
        made |= _dynamo(config, args, draft)
        env = {**(config.get("environment") or {}), **env}
    elif made["kind"] == "trtllm-router":
        args |= _of_proxy(frontend)
        read += ["ctx_router", "gen_router", "server_config_extra"]
    else:
        made["policy"] = args.pop("policy", "cache_aware")  # Both routers' own default.
        draft.note("The router runs without retries or a circuit breaker, so that no fault is hidden.")
    if str(frontend.get(_MANY[0], True)).lower() != "false":
        draft.note("The source may run several front ends behind nginx. One runs here, which can limit a large load.")
    draft.leftovers("frontend.", frontend, read)
    for flag in args.keys() & ROUTERS[made["kind"]].owned.keys():
        draft.note(f"The router's --{flag} ({args.pop(flag)}) is chosen when the job starts.")
    return {**made, "args": args, "env": env}
