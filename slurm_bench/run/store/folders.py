"""Choose the folders of a run: its directory here, and its folder on the cluster."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path

from slurm_bench.common import files, workdir
from slurm_bench.common.run_files import ownership
from slurm_bench.contract.ids import slug
from slurm_bench.contract.paths import MANIFEST, RunPaths
from slurm_bench.errors import ClusterError, InputError
from slurm_bench.spec.cluster import ClusterSpec


def workdir_here(cluster: ClusterSpec) -> Path:
    return workdir.resolve(cluster.workdir, dict(os.environ)).resolve()


def home_for(cluster: ClusterSpec, path: Path, folder_name: str) -> str:
    """The job writes straight into the run directory only where the nodes are known to see it."""
    if cluster.is_local or (not cluster.ssh and path.is_relative_to(workdir_here(cluster))):
        return str(path)
    return f"{cluster.workdir.rstrip('/')}/runs/{folder_name}"


def new_folder(cluster: ClusterSpec, name: str, out: Path | None) -> Path:
    shared = not out and not cluster.ssh and not cluster.is_local
    parent = (workdir_here(cluster) if shared else Path.cwd()) / "runs"
    stem = f"{slug(name)}-{time.strftime('%Y%m%d-%H%M%S')}"
    try:
        if out:
            return files.make_folder(out)
        files.make_folder(parent)
        for number in range(1, 10_000):
            with contextlib.suppress(FileExistsError):
                (path := parent / (stem if number == 1 else f"{stem}-{number}")).mkdir(0o755)
                break
        return path
    except OSError as error:
        kind, what = (ClusterError, "workdir") if shared else (InputError, "run directory")
        raise kind(f"Cannot write to the {what} ({out or parent}): {error.strerror}.") from None


def check_free(out: Path) -> None:
    """Refuse a folder in which a run would write over something. What a killed submission left there is no obstacle."""
    if (out / MANIFEST).exists():
        raise InputError(f"{out} already holds a run. Choose another --out, or use `slurm-bench rerun {out}`.")
    if not out.exists():
        return
    if not out.is_dir():
        raise InputError(f"{out} is a file. Choose another --out.")
    paths, known = RunPaths(out), ownership.Ownership(out)
    taken = [name for folder in ("jobs", "points", "code", "inputs") for name in known.split(folder)[1]]
    namesakes = [*paths.records(), *out.glob("locations/[0-9]*.json"), paths.stop(1), paths.remote_dir_mark]
    taken += [str(path.relative_to(out)) for path in namesakes if path.exists()]
    taken += [name for name in ownership.FOLDERS if os.path.lexists(out / name) and not (out / name).is_dir()]
    if taken:
        raise InputError(f"{out} holds {taken[0]}, where a run would write its own files. Choose another --out.")
