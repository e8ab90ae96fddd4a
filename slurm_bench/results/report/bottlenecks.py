"""Build the report's section on what limits each point."""

from __future__ import annotations

from slurm_bench.results.explaining.explanation import explain_row
from slurm_bench.results.report.model import Block, Bullets, Heading, Paragraph, Section
from slurm_bench.results.report.scope import Scope
from slurm_bench.results.result import Result, grouped

_MOST_POINTS = 100


def _bullet(row: Result) -> str:
    explanation = explain_row(row)
    return " ".join([f"At {row.load_label}.", explanation.summary, explanation.remedy, *explanation.details])


def section(scope: Scope) -> Section:
    """Return the explanation of each point that has a verdict, by workload and series."""
    blocks: list[Block] = []
    room = _MOST_POINTS
    for group in scope.shown_workloads:
        judged = [row for row in group.rows if row.bottleneck != "unknown"]
        for series, rows in grouped(judged[: max(room, 0)], scope.names.full).items():
            blocks += [Heading(f"{series}: {group.title}"), Bullets(list(map(_bullet, rows)))]
        room -= len(judged)
    if room < 0:
        blocks.append(Paragraph(f"These are the first {_MOST_POINTS} points. `slurm-bench explain RUN` has all."))
    return Section("bottlenecks", "What limits each point", blocks)
