"""Find runs by name from any folder, through the index of the runs that this user has submitted from this machine."""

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
    """Return the indexed runs, newest first, without those that were moved or deleted."""
    indexed = filter(None, map(run_index.read, run_index.folder().glob("*.json")))
    oldest_first = sorted(indexed, key=lambda entry: entry.created)
    by_path = {entry.path: entry for entry in oldest_first if os.path.exists(Path(entry.path, MANIFEST))}
    return sorted(by_path.values(), key=lambda entry: -entry.created)


def _workdirs() -> set[Path]:
    """Return the default workdir and the workdirs of the account's cluster files, if this machine is a login node."""
    clusters = [ClusterSpec(), *access.own_clusters()] if access.has_slurm() else []
    return {folders.workdir_here(cluster) for cluster in clusters}


def all_entries() -> list[IndexEntry]:
    """Return the indexed runs, and then any other run in a workdir of this machine. No run is listed twice."""
    indexed = entries()
    paths, uids = {entry.path for entry in indexed}, {entry.uid for entry in indexed}
    in_workdirs = [entry for workdir in _workdirs() for entry in _runs_in(workdir / "runs", paths)]
    others = [entry for entry in in_workdirs if entry.uid and entry.uid not in uids]
    return [*indexed, *sorted(others, key=lambda entry: -entry.created)]


def locate(run: str | Path) -> Path:
    """Return the directory of a run, given as a directory, a run's name, or a benchmark's name for its newest run.

    Raises `InputError` if there is no such run, or if the user may not read it.
    """
    if not str(run).strip():  # An unset shell variable gives this, and `Path` would read it as the current folder.
        raise InputError("The run's name is empty. Give a run directory, or a name that `slurm-bench list` shows.")
    path = Path(run).expanduser()
    for candidate in (path, Path("runs", path)):
        if os.path.exists(candidate / MANIFEST):
            return candidate
    known = all_entries()
    for key in ("name", "benchmark"):
        if match := next((entry for entry in known if getattr(entry, key) == str(run)), None):
            return Path(match.path)
    if any(os.path.isdir(folder) and not os.access(folder, os.X_OK) for folder in (path, *path.parents)):
        raise InputError(f"You may not read {run}. Ask its owner for access, or for a copy.")
    if os.path.isdir(path):
        return path
    hint = suggest(run, [entry.name for entry in known[:10]])
    raise InputError(f"{run}: no such run directory, and no run has that name. {hint}".strip())


def _runs_in(folder: Path, excluded: Container[str] = ()) -> list[IndexEntry]:
    """Return an entry for each run directory in `folder`, except for the paths in `excluded`.

    The entry of a run with a damaged manifest has only its path.
    """
    runs = []
    for file in sorted(glob.glob(os.path.join(glob.escape(str(folder)), "*", MANIFEST))):
        if (path := str(Path(file).parent.resolve())) not in excluded:
            runs.append(replace(files.read(IndexEntry, Path(file)) or IndexEntry(), path=path))
    return runs


def find_benchmark_runs(name: str | Path) -> list[Path]:
    """Return the directories of a benchmark's runs, newest first.

    `name` is the benchmark's name, one of its runs, or a folder that holds the runs of one benchmark. Anything else
    raises `InputError`.
    """
    folder = Path(name).expanduser()
    if os.path.isdir(folder) and not (folder / MANIFEST).exists() and (runs := _runs_in(folder)):
        benchmarks = sorted({entry.benchmark for entry in runs if entry.benchmark})
        if len(benchmarks) > 1:
            listed = markup.join_first(benchmarks, 8)
            raise InputError(f"{name} holds runs of {listed}. Name one of these, or one of its runs.")
    else:
        known = [*entries(), *_runs_in(Path("runs"))]
        benchmarks = sorted({entry.benchmark for entry in known if entry.benchmark})
        benchmark = str(name)
        if benchmark not in benchmarks:
            try:
                run = locate(name)
            except InputError:
                hint = suggest(name, benchmarks)
                raise InputError(f'No benchmark, run or folder is called "{name}". {hint}') from None
            benchmark = RunDirectory(run).manifest.benchmark
            known += _runs_in(run.resolve().parent)
        runs = [entry for entry in known if entry.benchmark == benchmark]
    return list(dict.fromkeys(Path(entry.path) for entry in sorted(runs, key=lambda entry: -entry.created)))
