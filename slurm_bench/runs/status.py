"""A run at one moment."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from slurm_bench import markup
from slurm_bench.node import files
from slurm_bench.runs import outcome
from slurm_bench.runs.attempts import Attempt, current
from slurm_bench.runs.directory import RunDirectory


@dataclass(frozen=True)
class JobStatus:
    name: str
    id: str | None
    state: str
    slurm_state: str | None
    detail: str
    """Why it waits, what it is doing, or its last fault."""


@dataclass(frozen=True)
class PointStatus:
    id: str
    variant: str | None
    concurrency: int
    state: str
    attempts: int
    error: dict[str, Any] | None
    job: str | None
    parent: str | None
    reused: bool


@dataclass(frozen=True, repr=False)
class Status:
    """The state of a run, its jobs and its points.

    Example:
        [point.error for point in run.status().points if point.state == "failed"]
    """

    run: str
    name: str
    state: str
    simulated: bool
    jobs: list[JobStatus]
    points: list[PointStatus]

    @property
    def done(self) -> bool:
        """Whether every job has ended."""
        return self.state not in ("pending", "running")

    def to_dict(self) -> dict[str, Any]:
        """What `slurm-bench status --json` prints."""
        return {
            **vars(self),
            "jobs": [asdict(job) for job in self.jobs],
            "points": [dict(vars(p)) for p in self.points],
        }

    def __repr__(self) -> str:
        counts = ", ".join(f"{n:,} {state}" for state, n in Counter(point.state for point in self.points).items())
        return f"{self.name}: {self.state}" + (f" ({counts})" if counts else "")

    def _repr_html_(self) -> str:
        jobs = [(job.name, job.id or "", job.state, job.detail) for job in self.jobs[:50]]
        shown = (
            sorted(self.points, key=lambda point: point.state == "succeeded")[:200]
            if len(self.points) > 200
            else self.points
        )
        points = [(p.id, p.concurrency, p.state, p.attempts, p.error["message"] if p.error else "") for p in shown]
        return markup.html_card(
            repr(self),
            markup.html_table(("job", "id", "state", ""), jobs),
            markup.html_table(("point", "concurrency", "state", "attempts", "error"), points),
            simulated=self.simulated,
        )


def _job(run: RunDirectory, name: str, seen: Mapping[str, Any]) -> JobStatus:
    if end := run.end(name):
        return JobStatus(
            name,
            end.get("id"),
            end["state"],
            end.get("slurm_state"),
            end["error"]["message"] if end.get("error") else "",
        )
    number = seen.get("id") or (files.read_json(run.job_folder(name) / "submitted.json") or {}).get("id")
    state, progress = seen.get("state"), seen.get("progress") or {}
    if state == "UNSUBMITTED":
        return JobStatus(name, None, "pending", None, "not submitted yet; `wait` submits it")
    if state is None or state in outcome.QUEUED:
        reason = seen.get("reason") if seen.get("reason") != "None" else None
        return JobStatus(name, number, "pending", state, f"queued: {reason}" if reason else "queued" if state else "")
    done = (
        ""
        if "done" not in progress
        else f" {progress['done']}" + (f"/{progress['total']}" if progress.get("total") else "")
    )
    doing = " ".join(filter(None, (progress.get("phase", "starting"), progress.get("point")))) + done
    return JobStatus(name, number, "running", state, doing if state == "RUNNING" else state.lower())


def build(run: RunDirectory, attempts: Mapping[str, list[Attempt]], seen: Mapping[str, dict[str, Any]]) -> Status:
    jobs = [_job(run, name, seen.get(name, {})) for name in run.jobs]
    points = []
    for point, made in attempts.items():
        now, about = current(made), run.points[point]
        concurrency = about["load"].get("concurrency", [1])[0]
        job = now.job.name if now.job else None
        points.append(
            PointStatus(
                point, about["variant"], concurrency, now.state, len(made), now.error, job, about["parent"], not job
            )
        )
    job_states, states = {job.state for job in jobs}, {point.state for point in points} or {job.state for job in jobs}
    if job_states & {"pending", "running"}:
        state = "pending" if job_states == {"pending"} else "running"
    else:
        state = (
            "succeeded"
            if states <= {"succeeded"}
            else "cancelled"
            if states <= {"succeeded", "cancelled"}
            else "failed"
        )
    return Status(str(run.path), run.name, state, run.simulated, jobs, points)
