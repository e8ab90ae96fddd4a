"""Build the status of a run: a snapshot of its jobs, points and searches."""

from __future__ import annotations

import math
import shlex
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from slurm_bench import markup
from slurm_bench.contract import wire
from slurm_bench.contract.login import JobState
from slurm_bench.contract.manifest import StoredSearch, StoredWork
from slurm_bench.contract.results import ACTIVE_STATES, Progress, State, show
from slurm_bench.plan import labels
from slurm_bench.run import searches
from slurm_bench.run.rerunning import rerun, superseding
from slurm_bench.run.searches import SearchStatus
from slurm_bench.run.store.attempts import (
    Attempt,
    current_attempt,
    describe_failed_rerun,
    failed_rerun,
    summarise_failed_rerun,
)
from slurm_bench.run.store.directory import RunDirectory
from slurm_bench.run.tracking import job_time, outcome, usage

_LOAD_HEADINGS = {"isl": "ISL", "osl": "OSL", "rate": "req/s", "speed": "speed", "start": "start"}


@dataclass(frozen=True)
class JobStatus:
    """The state of one job."""

    name: str
    id: str | None
    state: State
    slurm_state: str | None
    detail: str
    """Why the job is waiting, what it is doing, or the error that it ended with."""
    last_lines: dict[str, str] = field(default_factory=dict)
    """The last log line of each process that is still starting."""
    shell: str | None = None
    """The command that attaches to the job, while it is held after a fault."""
    phase: str = ""
    """What a running job is doing, without the counts and the times that `detail` has."""
    expected_start: float | None = None
    """For a queued job: the Unix time at which Slurm expects to start it. None while Slurm has no estimate."""
    time_s: dict[str, float | None] | None = None
    """Where the job's time went, in seconds. It is None until the job has ended, and if the job never started.

    The keys are queue, image, weights, compile, graph_capture, other_startup, accuracy, load and other. A step of the
    start-up that the engine does not time is None, and counts for other_startup.
    """

    @property
    def is_active(self) -> bool:
        """Whether the job is queued or running."""
        return self.state in ACTIVE_STATES

    @property
    def shown_detail(self) -> str:
        """The first line of `detail`, and the expected start in local time if there is one."""
        detail = self.detail.partition("\n")[0]
        if self.expected_start is None:
            return detail
        minutes = math.ceil((self.expected_start - time.time()) / 60)
        if minutes <= 0:
            return f"{detail}; expected to start now"
        clock = time.strftime("%H:%M" if minutes < 12 * 60 else "%b %d %H:%M", time.localtime(self.expected_start))
        return f"{detail}; expected to start at {clock} (in {markup.duration(60 * minutes)})"


@dataclass(frozen=True)
class PointStatus:
    """The state of one point or search."""

    id: str
    variant: str | None
    concurrency: int
    state: State
    attempts: int
    error: dict[str, Any] | None
    job: str | None
    parent: str | None
    """The id of the point that `rerun --set` made this point from."""
    reused: bool
    profiled: bool = False
    label: str = ""
    changed: dict[str, Any] = field(default_factory=dict)
    """The settings that `rerun --set` changed in this point."""
    mended_by: str | None = None
    """The id of the changed copy that superseded this point. `rerunning/superseding.py` has the rule."""
    failed_rerun: dict[str, Any] | None = None
    """The newest attempt, if it did not succeed although an earlier one had."""
    is_search: bool = False
    """True for a search, whose `concurrency` is only its upper bound."""
    retry_owed: bool = False
    """True if the point failed through the cluster's fault and has `retries` left. The next `wait` submits it."""
    label_key: str = ""
    """If `label` was shortened: how to read it."""
    load: dict[str, float] = field(default_factory=dict)
    """Those of `isl`, `osl`, `rate`, `speed` and `start` that the point's load sets. No label shows them."""

    def load_cells(self, names: Iterable[str]) -> list[str]:
        return [show(self.load.get(name)) for name in names]

    @property
    def shown_attempts(self) -> int:
        """`attempts` without one that is still waiting to start."""
        return self.attempts - (self.state == "pending")

    @property
    def shown_concurrency(self) -> str:
        return "-" if self.is_search else str(self.concurrency)

    @property
    def problem(self) -> str:
        """The error message of the point's failed rerun, or else of the point. It is empty if there is none."""
        if self.failed_rerun:
            return describe_failed_rerun(self.failed_rerun)
        return str(self.error["message"]) if self.error else ""

    @property
    def shown_state(self) -> str:
        """The state that tables show, which is `superseded` once a changed copy has succeeded in its place."""
        return "superseded" if self.mended_by else self.state


def varying_loads(points: Sequence[PointStatus]) -> dict[str, str]:
    """Return the keys of `load` in which the points differ, each with the heading of its column."""
    return {name: title for name, title in _LOAD_HEADINGS.items() if len({p.load.get(name) for p in points}) > 1}


@dataclass(frozen=True, repr=False)
class Status:
    """The state of a run, its jobs and its points.

    Example:
        [point.error for point in run.status().points if point.state == "failed"]
    """

    run: str
    """The path of the run directory."""
    name: str
    """The run's name."""
    state: State
    """The state of the whole run, such as `pending`, `running`, `succeeded` or `failed`."""
    simulated: bool
    """Whether the run is a rehearsal."""
    jobs: list[JobStatus]
    """The state of each job, with its Slurm id."""
    points: list[PointStatus]
    """The state of each point, with its error if it failed."""
    prefetch: list[JobStatus] = field(default_factory=list)
    """The jobs without GPUs that fetch images, weights and tools for `jobs`."""
    searches: list[SearchStatus] = field(default_factory=list)
    """One entry for each layout and SLO whose search has begun."""
    gpu_hours_used: float = 0.0
    """The GPUs that each job held times the hours that it held them, over all jobs so far. A rehearsal holds none."""
    dollars_used: float | None = None
    """The cost of `gpu_hours_used` at the cluster's `price_per_gpu_hour`, or None without a price."""

    @property
    def usage_line(self) -> str:
        """`gpu_hours_used` and its cost as a sentence. It is empty while no GPU has been held."""
        if not self.gpu_hours_used:
            return ""
        cost = "" if self.dollars_used is None else f", or {markup.dollars(self.dollars_used)}"
        return f"It has used {show(float(self.gpu_hours_used))} GPU-hours{'' if self.done else ' so far'}{cost}."

    @property
    def time_s(self) -> dict[str, float | None] | None:
        """The sum of `JobStatus.time_s` over the jobs that have ended, or None if there are none."""
        times = [job.time_s for job in self.jobs if job.time_s]
        return job_time.total(times) if times else None

    @property
    def time_line(self) -> str:
        """`time_s` as a sentence. It is empty until a job has ended."""
        if not (time_s := self.time_s):
            return ""
        ended = sum(bool(job.time_s) for job in self.jobs)
        if ended > 1:
            return f"Where the time went, summed over {ended:,} jobs: {job_time.describe(time_s)}."
        whose = "the time" if len(self.jobs) == 1 else "the time of 1 job"
        return f"Where {whose} went: {job_time.describe(time_s)}."

    @property
    def done(self) -> bool:
        """Whether every job has ended."""
        return self.state not in ACTIVE_STATES

    def with_price(self, price: float) -> Status:
        """Return the status with `dollars_used` at this price per GPU-hour, in place of the cluster file's.

        Args:
            price: The dollars that one GPU costs for one hour.

        Returns:
            A changed copy of the status.

        Raises:
            InputError: `price` is not a number above 0.

        Example:
            run.status().with_price(2.5).dollars_used
        """
        usage.check_price(price)
        return replace(self, dollars_used=round(self.gpu_hours_used * price, 4))

    def to_dict(self) -> dict[str, Any]:
        """Return the data that `slurm-bench status --json` prints.

        Returns:
            Plain dicts, lists and scalars, which `json.dumps` accepts.
        """
        return {
            **vars(self),
            "time_s": self.time_s,
            "jobs": [asdict(job) for job in self.jobs],
            "prefetch": [asdict(job) for job in self.prefetch],
            "searches": [asdict(search) for search in self.searches],
            "points": [dict(vars(point)) for point in self.points],
        }

    def __repr__(self) -> str:
        counts = ", ".join(f"{n:,} {state}" for state, n in Counter(point.shown_state for point in self.points).items())
        failures = sum(bool(point.failed_rerun) for point in self.points)
        if failures and self.state == "succeeded":
            return f"{self.name}: the rerun of {markup.count(failures, 'point')} failed, and the earlier results stand"
        return f"{self.name}: {self.state}" + (f" ({counts})" if counts else "")

    def _repr_html_(self) -> str:
        jobs: list[tuple[str, ...]] = []
        for job in [*self.prefetch, *self.jobs][:50]:
            detail = job.shown_detail if job.expected_start else job.detail
            jobs.append((job.name, job.id or "", job.state, ": ".join(filter(None, (detail, job.shell)))))
            jobs += [("", "", process, line) for process, line in job.last_lines.items()]
        shown = self.points
        if len(shown) > 200:
            shown = sorted(shown, key=lambda point: point.state == "succeeded")[:200]
        loads = varying_loads(self.points)
        points = [
            (p.id, p.label, *p.load_cells(loads), p.shown_concurrency, p.shown_state, p.shown_attempts, p.problem)
            for p in shown
        ]
        searching = [(search.series, search.where, search.bracket, search.message) for search in self.searches[:50]]
        owed = sum(point.retry_owed for point in self.points)
        notes = [
            self.usage_line,
            self.time_line,
            f"A retry is owed to {markup.count(owed, 'point')}. wait() submits it." if owed else "",
        ]
        notes += labels.key_lines(point.label_key for point in shown)
        return markup.html_card(
            repr(self),
            *map(markup.html_text, filter(None, notes)),
            markup.html_table(("job", "id", "state", ""), jobs),
            markup.html_table(
                ("point", "series", *loads.values(), "concurrency", "state", "attempts", "error"), points
            ),
            markup.html_table(("search", "limit", "stands", ""), searching) if searching else "",
            simulated=self.simulated,
        )


def _describe_progress(progress: Progress | None) -> str:
    if progress is None:
        return "starting"
    words = [progress.phase, progress.point]
    if progress.done is not None:
        words.append(f"{progress.done}/{progress.total}" if progress.total else f"({progress.done} requests)")
    activity = " ".join(filter(None, words))
    return activity if progress.elapsed_s is None else f"{activity}, for {markup.duration(progress.elapsed_s)}"


def _job_status(run: RunDirectory, name: str, live: JobState | None) -> JobStatus:
    """Return the status of one job. `live` is what the cluster last reported about the job, if it has been asked."""
    if end := run.end(name):
        detail, time_s = end.error.message if end.error else "", job_time.of_job(run, name)
        return JobStatus(name, end.id, end.state, end.slurm_state, detail, time_s=time_s)
    if live is None:
        submitted = run.submitted(name)
        return JobStatus(name, submitted.id if submitted else None, "pending", None, "")
    if live.state == "UNSUBMITTED":
        return JobStatus(name, None, "pending", None, "not submitted yet; `wait` submits it")
    if live.state in outcome.QUEUED:
        detail = "queued" if live.reason in (None, "", "None") else f"queued: {live.reason}"
        return JobStatus(name, live.id, "pending", live.state, detail, expected_start=live.expected_start)
    if live.state != "RUNNING":
        return JobStatus(name, live.id, "running", live.state, live.state.lower())
    if live.progress and (worker := live.progress.held_for):
        held = f"held for {markup.duration(run.jobs[name].submission.record.hold_s or 0)} after a fault"
        shell = f"slurm-bench shell {shlex.quote(str(run.path))} {name}/{worker}"
        return JobStatus(name, live.id, "running", live.state, held, shell=shell)
    lines = live.progress.last_lines if live.progress else {}
    shown = {process: markup.printable(line) or "(nothing in its log yet)" for process, line in lines.items()}
    phase = " ".join(filter(None, (live.progress.phase, live.progress.point))) if live.progress else ""
    return JobStatus(name, live.id, "running", live.state, _describe_progress(live.progress), shown, phase=phase)


def _point_status(
    item: StoredWork, attempts: list[Attempt], membership: superseding.SeriesMembership, retry_owed: bool
) -> PointStatus:
    attempt = current_attempt(attempts)
    return PointStatus(
        id=item.id,
        variant=item.variant,
        concurrency=item.concurrency,
        state=attempt.state,
        attempts=len(attempts),
        error=wire.encode(attempt.error),
        job=attempt.job.name if attempt.job else None,
        parent=item.parent,
        reused=attempt.job is None,
        profiled=bool(item.profile),
        label=membership.label,
        changed=dict(membership.changed),
        mended_by=None if attempt.state in ACTIVE_STATES else membership.superseded_by,
        failed_rerun=summarise_failed_rerun(failed_rerun(attempts)),
        is_search=isinstance(item, StoredSearch),
        retry_owed=retry_owed,
        label_key=membership.label_key,
        load={name: item.load[name] for name in _LOAD_HEADINGS if item.load.get(name) is not None},
    )


def _run_state(jobs: list[JobStatus], points: list[PointStatus]) -> State:
    """Return the state of the whole run. Once the jobs have ended it follows from the points, if there are any."""
    job_states = {job.state for job in jobs}
    if job_states & {"pending", "running"}:
        return "pending" if job_states == {"pending"} else "running"
    states = {point.state for point in points} or job_states
    if states <= {"succeeded"}:
        return "succeeded"
    return "cancelled" if states <= {"succeeded", "cancelled"} else "failed"


def build(run: RunDirectory, attempts: Mapping[str, list[Attempt]], states: Mapping[str, JobState]) -> Status:
    """Return the status of a run from its attempts and the last known states of its jobs.

    Two kinds of unsuccessful work do not fail the run: a superseded point, and a search that met no SLO where a
    competing layout did.
    """
    jobs = [_job_status(run, name, states.get(name)) for name, job in run.jobs.items() if not job.record.is_prefetch]
    prefetch = [_job_status(run, name, states.get(name)) for name, job in run.jobs.items() if job.record.is_prefetch]
    series = superseding.memberships(run, attempts)
    shown = [name for name in attempts if name not in run.probes]
    owed = set(rerun.owed_retries(run, attempts))
    points = [_point_status(run.work[name], attempts[name], series[name], name in owed) for name in shown]
    unmet = [name for name in run.search_records if searches.is_unmet(attempts[name])]
    beaten = {name for name in unmet if searches.every_slo_is_answered(run, name)}
    state = _run_state(jobs or prefetch, [point for point in points if point.id not in beaten and not point.mended_by])
    used, searching = usage.of_run(run, states), searches.statuses(run)
    return Status(str(run.path), run.name, state, run.simulated, jobs, points, prefetch, searching, *used)
