"""Print a run's status in the terminal: its jobs, its points, each failure once, and the next step."""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Hashable
from pathlib import Path
from typing import TYPE_CHECKING

from slurm_bench import markup
from slurm_bench.cli import output, search_views, views
from slurm_bench.contract.ids import id_ending
from slurm_bench.errors import InputError
from slurm_bench.plan import labels
from slurm_bench.results import wording
from slurm_bench.results.result import grouped
from slurm_bench.run.store import index
from slurm_bench.run.tracking.status import varying_loads

if TYPE_CHECKING:
    from slurm_bench import Status
    from slurm_bench.run.tracking.status import PointStatus

_NEEDS_A_CHANGE = ("out_of_memory", "bad_argument", "image", "model", "token_mismatch", "startup_timeout")
"""The kinds of error that an unchanged rerun would most likely meet again."""


def handle(status: Status) -> str:
    """Return the word that names the run in a command: its name, or its path if the name leads to another run."""
    with contextlib.suppress(InputError):
        if index.locate(status.name).resolve() == Path(status.run) and not status.name.startswith("-"):
            return shlex.quote(status.name)
    return shlex.quote(status.run)


def _remark(point: PointStatus) -> str:
    if point.retry_owed:
        return "retry owed"
    if point.error:
        return str(point.error["kind"]) if point.error["kind"] != point.state else ""
    if point.failed_rerun:
        return f"rerun {point.failed_rerun['state']}"
    if point.profiled:
        return "profiled"
    return "reused" if point.reused else ""


def _by_series(points: list[PointStatus]) -> list[PointStatus]:
    order = {label: index for index, label in enumerate(dict.fromkeys(point.label for point in points))}
    return sorted(points, key=lambda point: (order[point.label], point.load.get("isl", 0), point.concurrency))


def _series_by_job(points: list[PointStatus]) -> dict[str | None, str]:
    """Return the series that each job measures, or nothing if that would not tell the jobs apart."""
    by_job = grouped(points, lambda point: point.job)
    series = {job: markup.join_first(list(dict.fromkeys(p.label for p in group)), 2) for job, group in by_job.items()}
    return series if len(set(series.values())) > 1 else {}


def _jobs(status: Status) -> None:
    jobs, series = [*status.prefetch, *status.jobs], _series_by_job(status.points)
    # The error of a job that has ended is printed with its points.
    details = [job.shown_detail if job.is_active or not status.points else "" for job in jobs]
    header = ("job", "id", *(["series"] if series else []), "state", "")
    rows = [
        (job.name, job.id or "-", *([series.get(job.name, "")] if series else []), job.state, detail)
        for job, detail in zip(jobs, details, strict=True)
    ]
    if output.fits(header, rows):
        output.table(header, rows, left=len(header))
    else:
        lines = (
            f"{name} ({', '.join(filter(None, about))}): {detail or state}" for name, *about, state, detail in rows
        )
        output.say("\n".join(lines))
    for job in jobs:
        if job.shell:
            output.say(f"Get into {job.name} with:\n  {job.shell}")
        for process, line in job.last_lines.items():
            output.say(f"{job.name}/{process}: {line}")


def _points(points: list[PointStatus]) -> bool:
    """Print the table of points, and return whether their ids had to be shortened."""
    loads = varying_loads(points)
    header = ("point", "series", "state", "", *loads.values(), "conc", "attempts")
    rows = [
        (p.id, p.label, p.shown_state, _remark(p), *p.load_cells(loads), p.shown_concurrency, p.shown_attempts)
        for p in _by_series(points)
    ]
    short_ids = not output.fits(header, rows)
    output.table(header, output.with_short_ids(rows) if short_ids else rows, left=4)
    views.label_key(point.label_key for point in points)
    views.print_grouped(
        (views.mention(p.id, p.label, short_ids), f"Run with {' '.join(labels.words(p.changed))}.")
        for p in points
        if p.changed
    )
    return short_ids


def headline(status: Status) -> None:
    """Print the run's state, and what it has cost so far."""
    output.say(repr(status), "bold")
    if status.usage_line:
        output.say(status.usage_line)


def status(status: Status) -> None:
    output.banner(status.simulated)
    headline(status)
    if status.time_line:
        output.say(status.time_line)
    if not status.done or not status.points:
        output.say()
        _jobs(status)
    short_ids = False
    if status.points:
        output.say()
        short_ids = _points(status.points)
    search_views.statuses(status.searches)
    failures(status, views.MOST_MESSAGES, short_ids)
    next_step(status)


def _failed(status: Status) -> list[PointStatus]:
    """Return the points whose newest attempt did not succeed, and that no changed copy has superseded."""
    return [point for point in status.points if point.problem and not point.mended_by]


def _likeness(point: PointStatus) -> Hashable:
    """Return a key that is equal for failures that differ only in numbers, such as a worker's index or a size."""
    if point.failed_rerun or not point.error:
        return wording.without_numbers(point.problem)
    error = point.error
    cause = wording.without_numbers(f"{point.problem.splitlines()[0]} {error['line'] or ''}")
    return error["kind"], error["node"] if error["blames_node"] else None, cause


def failures(status: Status, most: int, short_ids: bool) -> None:
    """Print each distinct failure once, under the points that had it. The message is the first point's.

    A search that met no SLO is left out, because the lines about the searches have said so.
    """
    failed = (point for point in _failed(status) if not (point.error and point.error["kind"] == "limit"))
    groups = list(grouped(failed, _likeness).values())
    for first, *others in groups[:most]:
        names = markup.join_first([id_ending(point.id) if short_ids else point.id for point in others], 3)
        like = f"\n  The same for {markup.count(len(others), 'more point')}: {names}" if others else ""
        output.say(f"\n{views.mention(first.id, first.label, short_ids)}: {first.problem}{like}")
    if rest := len(groups[most:]):
        where = "`status`" if len(groups) <= views.MOST_MESSAGES else "`status --json`"
        output.say(f"\n... and {markup.count(rest, 'other failure')}, which {where} shows.")


def _steps(status: Status) -> list[tuple[str, str]]:
    """Return what to do next: each step in words, and as a command in which RUN stands for the run."""
    if owed := sum(point.retry_owed for point in status.points):
        return [(f"A retry is owed to {markup.count(owed, 'point')}. It is submitted by:", "wait RUN")]
    steps = [] if status.done else [("To follow it:", "wait RUN")]
    kinds = [point.error["kind"] for point in _failed(status) if point.error]
    if status.state == "succeeded" or not kinds:
        has_results = status.done and any(point.state == "succeeded" for point in status.points)
        return [("To write a report with charts:", "report RUN")] if has_results else steps
    if again := sum(kind != "limit" for kind in kinds):
        points = "the point" if again == 1 else f"the {again:,} points"
        change = " (add --set PATH=VALUE to change a setting)" if set(kinds) & set(_NEEDS_A_CHANGE) else ""
        return [*steps, (f"To run {points} again{change}:", "rerun RUN")]
    return steps or [
        (
            "No load met the SLO. Loosen it, lower the search's min, or add GPUs. To see the loads tried:",
            "results RUN --probes",
        )
    ]


def next_step(status: Status) -> None:
    """Print the command that the user is most likely to want next, on a line of its own."""
    if steps := _steps(status):
        run = handle(status)
        output.say("".join(f"\n{text}\n  slurm-bench {command.replace('RUN', run)}" for text, command in steps))
