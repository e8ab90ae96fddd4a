"""Build the report's tables of results, telemetry, accuracy, kernels and GPU time."""

from __future__ import annotations

import json
from collections.abc import Sequence

from slurm_bench import markup
from slurm_bench.contract.results import show
from slurm_bench.metrics.table import METRICS, TELEMETRY
from slurm_bench.results import columns, profiling
from slurm_bench.results.plotting import plots
from slurm_bench.results.pricing import COSTS
from slurm_bench.results.report.model import Block, Cell, Heading, Paragraph, Row, Section, Table
from slurm_bench.results.report.pairings import Pairing
from slurm_bench.results.report.scope import Scope
from slurm_bench.results.result import Result
from slurm_bench.run.tracking import job_time, usage

_TELEMETRY_COLUMNS = (*TELEMETRY, "output_tokens_per_joule", "output_tokens_per_dollar", COSTS[1])
_LOAD_COLUMNS = ("concurrency", "rate", "load.concurrency", "load.rate")
_KEY = (
    "Total throughput is input plus output. Metrics per GPU divide by all the deployment's GPUs. ± is a 95% interval."
)


def _remark(row: Result) -> str:
    """Return the remark that is shown beside a row's label."""
    applies = {
        row.state: row.state != "succeeded",
        "search without an answer": row.is_search,
        f"* {row.change}": row.changed,
        "a rerun did not succeed": row.failed_rerun,
        "overloaded": row.overloaded,
        f"mean of {row.starts} starts": row.starts > 1,
        "profiled": row.profiled,
        "faked output": row.fakes,
    }
    return ", ".join(words for words, is_so in applies.items() if is_so)


def _cell(row: Result, name: str) -> Cell:
    if name in _LOAD_COLUMNS and row.is_search:
        return Cell("-")  # The load of a search without an answer is only its upper bound.
    if name == "speed":
        return Cell(show(plots.axis_value(row, name)))
    if name not in METRICS or row[name] is None:
        return Cell(columns.cell(row, name))
    has_interval = name in row.ci95 and row[name] and row.is_trusted
    interval = f"± {show(round(100 * row['ci95'][name] / row[name], 1))}%" if has_interval else ""
    return Cell(columns.cell(row, name), row[name], interval, is_struck=not row.is_trusted)


def _table(rows: Sequence[Result], names: Sequence[str], scope: Scope) -> Table:
    settings = list(dict.fromkeys(["concurrency", plots.load_key(rows), "gpus"]))
    listed = [*settings, *(name for name in names if name not in ("label", *settings))]
    with_run = scope.names.several_runs

    def line(row: Result) -> Row:
        series = [Cell(scope.names.label(row), remark=_remark(row))]
        if with_run:
            series.append(Cell(scope.names.run(row)))
        return Row([*series, *(_cell(row, name) for name in listed)], " ".join([f"{row.id}.", *row.notes]))

    header = ["Series", *(["Run"] if with_run else []), *map(columns.title, listed)]
    return Table(header, list(map(line, rows)), "sortable")


def _by_workload(scope: Scope, names: Sequence[str]) -> list[Block]:
    blocks: list[Block] = []
    for group in scope.shown_workloads:
        if group.rows:
            heading = Heading(f"{group.title}: {markup.count(len(group.rows), 'point')}")
            blocks += [heading, _table(group.rows, names, scope)]
    return blocks


def results(scope: Scope, names: Sequence[str]) -> Section:
    has_struck = any(not row.is_trusted and row["requests"] is not None for row in scope.shown)
    struck = " The metrics of an invalid or profiled point are struck out, and count nowhere." if has_struck else ""
    return Section("points", "Results", [Paragraph(_KEY + struck), *_by_workload(scope, names)])


def telemetry(scope: Scope, in_results: Sequence[str]) -> Section:
    """Return the section with the telemetry metrics that are not already among the columns `in_results`."""
    names = [
        name
        for name in _TELEMETRY_COLUMNS
        if name not in in_results and any(row[name] is not None for row in scope.shown)
    ]
    return Section("telemetry", "Telemetry", _by_workload(scope, names) if names else [])


def accuracy(scope: Scope) -> Section:
    def cells(row: Result) -> tuple[str, ...]:
        outcome = row.accuracy or {}
        score = "not run in a rehearsal" if outcome.get("skipped") else show(outcome["score"])
        servers = f"override: {json.dumps(outcome['override'])}" if outcome.get("override") else "as timed"
        metric, floor, samples = (show(outcome.get(key)) for key in ("metric", "min", "samples"))
        return scope.names.full(row), outcome["task"], metric, score, floor, samples, servers

    rows = dict.fromkeys(cells(row) for row in scope.asked if row.accuracy)
    header = ["Deployment", "Task", "Metric", "Score", "Floor", "Samples", "Servers"]
    return Section("accuracy", "Accuracy", [Table.from_texts(header, rows, "explained")] if rows else [])


def profiles(scope: Scope, pairings: Sequence[Pairing]) -> Section:
    compared = [(profile.table(), profile.caveats) for pairing in pairings for profile in pairing.comparison.profiles]
    blocks: list[Block] = []
    for table, caveats in [(table, []) for table in profiling.tables(scope.asked)] + compared:
        blocks += [
            Heading(table.title),
            Table.from_texts(table.header, table.rows, "kernels"),
            *map(Paragraph, caveats),
        ]
    key = Paragraph(f"Each table has the top {profiling.SHOWN}. In Python, results.kernels() has all that were kept.")
    return Section("kernels", "Kernels", [key, *blocks] if blocks else [])


def gpu_time(scope: Scope) -> Section:
    """Return where each job's time went. The bar has the time on the nodes, and a part that no job has is left out."""
    jobs = [(run, name, job_time.of_job(run, name) or {}) for run, _ in scope.runs for name in run.jobs]
    titles = {
        part: title.capitalize() for part, title in job_time.names(job_time.total(job[2] for job in jobs)).items()
    }
    parts = [part for part in titles if any(time.get(part) for _, _, time in jobs)]
    rows = []
    for run, name, time in jobs:
        on_nodes = {titles[part]: time.get(part) or 0 for part in parts if part != "queue"}
        gpus, held_s = usage.gpus_held(run, run.jobs[name]), sum(on_nodes.values())
        numbers = [gpus, *map(time.get, parts), held_s * gpus / 3600 if time else None]
        label = f"{run.name} {name}" if len(scope.runs) > 1 else name
        shares = {title: seconds / held_s for title, seconds in on_nodes.items()} if held_s else {}
        rows.append(Row([Cell(label), *(Cell(show(number)) for number in numbers)], shares=shares))
    header = ["Job", "GPUs", *(f"{titles[part]} (s)" for part in parts), "GPU hours"]
    return Section("gpu-time", "Where the GPU time went", [Table(header, rows)] if rows else [])
