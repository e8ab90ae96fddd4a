"""The deployment of an srt-slurm recipe, in the older layout and in `schema: 2`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from slurm_bench.contract.environment import GPU_VARIABLES
from slurm_bench.interop import draft as shared, offloading
from slurm_bench.interop.draft import Draft, Unsupported
from slurm_bench.interop.srt import front
from slurm_bench.interop.srt.configs import Configs
from slurm_bench.interop.srt.sections import flags_of, section
from slurm_bench.spec.parsing import merge
from slurm_bench.stack.hardware import HARDWARE

_ROLES = {"agg": "aggregated", "prefill": "prefill", "decode": "decode"}
_READ = """
    name schema model resources backend engine roles frontend dynamo benchmark environment slurm health_check
    setup_script extra_mount
"""
_OF_THE_BACKEND = (
    *("type", "connector", "kv_events_config", "mooncake_kv_store"),
    *("publish_events_and_metrics", "numa_memory_bind"),
)
_CONNECTORS = {
    "nixl": {"kv_connector": "NixlConnector"},
    "lmcache": {"kv_connector": "LMCacheConnectorV1"},
    "kvbm": {"kv_connector": "DynamoConnector", "kv_connector_module_path": "kvbm.vllm_integration.connector"},
}
_MASTER_FLAGS = ("--eviction_high_watermark_ratio=0.9", "--default_kv_lease_ttl=10000", "--rpc_thread_num=16")


def _roles(config: dict[str, Any], backend: dict[str, Any], engine: str, draft: Draft) -> dict[str, dict[str, Any]]:
    """Both layouts, as schema 2 has them."""
    resources = section(config, "resources")
    per_role = [f"{role}_{what}" for role in _ROLES for what in ("nodes", "workers")] + [
        f"gpus_per_{role}" for role in _ROLES
    ]
    draft.leftovers("resources.", resources, ("gpu_type", "gpus_per_node", *per_role))
    read = (*_OF_THE_BACKEND, f"{engine}_config", *(f"{name}_environment" for name in _ROLES.values()))
    draft.leftovers("engine." if "engine" in config else "backend.", backend, read)
    roles = {
        role: {
            "nodes": resources.get(f"{role}_nodes"),
            "workers": resources.get(f"{role}_workers"),
            "gpus": resources.get(f"gpus_per_{role}"),
            "args": (backend.get(f"{engine}_config") or {}).get(name),
            "env": backend.get(f"{name}_environment"),
            **(section(config, "roles").get(role) or {}),
        }
        for role, name in _ROLES.items()
    }
    used = {
        role: about
        for role, about in roles.items()
        if about["workers"] or (about["workers"] is None and about["nodes"])
    }
    for role, about in roles.items():
        if role not in used and about["args"]:
            draft.note(f"The role {role} has no workers, so its flags are not used: {', '.join(about['args'])}.")
    if set(used) not in ({"agg"}, {"prefill", "decode"}, {"prefill"}):
        raise Unsupported(
            f"it has workers for {' and '.join(used) or 'no role'}, not for agg or for prefill and decode"
        )
    return used


class _Reader:
    def __init__(self, config: dict[str, Any], checkouts: Sequence[Path], draft: Draft) -> None:
        self._config = config
        self._draft = draft
        self._backend = section(config, "engine" if "engine" in config else "backend")
        self._engine = shared.engine_of(self._backend.get("type", "sglang"))
        self._router = shared.router_kind(front.name_of(config), draft)
        self._hardware = shared.hardware_of(section(config, "resources").get("gpu_type"))
        self._per_node = int(
            section(config, "resources").get("gpus_per_node") or HARDWARE[self._hardware].gpus_per_node
        )
        self._configs = Configs(checkouts, draft)
        self._roles = _roles(config, self._backend, self._engine, draft)

    def _events(self, role: str) -> dict[str, Any]:
        wanted = self._backend.get("kv_events_config")
        own = wanted.get(_ROLES[role]) if isinstance(wanted, dict) else wanted and role != "agg"
        if not own or self._router != "dynamo":
            return {}
        return {"kv-events-config": {"publisher": "zmq", **(own if isinstance(own, dict) else {})}}

    def _connector(self, role: str, own: object) -> dict[str, Any]:
        name = str(own or self._backend.get("connector", "nixl"))
        if self._engine != "vllm" or name.lower() in ("none", "null"):
            return {}
        if name.lower() == "nixl" and role == "agg":
            self._draft.note("The NIXL connector is left out: an aggregated worker transfers nothing.")
            return {}
        preset = _CONNECTORS.get(name.lower())
        return {"kv-transfer-config": {**preset, "kv_role": "kv_both"} if preset else name}

    def _args(self, role: str) -> dict[str, Any]:
        """Those that srt-slurm adds, and the role's own."""
        args = flags_of(self._roles[role]["args"])
        added = {**self._events(role), **self._connector(role, args.pop("connector", None))}
        if self._backend.get("publish_events_and_metrics"):
            added["publish-events-and-metrics"] = True
        return {**added, **{name: self._configs.carried(value) for name, value in args.items()}}

    def _env(self, role: str) -> dict[str, Any]:
        env = {**(self._config.get("environment") or {}), **(self._roles[role]["env"] or {})}
        for name in env.keys() & set(GPU_VARIABLES):
            self._draft.note(f"{name}={env.pop(name)} is dropped: the planner gives each worker its GPUs.")
        return {name: self._configs.carried(value) for name, value in env.items()}

    def _wrapper(self, role: str) -> str | None:
        binds = self._backend.get("numa_memory_bind")
        binds = self._hardware in ("gb200", "gb300") if binds is None else binds
        return "numactl -m 0,1" if binds and self._engine == "trtllm" and role != "agg" else None

    def _workers(self, role: str) -> dict[str, Any]:
        about, draft = self._roles[role], self._draft
        draft.leftovers(f"roles.{role}.", about, ("nodes", "workers", "gpus", "args", "env"))
        args, env, count = self._args(role), self._env(role), int(about["workers"] or 1)
        workers = shared.layout_of(args, self._engine, count, draft)
        given = about["gpus"] or (about["nodes"] * self._per_node // count if isinstance(about["nodes"], int) else 0)
        used = shared.gpus_of({"workers": workers}) // count
        if given and given != used:
            draft.note(
                f"{role}: the source reserves {given} GPUs a worker, and its flags use {used}. The flags are followed."
            )
        kept = shared.own_args(args, self._engine, self._router, workers, draft)
        if any(str(value).startswith("/") for value in (*env.values(), *kept.values())):
            draft.note("Some settings name paths inside the source's container. Mount them, or remove them.")
        return {**workers, "args": kept, "env": env, "wrapper": self._wrapper(role)}

    def _model_and_image(self) -> tuple[str, Any]:
        model = section(self._config, "model")
        self._draft.leftovers("model.", model, ("path", "container", "precision"))
        served = (flags_of(about["args"]).get("served-model-name") for about in self._roles.values())
        path, image = str(model.get("path") or next(filter(None, served), "")), model.get("container")
        if "/" not in path or (image and not re.search("[/:]", str(image))):
            self._draft.note(
                f"The model {path} or the image {image} is an alias. "
                "`import srtslurm.yaml` writes a cluster file that has it."
            )
        if not image:
            self._draft.note("The source names no image. Set deployment.engine.image.")
        return path.removeprefix("hf:"), image

    def _store(self) -> dict[str, Any]:
        about = self._backend.get("mooncake_kv_store")
        if about is None:
            return {}
        config = (about.get("store_config") or {}) if self._engine == "vllm" else None
        flags = [*_MASTER_FLAGS, *(about.get("master_extra_args") or ())]
        store = offloading.mooncake_store(flags, config, about.get("container"))
        store["engine"]["env"] = {**(about.get("env") or {}), **store["engine"]["env"]}
        return store

    def deployment(self) -> dict[str, Any]:
        config, draft, split = self._config, self._draft, "decode" in self._roles
        if self._per_node != HARDWARE[self._hardware].gpus_per_node:
            draft.note(f"The source's nodes have {self._per_node} GPUs. Set gpus_per_node in the cluster file.")
        draft.leftovers("", config, _READ.split())
        model, image = self._model_and_image()
        roles = {role if split else "workers": self._workers(role) for role in self._roles}
        flags = {flag for role in self._roles for flag in self._args(role)}
        engine = {
            "kind": self._engine,
            "image": image,
            "version": "1.0" if flags & {"attn-dp-size", "attention-data-parallel-size"} else None,
            "mounts": config.get("extra_mount"),
            "setup": self._configs.setup(config.get("setup_script")),
            "files": self._configs.files,
        }
        made = {
            "model": model,
            "hardware": self._hardware,
            "precision": section(config, "model").get("precision"),
            "engine": engine,
            **roles,
            "transfer": shared.transfer_of(self._args("prefill"), self._engine) if split else None,
            "router": front.router(config, self._engine, roles, draft),
        }
        return dict(merge.merge(made, self._store(), free=True))


def deployment_of(config: dict[str, Any], checkouts: Sequence[Path], draft: Draft) -> dict[str, Any]:
    """`checkouts` are the folders that may hold srt-slurm's `configs`."""
    return _Reader(config, checkouts, draft).deployment()
