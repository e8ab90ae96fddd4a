"""The runs that this user has submitted from this machine, so that a name finds one from any folder."""

from __future__ import annotations

import glob
import os
from collections.abc import Container
from dataclasses import replace
from pathlib import Path

from slurm_bench import markup
from slurm_bench.common import files
from slurm_bench.common.run_files import run_index
from slurm_bench.common.run_files.run_index import IndexEntry
from slurm_bench.contract.paths import MANIFEST
from slurm_bench.errors import InputError, suggest
from slurm_bench.run.store import folders
from slurm_bench.run.store.directory import RunDirectory
from slurm_bench.run.tracking import access
from slurm_bench.spec.cluster import ClusterSpec


def entries() -> list[IndexEntry]:
    """Newest first, without the runs that were moved or deleted."""
    found = sorted(
        filter(None, map(run_index.read, run_index.folder().glob("*.json"))), key=lambda entry: entry.created
    )
    by_path = {entry.path: entry for entry in found if os.path.exists(Path(entry.path, MANIFEST))}
    return sorted(by_path.values(), key=lambda entry: -entry.created)


def _workdirs() -> set[Path]:
    """On a login node, the default workdir and those of the account's cluster files."""
    if not access.has_slurm():
        return set()
    clusters = [ClusterSpec(), *access.own_clusters()]
    return {folders.workdir_here(cluster) for cluster in clusters}


def with_workdirs() -> list[IndexEntry]:
    """The entries, and then any other run in a workdir of this machine. A run with two folders here is listed once."""
    known = entries()
    listed = {entry.path for entry in known}
    others = [entry for workdir in _workdirs() for entry in _runs_in(workdir / "runs", listed)]
    uids = {entry.uid for entry in known}
    others = [entry for entry in others if entry.uid and entry.uid not in uids]
    return [*known, *sorted(others, key=lambda entry: -entry.created)]


def locate(run: str | Path) -> Path:
    """RUN is a directory, a run's name, or a benchmark's name for its newest run."""
    if not str(run).strip():  # As from a shell variable that is not set. A path would take it for this folder.
        raise InputError("The run's name is empty. Give a run directory, or a name that `slurm-bench list` shows.")
    path = Path(run).expanduser()
    for candidate in (path, Path("runs", path)):
        if os.path.exists(candidate / MANIFEST):
            return candidate
    known = with_workdirs()
    for key in ("name", "benchmark"):
        if match := next((entry for entry in known if getattr(entry, key) == str(run)), None):
            return Path(match.path)
    if any(os.path.isdir(folder) and not os.access(folder, os.X_OK) for folder in (path, *path.parents)):
        raise InputError(f"You may not read {run}. Ask its owner for access, or for a copy.")
    if os.path.isdir(path):
        return path
    hint = suggest(run, [entry.name for entry in known[:10]])
    raise InputError(f"{run}: no such run directory, and no run has that name. {hint}".strip())


def _runs_in(folder: Path, but: Container[str] = ()) -> list[IndexEntry]:
    """As entries. A manifest that is damaged names no benchmark."""
    found = []
    for file in sorted(glob.glob(os.path.join(glob.escape(str(folder)), "*", MANIFEST))):
        if (path := str(Path(file).parent.resolve())) not in but:
            found.append(replace(files.read(IndexEntry, Path(file)) or IndexEntry(), path=path))
    return found


def runs_of(name: str | Path) -> list[Path]:
    """Newest first. NAME is a benchmark's name, one of its runs, or a folder that holds the runs of one."""
    folder = Path(name).expanduser()
    if os.path.isdir(folder) and not (folder / MANIFEST).exists() and (found := _runs_in(folder)):
        benchmarks = sorted({entry.benchmark for entry in found if entry.benchmark})
        if len(benchmarks) > 1:
            raise InputError(
                f"{name} holds runs of {markup.some(benchmarks, 8)}. Name one of these, or one of its runs."
            )
    else:
        known = [*entries(), *_runs_in(Path("runs"))]
        benchmarks = sorted({entry.benchmark for entry in known if entry.benchmark})
        benchmark = str(name)
        if benchmark not in benchmarks:
            try:
                run = locate(name)
            except InputError:
                raise InputError(
                    f'No benchmark, run or folder is called "{name}". {suggest(name, benchmarks)}'
                ) from None
            benchmark = RunDirectory(run).manifest.benchmark
            known += _runs_in(run.resolve().parent)
        found = [entry for entry in known if entry.benchmark == benchmark]
    return list(dict.fromkeys(Path(entry.path) for entry in sorted(found, key=lambda entry: -entry.created)))
