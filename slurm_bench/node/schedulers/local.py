"""The `local` cluster: the login node's operations, with a queue process in place of Slurm."""

from __future__ import annotations

import fcntl
import os
import subprocess
import sys
import time
from pathlib import Path

from slurm_bench.common import files, locks
from slurm_bench.common.workdir import job_paths
from slurm_bench.contract import login
from slurm_bench.contract.environment import Variables
from slurm_bench.contract.paths import JobPaths, RunPaths
from slurm_bench.contract.results import Submitted
from slurm_bench.node.login import operations, storing, submitting
from slurm_bench.shipped import PACKAGE


def submit(request: login.Submit, env: Variables) -> login.Queued:
    run = RunPaths(Path(request.store.folder))
    storing.store(request.store, env)
    known = {job.name: files.read(Submitted, run.job(job.name).submitted) for job in request.jobs}
    ids = {name: submitted.id for name, submitted in known.items() if submitted}
    withdrawn = submitting.withdrawn_jobs(request, run)
    new = [job for job in request.jobs if job.name not in ids and job.name not in withdrawn]
    queue = f".queue-{os.urandom(4).hex()}"
    # The queue process inherits this lock, and holds it for as long as it lives.
    with open(os.open(run.root / queue, os.O_RDWR | os.O_CREAT, 0o644), "w") as lock:
        locks.flock(lock.fileno(), fcntl.LOCK_EX)
        lock.write("\n".join(job.name for job in new))
        lock.flush()
        for job in new:
            ids[job.name] = f"local-{os.urandom(3).hex()}"
            files.write(run.job(job.name).submitted, Submitted(ids[job.name], job.submission, time.time(), queue))
        start = f"import sys; sys.path.append({str(PACKAGE.parent)!r})\n"
        start += "from slurm_bench.cluster.local_queue import main; main()"
        subprocess.run(
            [sys.executable, "-c", start, queue, str(request.max_parallel or 1)],
            cwd=run.root,
            pass_fds=[lock.fileno()],
            env=submitting.job_env(request, env),
            start_new_session=True,
            check=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
    return login.Queued(ids, withdrawn=withdrawn)


def _state(run: RunPaths, job: JobPaths, submitted: Submitted | None) -> str:
    cancelled = job.cancel.exists()
    in_queue = submitted and submitted.queue and locks.is_alive(run.root / submitted.queue) and not job.done.exists()
    if locks.is_alive(job.alive):
        return "RUNNING"
    if in_queue and not job.events.exists() and (job.slurm_log.exists() or not cancelled):
        return "PENDING"
    if cancelled:
        return "CANCELLED"
    return "GONE" if submitted else "UNSUBMITTED"


def query(request: login.Query, env: Variables) -> dict[str, login.JobState]:
    found = {}
    for name, home in request.jobs.items():
        run = RunPaths(Path(home))
        job = run.job(name)
        submitted = files.read(Submitted, job.submitted)
        number = submitted.id if submitted else None
        found[name] = login.JobState(_state(run, job, submitted), number, reason="local jobs take turns")
        operations.add_progress(found[name], job)
    return found


def cancel(request: login.Cancel, env: Variables) -> dict[str, login.JobState]:
    """The queue process and each supervisor look for the marks."""
    for job in job_paths(request.jobs, env):
        if job.name not in request.ended and job.folder.exists():
            job.cancel.touch(0o644)
    return {}


OPERATIONS: operations.Operations = {login.Submit: submit, login.Query: query, login.Cancel: cancel}
