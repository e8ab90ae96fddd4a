"""A run's searches in the report: the answer to each limit, the probes, and why each layout went no further."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from slurm_bench.contract.results import show
from slurm_bench.metrics.table import METRICS
from slurm_bench.results import choosing, searches
from slurm_bench.results.plotting.trace_styles import lines_of
from slurm_bench.results.report.model import Block, Finding, Heading, Part, ProbeCharts, Section, Table, Urgency
from slurm_bench.results.report.scope import Scope
from slurm_bench.results.result import Result
from slurm_bench.results.searches import Entry, Question
from slurm_bench.run.store.attempts import Attempt
from slurm_bench.run.store.directory import RunDirectory

_ID = "searches"


def _questions(scope: Scope) -> Iterator[tuple[RunDirectory, Question]]:
    """Each limit, with the layouts that the report's condition asks for."""
    for run, rows in scope.whole_runs:
        for question in searches.questions(run, rows):
            stand_ins = [one.row or Result(run, Attempt(one.search.id, 1, None, "pending")) for one in question.entries]
            asked = set(map(id, choosing.asked_for([*stand_ins, *scope.asked], scope.where)))
            if entries := [one for one, row in zip(question.entries, stand_ins, strict=True) if id(row) in asked]:
                yield run, replace(question, entries=entries)


def _table(question: Question) -> Table:
    def cells(entry: Entry) -> list[str]:
        figures = [show(entry.row[name] if entry.row else None) for name in question.figures]
        answer = entry.row.load_label if entry.row else "-"
        return [entry.search.series, answer, *figures, str(entry.search.probes), entry.outcome]

    header = ["Layout", "Answer", *(METRICS[name].label for name in question.figures), "Probes", "Why not more"]
    return Table.of_texts(header, map(cells, question.entries), "explained")


def part(scope: Scope) -> Part:
    colours = {line.rows[0].label: line.colour for line in lines_of(scope.shown.succeeded(), name_workloads=False)}
    summary = []
    blocks: list[Block] = []
    for at, (run, question) in enumerate(_questions(scope)):
        title = f"{question.title}, in {run.name}" if len(scope.runs) > 1 else question.title
        summary.append(Finding(Urgency.ANSWER, " ".join(question.verdict), heading=title))
        blocks += [Heading(title), ProbeCharts(f"search-{at}", question, run.simulated, colours), _table(question)]
    return Part(summary, [Section(_ID, "The search", blocks)])
