"""The report's tables of figures: results, telemetry, accuracy, kernels and GPU time."""

from __future__ import annotations

import json
from collections.abc import Sequence

from slurm_bench import markup
from slurm_bench.contract.results import show
from slurm_bench.metrics.table import METRICS, TELEMETRY
from slurm_bench.results import columns, gputime, profiling
from slurm_bench.results.plotting import plots
from slurm_bench.results.report.model import Block, Cell, Heading, Paragraph, Row, Section, Table
from slurm_bench.results.report.pairings import Pairing
from slurm_bench.results.report.scope import Scope
from slurm_bench.results.report.wording import is_unanswered_search
from slurm_bench.results.result import Result

COSTS = ("dollars_per_million_total_tokens", "dollars_per_million_output_tokens")
_READINGS = (*TELEMETRY, "output_tokens_per_joule", "output_tokens_per_dollar", COSTS[1])
_LOADS = ("concurrency", "rate", "load.concurrency", "load.rate")
_PHASES = {"startup_s": "Start-up", "load_s": "Load", "idle_s": "Idle"}
_KEY = (
    "Total throughput is input plus output. Metrics per GPU divide by all the deployment's GPUs. ± is a 95% interval."
)


def _remark(row: Result) -> str:
    """What stands beside a row's label."""
    applies = {
        row.state: row.state != "succeeded",
        "search without an answer": is_unanswered_search(row),
        f"* {row.change}": row.changed,
        "a rerun did not succeed": row.failed_rerun,
        "overloaded": row.overloaded,
        f"mean of {row.starts} starts": row.starts > 1,
        "profiled": row.profiled,
        "faked output": row.fakes,
    }
    return ", ".join(words for words, is_so in applies.items() if is_so)


def _cell(row: Result, name: str) -> Cell:
    if name in _LOADS and is_unanswered_search(row):
        return Cell("-")
    if name == "speed":
        return Cell(show(plots.level_on(row, name)))
    if name not in METRICS or row[name] is None:
        return Cell(columns.cell(row, name))
    has_interval = name in row.ci95 and row[name] and row.is_trusted
    interval = f"± {show(round(100 * row['ci95'][name] / row[name], 1))}%" if has_interval else ""
    return Cell(columns.cell(row, name), row[name], interval, is_struck=not row.is_trusted)


def _table(rows: Sequence[Result], names: Sequence[str], scope: Scope) -> Table:
    settings = list(dict.fromkeys(["concurrency", plots.load_for(rows), "gpus"]))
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
    names = [name for name in _READINGS if name not in in_results and any(row[name] is not None for row in scope.shown)]
    return Section("telemetry", "Telemetry", _by_workload(scope, names) if names else [])


def accuracy(scope: Scope) -> Section:
    def cells(row: Result) -> tuple[str, ...]:
        found = row.accuracy or {}
        score = "not run in a rehearsal" if found.get("skipped") else show(found["score"])
        servers = f"override: {json.dumps(found['override'])}" if found.get("override") else "as timed"
        metric, floor, samples = (show(found.get(key)) for key in ("metric", "min", "samples"))
        return scope.names.full(row), found["task"], metric, score, floor, samples, servers

    rows = dict.fromkeys(cells(row) for row in scope.asked if row.accuracy)
    header = ["Deployment", "Task", "Metric", "Score", "Floor", "Samples", "Servers"]
    return Section("accuracy", "Accuracy", [Table.of_texts(header, rows, "explained")] if rows else [])


def profiles(scope: Scope, pairings: Sequence[Pairing]) -> Section:
    blocks: list[Block] = []
    for table in profiling.tables(scope.asked):
        blocks += [Heading(table.title), Table.of_texts(table.header, table.rows, "kernels")]
    for contest in (one for pairing in pairings for one in pairing.comparison.profiles):
        table = contest.table()
        blocks += [Heading(table.title), Table.of_texts(table.header, table.rows, "kernels")]
        blocks += map(Paragraph, contest.caveats)
    if blocks:
        blocks.insert(
            0,
            Paragraph(
                f"Each table has the top {profiling.SHOWN}. In Python, results.kernels() has all that were kept."
            ),
        )
    return Section("kernels", "Kernels", blocks)


def gpu_time(scope: Scope) -> Section:
    rows = []
    for run, _ in scope.runs:
        for job in run.jobs:
            spent = gputime.breakdown(run, job)
            held = sum(spent[phase] or 0 for phase in _PHASES)
            numbers = [
                *(spent[key] for key in ("gpus", "queue_s", *_PHASES)),
                held * spent["gpus"] / 3600 if held else None,
            ]
            name = f"{run.name} {job}" if len(scope.runs) > 1 else job
            shares = {title: spent[phase] / held for phase, title in _PHASES.items()} if held else {}
            rows.append(Row([Cell(name), *(Cell(show(number)) for number in numbers)], shares=shares))
    header = ["Job", "GPUs", "Queue (s)", *(f"{title} (s)" for title in _PHASES.values()), "GPU hours"]
    return Section("gpu-time", "Where the GPU time went", [Table(header, rows)] if rows else [])
