"""Run Slurm's commands on the login node, and parse their output."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import time
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from slurm_bench.common import files, locks, shell
from slurm_bench.contract import events
from slurm_bench.contract.environment import (
    CACHE_VARIABLE,
    CLUSTER_VARIABLE,
    GPU_VARIABLES,
    KEY_VARIABLE,
    LOGIN_ENV_VARIABLE,
    Variables,
)
from slurm_bench.contract.login import JobState, QueueEntry, Refusal, ScriptCheck, Submit
from slurm_bench.contract.paths import JobPaths
from slurm_bench.contract.results import Submitted
from slurm_bench.node.schedulers.base import is_withdrawn

_SLURM_BENCH_VARIABLES = (CACHE_VARIABLE, KEY_VARIABLE, LOGIN_ENV_VARIABLE)
CONTROLLER_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", CLUSTER_VARIABLE)
"""The variables that tell Slurm's commands which controller to ask."""
_KEPT = (*CONTROLLER_VARIABLES, "SLURM_JWT", *_SLURM_BENCH_VARIABLES)
"""The variables that are passed on even if they start with one of the `_DROPPED_PREFIXES`."""
_SLURM_PREFIXES = ("SLURM_", "SLURMD_", "SBATCH_", "SRUN_", "SALLOC_", "SQUEUE_", "SACCT_", "SCANCEL_", "SINFO_")
_DROPPED_PREFIXES = (*_SLURM_PREFIXES, "PMI_", "PMIX_", *GPU_VARIABLES)
_SITE_DEFAULTS = ("account", "partition", "qos", "reservation")
"""The sbatch options for which the site's SBATCH_* variables are honoured."""
TIMEOUT_S = 60
"""How long one of Slurm's commands may take."""
ENDED_STATES = frozenset(
    {"BOOT_FAIL", "CANCELLED", "COMPLETED", "COMPLETING", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY"}
    | {"PREEMPTED", "REVOKED", "TIMEOUT"}
)
"""The states of a job that has ended, or that Slurm is ending."""
_FIELDS = ("JobID", "State", "Reason", "exit_code", "NodeList", "TimeUsed", "RestartCnt", "StartTime", "WorkDir")


def clean_env(env: Variables) -> Variables:
    """Return `env` without the variables of an enclosing job, or the user's Slurm defaults.

    Those would otherwise affect Slurm's commands and the submitted job.
    """
    return {name: value for name, value in env.items() if name in _KEPT or not name.startswith(_DROPPED_PREFIXES)}


def check_one_cluster(env: Variables) -> None:
    """Raise `Refusal` if sbatch would be left to choose among several clusters."""
    if re.search(r",|^all$", clusters := env.get(CLUSTER_VARIABLE, ""), re.IGNORECASE):
        raise Refusal(f"{CLUSTER_VARIABLE} is {clusters}, and a run's jobs must be on one cluster. Name only one.")


def by_cluster(jobs: Iterable[JobPaths], env: Variables) -> list[tuple[Variables, list[JobPaths]]]:
    """Group jobs by the cluster to which they were submitted, each group with the variables that lead there.

    The shell that follows a job may name another cluster than the shell that submitted it, or none.
    """
    groups: dict[str, list[JobPaths]] = {}
    for job in jobs:
        recorded = files.read_json(job.submitting)
        groups.setdefault(recorded if isinstance(recorded, str) else env.get(CLUSTER_VARIABLE, ""), []).append(job)
    local = {name: value for name, value in env.items() if name != CLUSTER_VARIABLE}
    return [({**local, CLUSTER_VARIABLE: cluster} if cluster else local, group) for cluster, group in groups.items()]


def _run(argv: list[str], env: Variables, **options: Any) -> shell.Output:
    """Run one of Slurm's commands. Raise `Refusal` if it is not on PATH."""
    done = shell.run(argv, TIMEOUT_S, env=env, **options)
    if done.code == 127 and "command not found" in done.err:
        raise Refusal(f"{argv[0]} is not on PATH. If the cluster is elsewhere, add `ssh:` to the cluster file.")
    return done


def sbatch(command: list[str], script_options: Collection[str], env: Variables, **options: Any) -> shell.Output:
    """Run an sbatch command. `script_options` are the names of the options that the job script sets.

    SBATCH_* variables override a script, so the site's variables are kept only for the options that it does not set.
    """
    names = (f"SBATCH_{option.upper()}" for option in _SITE_DEFAULTS if option not in script_options)
    job_env = {**clean_env(env), **{name: env[name] for name in names if name in env}}
    # A job that inherited the variable would need the accounting database for each of its own calls to Slurm.
    if cluster := job_env.pop(CLUSTER_VARIABLE, None):
        command = [command[0], f"--clusters={cluster}", *command[1:]]
    return _run(command, job_env, **options)


def try_script(script: str, script_options: Collection[str], env: Variables) -> ScriptCheck:
    """Return whether `sbatch --test-only` accepts the script. A limit on submitted jobs does not count as a refusal."""
    done = sbatch(["sbatch", "--test-only"], script_options, env, input=script)
    return ScriptCheck(done.code == 0 or is_at_limit(done), error_message(done))


def error_message(done: shell.Output) -> str:
    """Return the last error lines of a Slurm command as one line, without their standard prefixes."""
    if "unrecognized option '--segment" in done.err:
        return "--segment needs Slurm 24.05 or newer. Remove `segment` from the cluster file."
    lines = [
        re.sub(r"^\w+: (error: )?(Batch job submission failed: )?", "", line) for line in done.err.strip().splitlines()
    ]
    return "; ".join(dict.fromkeys(lines[-3:])) or done.error_summary


def is_at_limit(done: shell.Output) -> bool:
    """Return whether sbatch failed because of a limit on submitted jobs.

    Slurm mentions a "job submit limit" for every policy violation, so only the name of the reason identifies this one.
    """
    return bool(re.search(r"(Max|Grp)Submit", done.err))


def _owners(folders: Iterable[Path]) -> str:
    """Return the value for squeue's `--user`: this user, and the owners of the runs that hold these job folders."""
    uids = {os.getuid()}
    for run in {folder.parent.parent for folder in folders}:
        with contextlib.suppress(OSError):
            uids.add(run.stat().st_uid)
    return ",".join(map(str, sorted(uids)))


def query_queue(folders: dict[str, Path], ids: list[str], env: Variables) -> dict[str, JobState]:
    """Return the state of each job that squeue still lists, by name. If a folder has several jobs, a live one wins."""
    return dict(sorted(list_jobs(folders, ids, env), key=lambda row: row[1].state not in ENDED_STATES))


def list_jobs(folders: dict[str, Path], ids: list[str], env: Variables) -> list[tuple[str, JobState]]:
    """Return the name and the state of every job in squeue whose working directory is one of `folders`.

    `folders` maps job names to folders. Jobs are matched by folder, because Slurm reuses ids. `ids` only narrows the
    query, if it has an id for every folder.
    """
    selection = f"--jobs={','.join(ids)}" if len(ids) == len(folders) <= 1000 else f"--user={_owners(folders.values())}"
    columns = ",".join(f"{field}:|" for field in _FIELDS)
    command = ["squeue", "--noheader", "--all", "--states=all", selection, f"--Format={columns}"]
    done = _run(command, {**clean_env(env), "SLURM_TIME_FORMAT": "%s"})  # Unix times need no time zone.
    if done.code and "Invalid job id" not in done.err:
        raise Refusal(f"squeue failed: {error_message(done)}", "passing")
    names = {os.path.realpath(folder): name for name, folder in folders.items()}
    jobs = []
    for row in (line.strip()[:-1].split("|", len(_FIELDS) - 1) for line in done.out.splitlines()):
        if len(row) == len(_FIELDS) and row[-1] in names:
            job_id, state, reason, exit_code, nodes, used, restarts, start, folder = row
            code, signal = _parse_exit_code(exit_code)
            job = JobState(state, job_id, reason, code=code, signal=signal, nodes=nodes, elapsed_s=_parse_elapsed(used))
            job.restarts = int(restarts) if restarts.isdigit() else None
            job.expected_start = int(start) if state == "PENDING" and start.isdigit() else None
            jobs.append((names[folder], job))
    return jobs


def _parse_elapsed(text: str) -> float | None:
    """Return the seconds in a time that Slurm wrote as [[DAYS-]HOURS:]MINUTES:SECONDS, or None for any other text."""
    if not (match := re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+)", text)):
        return None
    return sum(int(part or 0) * unit for part, unit in zip(match.groups(), (86400, 3600, 60, 1)))


def _parse_exit_code(text: str) -> tuple[int, int]:
    """Return a job's exit code and signal. Slurm writes CODE:SIGNAL, but squeue before 23.02 writes a wait status."""
    if match := re.fullmatch(r"(\d+):(\d+)", text):
        return int(match[1]), int(match[2])
    status = int(text) if text.isdigit() else 0
    return status >> 8, status & 127


def query_accounting(ids: dict[str, str], env: Variables) -> dict[str, JobState]:
    """Return sacct's state of jobs that have left the queue, by name. `ids` maps job ids to names.

    The result is empty on the many sites that have no accounting.
    """
    command = ["sacct", "--noheader", "--parsable2", "--allocations", "--format=JobID,State,ExitCode,NodeList,Elapsed"]
    if cluster := env.get(CLUSTER_VARIABLE):  # sacct is the one command that ignores the variable.
        command.append(f"--clusters={cluster}")
    done = shell.run([*command, f"--jobs={','.join(ids)}"], 30, env=clean_env(env))
    states = {}
    for row in (line.split("|") for line in done.out.splitlines()):
        if len(row) == 5 and row[0] in ids:
            job_id, state, code, nodes, elapsed = row
            state = state.partition(" ")[0]  # sacct writes "CANCELLED by UID".
            exit_code, signal = _parse_exit_code(code)
            states[ids[job_id]] = JobState(state, job_id, code=exit_code, signal=signal, nodes=nodes, left_queue=True)
            states[ids[job_id]].elapsed_s = _parse_elapsed(elapsed)
    return states


def went_down(node: str, since: float, env: Variables) -> bool:
    """Return whether the node is down now, or has booted after the Unix time `since`."""
    description = shell.run(["scontrol", "--oneliner", "show", "node", node], env=clean_env(env)).out
    booted = re.search(r"BootTime=(\d+-\d+-\d+T\d+:\d+:\d+)", description)
    has_rebooted = booted and time.mktime(time.strptime(booted[1], "%Y-%m-%dT%H:%M:%S")) > since
    return bool(has_rebooted or re.search(r"State=\S*(?<!POWERED_)(DOWN|NOT_RESPONDING)", description))


def is_in_flight(job: JobPaths) -> bool:
    """Return whether an sbatch for the job may be running. It may have outlived the command that started it."""
    with contextlib.suppress(OSError):
        return not job.submitted.exists() and locks.is_alive(job.submitting)
    return False


@contextlib.contextmanager
def _submission_lock(job: JobPaths) -> Iterator[int]:
    """Lock the job's `submitting` file, and yield its descriptor.

    sbatch inherits the descriptor, so the lock is held for as long as this process or sbatch lives. A file system
    without locks relies on the second check for a cancel in `submit_once`.
    """
    with open(os.open(job.submitting, os.O_RDWR | os.O_CREAT, 0o644), "rb") as mark:
        deadline = time.monotonic() + TIMEOUT_S
        while True:
            with contextlib.suppress(BlockingIOError):
                locks.flock(mark.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if time.monotonic() > deadline:
                raise Refusal(f"An earlier sbatch for the job {job.name} has not returned.", "passing")
            time.sleep(0.05)
        yield mark.fileno()


def submit_once(paths: JobPaths, job: QueueEntry, request: Submit, options: list[str], env: Variables) -> str | None:
    """Submit the job unless that was done before. Return its id, or None if it was cancelled before Slurm got it.

    The job's `submitting` file is created before sbatch starts. If sbatch's response was lost, the next call therefore
    looks the job up, and does not submit it twice.
    """
    if submitted := files.read(Submitted, paths.submitted):
        return submitted.id
    was_tried = paths.submitting.exists()
    with _submission_lock(paths) as lock:
        job_id = _recover_job_id(paths, env) if was_tried else None
        if not job_id and is_withdrawn(paths, request.earlier_cancels):
            paths.submitting.unlink()
            return None
        job_id = job_id or _submit(paths, job, options, env, lock)
        files.write(paths.submitted, Submitted(job_id, request.number, time.time()))
    if is_withdrawn(paths, request.earlier_cancels):
        cancel([job_id], env)
    return job_id


def _recover_job_id(paths: JobPaths, env: Variables) -> str | None:
    """Return the id of a job whose sbatch response was lost, from the job's events or from the queue."""
    if started := events.last(events.Started, files.read_events(paths.events)):
        return started.job_id
    ((its_env, _),) = by_cluster([paths], env)
    queued = query_queue({paths.name: paths.folder}, [], its_env).get(paths.name)
    return queued.id if queued else None


def _timed_out(done: shell.Output) -> bool:
    return done.code == 124 or "timed out" in done.err


def _submit(paths: JobPaths, job: QueueEntry, options: list[str], env: Variables, lock: int) -> str:
    """Run sbatch, which inherits the descriptor `lock`, and return the job's id. Raise `Refusal` if it gives none."""
    program, *rest = job.command
    os.ftruncate(lock, 0)
    os.pwrite(lock, files.json_bytes(env.get(CLUSTER_VARIABLE, "")), 0)
    if "%" in (log := str(paths.slurm_log.resolve())):  # Slurm would also expand a %j in the folder's path.
        options = [f"--output={log.replace('%', '%%')}", *options]
    run = partial(sbatch, script_options=job.record.sbatch_options, env=env, cwd=paths.folder, pass_fds=[lock])
    done = run([program, "--parsable", *options, *rest])
    if done.code and not _timed_out(done) and job.exclude_instead is not None:
        done = run([program, "--parsable", f"--exclude={job.exclude_instead}", *options, *rest])
    ids = re.findall(r"^(?:Submitted batch job )?(\d+)(?:;\S+)?\s*$", done.out, re.MULTILINE)
    if ids and not done.code:
        return str(ids[-1])
    message = f"sbatch refused the job {paths.name}: {error_message(done)}"
    if not done.code or _timed_out(done):  # The job may have been queued anyway.
        raise Refusal(message, "passing")
    paths.submitting.unlink(missing_ok=True)
    if is_at_limit(done):
        raise Refusal(message, "limit")
    raise Refusal(message, "dependency" if "dependency" in done.err else "refused")


def cancel(ids: list[str], env: Variables) -> str | None:
    """Run scancel, and return its error message if it fails. Only the queue shows whether the jobs were cancelled."""
    done = _run(["scancel", "--quiet", *ids], clean_env(env))
    return (error_message(done) or f"it exited with code {done.code}") if done.code else None
