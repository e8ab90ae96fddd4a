"""The answer for each workload of a sweep: the two ends of its frontier, and its cheapest point."""

from __future__ import annotations

from collections.abc import Sequence
from operator import itemgetter

from slurm_bench import markup
from slurm_bench.contract.results import show
from slurm_bench.metrics.table import INTERACTIVITY, METRICS, PERCENTILE, TTFT
from slurm_bench.results import choosing
from slurm_bench.results.comparison import judging, point_comparison
from slurm_bench.results.plotting.trace_styles import SeriesNames, series_key
from slurm_bench.results.report.model import Finding, Part, Urgency
from slurm_bench.results.report.scope import Scope, is_experiment
from slurm_bench.results.report.wording import amount
from slurm_bench.results.result import Result, grouped
from slurm_bench.spec.workload import level_of

_PER_DOLLAR = "total_tokens_per_dollar"


def _figure(row: Result, name: str) -> str:
    if name == _PER_DOLLAR:
        total, output = (show(row[f"dollars_per_million_{kind}_tokens"]) for kind in ("total", "output"))
        return f"a million total tokens for ${total}, or a million output tokens for ${output}"
    return amount(row[name], name) + (f" ({PERCENTILE})" if name == INTERACTIVITY else "")


def _best(rows: Sequence[Result], name: str, beside: str, names: SeriesNames) -> str | None:
    """The point with the most of a metric, and the series whose best points are within the noise of it."""
    measured = [row for row in rows if row.judged(name) is not None]
    each = [max(own, key=itemgetter(name)) for own in grouped(measured, series_key).values()]
    if not each:
        return None
    best, *others = sorted(each, key=itemgetter(name), reverse=True)
    about = [
        best.gpus_label,
        f"run with {best.change}" if best.changed else "",
        "overloaded" if best.overloaded else "",
    ]
    other_figure = f", at {_figure(best, beside)}" if best.judged(beside) is not None else ""
    tied = [names.full(row) for row in others if point_comparison.is_tied(best, row, name)]
    rivals = ""
    if tied:
        listed = ", ".join(tied[:3]) + (f" and {len(tied) - 3} more" if len(tied) > 3 else "")
        rivals = f" Too close to call against {listed}."
    point = f"{names.full(best)} at {best.load_label} ({', '.join(filter(None, about))})"
    return f"{point} gives {_figure(best, name)}{other_figure}.{rivals}"


def _quickest(rows: Sequence[Result], name: str, names: SeriesNames) -> str | None:
    """The point with the least of a latency, and the series that are within the noise of it."""
    measured = sorted((row for row in rows if row.judged(name) is not None), key=itemgetter(name))
    if not measured:
        return None
    best, *others = measured
    tied = [
        names.full(row) for row in others if row[name] - best[name] <= point_comparison.noise_between(best, row, name)
    ]
    rivals = f" Too close to call against {markup.some(tied, 3)}." if tied else ""
    point = f"{names.full(best)} ({best.gpus_label}) with {amount(best[name], name)}"
    return f"Lowest {METRICS[name].title} at {best.load_label}: {point}.{rivals}"


def _at_the_highest_pace(rows: Sequence[Result], scope: Scope) -> list[str]:
    """At a rate or under a trace, throughput is only the offered load, so the series are told apart by latency."""
    highest = max(level_of(row.point.load)[:2] for row in rows)
    there = [row for row in rows if level_of(row.point.load)[:2] == highest]
    return list(filter(None, (_quickest(there, name, scope.names) for name in judging.latencies_of(there[0]))))


def _extremes(rows: Sequence[Result], scope: Scope) -> list[str]:
    if paced := [row for row in rows if judging.is_paced(row)]:
        cheapest = _best(paced, _PER_DOLLAR, TTFT, scope.names)
        return [*_at_the_highest_pace(paced, scope), *([f"Cheapest: {cheapest}"] if cheapest else [])]
    asked = [("Most total throughput", scope.throughput, INTERACTIVITY)]
    if len(rows) > 1:
        asked.append(("Most interactive", INTERACTIVITY, scope.throughput))
    asked.append(("Cheapest", _PER_DOLLAR, INTERACTIVITY))
    found = {opening: _best(rows, name, beside, scope.names) for opening, name, beside in asked}
    return [f"{opening}: {sentence}" for opening, sentence in found.items() if sentence]


def _contenders(rows: Sequence[Result], scope: Scope) -> list[Result]:
    """A search gives its own answer, unless the user has asked with another condition."""
    return [row for row in rows if row.is_trusted and (scope.where or not row.search)]


def part(scope: Scope) -> Part:
    """An experiment has its own verdict against the point that it changed, and so takes no headline from the recipe."""
    if scope.asked and not scope.asked.succeeded():
        return Part([Finding(Urgency.WARNING, scope.asked.succeeded().why_empty)])
    has_real = any(row.is_trusted and not row.simulated for row in scope.asked)
    findings = []
    for group, shown in zip(scope.workloads, scope.shown_workloads, strict=True):
        if not _contenders(group.rows, scope) or (has_real and group.rows[0].simulated):
            continue
        heading = f"{group.title}, within {scope.where}" if scope.where else group.title
        rows = _contenders(shown.rows, scope)
        if scope.where and not rows:
            findings.append(Finding(Urgency.ANSWER, choosing.why_none(group.rows, scope.where), heading=heading))
        elif said := _extremes([row for row in rows if not is_experiment(row)] or rows, scope):
            findings.append(Finding(Urgency.ANSWER, said[0], said[1:], heading))
    return Part(findings)
