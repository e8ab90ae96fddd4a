"""Copy the set-up scripts and other files that srt-slurm mounts at /configs into the recipe's `engine.files`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from slurm_bench.interop.draft import Draft
from slurm_bench.spec.parsing import yamlio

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
