"""Assign each container a JIT cache: a home folder that keeps its compiled kernels from run to run."""

import itertools
from collections.abc import Mapping
from pathlib import Path

from slurm_bench.common import cache_usage, files, locks
from slurm_bench.contract.ids import digest_of
from slurm_bench.contract.processes import RECIPE_FILES, SETUP_SCRIPT, Checkout, Process


class JitCaches:
    """The JIT caches that this job has claimed. There are separate caches for each image and type of GPU.

    The compilers' locks do not hold across nodes, so a process has a cache to itself until its job ends. It takes the
    first cache of its role that is free.
    """

    def __init__(self, cache: Path, hardware: str) -> None:
        self._folder = cache / "homes"
        self._hardware = hardware
        self._claimed: dict[tuple[str, str], Path] = {}

    def claim(self, process: Process, image_id: str, checkouts: Mapping[str, Checkout]) -> Path:
        """Return the JIT cache of a process. A patched engine gets a separate cache for each state of its patch.

        What a patch installs or compiles must never reach the stock engine, or another state of the patch.
        """
        key = image_id
        if process.mounted or SETUP_SCRIPT in process.files:
            recipe_files = [text for name, text in process.files.items() if name.startswith(RECIPE_FILES)]
            key += str([process.files.get(SETUP_SCRIPT), *recipe_files, *map(checkouts.get, process.mounted)])
        if (key, process.name) not in self._claimed:
            self._claimed[key, process.name] = self._claim_free(process.role, key)
        return self._claimed[key, process.name]

    def _claim_free(self, role: str, key: str) -> Path:
        folder = files.make_folder(self._folder / f"{self._hardware}-{digest_of(key)[:16]}")
        cache_usage.record_use(folder, self._folder)
        candidates = (folder / f"{role}-{number}" for number in itertools.count())
        ours = set(self._claimed.values())
        return next(cache for cache in candidates if cache not in ours and _try_lock(cache))


def _try_lock(cache: Path) -> bool:
    return files.access(lambda: locks.claim(cache.with_suffix(".lock")))
