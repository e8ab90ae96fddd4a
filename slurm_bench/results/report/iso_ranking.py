"""Rank the series of each workload at an equal interactivity or latency, interpolated as in `compare --at`."""

from collections.abc import Sequence
from typing import NamedTuple

from slurm_bench.contract.results import show
from slurm_bench.errors import InputError
from slurm_bench.metrics.table import METRICS
from slurm_bench.results.comparison import iso
from slurm_bench.results.comparison.iso import Reading, Target
from slurm_bench.results.comparison.series import Series
from slurm_bench.results.comparison.start_noise import StartNoiseEstimator
from slurm_bench.results.report.model import Block, Finding, Heading, Part, Section, Table, Urgency
from slurm_bench.results.report.scope import Scope
from slurm_bench.results.result import grouped, series_key
from slurm_bench.results.wording import why_none_has_all, with_unit
from slurm_bench.results.workloads import WorkloadGroup

_ID = "levels"


class _Entry(NamedTuple):
    series: Series
    reading: Reading


def _rank(group: WorkloadGroup, target: Target, scope: Scope) -> list[_Entry]:
    """Read each series at the target. The best comes first, and the series that have no value there come last."""
    groups = grouped([row for row in group.rows if row.is_trusted], series_key).values()
    all_series = [Series(scope.names.full(rows[0]), rows) for rows in groups]
    entries = [_Entry(series, iso.read_frontier(series.rows, target, scope.throughput)) for series in all_series]
    return sorted(entries, key=lambda entry: (entry.reading.value is None, -(entry.reading.value or 0)))


def _finding(ranking: Sequence[_Entry], target: Target, title: str, scope: Scope) -> Finding:
    metric, (best, *others) = scope.throughput, ranking
    if best.reading.value is None:
        return Finding(Urgency.ANSWER, "No series was measured on both sides of this level.", (), title, _ID)
    noise = StartNoiseEstimator(scope.asked, scope.earlier_than(best.series.rows))
    with_value = [entry.series for entry in others if entry.reading.value is not None]
    comparisons = [iso.compare_at(best.series, other, title, target, metric, noise) for other in with_value]
    tied = [comparison.b for comparison in comparisons if not comparison.winner]
    details = [f"Too close to call against {', '.join(tied)}."] if tied else []
    for series, reading in others:
        if (reading.at_least or 0) > best.reading.value:
            bound = with_unit(reading.at_least, metric)
            details.append(f"{series.name} gives at least {bound}: all its points beat the level.")
    if without_value := len(others) - len(with_value):
        details.append(f"{without_value} of {len(ranking)} series cannot be read at this level.")
    text = f"{best.series.name} gives the most: {with_unit(best.reading.value, metric)}, {best.reading.note}"
    return Finding(Urgency.ANSWER, text, details, title, _ID)


def _refusal(target: Target, ranking: Sequence[_Entry], scope: Scope) -> InputError:
    opening = f"--at {target.metric}={target.value:g} can give nothing"
    if why := why_none_has_all(scope.asked.succeeded() or scope.asked, target.metric, scope.throughput):
        return InputError(f"{opening}. {why}")
    notes = dict.fromkeys(f"{entry.series.name}: {entry.reading.note}" for entry in ranking)
    return InputError("\n  ".join([f"{opening}: no series was measured on both sides of that level.", *notes]))


def part(scope: Scope, targets: Sequence[Target]) -> Part:
    """Return the rankings at all the targets. Raise `InputError` for a target at which no series has a value."""
    findings = []
    blocks: list[Block] = []
    header = ["Series", METRICS[scope.throughput].label, "Reading"]
    for target in targets:
        rankings = {group.title: _rank(group, target, scope) for group in scope.workloads}
        entries = [entry for ranking in rankings.values() for entry in ranking]
        if all(entry.reading.value is None for entry in entries):
            raise _refusal(target, entries, scope)
        for workload, ranking in rankings.items():
            if ranking:
                title = f"{workload}, at {METRICS[target.metric].words} = {with_unit(target.value, target.metric)}"
                findings.append(_finding(ranking, target, title, scope))
                rows = [[entry.series.name, show(entry.reading.value), entry.reading.note] for entry in ranking]
                blocks += [Heading(title), Table.from_texts(header, rows, "explained")]
    return Part(findings, [Section(_ID, "At equal levels", blocks)])
