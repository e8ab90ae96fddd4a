"""Explain why a job ended, from the supervisor's last events, Slurm's state, or the lines in slurm.log."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from slurm_bench.common.diagnosis import causes
from slurm_bench.common.faults import Fault
from slurm_bench.contract import events
from slurm_bench.contract.environment import EXIT_DISK_FAILED, EXIT_DISK_FULL, EXIT_SETUP, SETUP_MARK
from slurm_bench.contract.events import Event
from slurm_bench.contract.login import JobState
from slurm_bench.contract.paths import relative_job_paths
from slurm_bench.contract.results import Error, ErrorKind

QUEUED = {
    "PENDING",
    "CONFIGURING",
    "EXPEDITING",
    "REQUEUED",
    "REQUEUE_FED",
    "REQUEUE_HOLD",
    "RESV_DEL_HOLD",
    "SPECIAL_EXIT",
    "UNSUBMITTED",
}
"""The states of a job that has not started. All but UNSUBMITTED are Slurm's."""
_ENDED_BY_SLURM: dict[str, tuple[ErrorKind, str]] = {
    "TIMEOUT": ("time_limit", "The job reached Slurm's time limit."),
    "DEADLINE": ("time_limit", "The job could not run before its deadline."),
    "PREEMPTED": ("preempted", "The job was preempted."),
    "NODE_FAIL": ("node_failure", "A node of the job failed."),
    "BOOT_FAIL": ("node_failure", "A node of the job did not boot."),
    "OUT_OF_MEMORY": ("out_of_memory", "Slurm ended the job for using more host memory than it asked for."),
    "CANCELLED": ("cancelled", "The job was cancelled."),
    "REVOKED": ("cancelled", "The job was revoked."),
}
"""The states in which Slurm ended a job, each with its error kind and message."""
ENDED = {*_ENDED_BY_SLURM, "COMPLETED", "FAILED", "GONE"}
"""The final states. In any other, including COMPLETING and states of future Slurms, a job may still hold its nodes."""
_LOGGED = {"TIME LIMIT": "TIMEOUT", "PREEMPTION": "PREEMPTED", "NODE FAILURE": "NODE_FAIL", "JOB REQUEUE": "PREEMPTED"}
"""The state for each reason in Slurm's log line `JOB ... CANCELLED AT ... DUE TO reason`."""


@dataclass(frozen=True)
class JobEvidence:
    """The evidence that an ended job has left behind."""

    job: str
    job_state: JobState
    job_events: list[Event]
    """The supervisor's events since the job last started."""
    log: str
    """The end of the job's slurm.log."""
    stopped_by: str | None = None
    """The id of the point whose failure ended the sweep, under fail-fast."""

    @property
    def lines(self) -> list[str]:
        return [line for line in self.log.splitlines() if line.strip()]

    @property
    def nodes(self) -> list[str]:
        """The job's nodes as the supervisor listed them, or else Slurm's node list as one entry."""
        if event := events.last(events.Nodes, self.job_events):
            return [node.name for node in event.nodes]
        return [self.job_state.nodes] if self.job_state.nodes else []

    @property
    def only_node(self) -> str | None:
        """The name of the job's node, if the job had exactly one."""
        names = self.nodes
        return names[0] if len(names) == 1 and re.fullmatch(r"[\w.-]+", names[0]) else None


def explain(remains: JobEvidence) -> Error:
    """Return the error for the points that the job left without a result."""
    ended = events.last(events.Ended, remains.job_events)
    if ended and ended.error:
        return ended.error
    if remains.job_state.remote_dir_is_gone:
        return Fault("moved", "The run's folder on the cluster was moved or deleted before the job ended.").to_error()
    state = _final_state(remains)
    if state == "CANCELLED" and remains.stopped_by:
        return Fault("cancelled", f"Cancelled by fail-fast, as {remains.stopped_by} did not succeed.").to_error()
    fault = _ended_by_slurm(state, remains) if state in _ENDED_BY_SLURM else _ended_by_itself(remains)
    return replace(fault, log=str(relative_job_paths(remains.job).slurm_log) if remains.log else None).to_error()


def deleted(job: str) -> Error:
    """Return the error of a job whose folder was deleted."""
    return Fault(
        "moved", f"{relative_job_paths(job).folder} was deleted, so nothing tells how the job ended."
    ).to_error()


def withdrawn() -> Error:
    """Return the error of a job that was cancelled before it was submitted."""
    return Fault("cancelled", "The job was cancelled before it was submitted.").to_error()


def _final_state(remains: JobEvidence) -> str:
    """Return Slurm's final state of the job or, if Slurm has forgotten the job, the state that the job's files show."""
    if remains.job_state.state in _ENDED_BY_SLURM:
        return remains.job_state.state
    if reasons := re.findall(r"\*\*\* JOB \d+ ON \S+ CANCELLED AT \S+(?: DUE TO ([A-Z ]*[A-Z]))?", remains.log):
        return _LOGGED.get(reasons[-1], "CANCELLED")
    if terminated := events.last(events.Terminated, remains.job_events):
        return "PREEMPTED" if terminated.preempted else "CANCELLED"
    return remains.job_state.state


def _ended_by_slurm(state: str, remains: JobEvidence) -> Fault:
    kind, headline = _ENDED_BY_SLURM[state]
    if kind == "out_of_memory":
        return Fault(kind, headline, hint="Raise the cluster's memory_gb_per_gpu.")
    if kind != "node_failure":
        return Fault(kind, headline)
    if node := _failed_node(remains):
        return Fault(kind, f"The node {node} failed.", node=node)
    return Fault(kind, f"{headline} It ran on {', '.join(remains.nodes) or 'unknown nodes'}.")


def _failed_node(remains: JobEvidence) -> str | None:
    if named := re.findall(r"Node failure on ([\w.-]+)", remains.log):
        return str(named[-1])
    # A supervisor logs its termination if another node fails. If it logged none, the node that it ran on failed.
    if events.last(events.Nodes, remains.job_events) and not events.last(events.Terminated, remains.job_events):
        return remains.nodes[0]
    return remains.only_node


def _ended_by_itself(remains: JobEvidence) -> Fault:
    """Return the fault of a job that Slurm did not end, and whose supervisor reported no error."""
    job = remains.job_state
    if job.state == "GONE" and not remains.job_events and not remains.log:
        message = "The job left the queue without starting: it was cancelled, or could not be launched."
        return Fault("cancelled", message)
    if job.code == EXIT_DISK_FULL:
        return Fault("disk_full", "The disk of the workdir is full.", node=remains.only_node)
    if job.code == EXIT_DISK_FAILED:
        return Fault("disk_failure", "The disk of the workdir failed, or did not answer.")
    if job.code == EXIT_SETUP or SETUP_MARK in remains.log:
        hint = "Correct `setup` in the cluster file."
        return Fault("bad_argument", "The job's setup failed.", tail=remains.lines[-3:], hint=hint)
    if not remains.job_events:
        fault = causes.explain_from_output(
            Fault("unknown", "The job ended before its supervisor started."), remains.lines
        )
        hint = "Check that the nodes share the workdir, and have Python 3.9 or newer (`python:` in the cluster file)."
        return replace(fault, hint=None if fault.kind == "disk_full" else hint)
    how = f"was killed by signal {job.signal}" if job.signal else "vanished: it was killed, or its node failed"
    return causes.explain_from_output(Fault("unknown", f"The job's supervisor {how}."), remains.lines[-5:])
