"""The login node's answer to each request of `contract/login.py`."""

from __future__ import annotations

import base64
import contextlib
import os
import platform
import pwd
import re
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from slurm_bench.common import files, shell
from slurm_bench.common.workdir import cannot_write, job_paths, resolve, unusable
from slurm_bench.contract import events, login
from slurm_bench.contract.environment import Variables
from slurm_bench.contract.paths import MANIFEST, JobPaths, is_fetched
from slurm_bench.contract.processes import Checkout
from slurm_bench.contract.results import Progress, Submitted
from slurm_bench.node.identity import checkouts
from slurm_bench.node.login import identifying, prefetch, storing, submitting, uploads
from slurm_bench.node.schedulers import allocation, cancel_marks, slurm_commands


def login_environment() -> Variables:
    """The variables of a login shell, whichever shell that is. Slurm is often on PATH only there."""
    env = dict(os.environ)
    packed = 'base64.b64encode(b"\\0".join(map(b"=".join, os.environb.items()))).decode()'
    dump = f"{sys.executable} -I -c 'import os, base64; print(); print(\"ENV\", {packed})'\n"
    for program in dict.fromkeys((env.get("SHELL") or pwd.getpwuid(os.getuid()).pw_shell, "/bin/bash")):
        # A dash before its name is the one way to ask for a login shell that every shell understands.
        out = shell.run(["-" + os.path.basename(program)], 20, executable=program, input=dump).out
        if found := re.search(r"^ENV (\S+)$", out, re.MULTILINE):
            env = dict(os.fsdecode(pair).partition("=")[::2] for pair in base64.b64decode(found[1]).split(b"\0"))
            if shutil.which("sbatch", path=env.get("PATH")):
                break
    return env


def query(request: login.Query, env: Variables) -> dict[str, login.JobState]:
    """One query of Slurm, however many jobs."""
    jobs = job_paths(request.jobs, env)
    # This is read before Slurm is asked, so that an sbatch which returns in between is not missed.
    withdrawn = {job.name for job in jobs if _will_never_be_submitted(job, request.earlier_cancels.get(job.name))}
    submitted = [(job, known) for job in jobs if (known := files.read(Submitted, job.submitted))]
    ids = {job.name: known.id for job, known in submitted}
    found = slurm_commands.queue({job.name: job.folder for job in jobs}, list(ids.values()), env)
    if steps := [(job, known) for job, known in submitted if known.queue]:
        found |= allocation.states(steps, env)
    if gone := {number: name for name, number in ids.items() if name not in found}:
        found |= slurm_commands.history(gone, env)
    for job in jobs:
        unknown = login.JobState("GONE" if job.name in ids else "UNSUBMITTED", ids.get(job.name))
        if job.name in withdrawn and job.name not in ids:
            unknown.state = "CANCELLED"
        seen = found.setdefault(job.name, unknown)
        seen.home_is_gone = not job.folder.parent.parent.exists()
        seen.is_stored = seen.state == "UNSUBMITTED" and job.script.exists()
        add_progress(seen, job)
        if seen.state == "GONE" and _lost_its_node(job, env):
            seen.state = "NODE_FAIL"
    return found


def _will_never_be_submitted(job: JobPaths, earlier_cancels: list[str] | None) -> bool:
    if earlier_cancels is None:
        return False
    return cancel_marks.is_withdrawn(job, earlier_cancels) and not slurm_commands.is_in_flight(job)


def _lost_its_node(job: JobPaths, env: Variables) -> bool:
    """Without accounting, only the node can tell why a job that Slurm has forgotten fell silent."""
    happened = events.since_last_start(files.read_events(job.events))
    met = events.last(events.Nodes, happened)
    if not met or any(isinstance(event, (events.Ended, events.Terminated)) for event in happened):
        return False
    return slurm_commands.went_down(met.nodes[0].name, met.time, env)


def add_progress(seen: login.JobState, job: JobPaths) -> None:
    with contextlib.suppress(OSError):
        seen.written = job.events.stat().st_size
        seen.progress = files.read(Progress, job.progress)


def step_command(request: login.StepCommand, env: Variables) -> list[str]:
    srun, *options = shell.step("slurm-bench-shell")
    options += [f"--jobid={request.job_id}", f"--nodelist={request.node}", "--quiet"]
    if request.terminal:
        options.append("--pty")
    dropped = [word for name in env.keys() - slurm_commands.clean(env).keys() for word in ("-u", name)]
    needed = [f"{name}={env[name]}" for name in ("SLURM_CONF", "SLURM_CONF_SERVER") if name in env]
    return ["env", *dropped, *needed, shutil.which(srun, path=env.get("PATH")) or srun, *options]


def read_checkouts(request: login.ReadCheckouts, env: Variables) -> dict[str, Checkout | None]:
    return {path: checkouts.read(os.path.expanduser(path), env) for path in request.paths}


def _walk(directory: str, prefix: str, is_run: bool = False) -> Iterator[login.ListedFile]:
    with contextlib.suppress(FileNotFoundError), os.scandir(directory) as entries:
        for entry in entries:
            name = prefix + entry.name
            if entry.name.startswith(".") or (is_run and not is_fetched(name)):
                continue
            if entry.is_dir(follow_symlinks=False):
                yield from _walk(entry.path, f"{name}/")
            elif entry.is_file(follow_symlinks=False):
                with contextlib.suppress(FileNotFoundError):
                    yield login.ListedFile(name, entry.stat().st_size, entry.stat().st_mtime_ns)


def list_files(request: login.ListFiles, env: Variables) -> login.Listing:
    home = str(resolve(request.folder, env))
    return login.Listing(home, list(_walk(home, "", os.path.exists(os.path.join(home, MANIFEST)))))


def read_part(request: login.ReadPart, env: Variables) -> str:
    with resolve(request.path, env).open("rb") as file:
        file.seek(request.start)
        return base64.b64encode(zlib.compress(file.read(request.size), 1)).decode()


def checksums(request: login.Checksums, env: Variables) -> dict[str, str]:
    home = resolve(request.folder, env)
    return {name: files.sha256(home / name) for name in request.names if (home / name).is_file()}


def _try_workdir(folder: Path) -> login.Workdir:
    if problem := unusable(folder):
        return login.Workdir(str(folder), problem)
    try:
        with tempfile.TemporaryFile(dir=files.make_folder(folder)) as file:
            file.write(os.urandom(65536))
            file.flush()
            os.fsync(file.fileno())
        return login.Workdir(str(folder), free_bytes=shutil.disk_usage(folder).free)
    except OSError as error:
        return login.Workdir(str(folder), cannot_write(folder, error))


def survey(request: login.Survey, env: Variables) -> login.LoginNode:
    workdir = _try_workdir(resolve(request.workdir, env))
    env = slurm_commands.clean(env)

    def ask(*argv: str) -> login.Said:
        done = shell.run(argv, 10, env=env)
        return login.Said(False, done.complaint) if done.code else login.Said(True, done.out.strip())

    srun = shell.run(["srun", "--help"], 10, env=env)
    return login.LoginNode(
        host=platform.node(),
        workdir=workdir,
        python=ask(os.path.expanduser(request.python), "-c", "import platform; print(platform.python_version())"),
        slurm=ask("sbatch", "--version"),
        sinfo=ask("sinfo", "--noheader", "--exact", "--format=%P|%D|%c|%m|%G|%l|%f"),
        accounts=ask("sacctmgr", "-nP", "show", "associations", f"user={env.get('USER', '')}", "format=account"),
        pyxis="--container-image" in srun.out + srun.err,
        programs={program: shutil.which(program, path=env.get("PATH")) for program in request.programs},
        paths={path: resolve(path, env).exists() for path in request.paths},
        sudo=ask("sudo", "-n", request.with_sudo, "--version") if request.with_sudo else None,
    )


Operations = dict[type, Callable[[Any, Variables], Any]]
OPERATIONS: Operations = {
    login.Store: storing.store,
    login.Upload: uploads.upload,
    login.Provide: prefetch.provide,
    login.FindLacks: prefetch.find_lacks,
    login.FetchHere: prefetch.fetch_here,
    login.Submit: submitting.submit,
    login.TryScripts: submitting.try_scripts,
    login.Query: query,
    login.Cancel: cancel_marks.cancel,
    login.ListRecords: storing.list_records,
    login.FindRun: storing.find_run,
    login.Remove: storing.remove,
    login.ReadCheckouts: read_checkouts,
    login.ResolveRevisions: identifying.resolve_revisions,
    login.ReadIdentities: identifying.read_identities,
    login.FindOwnImages: prefetch.find,
    login.ReadPart: read_part,
    login.StepCommand: step_command,
    login.DescribeAllocation: allocation.describe,
    login.ListFiles: list_files,
    login.Checksums: checksums,
    login.Survey: survey,
}
