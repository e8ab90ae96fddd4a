"""Import the deployment of an srt-slurm recipe, from the older `backend` format or from `schema: 2`."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from slurm_bench.contract.environment import GPU_VARIABLES
from slurm_bench.interop import offloading, translate
from slurm_bench.interop.draft import Draft, Unsupported
from slurm_bench.interop.srt import frontend
from slurm_bench.interop.srt.document import section
from slurm_bench.spec.parsing import merge, yamlio
from slurm_bench.stack.hardware import HARDWARE

_CONFIGS_PATH = re.compile(r"(?<![\w/.}])/configs/((?:\w[\w.+-]*/)*\w[\w.+-]*)")
_MAX_FILE_BYTES = 100_000
"""A larger file is not copied into the recipe."""


class ConfigFiles:
    """Collects in `files` the contents of the /configs files that a recipe refers to."""

    def __init__(self, checkouts: Sequence[Path], draft: Draft) -> None:
        self.files: dict[str, str] = {}
        self._folders = [checkout / "configs" for checkout in checkouts]
        self._draft = draft

    def _copy(self, name: str) -> bool:
        """Copy a file and the files that it refers to, and return whether it was copied.

        Only files inside a checkout's `configs` folder are read.
        """
        if name in self.files:
            return True
        for folder in self._folders:
            path = folder / name
            if path.is_file() and path.resolve().is_relative_to(folder.resolve()):
                if path.stat().st_size > _MAX_FILE_BYTES:
                    return False
                self.files[name] = ""  # Ends the recursion if files refer to each other.
                self.files[name] = self.rewrite_paths(yamlio.read_text(path))
                return True
        return False

    def rewrite_paths(self, value: Any) -> Any:
        """Return a setting in which each /configs path points to the recipe's copy of the file, if it has one."""
        if not isinstance(value, str) or "/configs/" not in value:
            return value
        return _CONFIGS_PATH.sub(lambda match: f"{{files}}/{match[1]}" if self._copy(match[1]) else match[0], value)

    def setup_lines(self, script: str | None) -> list[str]:
        """Copy a set-up script, and return the `setup` lines that run it."""
        if not script:
            return []
        for name in (script, f"patches/{script}"):
            if _CONFIGS_PATH.fullmatch(f"/configs/{name}") and self._copy(name):
                self._draft.note(
                    f"The set-up script {script} is in engine.files, and runs before each server. Read it first. "
                    "If it installs packages, set `container_root: true` in the cluster file."
                )
                return [f"bash '{{files}}/{name}'"]
        self._draft.note(f"The set-up script {script} was not found, and is NOT run. Name its checkout with --root.")
        return []


_ROLES = {"agg": "aggregated", "prefill": "prefill", "decode": "decode"}
"""srt-slurm's roles, each with the longer name that the `backend` section uses."""
_TOP_LEVEL_KEYS = """
    name schema model resources backend engine roles frontend dynamo benchmark environment slurm health_check
    setup_script extra_mount infra
"""
_BACKEND_KEYS = (
    *("type", "connector", "kv_events_config", "mooncake_kv_store"),
    *("publish_events_and_metrics", "numa_memory_bind"),
)
_CONNECTORS = {
    "nixl": {"kv_connector": "NixlConnector"},
    "lmcache": {"kv_connector": "LMCacheConnectorV1"},
    "kvbm": {"kv_connector": "DynamoConnector", "kv_connector_module_path": "kvbm.vllm_integration.connector"},
}
"""The `kv-transfer-config` that each of srt-slurm's connector names is short for."""
_MASTER_FLAGS = ("--eviction_high_watermark_ratio=0.9", "--default_kv_lease_ttl=10000", "--rpc_thread_num=16")


def _roles(config: dict[str, Any], backend: dict[str, Any], engine: str, draft: Draft) -> dict[str, dict[str, Any]]:
    """Return the settings of each role that has workers, in the form of `schema: 2`, from either format."""
    resources = section(config, "resources")
    per_role = [key for role in _ROLES for key in (f"{role}_nodes", f"{role}_workers", f"gpus_per_{role}")]
    draft.note_unread("resources.", resources, ("gpu_type", "gpus_per_node", *per_role))
    read = (*_BACKEND_KEYS, f"{engine}_config", *(f"{name}_environment" for name in _ROLES.values()))
    draft.note_unread("engine." if "engine" in config else "backend.", backend, read)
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
    used = {}
    for role, settings in roles.items():
        if settings["workers"] or (settings["workers"] is None and settings["nodes"]):
            used[role] = settings
        elif settings["args"]:
            draft.note(f"The role {role} has no workers, so its flags are not used: {', '.join(settings['args'])}.")
    if set(used) not in ({"agg"}, {"prefill", "decode"}, {"prefill"}):
        names = " and ".join(used) or "no role"
        raise Unsupported(f"it has workers for {names}, not for agg or for prefill and decode")
    return used


class DeploymentReader:
    """Builds the deployment of one recipe. `checkouts` are the folders that may hold srt-slurm's `configs`."""

    def __init__(self, config: dict[str, Any], checkouts: Sequence[Path], draft: Draft) -> None:
        self._config = config
        self._draft = draft
        self._backend = section(config, "engine" if "engine" in config else "backend")
        self._engine = translate.engine_kind(self._backend.get("type", "sglang"))
        self._router = translate.router_kind(frontend.frontend_name(config), draft)
        resources = section(config, "resources")
        self._hardware = translate.hardware_name(resources.get("gpu_type"))
        self._per_node = int(resources.get("gpus_per_node") or HARDWARE[self._hardware].gpus_per_node)
        self._configs = ConfigFiles(checkouts, draft)
        self._roles = _roles(config, self._backend, self._engine, draft)

    def _kv_events_args(self, role: str) -> dict[str, Any]:
        wanted = self._backend.get("kv_events_config")
        for_role = wanted.get(_ROLES[role]) if isinstance(wanted, dict) else wanted and role != "agg"
        if not for_role or self._router != "dynamo":
            return {}
        return {"kv-events-config": {"publisher": "zmq", **(for_role if isinstance(for_role, dict) else {})}}

    def _connector_args(self, role: str, given: object) -> dict[str, Any]:
        name = str(given or self._backend.get("connector", "nixl"))
        if self._engine != "vllm" or name.lower() in ("none", "null"):
            return {}
        if name.lower() == "nixl" and role == "agg":
            self._draft.note("The NIXL connector is left out: an aggregated worker transfers nothing.")
            return {}
        preset = _CONNECTORS.get(name.lower())
        return {"kv-transfer-config": {**preset, "kv_role": "kv_both"} if preset else name}

    def _args(self, role: str) -> dict[str, Any]:
        """Return a role's flags, together with the flags that srt-slurm would add."""
        args = translate.flags_from_yaml(self._roles[role]["args"])
        added = {**self._kv_events_args(role), **self._connector_args(role, args.pop("connector", None))}
        if self._backend.get("publish_events_and_metrics"):
            added["publish-events-and-metrics"] = True
        return {**added, **{name: self._configs.rewrite_paths(value) for name, value in args.items()}}

    def _env(self, role: str) -> dict[str, Any]:
        env = {**(self._config.get("environment") or {}), **(self._roles[role]["env"] or {})}
        for name in sorted(env.keys() & set(GPU_VARIABLES)):
            self._draft.note(f"{name}={env.pop(name)} is dropped: the planner gives each worker its GPUs.")
        return {name: self._configs.rewrite_paths(value) for name, value in env.items()}

    def _wrapper(self, role: str) -> str | None:
        binds = self._backend.get("numa_memory_bind")
        if binds is None:
            binds = self._hardware in ("gb200", "gb300")
        return "numactl -m 0,1" if binds and self._engine == "trtllm" and role != "agg" else None

    def _workers(self, role: str) -> dict[str, Any]:
        settings, draft = self._roles[role], self._draft
        draft.note_unread(f"roles.{role}.", settings, ("nodes", "workers", "gpus", "args", "env"))
        args, env, count = self._args(role), self._env(role), int(settings["workers"] or 1)
        workers = translate.layout_from_flags(args, self._engine, count, draft)
        reserved = settings["gpus"]
        if not reserved and isinstance(settings["nodes"], int):
            reserved = settings["nodes"] * self._per_node // count
        used = translate.count_gpus({"workers": workers}) // count
        if reserved and reserved != used:
            mismatch = f"the source reserves {reserved} GPUs a worker, and its flags use {used}"
            draft.note(f"{role}: {mismatch}. The flags are followed.")
        kept = translate.user_args(args, self._engine, self._router, workers, draft)
        if any(str(value).startswith("/") for value in (*env.values(), *kept.values())):
            draft.note("Some settings name paths inside the source's container. Mount them, or remove them.")
        return {**workers, "args": kept, "env": env, "wrapper": self._wrapper(role)}

    def _worker_nodes(self, roles: dict[str, Any]) -> int:
        """Return the number of nodes that the source gives its workers, or else the number that they fill."""
        given = [settings["nodes"] for settings in self._roles.values()]
        if all(isinstance(nodes, int) for nodes in given):
            return sum(given)
        return math.ceil(translate.count_gpus(roles) / self._per_node)

    def _model_and_image(self) -> tuple[str, Any]:
        model = section(self._config, "model")
        self._draft.note_unread("model.", model, ("path", "container", "precision"))
        served = (translate.flags_from_yaml(role["args"]).get("served-model-name") for role in self._roles.values())
        path, image = str(model.get("path") or next(filter(None, served), "")), model.get("container")
        if "/" not in path or (image and not re.search("[/:]", str(image))):
            self._draft.note(
                f"The model {path} or the image {image} is an alias. "
                "`import srtslurm.yaml` writes a cluster file that has it."
            )
        if not image:
            self._draft.note("The source names no image. Set deployment.engine.image.")
        return path.removeprefix("hf:"), image

    def _mooncake_store(self) -> dict[str, Any]:
        store_section = self._backend.get("mooncake_kv_store")
        if store_section is None:
            return {}
        config = (store_section.get("store_config") or {}) if self._engine == "vllm" else None
        flags = [*_MASTER_FLAGS, *(store_section.get("master_extra_args") or ())]
        store = offloading.mooncake_store(flags, config, store_section.get("container"))
        store["engine"]["env"] = {**(store_section.get("env") or {}), **store["engine"]["env"]}
        return store

    def read(self) -> dict[str, Any]:
        """Return the deployment as plain data."""
        config, draft, is_disaggregated = self._config, self._draft, "decode" in self._roles
        if self._per_node != HARDWARE[self._hardware].gpus_per_node:
            draft.note(f"The source's nodes have {self._per_node} GPUs. Set gpus_per_node in the cluster file.")
        draft.note_unread("", config, _TOP_LEVEL_KEYS.split())
        model, image = self._model_and_image()
        roles = {role if is_disaggregated else "workers": self._workers(role) for role in self._roles}
        flags = {flag for role in self._roles for flag in self._args(role)}
        engine = {
            "kind": self._engine,
            "image": image,
            "version": "1.0" if flags & {"attn-dp-size", "attention-data-parallel-size"} else None,
            "mounts": config.get("extra_mount"),
            "setup": self._configs.setup_lines(config.get("setup_script")),
            "files": self._configs.files,
        }
        transfer = translate.transfer_kind(self._args("prefill"), self._engine) if is_disaggregated else None
        deployment = {
            "model": model,
            "hardware": self._hardware,
            "precision": section(config, "model").get("precision"),
            "engine": engine,
            **roles,
            "transfer": transfer,
            "router": frontend.read_router(config, self._engine, roles, self._worker_nodes(roles), transfer, draft),
            "head_node": frontend.read_head_node(config, draft) or None,
        }
        return dict(merge.merge(deployment, self._mooncake_store(), free=True))
