"""Print plans, statuses and results in the terminal."""

from __future__ import annotations

import itertools
import shlex
import textwrap
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from slurm_bench import markup
from slurm_bench.cli import output, search_views
from slurm_bench.contract.placeholders import OUT
from slurm_bench.contract.processes import Process
from slurm_bench.contract.results import show
from slurm_bench.metrics.table import METRICS
from slurm_bench.plan import labels, nodemap
from slurm_bench.plan.points import PlannedSearch, WorkItem
from slurm_bench.results import columns, profiling, workloads
from slurm_bench.results.result import grouped

if TYPE_CHECKING:
    from slurm_bench import Plan, Result, Results, Status
    from slurm_bench.run.tracking.status import PointStatus


def _command(process: Process, rehearse: bool) -> str:
    """Format a process's command with one flag on each line, ready to paste into a shell."""
    lines = [f"{name}={shlex.quote(value)}" for name, value in process.env.items()]
    for words in ([] if rehearse else process.launcher, process.argv):
        for index, word in enumerate(words):
            if index == 0 or word.startswith("--") or len(lines[-1]) + len(word) > 70:
                lines.append(shlex.quote(word))
            else:
                lines[-1] += f" {shlex.quote(word)}"
    return "    " + " \\\n    ".join(lines)


def _distinct(processes: Iterable[Process]) -> Iterable[Process]:
    """Return each process once. A sweep has thousands of equal clients in a row, so repeats are skipped first."""
    return {repr(process): process for process, _ in itertools.groupby(processes)}.values()


def _described(process: Process, rehearse: bool) -> list[str]:
    nodes = f"nodes {process.node} to {process.spans[-1]}" if process.spans else f"node {process.node}"
    lines = [f"  {process.name} on {nodes}:", _command(process, rehearse)]
    for name, text in process.files.items():
        if f"{OUT}/{name}" in process.argv:  # A file of options is part of the command.
            lines += [f"  {name} of {process.name}:", textwrap.indent(text.rstrip(), "    ")]
    return lines


_WINDOWS = {
    "steady": "Steady window: requests are measured only while the load is fully on.",
    "whole": "Whole window: the opening burst and the drain are measured too.",
}


def _planned_load(point: WorkItem) -> str:
    if not isinstance(point, PlannedSearch):
        rate = point.load.rate
        return f"{rate:g}/s, up to {point.concurrency}" if rate else str(point.concurrency)
    return f"{point.search.bounds.min:g} to {point.search.bounds.max:g}{'/s' if point.search.rate else ''}"


def _planned_name(point: WorkItem) -> str:
    if start := point.load.start:
        return f"{point.id} (start {start})"
    return f"{point.id} (profiled)" if point.profile else point.id


def _gpu_range(owner: str, owners: list[str]) -> str:
    """Return the GPUs of one process, such as "0-3". `owners` names the process on each GPU of a node."""
    first, count = owners.index(owner), owners.count(owner)
    return f"{first}-{first + count - 1}" if count > 1 else str(first)


def plan(plan: Plan, brief: bool) -> None:
    output.say(repr(plan) + (", rehearsed with simulated engines" if plan.site.rehearse else ""), "bold")
    if plan.cost_line:
        output.say(plan.cost_line)
    rows = [
        (_planned_name(p), p.label, job.name, _planned_load(p), show(p.load.isl), show(p.load.osl))
        for job in plan.jobs
        for p in job.points
    ]
    output.table(("point", "series", "job", "conc", "ISL", "OSL"), rows, left=3)
    searches = [item.search for item in plan.points if isinstance(item, PlannedSearch)]
    windows = {point.load.window for point in plan.points}
    lines = [_WINDOWS[window] for window in sorted(windows)]
    lines += dict.fromkeys(f"It searches for the most {s.maximize} where {slo}." for s in searches for slo in s.where)
    for job in plan.jobs:
        lines.append(f"\n{nodemap.title(job)}")
        for name, owners, others in (row for session in job.sessions for row in nodemap.rows(session)):
            used = [f"{owner or 'free'} [GPU {_gpu_range(owner, owners)}]" for owner in dict.fromkeys(owners)]
            lines.append(f"  {name}: {', '.join([*used, *others])}")
    output.say("\n".join(lines))
    if brief:
        return
    for job in plan.jobs:
        parts = [f"\nCommands of job {job.name}. Each <<placeholder>> is filled in on the node."]
        for process in _distinct(job.task.processes):
            parts += _described(process, plan.site.rehearse)
        output.verbatim(markup.printable("\n".join([*parts, f"\njobs/{job.name}/job.sbatch:", job.script])))


def _print_grouped(messages: Iterable[tuple[str, str]]) -> None:
    """Print each distinct message of these (point, message) pairs once, after the points that it concerns."""
    groups = list(grouped(messages, lambda pair: pair[1]).values())
    for (point, message), *others in groups[:50]:
        output.say(f"{point} and {len(others)} more: {message}" if others else f"{point}: {message}")
    if len(groups) > 50:
        output.say(f"... and {len(groups) - 50} more; --json has them all.")


def _remark(point: PointStatus) -> str:
    if point.error:
        return str(point.error["kind"])
    if point.failed_rerun:
        return f"rerun {point.failed_rerun['state']}"
    if point.profiled:
        return "profiled"
    return "reused" if point.reused else ""


def _by_series(points: list[PointStatus]) -> list[PointStatus]:
    order = {label: index for index, label in enumerate(dict.fromkeys(point.label for point in points))}
    return sorted(points, key=lambda point: (order[point.label], point.concurrency))


def status(status: Status) -> None:
    output.banner(status.simulated)
    output.say(repr(status), "bold")
    if not status.done or not status.points:
        jobs = [*status.prefetch, *status.jobs]
        job_rows = [(job.name, job.id or "-", job.state, job.detail.partition("\n")[0]) for job in jobs]
        output.table(("job", "id", "state", ""), job_rows, left=4)
        for job in jobs:
            if job.shell:
                output.verbatim(f"Get into {job.name} with:\n  {markup.printable(job.shell)}\n")
            for process, line in job.last_lines.items():
                output.say(f"{job.name}/{process}: {line}")
    if status.points:
        rows = [
            (p.id, p.label, p.shown_state, _remark(p), p.shown_concurrency, p.attempts)
            for p in _by_series(status.points)
        ]
        output.table(("point", "series", "state", "", "conc", "attempts"), rows, left=4)
        _print_grouped((p.id, f"Run with {' '.join(labels.words(p.changed))}.") for p in status.points if p.changed)
    search_views.statuses(status.searches)
    advice(status)


def advice(status: Status) -> None:
    """Print the problems of the points that are not superseded, and the command that reruns the failed ones."""
    failed = [point for point in status.points if point.error and not point.mended_by]
    _print_grouped((point.id, point.problem) for point in status.points if point.problem and not point.mended_by)
    if any(point.error and point.error["kind"] != "limit" for point in failed):
        output.say("To run them again:")
        output.verbatim(f"  slurm-bench rerun {markup.printable(shlex.quote(status.run))}\n")


def not_ranked(rows: Sequence[Result], stderr: bool = False) -> None:
    """Print which points a ranking leaves out because they have no result."""
    if rows:
        names = markup.join_first([f"{row.id} ({row.state})" for row in rows], 5)
        output.say(f"This leaves out {markup.count(len(rows), 'point')} without a result: {names}.", "yellow", stderr)


def _name(row: Result, attempts: bool) -> str:
    name = f"{row.id} #{row.attempt}" if attempts else str(row.id)
    if not row.is_search and row.rate:
        name += f" at {row.rate:g}/s"
    if row.changed:
        name += " *"
    return f"{name} (probe)" if row.probe else name


def _transfers(rows: list[Result], attempts: bool) -> None:
    """Print the KV transfers of disaggregated points, if any were measured."""
    lines = [
        (
            _name(row, attempts),
            f"{row['kv_transfers']:,.0f}",
            show(row["kv_transfer_failures"]),
            show(row["kv_transfer_bytes"] and row["kv_transfer_bytes"] / 1e6),
            show(row["kv_transfer_time_s"] and 1000 * row["kv_transfer_time_s"] / max(1, row["kv_transfers"])),
        )
        for row in rows
        if row["kv_transfers"] is not None
    ]
    if lines:
        output.say("")
        output.table(("KV transfers", "count", "failed", "MB in all", "ms each"), lines)


def kernel_table(table: profiling.Table) -> None:
    """Print a table of kernels. A kernel's name may be a page of C++ templates, so the names are cut to the screen."""
    others = list(zip(table.header, *table.rows, strict=True))[1:]
    room = max(20, output.console().width - sum(2 + max(map(len, column)) for column in others))
    output.say(f"\n{table.title}", "bold")
    names = [name if len(name) <= room else f"{name[: room - 3]}..." for name, *_ in table.rows]
    output.table(table.header, [[name, *row[1:]] for name, row in zip(names, table.rows, strict=True)])


def _cells(row: Result, names: list[str], include_invalid: bool) -> list[str]:
    """Return a row's cells. Untrusted metrics are left empty, except for the first, which shows the row's state."""
    if columns.shows_metrics(row, include_invalid):
        return [columns.cell(row, name) for name in names]
    instead = iter(["profiled" if row.state == "succeeded" else row.state])
    return [next(instead, "") if name in METRICS or name == "accuracy" else columns.cell(row, name) for name in names]


def results(
    results: Results,
    attempts: bool = False,
    errors: bool = True,
    chosen: str | None = None,
    include_invalid: bool = False,
) -> None:
    """Print a table for each series and workload, then the kernels of any profiles, and then the points' notes.

    `attempts` numbers each row's attempt, `errors` includes errors among the notes, and `chosen` is `--columns`.
    """
    names = [name for name in columns.chosen(results, chosen) if name not in ("id", "label", "concurrency")]
    output.banner(results.simulated)
    titles = workloads.titles(results, ignoring=["window", "arrival"])
    tables = grouped(results, lambda row: (row.label, titles[id(row)], row.window))
    for (label, workload, window), rows in tables.items():
        sizes = list(dict.fromkeys(row.gpus_label for row in rows))
        shown = list(dict.fromkeys(["gpus", *names])) if len(sizes) > 1 else names
        output.say(f"\n{label}: {workload}, {' or '.join(sizes)}, {window} window", "bold")
        lines = [(_name(row, attempts), row.concurrency, *_cells(row, shown, include_invalid)) for row in rows]
        output.table(("point", "conc", *map(columns.heading, shown)), lines)
        if chosen is None:
            _transfers(rows, attempts)
    for table in profiling.tables(results):
        kernel_table(table)
    output.say("" if results else results.why_empty or "No results.")
    notes = ((row, note) for row in results for note in (row.notes if errors else row.remarks))
    _print_grouped((row.id + (" *" if row.changed else ""), note) for row, note in notes)
