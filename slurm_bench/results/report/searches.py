"""Add a run's searches to the report: the answer for each SLO, the probes, and why each layout went no further."""

from collections.abc import Iterator
from dataclasses import replace

from slurm_bench.contract.results import show
from slurm_bench.metrics.table import METRICS
from slurm_bench.results import choosing, searches
from slurm_bench.results.plotting.trace_styles import style_series
from slurm_bench.results.report.model import Block, Finding, Heading, Part, ProbeCharts, Section, Table, Urgency
from slurm_bench.results.report.scope import Scope
from slurm_bench.results.searches import SearchRanking
from slurm_bench.run.store.directory import RunDirectory

_ID = "searches"


def _rankings(scope: Scope) -> Iterator[tuple[RunDirectory, SearchRanking]]:
    """Yield the ranking of each SLO, without the layouts that the report's condition rules out."""
    for run, rows in scope.whole_runs:
        for ranking in searches.rank_searches(run, rows):
            entry_rows = [entry.row or searches.placeholder_row(run, entry.search.id) for entry in ranking.entries]
            kept = set(map(id, choosing.not_ruled_out([*entry_rows, *scope.asked], scope.where)))
            if entries := [entry for entry, row in zip(ranking.entries, entry_rows, strict=True) if id(row) in kept]:
                yield run, replace(ranking, entries=entries)


def _table(ranking: SearchRanking) -> Table:
    metrics, rows = searches.reported_metrics(ranking.maximize, ranking.where), []
    for entry in ranking.entries:
        values = [show(entry.row[name] if entry.row else None) for name in metrics]
        answer = entry.row.load_label if entry.row else "-"
        rows.append([entry.search.series, answer, *values, str(entry.search.probes), entry.outcome])
    header = ["Layout", "Answer", *(METRICS[name].label for name in metrics), "Probes", "Why not more"]
    return Table.from_texts(header, rows, "explained")


def part(scope: Scope) -> Part:
    colours = {s.rows[0].label: s.colour for s in style_series(scope.shown.succeeded(), name_workloads=False)}
    summary = []
    blocks: list[Block] = []
    for index, (run, ranking) in enumerate(_rankings(scope)):
        title = f"{ranking.title}, in {run.name}" if len(scope.runs) > 1 else ranking.title
        summary.append(Finding(Urgency.ANSWER, " ".join(ranking.verdict), heading=title))
        blocks += [Heading(title), ProbeCharts(f"search-{index}", ranking, run.simulated, colours), _table(ranking)]
    return Part(summary, [Section(_ID, "The search", blocks)])
