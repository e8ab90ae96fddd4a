"""Collect on the login node what `fit` works from: models' configurations, and what earlier jobs logged."""

from __future__ import annotations

import contextlib
import threading
import time
from pathlib import Path

from slurm_bench.common import files
from slurm_bench.common.workdir import resolve_cache
from slurm_bench.contract import placeholders
from slurm_bench.contract.environment import Variables
from slurm_bench.contract.memory.facts import Checkpoint, MemoryFacts, ModelSource, ReadMemoryFacts
from slurm_bench.contract.memory.logged import RECORDS_FOLDER, MemoryRecord

# The other imports are inside the functions, because every poll of the queue loads this module.


def read_facts(request: ReadMemoryFacts, env: Variables) -> MemoryFacts:
    """Read each model on a thread of its own, and leave behind any that a slow hub or disk holds up."""
    from slurm_bench.node.prefetch import checkpoints, hub

    cache = resolve_cache(request.workdir, env)
    found: dict[int, Checkpoint] = {}

    def read(position: int, source: ModelSource) -> None:
        if not source.repository:
            folder = placeholders.with_folders(source.folder or "", cache)
            found[position] = checkpoints.read_folder(Path(folder), folder)
            return
        name = source.repository.repository
        try:
            repository = hub.Repository(source.repository.in_cache(cache), {**env, **request.secrets})
            cached = checkpoints.read_cached(repository, name)
            if cached.config or repository.offline or not request.may_ask_hub:
                found[position] = cached
            if not cached.size and request.may_ask_hub and not repository.offline:
                on_hub = checkpoints.read_hub(repository, name)
                found[position] = cached if cached.config and not on_hub.config else on_hub
            found.setdefault(position, cached)
        except (OSError, ValueError, KeyError) as error:
            found.setdefault(position, Checkpoint(problem=f"The config.json of {name} cannot be read: {error}."))

    threads = [threading.Thread(target=read, args=model, daemon=True) for model in enumerate(request.models)]
    deadline = time.monotonic() + request.patience_s
    for thread in threads:
        thread.start()
    records = [_find_record(cache / RECORDS_FOLDER / layout, settings) for layout, settings in request.keys]
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    read_in_time = [found.get(at) or _too_slow(source, request.patience_s) for at, source in enumerate(request.models)]
    return MemoryFacts(read_in_time, records)


def _too_slow(source: ModelSource, patience_s: float) -> Checkpoint:
    name = source.repository.repository if source.repository else source.folder
    return Checkpoint(problem=f"The config.json of {name} could not be read within {patience_s:g} s.")


def _find_record(folder: Path, settings: str) -> MemoryRecord | None:
    """Return the layout's record with these settings, or else its latest record."""
    with contextlib.suppress(OSError, ValueError):
        same = files.read(MemoryRecord, folder / f"{settings}.json")
        return same or files.read(MemoryRecord, max(folder.glob("*.json"), key=lambda path: path.stat().st_mtime))
    return None
