"""Where each job's time went."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

from slurm_bench.contract import events
from slurm_bench.run.store.directory import RunDirectory

_BEGINS = {
    events.Started: "idle_s",
    events.Nodes: "startup_s",
    events.ServersStarting: "startup_s",
    events.Ready: "idle_s",
    events.PointStarted: "load_s",
    events.PointEnded: "idle_s",
    events.AccuracyStarted: "load_s",
    events.AccuracyEnded: "idle_s",
    events.Fault: "idle_s",
}


def breakdown(run: RunDirectory, job: str) -> dict[str, Any]:
    """Seconds in the queue, then in start-up, under load (with warm-up and accuracy), and idle."""
    happened = events.since_last_start(run.events(job))
    about = {"job": job, "gpus": run.jobs[job].record.gpus}
    if not happened:
        return about | dict.fromkeys(("queue_s", "startup_s", "load_s", "idle_s"))
    submitted = run.submitted(job)
    queue_s = max(0.0, happened[0].time - submitted.time) if submitted else None
    spent = dict.fromkeys(("startup_s", "load_s", "idle_s"), 0.0)
    phase = "idle_s"
    for event, following in pairwise(happened):
        phase = _BEGINS.get(type(event), phase)
        spent[phase] += following.time - event.time
    return {**about, "queue_s": queue_s, **spent}
