"""An offloaded cache beside a KV transfer. vLLM has one connector, so the two become parts of a MultiConnector."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from slurm_bench.spec.parsing import merge
from slurm_bench.stack.base import Launch, Role
from slurm_bench.stack.engines.vllm import flags

CONFIG = "kv-transfer-config"
_SHORTHAND = ("kv-offloading-size", "kv-offloading-backend")
_OFFLOADING = ("Offload", "Store", "LMCache", "FlexKV", "HF3FS", "DynamoConnector")
_MULTI = "MultiConnector"


def _offloads(config: Mapping[str, Any]) -> bool:
    return any(word in str(config.get("kv_connector")) for word in _OFFLOADING)


def _parts(config: Mapping[str, Any]) -> list[dict[str, Any]]:
    if config.get("kv_connector") != _MULTI:
        return [dict(config)] if config else []
    extra = config.get("kv_connector_extra_config")
    listed = extra.get("connectors") if isinstance(extra, dict) else None
    return [part for part in listed if isinstance(part, dict)] if isinstance(listed, list) else []


def _of_shorthand(role: Role) -> list[dict[str, Any]]:
    """What vLLM makes of --kv-offloading-size. It would put that in the place of the transfer's connector."""
    size = role.args.get(_SHORTHAND[0])
    if not size:
        return []
    if role.args.get(_SHORTHAND[1]) == "lmcache":
        return [{"kv_connector": "LMCacheMPConnector", "kv_role": "kv_both"}]
    name = "SimpleCPUOffloadConnector" if role.env.get("VLLM_USE_SIMPLE_KV_OFFLOAD") == "1" else "OffloadingConnector"
    extra = {"cpu_bytes_to_use": int(float(size) * 2**30)}
    return [{"kv_connector": name, "kv_role": "kv_both", "kv_connector_extra_config": extra}]


def connectors(role: Role) -> list[str]:
    """The names of those that offload."""
    parts = _parts(flags.config(role.args, CONFIG)) + _of_shorthand(role)
    return [part["kv_connector"] for part in parts if _offloads(part)]


def beside_transfer(launch: Launch, given: Mapping[str, Any], role: Role) -> Launch:
    ours = launch.args.get(CONFIG)
    if not ours or not connectors(role):
        return launch | Launch(args=dict(given))
    config = flags.config(given, CONFIG)
    parts = _parts(config) + _of_shorthand(role)
    if all(map(_offloads, parts)):
        parts.insert(0, ours)  # A request loads from the first that has its blocks.
    else:
        parts = [part if _offloads(part) else _with_ours(part, ours) for part in parts]
    outer = config if config.get("kv_connector") == _MULTI else {}
    whole = {"kv_connector": _MULTI, "kv_role": ours["kv_role"], **outer}
    whole = merge.merge(whole, {"kv_connector_extra_config": {"connectors": parts}}, free=True)
    rest = {flag: value for flag, value in given.items() if flag.partition(".")[0] not in (CONFIG, *_SHORTHAND)}
    return Launch({**launch.args, CONFIG: whole}, launch.env, launch.ports, launch.files) | Launch(args=rest)


def _with_ours(part: dict[str, Any], ours: dict[str, Any]) -> Any:
    is_same = part.get("kv_connector") in (None, ours["kv_connector"])
    return merge.merge(ours, part, free=True) if is_same else part
