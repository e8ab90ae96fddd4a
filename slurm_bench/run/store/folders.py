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
    """Return the cluster's workdir as a path on this machine, with `~` and variables expanded."""
    return workdir.resolve(cluster.workdir, dict(os.environ)).resolve()


def remote_dir_for(cluster: ClusterSpec, path: Path, folder_name: str) -> str:
    """Return the folder on the cluster to which the jobs of the run directory `path` write.

    That is the run directory itself only if the nodes are known to see it, and otherwise `runs/FOLDER_NAME` in the
    workdir.
    """
    if cluster.is_local or (not cluster.ssh and path.is_relative_to(workdir_here(cluster))):
        return str(path)
    return f"{cluster.workdir.rstrip('/')}/runs/{folder_name}"


def new_folder(cluster: ClusterSpec, name: str, out: Path | None) -> Path:
    """Create and return a run directory: `out` if it is given, or else `runs/NAME-DATE-TIME`.

    `runs/` is in the workdir on a login node, and in the current folder anywhere else.
    """
    is_in_workdir = not out and not cluster.ssh and not cluster.is_local
    parent = (workdir_here(cluster) if is_in_workdir else Path.cwd()) / "runs"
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
        error_type, what = (ClusterError, "workdir") if is_in_workdir else (InputError, "run directory")
        raise error_type(f"Cannot write to the {what} ({out or parent}): {error.strerror}.") from None


def check_free(out: Path) -> None:
    """Raise `InputError` if a new run in `out` would overwrite something.

    Leftovers of a killed submission do not count.
    """
    if (out / MANIFEST).exists():
        raise InputError(f"{out} already holds a run. Choose another --out, or use `slurm-bench rerun {out}`.")
    if not out.exists():
        return
    if not out.is_dir():
        raise InputError(f"{out} is a file. Choose another --out.")
    paths, owned = RunPaths(out), ownership.Ownership(out)
    taken = [name for folder in ("jobs", "points", "code", "inputs") for name in owned.split(folder)[1]]
    reserved = [*paths.records(), *out.glob("locations/[0-9]*.json"), paths.stop(1), paths.remote_dir_mark]
    taken += [str(path.relative_to(out)) for path in reserved if path.exists()]
    taken += [name for name in ownership.FOLDERS if os.path.lexists(out / name) and not (out / name).is_dir()]
    if taken:
        raise InputError(f"{out} holds {taken[0]}, where a run would write its own files. Choose another --out.")
