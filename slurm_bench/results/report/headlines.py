"""Write the summary's headline for each workload of a sweep: the two ends of its frontier, and its cheapest point."""

from __future__ import annotations

from collections.abc import Sequence
from operator import itemgetter

from slurm_bench import markup
from slurm_bench.contract.results import show
from slurm_bench.metrics.table import INTERACTIVITY, METRICS, PERCENTILE, TTFT
from slurm_bench.results import choosing
from slurm_bench.results.comparison import judging, point_comparison
from slurm_bench.results.experiments import is_experiment
from slurm_bench.results.plotting.trace_styles import SeriesNames
from slurm_bench.results.report.model import Finding, Part, Urgency
from slurm_bench.results.report.scope import Scope
from slurm_bench.results.result import Result, grouped, series_key
from slurm_bench.results.wording import with_unit
from slurm_bench.spec.workload import level_of

_PER_DOLLAR = "total_tokens_per_dollar"


def _value_in_words(row: Result, name: str) -> str:
    if name == _PER_DOLLAR:
        total, output = (show(row[f"dollars_per_million_{kind}_tokens"]) for kind in ("total", "output"))
        return f"a million total tokens for ${total}, or a million output tokens for ${output}"
    return with_unit(row[name], name) + (f" ({PERCENTILE})" if name == INTERACTIVITY else "")


def _unranked_better(best: Result, unranked: Sequence[Result], name: str, names: SeriesNames) -> str:
    """Name the point that beats a headline's although it cannot take the headline, and say why it cannot."""
    sign = 1 if METRICS[name].higher_is_better else -1
    better = [row for row in unranked if row.judged(name) is not None and sign * row[name] > sign * best[name]]
    if not better:
        return ""
    row = max(better, key=lambda row: sign * row[name])
    why = "an experiment from rerun --set" if is_experiment(row) else "the answer of a search"
    point = f"{names.full(row)} at {row.load_label}"
    return f" {point} does better, with {_value_in_words(row, name)}, but is not ranked here because it is {why}."


def _best(rows: Sequence[Result], unranked: Sequence[Result], name: str, beside: str, names: SeriesNames) -> str | None:
    """Describe the point with the most of `name`, with its value of `beside` and the series that tie with it."""
    measured = [row for row in rows if row.judged(name) is not None]
    if not measured:
        return None
    best_by_series = [max(series, key=itemgetter(name)) for series in grouped(measured, series_key).values()]
    best, *others = sorted(best_by_series, key=itemgetter(name), reverse=True)
    changed = f", run with {best.change}" if best.changed else ""
    overloaded = ", overloaded" if best.overloaded else ""
    point = f"{names.full(best)} at {best.load_label} ({best.gpus_label}{changed}{overloaded})"
    also = f", at {_value_in_words(best, beside)}" if best.judged(beside) is not None else ""
    tied = [names.full(row) for row in others if point_comparison.is_tied(best, row, name)]
    listed = ", ".join(tied[:3]) + (f" and {len(tied) - 3} more" if len(tied) > 3 else "")
    ties = f" Too close to call against {listed}." if tied else ""
    return f"{point} gives {_value_in_words(best, name)}{also}.{ties}{_unranked_better(best, unranked, name, names)}"


def _lowest_latency(rows: Sequence[Result], unranked: Sequence[Result], name: str, names: SeriesNames) -> str | None:
    """Describe the point with the least of the latency `name`, and the series that tie with it."""
    measured = sorted((row for row in rows if row.judged(name) is not None), key=itemgetter(name))
    if not measured:
        return None
    best, *others = measured
    tied = [names.full(row) for row in others if point_comparison.is_tied(best, row, name)]
    ties = f" Too close to call against {markup.join_first(tied, 3)}." if tied else ""
    point = f"{names.full(best)} ({best.gpus_label}) with {with_unit(best[name], name)}"
    better = _unranked_better(best, unranked, name, names)
    return f"Lowest {METRICS[name].title} at {best.load_label}: {point}.{ties}{better}"


def _latencies_at_the_highest_load(rows: Sequence[Result], unranked: Sequence[Result], scope: Scope) -> list[str]:
    """Rank paced points by their latencies at the highest load, since their throughput is only the offered load."""
    highest = max(level_of(row.point.load)[:2] for row in rows)
    at_highest = [row for row in rows if level_of(row.point.load)[:2] == highest]
    beside = [row for row in unranked if level_of(row.point.load)[:2] == highest]
    metrics = judging.latency_metrics(at_highest[0])
    return list(filter(None, (_lowest_latency(at_highest, beside, name, scope.names) for name in metrics)))


def _extremes(rows: Sequence[Result], unranked: Sequence[Result], scope: Scope) -> list[str]:
    """Return the headline's sentences for the points of one workload. `unranked` are its other valid points."""
    if paced := [row for row in rows if judging.is_paced(row)]:
        cheapest = _best(paced, unranked, _PER_DOLLAR, TTFT, scope.names)
        return [
            *_latencies_at_the_highest_load(paced, unranked, scope),
            *([f"Cheapest: {cheapest}"] if cheapest else []),
        ]
    superlatives = [("Most total throughput", scope.throughput, INTERACTIVITY)]
    if len(rows) > 1:
        superlatives.append(("Most interactive", INTERACTIVITY, scope.throughput))
    superlatives.append(("Cheapest", _PER_DOLLAR, INTERACTIVITY))
    sentences = {opening: _best(rows, unranked, name, beside, scope.names) for opening, name, beside in superlatives}
    return [f"{opening}: {sentence}" for opening, sentence in sentences.items() if sentence]


def _contenders(rows: Sequence[Result], scope: Scope) -> list[Result]:
    """Return the rows that can take a headline. Searches have their own headline, unless the user gave a condition."""
    return [row for row in rows if row.is_trusted and (scope.where or not row.search)]


def part(scope: Scope) -> Part:
    """Return the headlines. An experiment takes one only if no planned point can, as it has a verdict of its own."""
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
            findings.append(Finding(Urgency.ANSWER, choosing.why_none_meets(group.rows, scope.where), heading=heading))
            continue
        ranked = [row for row in rows if not is_experiment(row)] or rows
        ranked_ids = set(map(id, ranked))
        unranked = [row for row in shown.rows if row.is_trusted and id(row) not in ranked_ids]
        if sentences := _extremes(ranked, unranked, scope):
            findings.append(Finding(Urgency.ANSWER, sentences[0], sentences[1:], heading))
    return Part(findings)
