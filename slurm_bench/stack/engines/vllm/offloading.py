"""This module joins KV cache offloading and a KV transfer in a MultiConnector, as vLLM takes only one connector."""

from collections.abc import Mapping
from typing import Any

from slurm_bench.spec.parsing import merge
from slurm_bench.stack.base import Launch, Role
from slurm_bench.stack.engines.vllm import flags

CONFIG = "kv-transfer-config"
_SIZE_FLAG, _BACKEND_FLAG = "kv-offloading-size", "kv-offloading-backend"
_OFFLOADING_WORDS = ("Offload", "Store", "LMCache", "FlexKV", "HF3FS", "DynamoConnector")
"""A connector offloads if its name contains one of these words."""
_MULTI = "MultiConnector"


def _offloads(config: Mapping[str, Any]) -> bool:
    return any(word in str(config.get("kv_connector")) for word in _OFFLOADING_WORDS)


def _split_connectors(config: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the connectors in a `kv-transfer-config`: the parts of a MultiConnector, or else the single one."""
    if config.get("kv_connector") != _MULTI:
        return [dict(config)] if config else []
    extra = config.get("kv_connector_extra_config")
    listed = extra.get("connectors") if isinstance(extra, dict) else None
    return [part for part in listed if isinstance(part, dict)] if isinstance(listed, list) else []


def _implied_connectors(role: Role) -> list[dict[str, Any]]:
    """Return the connector that vLLM creates for --kv-offloading-size, which would replace the transfer's."""
    size = role.args.get(_SIZE_FLAG)
    if not size:
        return []
    if role.args.get(_BACKEND_FLAG) == "lmcache":
        return [{"kv_connector": "LMCacheMPConnector", "kv_role": "kv_both"}]
    name = "SimpleCPUOffloadConnector" if role.env.get("VLLM_USE_SIMPLE_KV_OFFLOAD") == "1" else "OffloadingConnector"
    extra = {"cpu_bytes_to_use": int(float(size) * 2**30)}
    return [{"kv_connector": name, "kv_role": "kv_both", "kv_connector_extra_config": extra}]


def connectors(role: Role) -> list[str]:
    """Return the names of the role's offloading connectors."""
    parts = _split_connectors(flags.json_value(role.args, CONFIG)) + _implied_connectors(role)
    return [part["kv_connector"] for part in parts if _offloads(part)]


def with_user_args(launch: Launch, user_args: Mapping[str, Any], role: Role) -> Launch:
    """Apply the recipe's `args`, and keep the planner's transfer connector next to any offloading connector."""
    transfer = launch.args.get(CONFIG)
    if not transfer or not connectors(role):
        return launch | Launch(args=dict(user_args))
    config = flags.json_value(user_args, CONFIG)
    parts = _split_connectors(config) + _implied_connectors(role)
    if all(map(_offloads, parts)):
        parts.insert(0, transfer)  # A request loads from the first connector that has its blocks.
    else:
        parts = [part if _offloads(part) else _with_transfer_settings(part, transfer) for part in parts]
    outer = config if config.get("kv_connector") == _MULTI else {}
    combined = {"kv_connector": _MULTI, "kv_role": transfer["kv_role"], **outer}
    combined = merge.merge(combined, {"kv_connector_extra_config": {"connectors": parts}}, free=True)
    consumed = (CONFIG, _SIZE_FLAG, _BACKEND_FLAG)
    rest = {flag: value for flag, value in user_args.items() if flag.partition(".")[0] not in consumed}
    return Launch({**launch.args, CONFIG: combined}, launch.env, launch.ports, launch.files) | Launch(args=rest)


def _with_transfer_settings(part: dict[str, Any], transfer: dict[str, Any]) -> Any:
    """Add the planner's settings to one of the recipe's connectors, if that one is the transfer's."""
    is_same = part.get("kv_connector") in (None, transfer["kv_connector"])
    return merge.merge(transfer, part, free=True) if is_same else part
