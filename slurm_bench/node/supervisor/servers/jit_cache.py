"""The homes in which containers keep their compiled kernels from run to run."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from pathlib import Path

from slurm_bench.common import files, locks
from slurm_bench.contract.ids import digest_of
from slurm_bench.contract.processes import RECIPE_FILES, SETUP_SCRIPT, Checkout, Process


class JitCaches:
    """Each image has its own on each type of GPU. The compilers' own locks do not hold across nodes, so a process
    has a home to itself until its job ends, and takes the first of its role that is free.
    """

    def __init__(self, cache: Path, hardware: str) -> None:
        self._folder = cache / "homes"
        self._hardware = hardware
        self._taken: dict[tuple[str, str], Path] = {}

    def of(self, process: Process, image_id: str, checkouts: Mapping[str, Checkout]) -> Path:
        """What a patch installs or compiles there must never reach the stock engine, or another state of the patch."""
        if process.mounted or SETUP_SCRIPT in process.files:
            given = [text for name, text in process.files.items() if name.startswith(RECIPE_FILES)]
            image_id += str([process.files.get(SETUP_SCRIPT), *given, *map(checkouts.get, process.mounted)])
        if (image_id, process.name) not in self._taken:
            self._taken[image_id, process.name] = self._take(process.role, image_id)
        return self._taken[image_id, process.name]

    def _take(self, role: str, image_id: str) -> Path:
        folder = files.make_folder(self._folder / f"{self._hardware}-{digest_of(image_id)[:16]}")
        homes = (folder / f"{role}-{number}" for number in itertools.count())
        ours = set(self._taken.values())
        return next(home for home in homes if home not in ours and _claim(home))


def _claim(home: Path) -> bool:
    return files.access(lambda: locks.claim(home.with_suffix(".lock")))
