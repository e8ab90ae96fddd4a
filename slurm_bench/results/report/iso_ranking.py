"""Rank the series of each workload at an equal interactivity or latency, as `compare --at` reads them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from slurm_bench.contract.results import show
from slurm_bench.errors import InputError
from slurm_bench.metrics.table import METRICS
from slurm_bench.results.comparison import iso
from slurm_bench.results.comparison.iso import Reading, Target
from slurm_bench.results.comparison.series import Series
from slurm_bench.results.comparison.start_noise import StartNoiseEstimator
from slurm_bench.results.plotting import plots
from slurm_bench.results.plotting.trace_styles import series_key
from slurm_bench.results.report.model import Block, Finding, Heading, Part, Section, Table, Urgency
from slurm_bench.results.report.scope import Scope
from slurm_bench.results.report.wording import amount
from slurm_bench.results.result import grouped
from slurm_bench.results.workloads import WorkloadGroup

_ID = "levels"


class _Standing(NamedTuple):
    series: Series
    reading: Reading


def _standings(group: WorkloadGroup, target: Target, scope: Scope) -> list[_Standing]:
    """The best series comes first, and those that cannot be read at the level come last."""
    series = grouped([row for row in group.rows if row.is_trusted], series_key).values()
    arms = [Series(scope.names.full(rows[0]), rows) for rows in series]
    found = [_Standing(arm, iso.read(arm.rows, target, scope.throughput)) for arm in arms]
    return sorted(found, key=lambda one: (one.reading.value is None, -(one.reading.value or 0)))


def _finding(standings: Sequence[_Standing], target: Target, title: str, scope: Scope) -> Finding:
    metric, (best, *others) = scope.throughput, standings
    if best.reading.value is None:
        return Finding(Urgency.ANSWER, "No series was measured on both sides of this level.", (), title, _ID)
    noise = StartNoiseEstimator(scope.asked, scope.earlier_than(best.series.rows))
    read = [one.series for one in others if one.reading.value is not None]
    tied = [arm.name for arm in read if not iso.level(best.series, arm, title, target, metric, noise).winner]
    details = [f"Too close to call against {', '.join(tied)}."] if tied else []
    details += [
        f"{one.series.name} gives at least {amount(one.reading.at_least, metric)}: all its points beat the level."
        for one in others
        if (one.reading.at_least or 0) > best.reading.value
    ]
    if unread := len(others) - len(read):
        details.append(f"{unread} of {len(standings)} series cannot be read at this level.")
    text = f"{best.series.name} gives the most: {amount(best.reading.value, metric)}, {best.reading.note}"
    return Finding(Urgency.ANSWER, text, details, title, _ID)


def _table(standings: Sequence[_Standing], metric: str) -> Table:
    rows = [[one.series.name, show(one.reading.value), one.reading.note] for one in standings]
    return Table.of_texts(["Series", METRICS[metric].label, "Reading"], rows, "explained")


def _refusal(target: Target, standings: Sequence[_Standing], scope: Scope) -> InputError:
    opening = f"--at {target.metric}={target.value:g} can give nothing"
    if why := plots.why_nothing(scope.asked.succeeded() or scope.asked, target.metric, scope.throughput):
        return InputError(f"{opening}. {why}")
    notes = dict.fromkeys(f"{one.series.name}: {one.reading.note}" for one in standings)
    return InputError("\n  ".join([f"{opening}: no series was measured on both sides of that level.", *notes]))


def part(scope: Scope, targets: Sequence[Target]) -> Part:
    """Raises `InputError` for a level at which no series can be read."""
    findings = []
    blocks: list[Block] = []
    for target in targets:
        each = {group.title: _standings(group, target, scope) for group in scope.workloads}
        everyone = [one for standings in each.values() for one in standings]
        if all(one.reading.value is None for one in everyone):
            raise _refusal(target, everyone, scope)
        for workload, standings in each.items():
            if standings:
                title = f"{workload}, at {METRICS[target.metric].words} = {amount(target.value, target.metric)}"
                findings.append(_finding(standings, target, title, scope))
                blocks += [Heading(title), _table(standings, scope.throughput)]
    return Part(findings, [Section(_ID, "At equal levels", blocks)])
