"""Recognise a submission that was interrupted, so that the same command finishes it and no other does."""

from __future__ import annotations

import contextlib
import logging
from pathlib import Path

from slurm_bench.errors import InputError
from slurm_bench.run.store import index
from slurm_bench.run.store.directory import RunDirectory

log = logging.getLogger("slurm_bench")


def _is_interrupted(run: RunDirectory) -> bool:
    """Whether the run's first submission never got all its jobs into the queue, and is still wanted."""
    return run.has_unsent_jobs(run.submissions[0]) and not run.is_cancelled(run.submissions[0])


def find_interrupted(fingerprint: str, name: str, out: Path | None) -> RunDirectory | None:
    """The interrupted run that this very submission began. One that began with other settings is left alone."""
    if out:
        paths = [out]
    else:
        entries = [entry for entry in index.entries() if entry.benchmark == name]
        paths = [Path(entry.path) for entry in entries if entry.fingerprint == fingerprint or entry is entries[0]]
    runs = []
    for path in paths:
        with contextlib.suppress(InputError):
            runs.append(RunDirectory(path))
    runs = list(filter(_is_interrupted, runs))
    same = next((run for run in runs if run.manifest.fingerprint == fingerprint), None)
    if same or not runs:
        return same
    left = (
        f"{runs[0].path} holds an interrupted submission with other settings, and some of its jobs may be queued. "
        f"`slurm-bench wait` finishes it as it was, and `slurm-bench cancel` ends it."
    )
    if out:
        raise InputError(f"{left} For the new settings, choose another --out.")
    log.warning("%s", left)
    return None
