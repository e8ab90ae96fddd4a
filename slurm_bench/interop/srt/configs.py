"""The set-up scripts and other files that srt-slurm mounts at /configs. They go into the recipe."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from slurm_bench.interop.draft import Draft
from slurm_bench.spec.parsing import yamlio

_MENTION = re.compile(r"(?<![\w/.}])/configs/((?:\w[\w.+-]*/)*\w[\w.+-]*)")
_LARGEST_BYTES = 100_000


class Configs:
    def __init__(self, checkouts: Sequence[Path], draft: Draft) -> None:
        self.files: dict[str, str] = {}
        self._folders = [checkout / "configs" for checkout in checkouts]
        self._draft = draft

    def _take(self, name: str) -> bool:
        """With the files that it names in turn. Only those within a `configs` folder are read."""
        if name in self.files:
            return True
        for folder in self._folders:
            path = folder / name
            if path.is_file() and path.resolve().is_relative_to(folder.resolve()):
                if path.stat().st_size > _LARGEST_BYTES:
                    return False
                self.files[name] = ""
                self.files[name] = self.carried(yamlio.read_text(path))
                return True
        return False

    def carried(self, value: Any) -> Any:
        """A setting, with the recipe's own copy of each such file that it names."""
        if not isinstance(value, str) or "/configs/" not in value:
            return value
        return _MENTION.sub(lambda found: f"{{files}}/{found[1]}" if self._take(found[1]) else found[0], value)

    def setup(self, script: str | None) -> list[str]:
        if not script:
            return []
        for name in (script, f"patches/{script}"):
            if _MENTION.fullmatch(f"/configs/{name}") and self._take(name):
                self._draft.note(
                    f"The set-up script {script} is in engine.files, and runs before each server. Read it first. "
                    "If it installs packages, set `container_root: true` in the cluster file."
                )
                return [f"bash '{{files}}/{name}'"]
        self._draft.note(f"The set-up script {script} was not found, and is NOT run. Name its checkout with --root.")
        return []
