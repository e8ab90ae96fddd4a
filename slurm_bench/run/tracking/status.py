"""A run at one moment."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from slurm_bench import markup
from slurm_bench.contract import wire
from slurm_bench.contract.login import JobState
from slurm_bench.contract.manifest import StoredWork
from slurm_bench.contract.results import ACTIVE_STATES, Progress, State
from slurm_bench.run import searches
from slurm_bench.run.rerunning import superseding
from slurm_bench.run.searches import SearchStatus
from slurm_bench.run.store.attempts import Attempt, current, failed_rerun, failure_in_words, summary_of_failure
from slurm_bench.run.store.directory import RunDirectory
from slurm_bench.run.tracking import outcome


@dataclass(frozen=True)
class JobStatus:
    name: str
    id: str | None
    state: State
    slurm_state: str | None
    detail: str
    """Why it waits, what it is doing, or its last fault."""
    last_lines: dict[str, str] = field(default_factory=dict)
    """Of the log of each process that is still starting."""
    shell: str | None = None
    """The command that leads into it, while it is held after a fault."""
    phase: str = ""
    """What a running job is doing, without the counts and the times that `detail` has."""


@dataclass(frozen=True)
class PointStatus:
    id: str
    variant: str | None
    concurrency: int
    state: State
    attempts: int
    error: dict[str, Any] | None
    job: str | None
    parent: str | None
    reused: bool
    profiled: bool = False
    label: str = ""
    changed: dict[str, Any] = field(default_factory=dict)
    """What `rerun --set` changed in it."""
    mended_by: str | None = None
    """The changed copy that succeeded in its place."""
    failed_rerun: dict[str, Any] | None = None
    """The newest attempt, if it did not succeed although an earlier one had."""

    @property
    def problem(self) -> str:
        """Its error, or that of its failed rerun."""
        if self.failed_rerun:
            return failure_in_words(self.failed_rerun)
        return str(self.error["message"]) if self.error else ""

    @property
    def shown_state(self) -> str:
        """The state that tables show, which is `superseded` once a changed copy has succeeded in its place."""
        return "superseded" if self.mended_by else self.state


@dataclass(frozen=True, repr=False)
class Status:
    """The state of a run, its jobs and its points.

    Example:
        [point.error for point in run.status().points if point.state == "failed"]
    """

    run: str
    name: str
    state: State
    simulated: bool
    jobs: list[JobStatus]
    points: list[PointStatus]
    prefetch: list[JobStatus] = field(default_factory=list)
    """The jobs without GPUs that fetch images, weights and tools for `jobs`."""
    searches: list[SearchStatus] = field(default_factory=list)
    """For each layout and limit, once its search has begun."""

    @property
    def done(self) -> bool:
        """Whether every job has ended."""
        return self.state not in ("pending", "running")

    def to_dict(self) -> dict[str, Any]:
        """What `slurm-bench status --json` prints."""
        return {
            **vars(self),
            "jobs": [asdict(job) for job in self.jobs],
            "prefetch": [asdict(job) for job in self.prefetch],
            "searches": [asdict(search) for search in self.searches],
            "points": [dict(vars(p)) for p in self.points],
        }

    def __repr__(self) -> str:
        counts = ", ".join(f"{n:,} {state}" for state, n in Counter(point.shown_state for point in self.points).items())
        lost = sum(bool(point.failed_rerun) for point in self.points)
        if lost and self.state == "succeeded":
            return f"{self.name}: the rerun of {markup.count(lost, 'point')} failed, and the earlier results stand"
        return f"{self.name}: {self.state}" + (f" ({counts})" if counts else "")

    def _repr_html_(self) -> str:
        jobs: list[tuple[str, ...]] = []
        for job in [*self.prefetch, *self.jobs][:50]:
            jobs.append((job.name, job.id or "", job.state, ": ".join(filter(None, (job.detail, job.shell)))))
            jobs += [("", "", process, line) for process, line in job.last_lines.items()]
        shown = (
            sorted(self.points, key=lambda point: point.state == "succeeded")[:200]
            if len(self.points) > 200
            else self.points
        )
        points = [(p.id, p.label, p.concurrency, p.shown_state, p.attempts, p.problem) for p in shown]
        searching = [(one.series, one.where, one.bracket, one.message) for one in self.searches[:50]]
        return markup.html_card(
            repr(self),
            markup.html_table(("job", "id", "state", ""), jobs),
            markup.html_table(("point", "series", "concurrency", "state", "attempts", "error"), points),
            markup.html_table(("search", "limit", "stands", ""), searching) if searching else "",
            simulated=self.simulated,
        )


def _doing(progress: Progress | None) -> str:
    if progress is None:
        return "starting"
    words = [progress.phase, progress.point]
    if progress.done is not None:
        words.append(f"{progress.done}/{progress.total}" if progress.total else str(progress.done))
    doing = " ".join(filter(None, words))
    return doing if progress.elapsed_s is None else f"{doing}, for {markup.duration(progress.elapsed_s)}"


def _job(run: RunDirectory, name: str, seen: JobState | None) -> JobStatus:
    if end := run.end(name):
        return JobStatus(name, end.id, end.state, end.slurm_state, end.error.message if end.error else "")
    if seen is None:
        submitted = run.submitted(name)
        return JobStatus(name, submitted.id if submitted else None, "pending", None, "")
    if seen.state == "UNSUBMITTED":
        return JobStatus(name, None, "pending", None, "not submitted yet; `wait` submits it")
    if seen.state in outcome.QUEUED:
        detail = "queued" if seen.reason in (None, "", "None") else f"queued: {seen.reason}"
        return JobStatus(name, seen.id, "pending", seen.state, detail)
    if seen.state != "RUNNING":
        return JobStatus(name, seen.id, "running", seen.state, seen.state.lower())
    if seen.progress and (worker := seen.progress.held_for):
        held = f"held for {markup.duration(run.jobs[name].submission.record.hold_s or 0)} after a fault"
        shell = f"slurm-bench shell {shlex.quote(str(run.path))} {name}/{worker}"
        return JobStatus(name, seen.id, "running", seen.state, held, shell=shell)
    lines = seen.progress.last_lines if seen.progress else {}
    shown = {process: markup.printable(line) or "(nothing in its log yet)" for process, line in lines.items()}
    phase = " ".join(filter(None, (seen.progress.phase, seen.progress.point))) if seen.progress else ""
    return JobStatus(name, seen.id, "running", seen.state, _doing(seen.progress), shown, phase=phase)


def _point(about: StoredWork, made: list[Attempt], place: superseding.SeriesMembership) -> PointStatus:
    now = current(made)
    return PointStatus(
        id=about.id,
        variant=about.variant,
        concurrency=about.concurrency,
        state=now.state,
        attempts=len(made),
        error=wire.encode(now.error),
        job=now.job.name if now.job else None,
        parent=about.parent,
        reused=now.job is None,
        profiled=bool(about.profile),
        label=place.label,
        changed=dict(place.changed),
        mended_by=None if now.state in ACTIVE_STATES else place.superseded_by,
        failed_rerun=summary_of_failure(failed_rerun(made)),
    )


def _state(jobs: list[JobStatus], points: list[PointStatus]) -> State:
    of_jobs = {job.state for job in jobs}
    if of_jobs & {"pending", "running"}:
        return "pending" if of_jobs == {"pending"} else "running"
    states = {point.state for point in points} or of_jobs
    if states <= {"succeeded"}:
        return "succeeded"
    return "cancelled" if states <= {"succeeded", "cancelled"} else "failed"


def build(run: RunDirectory, attempts: Mapping[str, list[Attempt]], seen: Mapping[str, JobState]) -> Status:
    jobs = [_job(run, name, seen.get(name)) for name, job in run.jobs.items() if not job.record.is_prefetch]
    prefetch = [_job(run, name, seen.get(name)) for name, job in run.jobs.items() if job.record.is_prefetch]
    places = superseding.memberships(run, attempts)
    points = [_point(run.work[name], made, places[name]) for name, made in attempts.items() if name not in run.probes]
    lost = {name for name in run.search_records if searches.is_unmet(attempts[name]) and searches.is_beaten(run, name)}
    state = _state(jobs or prefetch, [point for point in points if point.id not in lost and not point.mended_by])
    return Status(str(run.path), run.name, state, run.simulated, jobs, points, prefetch, searches.statuses(run))
