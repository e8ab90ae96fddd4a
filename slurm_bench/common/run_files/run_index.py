"""This module keeps an account's index of runs, through which a run is found by its name.

The login node keeps such an index too, of the runs that reach it over SSH.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from slurm_bench.common import files
from slurm_bench.contract.manifest import Manifest


@dataclass(frozen=True)
class IndexEntry:
    """The fields of a run's manifest by which the run is found. They are empty if the manifest is damaged."""

    path: str = ""
    name: str = ""
    benchmark: str = ""
    created: float = 0
    fingerprint: str = ""
    uid: str = ""


def folder(env: Mapping[str, str] = os.environ) -> Path:
    return Path(env.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "slurm-bench" / "runs"


def entry_path(uid: str, env: Mapping[str, str] = os.environ) -> Path:
    """Return the path of a run's index entry."""
    return folder(env) / f"{uid}.json"


def read(file: Path) -> IndexEntry | None:
    entry = files.read(IndexEntry, file)
    return entry and replace(entry, uid=file.stem)


def remember(path: Path, manifest: Manifest, env: Mapping[str, str] = os.environ) -> None:
    """Add the run at `path` to the index, or replace its entry."""
    entry = IndexEntry(str(path), manifest.name, manifest.benchmark, manifest.created, manifest.fingerprint)
    with contextlib.suppress(OSError):  # Without an index, a run is still found by its path.
        files.make_folder(folder(env))
        files.write(entry_path(manifest.uid, env), replace(entry, uid=manifest.uid))


def forget(path: Path, uid: str, env: Mapping[str, str] = os.environ) -> None:
    """Drop the run's entry, unless the entry is for another copy of the run."""
    if (entry := read(entry_path(uid, env))) and entry.path == str(path):
        entry_path(uid, env).unlink(missing_ok=True)
