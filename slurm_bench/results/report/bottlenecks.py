"""Build the report's section on what limits each point."""

from __future__ import annotations

from collections.abc import Iterator

from slurm_bench.results.explaining.explanation import explain_row
from slurm_bench.results.report.model import Advice, Block, Code, Heading, Paragraph, Section
from slurm_bench.results.report.scope import Scope
from slurm_bench.results.result import Result, grouped

_MOST_POINTS = 100


def _blocks(row: Result) -> Iterator[Block]:
    explanation = explain_row(row)
    yield Paragraph(" ".join([f"At {row.load_label}.", explanation.summary, *explanation.details]))
    if explanation.remedy:
        yield Advice(explanation.remedy)
    if explanation.command:
        yield Code(explanation.command, "sh")


def section(scope: Scope) -> Section:
    """Return the explanation of each point that has a verdict, by workload and series."""
    blocks: list[Block] = []
    room = _MOST_POINTS
    for group in scope.shown_workloads:
        judged = [row for row in group.rows if row.bottleneck != "unknown"]
        for series, rows in grouped(judged[: max(room, 0)], scope.names.full).items():
            blocks += [Heading(f"{series}: {group.title}"), *(block for row in rows for block in _blocks(row))]
        room -= len(judged)
    if room < 0:
        blocks.append(Paragraph(f"These are the first {_MOST_POINTS} points. `slurm-bench explain RUN` has all."))
    return Section("bottlenecks", "What limits each point", blocks)
