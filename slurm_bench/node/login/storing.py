"""The run's folder on the cluster: store files in it, say what it holds, and remove it."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import json
import os
import pwd
from pathlib import Path

from slurm_bench.common import files
from slurm_bench.common.run_files import ledger, removal, run_index
from slurm_bench.common.workdir import resolve
from slurm_bench.contract import login
from slurm_bench.contract.environment import Variables
from slurm_bench.contract.manifest import Manifest
from slurm_bench.contract.paths import MANIFEST, RunPaths
from slurm_bench.node.login import uploads
from slurm_bench.node.schedulers import slurm_commands


def store(request: login.Store, env: Variables) -> None:
    store_in(resolve(request.folder, env), request)


def store_in(home: Path, request: login.Store) -> None:
    if request.conflicts_with(home):
        raise login.Refusal(login.RERUN_RACE)
    for name, target in request.links.items():
        uploads.link(target, home / name)
    # Until a record names them, job files may be those of another copy's submission that was cut short.
    is_new = request.record is not None and not (home / request.record).exists()
    if of_jobs := [home / name for name in request.contents if name.startswith("jobs/")]:
        ledger.add(files.make_folder(home), of_jobs)
    # The records go last, so that whoever finds one also finds its jobs.
    for name in sorted(request.contents, key=lambda name: name in (MANIFEST, request.record)):
        path = home / name
        data = base64.b64decode(request.contents[name])
        may_change = name.startswith("code/") or (is_new and name.startswith("jobs/"))
        if not path.exists() or (may_change and path.read_bytes() != data):
            files.make_folder(path.parent)
            files.write_bytes(path, data)


def _uid_in(folder: Path) -> str | None:
    manifest = files.read(Manifest, folder / MANIFEST)
    return manifest.uid if manifest else None


def _user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def settle_in(run: RunPaths, number: int, env: Variables) -> login.Location:
    """Write down where a submission is, for every other account and machine that opens the run."""
    home = run.root.resolve()
    files.write_bytes(run.remote_dir_mark, os.fsencode(home))
    if not (location := files.read(login.Location, run.location(number))):
        location = login.Location(str(home), slurm_commands.cluster_name(env), _user_name(os.getuid()))
        files.make_folder(run.location(number).parent)
        files.write(run.location(number), location)
    manifest = files.read(Manifest, home / MANIFEST)
    if manifest and not run_index.file_of(manifest.uid, env).exists():
        run_index.remember(home, manifest, env)
    return location


def list_records(request: login.ListRecords, env: Variables) -> login.Records:
    run = RunPaths(resolve(request.folder, env))
    reruns = {}
    for path in run.records():
        with contextlib.suppress(FileNotFoundError, ValueError):  # It was taken back just now, or is damaged.
            content = path.read_bytes()
            json.loads(content)
            reruns[str(path.relative_to(run.root))] = hashlib.sha256(content).hexdigest()
    return login.Records(reruns, sorted(run.cancel_marks()), [path.name for path in run.jobs.glob("*")])


def find_run(request: login.FindRun, env: Variables) -> login.FoundRun:
    home, cluster = resolve(request.folder, env), slurm_commands.cluster_name(env)
    try:
        (home / MANIFEST).open("rb").close()
    except PermissionError:
        return login.FoundRun(cluster, "unreadable")
    except OSError:
        return login.FoundRun(cluster, "missing")
    if _uid_in(home) != request.uid:
        return login.FoundRun(cluster, "missing")
    return login.FoundRun(cluster, "own" if home.stat().st_uid == os.getuid() else "readable")


def remove(request: login.Remove, env: Variables) -> list[str] | None:
    home = resolve(request.folder, env).resolve()
    # A run that was cancelled before it reached the cluster has a folder there with nothing but the cancel's marks.
    has_only_marks = home.name.endswith(f"-{request.uid}") and home.exists() and not (home / MANIFEST).exists()
    if not has_only_marks and _uid_in(home) != request.uid:
        return None
    kept = removal.remove_run(home)
    run_index.forget(home, request.uid, env)
    return kept
