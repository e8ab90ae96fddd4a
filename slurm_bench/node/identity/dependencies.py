"""Read the identity of what a server loads. This runs on a job's nodes and, for `--reuse`, on the login node."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Mapping
from pathlib import Path

from slurm_bench.common import cache_usage, slurm
from slurm_bench.contract import placeholders
from slurm_bench.contract.identity import ABSENT, Dependencies, FingerprintedPath, HostProgram, HubModel
from slurm_bench.node.identity import fingerprints, programs
from slurm_bench.node.prefetch import tools

_CODE_MARKERS = (".git", "__init__.py", "pyproject.toml", "setup.py", "pyvenv.cfg", "*.so")
"""A folder that directly holds one of these is treated as code."""
_MODEL_MARKERS = ("config.json", "adapter_config.json", "tokenizer.json", "params.json")
_INPUT_SUFFIXES = (
    *(".py", ".sh", "/activate", ".env", ".patch", ".diff", ".whl", ".so"),
    *(".json", ".yaml", ".yml", ".toml", ".jinja", ".gguf", ".safetensors"),
)
_SYSTEM_PREFIXES = ("/etc/", "/proc/", "/sys/", "/dev/", "/bin/", "/sbin/", "/usr/bin/", "/usr/sbin/")
"""Paths below these folders belong to the node's operating system."""


def cluster_name(is_local: bool, env: Mapping[str, str]) -> str | None:
    """Return Slurm's name for the cluster, or the host name of the local cluster.

    The cluster file's `name` does not identify a cluster, because two files may have the same one.
    """
    return socket.gethostname() if is_local else env.get("SLURM_CLUSTER_NAME") or slurm.cluster_name(env)


class IdentityReader:
    def __init__(self, cache: Path, env: Mapping[str, str], asks_the_hub: bool) -> None:
        """`env` is the server's environment.

        With `asks_the_hub`, a model's identity is the commit that a new job would load. Without it, the identity is the
        commit that the cache holds.
        """
        self._cache = cache
        self._env = env
        self._asks_the_hub = asks_the_hub

    def read(self, wanted: Dependencies) -> dict[str, str | None]:
        """Return the identity of each dependency by its name. None means that the dependency could not be read."""
        parts: dict[str, str | None] = {}
        for location in wanted.locations:
            if not location.only_if_code or self._holds_code(self._expand_path(location.path)):
                parts[location.name] = self._identify_location(location)
        for named in wanted.named_paths:
            if _is_an_input(path := self._expand_path(named)) and not self._changes_every_run(path):
                parts[f"files.{named.replace(placeholders.HOME, '~')}"] = fingerprints.fingerprint_path(path)
        parts |= {model.name: self._identify_model(model) for model in wanted.models}
        if wanted.program:
            parts[wanted.program.name] = self._identify_program(wanted.program)
        return parts

    def _expand_path(self, text: str) -> Path:
        return Path(os.path.expanduser(placeholders.with_folders(text, self._cache)))

    def _holds_code(self, path: Path) -> bool:
        if not os.path.isdir(path):
            return os.path.isfile(path) and not str(path).startswith(_SYSTEM_PREFIXES)
        return not self._changes_every_run(path) and any(any(path.glob(marker)) for marker in _CODE_MARKERS)

    def _changes_every_run(self, path: Path) -> bool:
        """Return whether `path` encloses the workdir or the home folder, and so changes with every run."""
        return any(path == folder or path in folder.parents for folder in (self._cache, Path.home()))

    def _identify_location(self, location: FingerprintedPath) -> str | None:
        path = self._expand_path(location.path)
        if not os.path.exists(path):
            return None if location.required else ABSENT
        return (
            fingerprints.fingerprint_path(path) if os.path.isdir(path) or os.path.isfile(path) else "a device or socket"
        )

    def _identify_model(self, model: HubModel) -> str | None:
        from slurm_bench.node.prefetch import hub  # A job whose weights are in a folder need not import urllib.

        repository = hub.Repository(model.weights.in_cache(self._cache), self._env)
        if not model.required and not repository.is_cached:
            return ABSENT
        cache_usage.record_use(repository.folder, self._cache)
        return repository.commit_to_load() if self._asks_the_hub else repository.known_commit

    def _identify_program(self, program: HostProgram) -> str | None:
        command = [placeholders.with_folders(word, self._cache) for word in program.command]
        if program.tool:
            try:
                command[0] = tools.find(program.tool, str(self._cache), self._env).path
            except tools.ToolError:
                return None
        return programs.identify(command, program.packages, self._env)


def _is_an_input(path: Path) -> bool:
    """Return whether a path in a command is a script, a configuration or a model, and not a log or a cache."""
    if str(path).startswith(_SYSTEM_PREFIXES):
        return False
    with contextlib.suppress(OSError):
        if path.is_dir():
            return any((path / marker).exists() for marker in (*_MODEL_MARKERS, "pyproject.toml", "setup.py"))
        return path.is_file() and (str(path).endswith(_INPUT_SUFFIXES) or os.access(path, os.X_OK))
    return False
