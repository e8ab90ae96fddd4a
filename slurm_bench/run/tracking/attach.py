"""Find a running worker, and get in beside it."""

from __future__ import annotations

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


def _running(tracker: Tracker) -> dict[str, Worker]:
    """By `job/process`."""
    tracker.look_for_reruns()
    tracker.refresh(always_fetch=True)
    found: dict[str, Worker] = {}
    for job in tracker.run.open_jobs():
        if job.name in tracker.seen and tracker.seen[job.name].state == "RUNNING":
            launched = events.every(events.WorkerLaunched, events.since_last_start(tracker.run.events(job.name)))
            found |= {f"{job.name}/{worker.process}": (job, worker) for worker in launched}
    return found


def _find(tracker: Tracker, name: str) -> Worker:
    """A role's name stands for its first worker."""
    workers = _running(tracker)
    if not workers:
        raise InputError(f"{tracker.run.name} has no worker that is running. `--hold-on-failure` keeps failed ones.")
    named = [whole for whole in workers if {name, f"{name}-0"} & {whole, whole.partition("/")[2]}]
    if len(named) > 1:
        raise InputError(f'Several jobs have a "{name}". Choose from: {", ".join(named)}.')
    if not named:
        names = workers if "/" in name else dict.fromkeys(whole.partition("/")[2] for whole in workers)
        raise InputError(f'No running worker is called "{name}". {suggest(name, names)}')
    return workers[named[0]]


def enter(tracker: Tracker, name: str, command: Sequence[str]) -> int:
    job, worker = _find(tracker, name)
    cluster, terminal = access.route_to(tracker.run, job.submission).cluster, os.isatty(0) and os.isatty(1)
    connection, step = connect(cluster), []
    if not cluster.is_local:
        step = connection.call(login.StepCommand(tracker.seen[job.name].id or "", worker.node, terminal))
    # In hexadecimal, the command passes any login shell as it is.
    return connection.interact([*step, *worker.enter, json.dumps(list(command)).encode().hex()], terminal)
