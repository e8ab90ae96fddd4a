"""Where an account keeps the names of its runs. The login node lists the runs that reach it over SSH there too."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from slurm_bench.common import files


def folder(env: Mapping[str, str] = os.environ) -> Path:
    return Path(env.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "slurm-bench" / "runs"


def file_of(uid: str, env: Mapping[str, str] = os.environ) -> Path:
    return folder(env) / f"{uid}.json"


def remember(path: Path, manifest: Mapping[str, Any], env: Mapping[str, str] = os.environ) -> None:
    entry = {"path": str(path), **{key: manifest[key] for key in ("name", "benchmark", "created", "fingerprint")}}
    with contextlib.suppress(OSError):  # Without an index, a run is still found by its path.
        files.make_folder(folder(env))
        files.write_json(file_of(manifest["uid"], env), entry)


def forget(path: Path, uid: str, env: Mapping[str, str] = os.environ) -> None:
    """Drop the run's entry, unless the entry is for another copy of the run."""
    file = file_of(uid, env)
    if (files.read_json(file) or {}).get("path") == str(path):
        file.unlink(missing_ok=True)
