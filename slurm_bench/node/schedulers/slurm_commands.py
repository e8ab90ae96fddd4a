"""Slurm's commands, as the login node runs them."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from slurm_bench.common import files, shell
from slurm_bench.contract import events
from slurm_bench.contract.environment import CACHE_VARIABLE, GPU_VARIABLES, KEY_VARIABLE, LOGIN_ENV_VARIABLE, Variables
from slurm_bench.contract.login import JobState, QueueEntry, Refusal, Verdict
from slurm_bench.contract.paths import JobPaths
from slurm_bench.contract.results import Submitted

_OURS = (CACHE_VARIABLE, KEY_VARIABLE, LOGIN_ENV_VARIABLE)
_KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS", *_OURS)
_OF_SLURM = ("SLURM_", "SLURMD_", "SBATCH_", "SRUN_", "SALLOC_", "SQUEUE_", "SACCT_", "SCANCEL_", "SINFO_")
_DROPPED = (*_OF_SLURM, "PMI_", "PMIX_", *GPU_VARIABLES)
_SITE_DEFAULTS = ("account", "partition", "qos", "reservation")
PATIENCE_S = 60
"""How long one of Slurm's commands may take."""
OVER = frozenset(
    {"BOOT_FAIL", "CANCELLED", "COMPLETED", "COMPLETING", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY"}
    | {"PREEMPTED", "REVOKED", "TIMEOUT"}
)
"""The states of a job that has ended, or that Slurm is ending."""
_FIELDS = ("JobID", "State", "Reason", "exit_code", "NodeList", "WorkDir")


def clean(env: Variables) -> Variables:
    """Without what an enclosing job, or the user's defaults, would slip into our commands and our job."""
    return {name: value for name, value in env.items() if name in _KEPT or not name.startswith(_DROPPED)}


def _run(argv: list[str], env: Variables, **options: Any) -> shell.Output:
    done = shell.run(argv, PATIENCE_S, env=env, **options)
    if done.code == 127 and "command not found" in done.err:
        raise Refusal(f"{argv[0]} is not on PATH. If the cluster is elsewhere, add `ssh:` to the cluster file.")
    return done


def sbatch(command: list[str], script_options: Collection[str], env: Variables, **options: Any) -> shell.Output:
    """SBATCH_* variables override a script, so the site's are kept only for options that the script does not set."""
    names = (f"SBATCH_{option.upper()}" for option in _SITE_DEFAULTS if option not in script_options)
    return _run(command, {**clean(env), **{name: env[name] for name in names if name in env}}, **options)


def try_script(script: str, script_options: Collection[str], env: Variables) -> Verdict:
    done = sbatch(["sbatch", "--test-only"], script_options, env, input=script)
    return Verdict(done.code == 0 or is_at_limit(done), complaint(done))


def complaint(done: shell.Output) -> str:
    lines = [
        re.sub(r"^\w+: (error: )?(Batch job submission failed: )?", "", line) for line in done.err.strip().splitlines()
    ]
    return "; ".join(dict.fromkeys(lines[-3:])) or done.complaint


def is_at_limit(done: shell.Output) -> bool:
    """Slurm's sentence about "job submit limit" comes with every policy. Only the reason's name tells which."""
    return bool(re.search(r"(Max|Grp)Submit", done.err))


def cluster_name(env: Variables) -> str | None:
    found = re.search(r"^ClusterName\s*= *(\S+)", shell.run(["scontrol", "show", "config"], env=clean(env)).out, re.M)
    return found[1] if found else None


def _owners(folders: Iterable[Path]) -> str:
    """This user, and those who own the runs of these job folders."""
    uids = {os.getuid()}
    for run in {folder.parent.parent for folder in folders}:
        with contextlib.suppress(OSError):
            uids.add(run.stat().st_uid)
    return ",".join(map(str, sorted(uids)))


def queue(folders: dict[str, Path], ids: list[str], env: Variables) -> dict[str, JobState]:
    """The jobs that Slurm still remembers, in one query. Of several in one folder, one that is alive counts."""
    return dict(sorted(rows(folders, ids, env), key=lambda row: row[1].state not in OVER))


def rows(folders: dict[str, Path], ids: list[str], env: Variables) -> list[tuple[str, JobState]]:
    """Each of Slurm's jobs in these folders, with the folder's key. A job is ours by its folder: ids are reused."""
    chosen = f"--jobs={','.join(ids)}" if len(ids) == len(folders) <= 1000 else f"--user={_owners(folders.values())}"
    columns = ",".join(f"{field}:|" for field in _FIELDS)
    done = _run(["squeue", "--noheader", "--all", "--states=all", chosen, f"--Format={columns}"], clean(env))
    if done.code and "Invalid job id" not in done.err:
        raise Refusal(f"squeue failed: {complaint(done)}", "passing")
    names = {os.path.realpath(folder): name for name, folder in folders.items()}
    found = []
    for row in (line.strip()[:-1].split("|", len(_FIELDS) - 1) for line in done.out.splitlines()):
        if len(row) == len(_FIELDS) and row[-1] in names:
            number, state, reason, exit_code, nodes, folder = row
            status = int(exit_code) if exit_code.isdigit() else 0
            job = JobState(state, number, reason, code=status >> 8, signal=status & 127, nodes=nodes)
            found.append((names[folder], job))
    return found


def history(ids: dict[str, str], env: Variables) -> dict[str, JobState]:
    """What accounting knows of jobs that have left the queue. Nothing, on the many sites that have none."""
    command = ["sacct", "--noheader", "--parsable2", "--allocations", "--format=JobID,State,ExitCode,NodeList"]
    done = shell.run([*command, f"--jobs={','.join(ids)}"], 30, env=clean(env))
    found = {}
    for row in (line.split("|") for line in done.out.splitlines()):
        if len(row) == 4 and row[0] in ids and (code := re.fullmatch(r"(\d+):(\d+)", row[2])):
            number, state, _, nodes = row
            found[ids[number]] = JobState(
                state.partition(" ")[0], number, code=int(code[1]), signal=int(code[2]), nodes=nodes, left_queue=True
            )
    return found


def went_down(node: str, since: float, env: Variables) -> bool:
    """Whether the node is down now, or has booted since."""
    about = shell.run(["scontrol", "--oneliner", "show", "node", node], env=clean(env)).out
    booted = re.search(r"BootTime=(\d+-\d+-\d+T\d+:\d+:\d+)", about)
    again = booted and time.mktime(time.strptime(booted[1], "%Y-%m-%dT%H:%M:%S")) > since
    return bool(again or re.search(r"State=\S*(?<!POWERED_)(DOWN|NOT_RESPONDING)", about))


def is_in_flight(job: JobPaths) -> bool:
    """Whether an sbatch for the job may be running. It may have outlived the command that started it."""
    try:
        if job.submitted.exists():
            return False
        with job.submitting.open("rb") as mark:
            fcntl.flock(mark, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


@contextlib.contextmanager
def _in_flight(job: JobPaths) -> Iterator[int]:
    """Lock the job's mark. sbatch inherits the descriptor, so the lock lasts for as long as either of us lives."""
    descriptor = os.open(job.submitting, os.O_RDWR | os.O_CREAT, 0o644)
    try:
        deadline = time.monotonic() + PATIENCE_S
        while not _try_lock(descriptor):
            if time.monotonic() > deadline:
                raise Refusal(f"An earlier sbatch for the job {job.name} has not returned.", "passing")
            time.sleep(0.05)
        yield descriptor
    finally:
        os.close(descriptor)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # On a file system without locks, the submitter's second look for a cancel must do.
        return not isinstance(error, BlockingIOError)
    return True


def submit_once(
    paths: JobPaths,
    job: QueueEntry,
    submission: int,
    extra: list[str],
    env: Variables,
    is_withdrawn: Callable[[], bool],
) -> str | None:
    """The job's id, or None if it was cancelled before Slurm got it.

    A mark is written before sbatch starts, so that an answer which was lost is looked up and not asked for again.
    """
    if known := files.read(Submitted, paths.submitted):
        return known.id
    was_tried = paths.submitting.exists()
    with _in_flight(paths) as lock:
        number = _look_up(paths, env) if was_tried else None
        if not number and is_withdrawn():
            paths.submitting.unlink()
            return None
        number = number or _submit(paths, job, extra, env, lock)
        files.write(paths.submitted, Submitted(number, submission, time.time()))
    if is_withdrawn():
        cancel([number], env)
    return number


def _look_up(paths: JobPaths, env: Variables) -> str | None:
    if started := events.last(events.Started, files.read_events(paths.events)):
        return started.job_id
    queued = queue({paths.name: paths.folder}, [], env).get(paths.name)
    return queued.id if queued else None


def _submit(paths: JobPaths, job: QueueEntry, extra: list[str], env: Variables, lock: int) -> str:
    named = job.record.sbatch_options
    program, *rest = job.command
    if "%" in (log := str(paths.slurm_log.resolve())):  # Slurm would fill in the folder's own %j too.
        extra = [f"--output={log.replace('%', '%%')}", *extra]
    done = sbatch([program, "--parsable", *extra, *rest], named, env, cwd=paths.folder, pass_fds=[lock])
    if done.code and job.exclude_instead is not None:
        fewer = f"--exclude={job.exclude_instead}"
        done = sbatch([program, "--parsable", fewer, *extra, *rest], named, env, cwd=paths.folder, pass_fds=[lock])
    ids = re.findall(r"^(?:Submitted batch job )?(\d+)(?:;\S+)?\s*$", done.out, re.MULTILINE)
    if ids and not done.code:
        return str(ids[-1])
    message = f"sbatch refused the job {paths.name}: {complaint(done)}"
    if done.code in (0, 124) or "timed out" in done.err:  # It may be in the queue all the same.
        raise Refusal(message, "passing")
    paths.submitting.unlink(missing_ok=True)
    if is_at_limit(done):
        raise Refusal(message, "limit")
    raise Refusal(message, "dependency" if "dependency" in done.err else "refused")


def cancel(ids: list[str], env: Variables) -> str | None:
    """Returns scancel's complaint, if it had one. Only the queue can tell whether the jobs were cancelled."""
    done = _run(["scancel", "--quiet", *ids], clean(env))
    return complaint(done) or f"it exited with code {done.code}" if done.code else None
