"""One point of each arm: the changes between them, and whether either wins."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from slurm_bench.common import files
from slurm_bench.contract.paths import REQUESTS
from slurm_bench.metrics import compute, intervals
from slurm_bench.metrics.table import METRICS, TELEMETRY, TPOT, TTFT
from slurm_bench.metrics.tally import Tally
from slurm_bench.results.comparison.noise import Spread
from slurm_bench.results.comparison.start_noise import StartNoiseEstimator
from slurm_bench.results.result import Result
from slurm_bench.spec.workload import is_open_loop

_ALSO = ("output_tokens_per_s", "output_tokens_per_s_per_gpu", TTFT, TPOT, "ttft_p50_ms", "tpot_p50_ms")
"""The metrics whose changes a pair holds, beside the one that it is judged by."""


@dataclass(frozen=True)
class Change:
    a: float | None
    b: float | None
    """None for a point that failed."""
    change: float | None
    """(b - a) / a, where there is such a number."""
    noise: float | None
    """The half-width of the change's 95% interval."""
    spread: Spread | None = None
    """What that noise is made of."""

    @classmethod
    def between(cls, a: float, b: float, spread: Spread) -> Change:
        if not a:
            return cls(a, b, None, None)
        return cls(a, b, b / a - 1, spread.margin(a, b) if spread.is_known else None, spread)

    @property
    def is_beyond_noise(self) -> bool:
        return self.change is not None and self.noise is not None and abs(self.change) > self.noise

    def __str__(self) -> str:
        if self.change is None:
            return "-"
        return f"{self.change:+.1%} ± {self.noise:.1%}" if self.noise is not None else f"{self.change:+.1%} ± ?"


@dataclass(frozen=True)
class Pair:
    a: str
    b: str
    concurrency: int
    winner: str | None
    """`a` or `b`. None within the noise, or where that is not known."""
    changes: dict[str, Change]
    telemetry: dict[str, list[float | None]]
    """The readings that differ, as [a, b]."""
    forfeit: str | None = None
    """How the loser failed, or that it was overloaded or fell to zero."""
    load: str = ""
    """The concurrency, the rate or the trace's speed, in words."""
    unlike: str | None = None
    """Why no winner is named, if one side fakes what the other does not."""


def half_widths(row: Result) -> dict[str, float]:
    """The intervals of a point's figures within its server starts. They are computed if the run stored none."""
    if row.starts > 1:
        each = [half_widths(start) for start in row.each_start]
        names = set(each[0]).intersection(*each)
        return {name: math.hypot(*(own[name] for own in each)) / len(each) for name in names}
    if row.ci95:
        return dict(row.ci95)
    load = row.point.load
    tally = Tally(load.get("goodput"))
    try:
        for request in files.read_lines(row.folder / REQUESTS):
            tally.add(request)
    except (KeyError, TypeError):  # Its client gives no start times.
        return {}
    if tally.completed != row["requests"]:
        return {}
    is_open = is_open_loop(load)
    found = {name: row[name] for name in METRICS} | compute.compute_metrics(tally, row.concurrency, is_open)
    return intervals.confidence_intervals(tally, found, row.concurrency, is_open)


def noise_between(a: Result, b: Result, name: str) -> float:
    """The difference between two points' figures that noise alone explains, in the metric's unit."""
    widths = (half_widths(a).get(name), half_widths(b).get(name))
    spread = StartNoiseEstimator([a, b]).spread(a, b, name, widths)
    return float(a[name] * spread.margin(a[name], b[name])) if a[name] else 0


def is_tied(best: Result, other: Result, name: str) -> bool:
    """Whether noise alone could have put `best` ahead of `other`, by a metric of which more is better."""
    return bool(best[name] - other[name] <= noise_between(best, other, name))


def fakes_apart(a: Sequence[Result], b: Sequence[Result]) -> str | None:
    """The reason why no winner can be named, if one side fakes what the other does not."""
    first, second = ({fake for row in rows for fake in row.fakes} for rows in (a, b))
    said = [
        f"only {side} is faked by {' and '.join(sorted(own))}"
        for side, own in (("A", first - second), ("B", second - first))
        if own
    ]
    return " and ".join(said) or None


def alike(first: float | None, second: float | None) -> bool:
    return first == second or (
        first is not None and second is not None and math.isclose(first, second, rel_tol=0.05, abs_tol=0.02)
    )


def _could_be_zero(row: Result, name: str, width: float | None) -> bool:
    """One good request in a hundred is no better than none."""
    return name == "goodput_requests_per_s" and row[name] < row["requests_per_s"] / 2 and row[name] <= (width or 0)


def _load_of(a: Result, b: Result) -> str:
    """Two searches' answers may have different loads, and a search that failed has none."""
    is_shared = a.load_label == b.load_label and not any(row.is_search for row in (a, b))
    return "the search's answer" if a.slos and b.slos and not is_shared else a.load_label


def measured(a: Result, b: Result, name: str, noise: StartNoiseEstimator) -> Pair:
    """Both have the figure. Two searches' answers may also differ by the searches' precision."""
    rows, widths = {"a": a, "b": b}, {"a": half_widths(a), "b": half_widths(b)}
    precision = max(a.search_precision, b.search_precision) if a.load_label != b.load_label else 0
    changes = {}
    for key in dict.fromkeys((name, *_ALSO)):
        if a.judged(key) is not None and b.judged(key) is not None:
            spread = noise.spread(a, b, key, (widths["a"].get(key), widths["b"].get(key)))
            changes[key] = Change.between(a[key], b[key], replace(spread, precision=precision))
    higher_is_better = METRICS[name].higher_is_better
    ahead, behind = "ba" if (b[name] > a[name]) == (higher_is_better is not False) else "ab"
    wins, forfeit = changes[name].is_beyond_noise, None
    if higher_is_better and rows[ahead][name] and not rows[behind][name]:
        wins = not _could_be_zero(rows[ahead], name, widths[ahead].get(name))
        forfeit = "fell to zero" if wins else None
    readings = {key: [a[key], b[key]] for key in TELEMETRY if not alike(a[key], b[key])}
    unlike = fakes_apart([a], [b])
    winner = ahead if wins and not unlike else None
    return Pair(a.id, b.id, a.concurrency, winner, changes, readings, forfeit, _load_of(a, b), unlike)


def forfeited(a: Result, b: Result, name: str, winner: str, how: str) -> Pair:
    """Only the winner has the figure, and `how` says what became of the other point."""
    change = Change(a[name], None, None, None) if winner == "a" else Change(None, b[name], None, None)
    return Pair(a.id, b.id, a.concurrency, winner, {name: change}, {}, how, _load_of(a, b))
