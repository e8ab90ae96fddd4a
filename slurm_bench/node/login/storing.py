"""Store a run's files and data sets on the cluster, report what the run's folder holds, and remove the run."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import json
import os
import pwd
from pathlib import Path

from slurm_bench.common import cache_usage, files, locks, slurm
from slurm_bench.common.run_files import ledger, removal, run_index
from slurm_bench.common.workdir import cannot_write, resolve, resolve_cache
from slurm_bench.contract import login
from slurm_bench.contract.environment import Variables
from slurm_bench.contract.manifest import Manifest
from slurm_bench.contract.paths import MANIFEST, RunPaths
from slurm_bench.node.schedulers import slurm_commands


def store(request: login.StoreFiles, env: Variables) -> None:
    store_in(resolve(request.folder, env), request)


def store_in(remote_dir: Path, request: login.StoreFiles) -> None:
    """Write the files that `remote_dir` lacks.

    Raise `Refusal` if another copy of the run has used this submission's number.
    """
    if request.conflicts_with(remote_dir):
        raise login.Refusal(login.RERUN_RACE)
    for name, target in request.links.items():
        _link_upload(target, remote_dir / name)
    # Until the submission's record exists, job files may be left from an interrupted submission by another copy.
    is_new = request.record is not None and not (remote_dir / request.record).exists()
    if job_files := [remote_dir / name for name in request.contents if name.startswith("jobs/")]:
        ledger.add(files.make_folder(remote_dir), job_files)
    # The manifest and the record are written last, so that whoever finds them also finds their jobs.
    for name in sorted(request.contents, key=lambda name: name in (MANIFEST, request.record)):
        path = remote_dir / name
        data = base64.b64decode(request.contents[name])
        may_change = name.startswith("code/") or (is_new and name.startswith("jobs/"))
        if not path.exists() or (may_change and path.read_bytes() != data):
            files.make_folder(path.parent)
            files.write_bytes(path, data)


def _read_uid(folder: Path) -> str | None:
    """Return the uid of the run in `folder`, or None if there is no readable manifest."""
    manifest = files.read(Manifest, folder / MANIFEST)
    return manifest.uid if manifest else None


def _user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def record_location(run: RunPaths, number: int, env: Variables) -> login.SubmissionLocation:
    """Record and return where submission `number` is stored, for other accounts and machines that open the run."""
    remote_dir = run.root.resolve()
    files.write_bytes(run.remote_dir_mark, os.fsencode(remote_dir))
    if not (location := files.read(login.SubmissionLocation, run.location(number))):
        location = login.SubmissionLocation(
            str(remote_dir), slurm.cluster_name(slurm_commands.clean_env(env)), _user_name(os.getuid())
        )
        files.make_folder(run.location(number).parent)
        files.write(run.location(number), location)
    manifest = files.read(Manifest, remote_dir / MANIFEST)
    if manifest and not run_index.entry_path(manifest.uid, env).exists():
        run_index.remember(remote_dir, manifest, env)
    return location


def list_records(request: login.ListRecords, env: Variables) -> login.RecordListing:
    """Return the reruns, cancel marks and job folders that any copy of the run has written to the cluster."""
    run = RunPaths(resolve(request.folder, env))
    reruns = {}
    for path in run.records():
        with contextlib.suppress(FileNotFoundError, ValueError):  # The record was just rolled back, or is damaged.
            content = path.read_bytes()
            json.loads(content)
            reruns[str(path.relative_to(run.root))] = hashlib.sha256(content).hexdigest()
    return login.RecordListing(reruns, sorted(run.cancel_marks()), [path.name for path in run.jobs.glob("*")])


def find_run(request: login.FindRun, env: Variables) -> login.FoundRun:
    """Return the cluster's name, and this user's access to the run in the requested folder."""
    remote_dir, cluster = resolve(request.folder, env), slurm.cluster_name(slurm_commands.clean_env(env))
    try:
        (remote_dir / MANIFEST).open("rb").close()
    except PermissionError:
        return login.FoundRun(cluster, "unreadable")
    except OSError:
        return login.FoundRun(cluster, "missing")
    if _read_uid(remote_dir) != request.uid:
        return login.FoundRun(cluster, "missing")
    return login.FoundRun(cluster, "own" if remote_dir.stat().st_uid == os.getuid() else "readable")


def remove(request: login.Remove, env: Variables) -> list[str] | None:
    """Delete the run's files. Return the names of the files that were kept, or None if the run is not in the folder."""
    folder = resolve(request.folder, env).resolve()
    # A run that was cancelled before it reached the cluster has a folder there that holds only cancel marks.
    has_only_marks = folder.name.endswith(f"-{request.uid}") and folder.exists() and not (folder / MANIFEST).exists()
    if not has_only_marks and _read_uid(folder) != request.uid:
        return None
    kept = removal.remove_run(folder)
    run_index.forget(folder, request.uid, env)
    return kept


def upload(request: login.Upload, env: Variables) -> login.Uploaded:
    """Add one chunk of a data set to the cache, and return the file's path and how many of its bytes have arrived."""
    path = resolve_cache(request.workdir, env) / "inputs" / request.name
    try:
        with locks.locked(files.make_folder(path.parent) / ".lock"):
            cache_usage.record_use(path, path.parent)
            return login.Uploaded(str(path), path.stat().st_size if path.exists() else _append_chunk(request, path))
    except OSError as error:
        raise login.Refusal(cannot_write(path.parent, error)) from None


def _append_chunk(request: login.Upload, path: Path) -> int:
    """Append the chunk if it is the next one, and return the size so far.

    Once the file is complete it is moved to `path`. Raise `Refusal` if it does not match the SHA-256 in its name.
    """
    partial = path.with_name(f".{path.name}.partial")
    with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644), "ab") as file:
        if file.tell() == request.offset:
            file.write(base64.b64decode(request.data))
        size = file.tell()
    if size < request.size:
        return size
    if files.sha256(partial) != path.stem:
        partial.unlink()
        raise login.Refusal(f"The data set {path.name} does not match its hash on arrival. Submit it anew.")
    os.replace(partial, path)
    return size


def _link_upload(target: str, path: Path) -> None:
    """Link `path` to an uploaded file. A hard link is preferred, because it survives deletion of the cache."""
    files.make_folder(path.parent)
    try:
        os.link(target, path)
    except FileExistsError:
        pass
    except OSError:
        path.symlink_to(target)
