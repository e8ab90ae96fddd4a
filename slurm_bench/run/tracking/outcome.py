"""Why a job ended, from whatever is left: its own last words, Slurm's state, or Slurm's line in its log."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from slurm_bench.common.diagnosis import causes
from slurm_bench.common.faults import Fault
from slurm_bench.contract import events
from slurm_bench.contract.environment import EXIT_DISK_FAILED, EXIT_DISK_FULL, EXIT_SETUP, SETUP_MARK
from slurm_bench.contract.events import Event
from slurm_bench.contract.login import JobState
from slurm_bench.contract.paths import in_run
from slurm_bench.contract.results import Error, ErrorKind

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
_ENDINGS: dict[str, tuple[ErrorKind, str]] = {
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


@dataclass(frozen=True)
class Remains:
    """What a job has left."""

    job: str
    seen: JobState
    happened: list[Event]
    """Since it last started."""
    log: str
    stopped_by: str | None = None
    """The point that ended the sweep, under fail-fast."""

    @property
    def lines(self) -> list[str]:
        return [line for line in self.log.splitlines() if line.strip()]

    @property
    def nodes(self) -> list[str]:
        if met := events.last(events.Nodes, self.happened):
            return [node.name for node in met.nodes]
        return [self.seen.nodes] if self.seen.nodes else []

    @property
    def only_node(self) -> str | None:
        names = self.nodes
        return names[0] if len(names) == 1 and re.fullmatch(r"[\w.-]+", names[0]) else None


def explain(remains: Remains) -> Error:
    """The error of the points that the job left without a result."""
    ended = events.last(events.Ended, remains.happened)
    if ended and ended.error:
        return ended.error
    if remains.seen.remote_dir_is_gone:
        return Fault("moved", "The run's folder on the cluster was moved or deleted before the job ended.").to_error()
    state = _final_state(remains)
    if state == "CANCELLED" and remains.stopped_by:
        return Fault("cancelled", f"Cancelled by fail-fast, as {remains.stopped_by} did not succeed.").to_error()
    fault = _ended_by_slurm(state, remains) if state in _ENDINGS else _ended_by_itself(remains)
    return replace(fault, log=str(in_run(remains.job).slurm_log) if remains.log else None).to_error()


def deleted(job: str) -> Error:
    return Fault("moved", f"{in_run(job).folder} was deleted, so nothing tells how the job ended.").to_error()


def withdrawn() -> Error:
    return Fault("cancelled", "The job was cancelled before it was submitted.").to_error()


def _final_state(remains: Remains) -> str:
    """Slurm's own, or where it has forgotten the job, the one that the job's files show."""
    if remains.seen.state in _ENDINGS:
        return remains.seen.state
    if said := re.findall(r"\*\*\* JOB \d+ ON \S+ CANCELLED AT \S+(?: DUE TO ([A-Z ]*[A-Z]))?", remains.log):
        return _LOGGED.get(said[-1], "CANCELLED")
    if terminated := events.last(events.Terminated, remains.happened):
        return "PREEMPTED" if terminated.preempted else "CANCELLED"
    return remains.seen.state


def _ended_by_slurm(state: str, remains: Remains) -> Fault:
    kind, headline = _ENDINGS[state]
    if kind == "out_of_memory":
        return Fault(kind, headline, hint="Raise the cluster's memory_gb_per_gpu.")
    if kind != "node_failure":
        return Fault(kind, headline)
    if node := _failed_node(remains):
        return Fault(kind, f"The node {node} failed.", node=node)
    return Fault(kind, f"{headline} It ran on {', '.join(remains.nodes) or 'unknown nodes'}.")


def _failed_node(remains: Remains) -> str | None:
    if named := re.findall(r"Node failure on ([\w.-]+)", remains.log):
        return str(named[-1])
    # A supervisor that outlives another node says so. One that said nothing went down with its own.
    if events.last(events.Nodes, remains.happened) and not events.last(events.Terminated, remains.happened):
        return remains.nodes[0]
    return remains.only_node


def _ended_by_itself(remains: Remains) -> Fault:
    seen = remains.seen
    if seen.state == "GONE" and not remains.happened and not remains.log:
        return Fault(
            "cancelled", "The job left the queue without starting: it was cancelled, or could not be launched."
        )
    if seen.code == EXIT_DISK_FULL:
        return Fault("disk_full", "The disk of the workdir is full.", node=remains.only_node)
    if seen.code == EXIT_DISK_FAILED:
        return Fault("disk_failure", "The disk of the workdir failed, or did not answer.")
    if seen.code == EXIT_SETUP or SETUP_MARK in remains.log:
        hint = "Correct `setup` in the cluster file."
        return Fault("bad_argument", "The job's setup failed.", tail=remains.lines[-3:], hint=hint)
    if not remains.happened:
        fault = causes.from_output(Fault("unknown", "The job ended before its supervisor started."), remains.lines)
        hint = "Check that the nodes share the workdir, and have Python 3.9 or newer (`python:` in the cluster file)."
        return replace(fault, hint=None if fault.kind == "disk_full" else hint)
    how = f"was killed by signal {seen.signal}" if seen.signal else "vanished: it was killed, or its node failed"
    return causes.from_output(Fault("unknown", f"The job's supervisor {how}."), remains.lines[-5:])
