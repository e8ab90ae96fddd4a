"""Compare one point of side A with its partner in side B: the changes between them, and whether either wins."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from slurm_bench.common import files
from slurm_bench.contract.paths import REQUESTS
from slurm_bench.metrics import compute, intervals
from slurm_bench.metrics.table import METRICS, TELEMETRY, TPOT, TTFT
from slurm_bench.metrics.tally import Tally
from slurm_bench.results.comparison.noise import Spread
from slurm_bench.results.comparison.start_noise import StartNoiseEstimator
from slurm_bench.results.frontier import gain_sign
from slurm_bench.results.result import Result
from slurm_bench.spec.workload import is_open_loop

_SECONDARY_METRICS = ("output_tokens_per_s", "output_tokens_per_s_per_gpu", TTFT, TPOT, "ttft_p50_ms", "tpot_p50_ms")
"""The metrics whose changes a point comparison holds, besides the metric that it is judged by."""


@dataclass(frozen=True)
class Change:
    """The change of one metric from side A to side B."""

    a: float | None
    b: float | None
    """Each side's value, or None for a point that has none."""
    change: float | None
    """(b - a) / a, or None if a value is missing or `a` is 0."""
    noise: float | None
    """The half-width of the change's 95% interval, if it is known."""
    spread: Spread | None = None
    """The sources of the noise."""

    @classmethod
    def between(cls, a: float, b: float, spread: Spread) -> Change:
        if not a:
            return cls(a, b, None, None)
        return cls(a, b, b / a - 1, spread.margin(a, b) if spread.is_known else None, spread)

    @property
    def has_unknown_noise(self) -> bool:
        return self.change is not None and self.noise is None

    @property
    def is_beyond_noise(self) -> bool:
        return self.change is not None and self.noise is not None and abs(self.change) > self.noise

    def __str__(self) -> str:
        if self.change is None:
            return "-"
        return f"{self.change:+.1%} ± {self.noise:.1%}" if self.noise is not None else f"{self.change:+.1%} ± ?"


@dataclass(frozen=True)
class PointComparison:
    """The outcome of comparing two points, whose ids are `a` and `b`."""

    a: str
    b: str
    concurrency: int
    winner: str | None
    """"a" or "b". It is None if the change is within the noise, the noise is not known, or `unlike` is set."""
    changes: dict[str, Change]
    """The changes by metric. The metric that the points are judged by comes first."""
    telemetry: dict[str, list[float | None]]
    """The telemetry metrics that differ, each as [in A, in B]."""
    forfeit: str | None = None
    """If the loser loses by default, the reason: it failed, is invalid, is overloaded or fell to zero."""
    load: str = ""
    """The concurrency, the rate or the trace's speed, in words."""
    unlike: str | None = None
    """Why no winner is named, if one side fakes what the other does not."""


class ComparedPoints(NamedTuple):
    """A `PointComparison` together with what is not part of its JSON: the judged metric, and each side's row."""

    metric: str
    outcome: PointComparison
    rows: Mapping[str, Result]


def half_widths(row: Result) -> dict[str, float]:
    """Return the half-width of each metric's 95% interval within the point's server starts.

    If the run stored no intervals, they are computed from the point's requests.
    """
    if row.starts > 1:
        per_start = [half_widths(start) for start in row.each_start]
        names = set(per_start[0]).intersection(*per_start)
        return {name: math.hypot(*(widths[name] for widths in per_start)) / len(per_start) for name in names}
    if row.ci95:
        return dict(row.ci95)
    load = row.point.load
    tally = Tally(load.get("goodput"))
    try:
        for request in files.read_lines(row.folder / REQUESTS):
            tally.add(request)
    except (KeyError, TypeError):  # The point's client does not record start times.
        return {}
    if tally.completed != row["requests"]:
        return {}
    is_open = is_open_loop(load)
    metrics = {name: row[name] for name in METRICS} | compute.compute_metrics(tally, row.concurrency, is_open)
    return intervals.confidence_intervals(tally, metrics, row.concurrency, is_open)


def noise_between(a: Result, b: Result, name: str) -> float:
    """Return the difference between two points' values of a metric that noise alone explains, in the metric's unit."""
    widths = (half_widths(a).get(name), half_widths(b).get(name))
    spread = StartNoiseEstimator([a, b]).spread(a, b, name, widths)
    return float(a[name] * spread.margin(a[name], b[name])) if a[name] else 0


def is_tied(best: Result, other: Result, name: str) -> bool:
    """Return whether noise alone could have put `best` ahead of `other` by the metric `name`."""
    return bool(abs(best[name] - other[name]) <= noise_between(best, other, name))


def unlike_fakes(a: Sequence[Result], b: Sequence[Result]) -> str | None:
    """If one side fakes what the other does not, return that as the reason why no winner can be named."""
    in_a, in_b = ({fake for row in rows for fake in row.fakes} for rows in (a, b))
    only_in = {"A": in_a - in_b, "B": in_b - in_a}
    reasons = [f"only {side} is faked by {' and '.join(sorted(fakes))}" for side, fakes in only_in.items() if fakes]
    return " and ".join(reasons) or None


def is_close(first: float | None, second: float | None) -> bool:
    """Return whether two telemetry values are too similar to mention. A missing value is close only to another."""
    if first is None or second is None:
        return first == second
    return math.isclose(first, second, rel_tol=0.05, abs_tol=0.02)


def _could_be_zero(row: Result, name: str, width: float | None) -> bool:
    """Return whether a low goodput is within its interval of zero. One good request in 100 is no better than none."""
    return METRICS[name].needs == "goodput" and row[name] < row["requests_per_s"] / 2 and row[name] <= (width or 0)


def _load_label(a: Result, b: Result) -> str:
    """Name the load of two partners. Two searches' answers may have different loads, and a failed search has none."""
    is_shared = a.load_label == b.load_label and not any(row.is_search for row in (a, b))
    return "the search's answer" if a.slos and b.slos and not is_shared else a.load_label


def by_measurement(a: Result, b: Result, name: str, noise: StartNoiseEstimator) -> PointComparison:
    """Compare two points that both have the metric `name`. Two answers may also differ by their searches' precision."""
    rows, widths = {"a": a, "b": b}, {"a": half_widths(a), "b": half_widths(b)}
    precision = max(a.search_precision, b.search_precision) if a.load_label != b.load_label else 0
    changes = {}
    for metric in dict.fromkeys((name, *_SECONDARY_METRICS)):
        if a.judged(metric) is not None and b.judged(metric) is not None:
            spread = noise.spread(a, b, metric, (widths["a"].get(metric), widths["b"].get(metric)))
            changes[metric] = Change.between(a[metric], b[metric], replace(spread, precision=precision))
    ahead, behind = ("b", "a") if gain_sign(name) * (b[name] - a[name]) > 0 else ("a", "b")
    wins, forfeit = changes[name].is_beyond_noise, None
    if METRICS[name].higher_is_better and rows[ahead][name] and not rows[behind][name]:
        wins = not _could_be_zero(rows[ahead], name, widths[ahead].get(name))
        forfeit = "fell to zero" if wins else None
    telemetry = {metric: [a[metric], b[metric]] for metric in TELEMETRY if not is_close(a[metric], b[metric])}
    unlike = unlike_fakes([a], [b])
    winner = ahead if wins and not unlike else None
    return PointComparison(a.id, b.id, a.concurrency, winner, changes, telemetry, forfeit, _load_label(a, b), unlike)


def by_forfeit(a: Result, b: Result, name: str, winner: str, reason: str) -> PointComparison:
    """Compare two points of which only the side `winner` has the metric. `reason` says what happened to the other."""
    change = Change(a[name], None, None, None) if winner == "a" else Change(None, b[name], None, None)
    return PointComparison(a.id, b.id, a.concurrency, winner, {name: change}, {}, reason, _load_label(a, b))
