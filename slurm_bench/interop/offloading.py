"""Build the deployment settings that turn on KV cache offloading in an imported recipe."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from slurm_bench.interop.draft import Unsupported

_MOONCAKE_MASTER = (
    *("mooncake_master", "--port={port}", "--metrics_port={metrics_port}", "--enable_metric_reporting=true"),
    *("--enable_http_metadata_server=true", "--http_metadata_server_port={metadata_port}"),
)
_STORE_ADDRESS = "{store.host}:{store.port}"
_LMCACHE = "lmcache server --host {host} --port {port} --http-host {host} --http-port {http_port} --eviction-policy LRU"


def mooncake_store(flags: Sequence[str], config: Mapping[str, Any] | None, image: str | None = None) -> dict[str, Any]:
    """Return the deployment settings for a Mooncake store whose master gets these extra `flags`.

    vLLM reads `config` from a file. For SGLang, `config` is None.
    """
    env = {
        "MOONCAKE_LOCAL_HOSTNAME": "{host}",
        "MOONCAKE_MASTER": _STORE_ADDRESS,
        "MOONCAKE_TE_META_DATA_SERVER": "http://{store.host}:{store.metadata_port}/metadata",
    }
    engine: dict[str, Any] = {"env": env}
    if config is not None:
        env["MOONCAKE_CONFIG_PATH"] = "{files}/mooncake.json"
        engine["files"] = {"mooncake.json": {**config, "master_server_address": _STORE_ADDRESS}}
    return {"engine": engine, "services": {"store": {"command": [*_MOONCAKE_MASTER, *flags], "image": image}}}


def _connector(name: str, **fields: Any) -> dict[str, Any]:
    return {"kv-transfer-config": {"kv_connector": name, "kv_role": "kv_both", **fields}}


def _lmcache(size_gb: int) -> dict[str, Any]:
    server = {
        "command": f"{_LMCACHE} --l1-size-gb {size_gb}",
        "per_node": True,
        "sees_gpus": True,
        "health": "http://{host}:{http_port}/healthcheck",
        "flush": "http://{host}:{http_port}/cache/clear",
    }
    address = {"lmcache.mp.host": "tcp://{lmcache.host}", "lmcache.mp.port": "{lmcache.port}"}
    module = "lmcache.integration.vllm.lmcache_mp_connector"
    args = _connector("LMCacheMPConnector", kv_connector_module_path=module, kv_connector_extra_config=address)
    return {"engine": {"args": args}, "services": {"lmcache": server}}


def cache_settings(backend: str, engine: str, size_gb: int, gpus: int) -> dict[str, Any]:
    """Return the deployment settings for an offloading backend. Raises `Unsupported` if the engine lacks it.

    They are sized for a worker of `gpus` GPUs that may use `size_gb` of its node's memory.
    """
    if (engine, backend) == ("vllm", "mooncake"):
        sizes = {"global_segment_size": f"{size_gb // gpus}GB", "local_buffer_size": "4GB"}
        store = mooncake_store([], {"metadata_server": "P2PHANDSHAKE", "protocol": "rdma", "device_name": "", **sizes})
        store["engine"]["args"] = _connector("MooncakeStoreConnector")
        return store
    if (engine, backend) == ("vllm", "lmcache"):
        return _lmcache(size_gb)
    vllm_args = {"kv-offloading-size": size_gb * 10**9 // 2**30}
    by_backend: dict[tuple[str, str], dict[str, Any]] = {
        ("sglang", "hicache"): {"args": {"enable-hierarchical-cache": True}},
        ("vllm", "native"): {"args": vllm_args},
        ("vllm", "vllm-simple"): {"args": vllm_args, "env": {"VLLM_USE_SIMPLE_KV_OFFLOAD": "1"}},
        ("trtllm", "native"): {"args": {"kv-cache-config": {"host_cache_size": size_gb * 10**9 // gpus}}},
        ("atom", "lmcache"): {
            "args": {"kv-transfer-config": {"kv_connector": "lmcache_offload", "kv_role": "offload"}},
            "env": {"LMCACHE_LOCAL_CPU": "True", "LMCACHE_MAX_LOCAL_CPU_SIZE": str(size_gb // gpus)},
        },
    }
    if (engine, backend) not in by_backend:
        raise Unsupported(f"its offloading backend, {backend}, is not known for {engine}")
    return {"engine": by_backend[engine, backend]}
