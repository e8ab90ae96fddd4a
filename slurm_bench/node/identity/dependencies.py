"""Read the identity of what a server loads. This runs on a job's nodes and, for `--reuse`, on the login node."""

from __future__ import annotations

import contextlib
import os
import re
import socket
from collections.abc import Mapping
from pathlib import Path

from slurm_bench.common import shell
from slurm_bench.contract import placeholders
from slurm_bench.contract.identity import ABSENT, Dependencies, HubModel, Location, Program
from slurm_bench.node.identity import fingerprints, programs
from slurm_bench.node.prefetch import tools

_SIGNS_OF_CODE = (".git", "__init__.py", "pyproject.toml", "setup.py", "pyvenv.cfg", "*.so")
_SIGNS_OF_A_MODEL = ("config.json", "adapter_config.json", "tokenizer.json", "params.json")
_INPUT_ENDINGS = (
    *(".py", ".sh", "/activate", ".env", ".patch", ".diff", ".whl", ".so"),
    *(".json", ".yaml", ".yml", ".toml", ".jinja", ".gguf", ".safetensors"),
)
_OF_THE_NODE = ("/etc/", "/proc/", "/sys/", "/dev/", "/bin/", "/sbin/", "/usr/bin/", "/usr/sbin/")


def cluster_name(is_local: bool, env: Mapping[str, str]) -> str | None:
    """Slurm's name for the cluster, or the local cluster's host name. Two cluster files may have the same `name`."""
    if is_local:
        return socket.gethostname()
    if name := env.get("SLURM_CLUSTER_NAME"):
        return name
    found = re.search(r"^ClusterName\s*= *(\S+)", shell.run(["scontrol", "show", "config"], env=env).out, re.MULTILINE)
    return found[1] if found else None


class Reader:
    def __init__(self, cache: Path, env: Mapping[str, str], asks_the_hub: bool) -> None:
        """`env` is the server's environment. With `asks_the_hub`, a model's identity is the commit that a new job would
        load, and without it the commit that the cache holds.
        """
        self._cache = cache
        self._env = env
        self._asks_the_hub = asks_the_hub

    def read(self, wanted: Dependencies) -> dict[str, str | None]:
        parts: dict[str, str | None] = {}
        for location in wanted.locations:
            if not location.only_if_code or self._holds_code(self._path(location.path)):
                parts[location.name] = self._of_location(location)
        for named in wanted.named_paths:
            if _is_an_input(path := self._path(named)) and not self._holds_our_files(path):
                parts[f"files.{named.replace(placeholders.HOME, '~')}"] = fingerprints.of_path(path)
        parts |= {model.name: self._of_model(model) for model in wanted.models}
        if wanted.program:
            parts[wanted.program.name] = self._of_program(wanted.program)
        return parts

    def _path(self, text: str) -> Path:
        return Path(os.path.expanduser(placeholders.with_folders(text, self._cache)))

    def _holds_code(self, path: Path) -> bool:
        if not os.path.isdir(path):
            return os.path.isfile(path) and not str(path).startswith(_OF_THE_NODE)
        return not self._holds_our_files(path) and any(any(path.glob(sign)) for sign in _SIGNS_OF_CODE)

    def _holds_our_files(self, path: Path) -> bool:
        """True for a folder that encloses the workdir or the home folder, and so changes with every run."""
        return any(path == folder or path in folder.parents for folder in (self._cache, Path.home()))

    def _of_location(self, location: Location) -> str | None:
        path = self._path(location.path)
        if not os.path.exists(path):
            return None if location.required else ABSENT
        return fingerprints.of_path(path) if os.path.isdir(path) or os.path.isfile(path) else "a device or socket"

    def _of_model(self, model: HubModel) -> str | None:
        from slurm_bench.node.prefetch import hub  # A job whose weights are in a folder need not import urllib.

        repository = hub.Repository(model.weights.in_cache(self._cache), self._env)
        if not model.required and not repository.has_a_copy:
            return ABSENT
        return repository.commit_to_load() if self._asks_the_hub else repository.known_commit

    def _of_program(self, program: Program) -> str | None:
        command = [placeholders.with_folders(word, self._cache) for word in program.command]
        if program.tool:
            try:
                command[0] = tools.find(program.tool, str(self._cache), self._env).path
            except tools.ToolError:
                return None
        return programs.identify(command, program.packages, self._env)


def _is_an_input(path: Path) -> bool:
    """Whether a path that a command names is a script, a configuration or a model, and not a log or a cache."""
    if str(path).startswith(_OF_THE_NODE):
        return False
    with contextlib.suppress(OSError):
        if path.is_dir():
            return any((path / sign).exists() for sign in (*_SIGNS_OF_A_MODEL, "pyproject.toml", "setup.py"))
        return path.is_file() and (str(path).endswith(_INPUT_ENDINGS) or os.access(path, os.X_OK))
    return False
