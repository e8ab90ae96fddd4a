"""Where each job's time went."""

from __future__ import annotations

from typing import Any

from slurm_bench.node import files
from slurm_bench.runs.directory import RunDirectory
from slurm_bench.runs.outcome import last_run

_BEGINS = {
    "started": "idle_s",
    "nodes": "startup_s",
    "servers_starting": "startup_s",
    "ready": "idle_s",
    "point_started": "load_s",
    "point_ended": "idle_s",
    "accuracy_started": "load_s",
    "accuracy_ended": "idle_s",
    "fault": "idle_s",
}


def breakdown(run: RunDirectory, job: str) -> dict[str, Any]:
    """Seconds in the queue, then in start-up, under load (with warm-up and accuracy), and idle."""
    events = last_run(run.events(job))
    spent: dict[str, Any] = {
        "job": job,
        "gpus": run.jobs[job].gpus,
        **dict.fromkeys(("queue_s", "startup_s", "load_s", "idle_s")),
    }
    if not events:
        return spent
    submitted = (files.read_json(run.job_folder(job) / "submitted.json") or {}).get("time")
    spent |= {
        "queue_s": submitted and max(0.0, events[0]["time"] - submitted),
        "startup_s": 0.0,
        "load_s": 0.0,
        "idle_s": 0.0,
    }
    phase, since = "idle_s", events[0]["time"]
    for event in events:
        spent[phase] += event["time"] - since
        phase, since = _BEGINS.get(event["event"], phase), event["time"]
    return spent
