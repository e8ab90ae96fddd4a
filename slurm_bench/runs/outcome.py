"""Why a job ended, from whatever is left: its own last words, Slurm's state, or Slurm's line in its log."""

from __future__ import annotations

import re
from typing import Any

from slurm_bench.node import faults
from slurm_bench.node.faults import Fault

QUEUED = {
    "PENDING",
    "CONFIGURING",
    "REQUEUED",
    "REQUEUE_FED",
    "REQUEUE_HOLD",
    "RESV_DEL_HOLD",
    "SPECIAL_EXIT",
    "UNSUBMITTED",
}
_ENDINGS = {
    "TIMEOUT": ("time_limit", "The job reached Slurm's time limit."),
    "DEADLINE": ("time_limit", "The job could not run before its deadline."),
    "PREEMPTED": ("preempted", "The job was preempted."),
    "NODE_FAIL": ("node_failure", "A node of the job failed."),
    "BOOT_FAIL": ("node_failure", "A node of the job did not boot."),
    "OUT_OF_MEMORY": ("out_of_memory", "Slurm ended the job for using more host memory than it asked for."),
    "CANCELLED": ("cancelled", "The job was cancelled."),
    "REVOKED": ("cancelled", "The job was revoked."),
}
ENDED = {*_ENDINGS, "COMPLETED", "FAILED", "GONE"}
"""Every other state, COMPLETING and those yet to be invented too, means that the job may still hold its nodes."""
_LOGGED = {"TIME LIMIT": "TIMEOUT", "PREEMPTION": "PREEMPTED", "NODE FAILURE": "NODE_FAIL", "JOB REQUEUE": "PREEMPTED"}
_EXIT_DISK_FULL, _EXIT_SETUP = 28, 78


def last_run(events: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The events since the job last started, which a requeue makes it do again."""
    starts = [at for at, event in enumerate(events) if event["event"] == "started"]
    return events[starts[-1] :] if starts else events


def explain(
    job: str, seen: dict[str, Any], events: list[dict[str, Any]], log: str, stopped_by: str | None
) -> dict[str, Any]:
    """The error of the points that the job left without a result."""
    final = {event["event"]: event for event in last_run(events)}
    if final.get("ended", {}).get("error"):
        return dict(final["ended"]["error"])
    details: dict[str, Any] = {"log": f"jobs/{job}/slurm.log" if log else None}
    names = [node["name"] for node in final.get("nodes", {}).get("nodes", ())] or list(
        filter(None, [seen.get("nodes")])
    )
    alone = names[0] if len(names) == 1 and re.fullmatch(r"[\w.-]+", names[0]) else None
    state = seen["state"]
    if state not in _ENDINGS:
        if said := re.findall(r"\*\*\* JOB \d+ ON \S+ CANCELLED AT \S+(?: DUE TO ([A-Z ]*[A-Z]))?", log):
            state = _LOGGED.get(said[-1], "CANCELLED")
        elif "terminated" in final:
            state = "PREEMPTED" if final["terminated"].get("preempted") else "CANCELLED"
        elif state == "GONE" and not events and not log:
            return Fault(
                "cancelled", "The job left the queue without starting: it was cancelled, or could not be launched."
            ).to_dict()
    if state == "CANCELLED" and stopped_by:
        return Fault("cancelled", f"Cancelled by fail-fast, as {stopped_by} did not succeed.").to_dict()
    if state in _ENDINGS:
        kind, headline = _ENDINGS[state]
        if kind == "node_failure":
            # A supervisor that outlives another node says so. One that said nothing went down with its own.
            silent = names[0] if "nodes" in final and "terminated" not in final else alone
            details["node"] = node = next(reversed(re.findall(r"Node failure on ([\w.-]+)", log)), silent)
            headline = (
                f"The node {node} failed." if node else f"{headline} It ran on {', '.join(names) or 'unknown nodes'}."
            )
        hint = "Raise the cluster's memory_gb_per_gpu." if kind == "out_of_memory" else None
        return Fault(kind, headline, hint=hint, **details).to_dict()
    lines = [line for line in log.splitlines() if line.strip()]
    if seen.get("code") == _EXIT_DISK_FULL:
        return Fault("disk_full", "The disk of the workdir is full.", node=alone, **details).to_dict()
    if seen.get("code") == _EXIT_SETUP or "a setup line of the cluster file failed" in log:
        return Fault(
            "bad_argument",
            "The job's setup failed.",
            tail=lines[-3:],
            hint="Correct `setup` in the cluster file.",
            **details,
        ).to_dict()
    if not events:
        hint = "Check that the nodes share the workdir, and have Python 3.9 or newer (`python:` in the cluster file)."
        fault = faults.from_output("unknown", "The job ended before its supervisor started.", lines, **details)
        fault.details["hint"] = hint if fault.kind != "disk_full" else None
        return fault.to_dict()
    how = (
        f"was killed by signal {seen['signal']}"
        if seen.get("signal")
        else "vanished: it was killed, or its node failed"
    )
    return faults.from_output("unknown", f"The job's supervisor {how}.", lines[-5:], **details).to_dict()
