"""Compute how far two values of a metric can differ by chance: within one server start, and between starts.

docs/topics/comparing.md describes the method.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

from slurm_bench.contract.results import DEFAULT_BETWEEN_STARTS

ONE_SIDE = 0.025
"""The chance that noise alone takes a value beyond one given end of its 95% interval."""
_WEIGHT_OF_THE_DEFAULT = 10
"""When the default is blended with an estimate from earlier runs, it counts as this many degrees of freedom."""
_FREEDOM_OF_A_GAP = 0.6
"""The degrees of freedom that each gap adds. This is less than 1, because neighbouring gaps share a run."""
_OUTLYING_GAP = 5
"""A gap of more than this many times the median gap is a real change or an outlier run, and is not noise."""
_ENOUGH_GAPS = 4
"""The fewest gaps between successive runs from which the noise is estimated."""
_AS_GOOD_AS_NORMAL = 200
"""Above this many degrees of freedom, the normal distribution is used in place of Student's."""


def _upper_tail(t: float, freedom: int) -> float:
    """Return the probability that Student's t exceeds `t`, by the finite series for whole degrees of freedom."""
    angle = math.atan(t / math.sqrt(freedom))
    is_odd = freedom % 2 == 1
    term = math.cos(angle) if is_odd else 1.0
    total = 0.0
    for power in range(freedom % 2, freedom - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    central = 2 / math.pi * (angle + math.sin(angle) * total) if is_odd else math.sin(angle) * total
    return (1 - central) / 2


@cache
def critical_value(chance: float, freedom: int | None = None) -> float:
    """Return the one-sided critical value: the number of standard deviations that noise exceeds with this chance.

    `freedom` is the degrees of freedom of an estimated deviation, or None if the deviation is known.
    """
    low = statistics.NormalDist().inv_cdf(1 - chance)
    if freedom is None or freedom > _AS_GOOD_AS_NORMAL:
        return low
    high = 1 / chance
    while high - low > 1e-4:
        middle = (low + high) / 2
        low, high = (middle, high) if _upper_tail(middle, freedom) > chance else (low, middle)
    return high


@dataclass(frozen=True)
class StartNoise:
    """The standard deviation of a metric between server starts, as a fraction of the metric's value."""

    deviation: float
    freedom: int | None
    """The degrees of freedom of the estimate, or None for the default."""
    source: str
    """Where the deviation comes from: `default`, `starts` or `history`."""


DEFAULT = StartNoise(DEFAULT_BETWEEN_STARTS, None, "default")


def from_starts(points: Iterable[Sequence[float]], freedom: int) -> StartNoise | None:
    """Pool the variances of points that were each measured on several starts. Return None if there are too few.

    `points` holds, for each point, the value that each of its starts gave.
    """
    variances = [statistics.variance(map(math.log, values)) for values in points if len(values) > 1 and min(values) > 0]
    if freedom < 2 or not variances:
        return None
    return StartNoise(math.sqrt(statistics.fmean(variances)), freedom, "starts")


def relative_gaps(values: Sequence[float]) -> list[float]:
    """Return the gaps of a time series: the absolute log ratio between each run's value and the next run's."""
    return [abs(math.log(new / old)) for old, new in pairwise(values) if old > 0 and new > 0]


def from_gaps(gaps: Sequence[float], assumed: float = DEFAULT_BETWEEN_STARTS) -> StartNoise:
    """Estimate the deviation between runs from the gaps between neighbours, which a few real changes hardly move.

    A few runs can be alike by luck, so an estimate below `assumed` is blended with `assumed`.
    """
    if len(gaps) < _ENOUGH_GAPS:
        return StartNoise(assumed, None, "default")
    usual = [gap for gap in gaps if gap <= _OUTLYING_GAP * statistics.median_low(gaps)]
    variance = statistics.fmean(gap**2 for gap in usual) / 2
    freedom = _FREEDOM_OF_A_GAP * len(gaps)
    weight = freedom + _WEIGHT_OF_THE_DEFAULT
    if variance > assumed**2:
        return StartNoise(math.sqrt(variance), round(weight), "history")
    blended = (freedom * variance + _WEIGHT_OF_THE_DEFAULT * assumed**2) / weight
    return StartNoise(math.sqrt(blended), round(weight**2 / freedom), "history")


@dataclass(frozen=True)
class Spread:
    """The sources of uncertainty in the ratio of A's value to B's."""

    a: float | None
    b: float | None
    """The half-width of each side's 95% interval within its server starts, if it is known."""
    starts: StartNoise = DEFAULT
    weight: float = math.sqrt(2)
    """The factor by which the deviation between starts enters the ratio. It is 0 if both values come from one start."""
    precision: float = 0
    """The fraction by which a search's answer may fall short of the best load."""

    @property
    def is_known(self) -> bool:
        return self.a is not None and self.b is not None

    def margin(self, a: float, b: float, points: int = 1, series: int = 1) -> float:
        """Return the largest change from `a` towards `b`, as a fraction of `a`, that noise alone explains.

        A gate tests many `points` of many `series` at once, and needs a wider margin for the same overall confidence.
        """
        between_starts = critical_value(ONE_SIDE / series, self.starts.freedom) * self.starts.deviation * self.weight
        widened = critical_value(ONE_SIDE / points) / critical_value(ONE_SIDE)
        width_a, width_b = (self.a or 0) * widened, (self.b or 0) * widened
        of_difference = math.hypot(width_a / a, width_b / a, between_starts * math.hypot(1, b / a) / math.sqrt(2))
        if b <= 0:
            return of_difference + self.precision
        # When a value has grown severalfold, its interval has grown with it, and that must not hide the change.
        log_margin = math.hypot(width_a / a, width_b / b, between_starts)
        of_ratio = math.expm1(min(log_margin, 10)) if b > a else -math.expm1(-log_margin)
        return min(of_difference, of_ratio) + self.precision
