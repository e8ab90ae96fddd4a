"""Attach to a running worker: open a shell or run a command on its node, in its container and environment."""

import json
import os
from collections.abc import Sequence

from slurm_bench.cluster.connection import connect
from slurm_bench.contract import events, login
from slurm_bench.errors import InputError, suggest
from slurm_bench.run.store.directory import JobEntry
from slurm_bench.run.tracking import access
from slurm_bench.run.tracking.tracker import Tracker

Worker = tuple[JobEntry, events.WorkerLaunched]


def _running_workers(tracker: Tracker) -> dict[str, Worker]:
    """Return the workers of the run's running jobs, keyed by `job/process`."""
    tracker.look_for_reruns()
    tracker.refresh(always_fetch=True)
    workers: dict[str, Worker] = {}
    for job in tracker.run.open_jobs():
        if job.name in tracker.job_states and tracker.job_states[job.name].state == "RUNNING":
            launched = events.every(events.WorkerLaunched, events.since_last_start(tracker.run.events(job.name)))
            workers |= {f"{job.name}/{worker.process}": (job, worker) for worker in launched}
    return workers


def _find_worker(tracker: Tracker, name: str) -> Worker:
    """Return the one running worker called `process` or `job/process`. A role's name means its first worker."""
    workers = _running_workers(tracker)
    if not workers:
        raise InputError(f"{tracker.run.name} has no worker that is running. `--hold-on-failure` keeps failed ones.")
    matching = [key for key in workers if {name, f"{name}-0"} & {key, key.partition("/")[2]}]
    if len(matching) > 1:
        raise InputError(f'Several jobs have a "{name}". Choose from: {", ".join(matching)}.')
    if not matching:
        names = workers if "/" in name else dict.fromkeys(key.partition("/")[2] for key in workers)
        raise InputError(f'No running worker is called "{name}". {suggest(name, names)}')
    return workers[matching[0]]


def run_beside_worker(tracker: Tracker, name: str, command: Sequence[str]) -> int:
    """Run a command beside the worker `name`, or a shell if the command is empty, and return its exit code."""
    job, worker = _find_worker(tracker, name)
    cluster, terminal = access.route_to(tracker.run, job.submission).cluster, os.isatty(0) and os.isatty(1)
    connection, step = connect(cluster), []
    if not cluster.is_local:
        step = connection.call(login.StepCommand(tracker.job_states[job.name].id or "", worker.node, terminal))
    # In hexadecimal, the command passes any login shell as it is.
    return connection.interact([*step, *worker.enter, json.dumps(list(command)).encode().hex()], terminal)
