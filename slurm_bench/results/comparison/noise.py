"""How far two figures can differ by chance: within one server start, and from one start to the next.

docs/comparing.md describes the method.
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
"""The chance that noise alone takes a figure out of one side of its 95% interval."""
_WEIGHT_OF_THE_DEFAULT = 10
"""Beside an estimate from earlier runs, the default counts as this many degrees of freedom."""
_FREEDOM_OF_A_GAP = 0.6
"""Neighbouring gaps share a run, so each is worth less than one degree of freedom."""
_OUTLYING_GAP = 5
"""A gap of this many times the median gap is a real change or a bad night, and is not noise."""
_ENOUGH_GAPS = 4
_AS_GOOD_AS_NORMAL = 200


def _upper_tail(t: float, freedom: int) -> float:
    """The share of Student's distribution above `t`, by the finite series for whole degrees of freedom."""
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
def deviations(chance: float, freedom: int | None = None) -> float:
    """How many standard deviations noise exceeds with this chance. `freedom` is None if the deviation is known."""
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
    """The standard deviation of a figure between server starts, as a share of the figure."""

    deviation: float
    freedom: int | None
    """The degrees of freedom of the estimate, or None for the default."""
    source: str
    """`default`, `starts` or `history`."""


DEFAULT = StartNoise(DEFAULT_BETWEEN_STARTS, None, "default")


def from_starts(points: Iterable[Sequence[float]], freedom: int) -> StartNoise | None:
    """Pool the scatter of points that were each measured on several starts. None if they say too little."""
    variances = [statistics.variance(map(math.log, values)) for values in points if len(values) > 1 and min(values) > 0]
    if freedom < 2 or not variances:
        return None
    return StartNoise(math.sqrt(statistics.fmean(variances)), freedom, "starts")


def gaps_of(values: Sequence[float]) -> list[float]:
    """The relative change from each run to the next."""
    return [abs(math.log(new / old)) for old, new in pairwise(values) if old > 0 and new > 0]


def from_gaps(gaps: Sequence[float], assumed: float = DEFAULT_BETWEEN_STARTS) -> StartNoise:
    """Estimate the scatter between runs from the gaps between neighbours, which a few real changes hardly move.

    A few runs can be alike by luck, so an estimate below `assumed` is weighed against it.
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
    """All that makes the ratio of two figures uncertain."""

    a: float | None
    b: float | None
    """The half-width of each figure's 95% interval within its server starts, if it is known."""
    starts: StartNoise = DEFAULT
    weight: float = math.sqrt(2)
    """How many times the deviation between starts reaches the ratio. It is 0 if both figures come from one start."""
    precision: float = 0
    """The share by which a search's answer may fall short of the best load."""

    @property
    def is_known(self) -> bool:
        return self.a is not None and self.b is not None

    def margin(self, a: float, b: float, points: int = 1, series: int = 1) -> float:
        """The largest change from `a` towards `b`, as a share of `a`, that noise alone explains.

        A gate tests many `points` on many `series` at once, and so needs a wider margin for each to be as sure.
        """
        between = deviations(ONE_SIDE / series, self.starts.freedom) * self.starts.deviation * self.weight
        widened = deviations(ONE_SIDE / points) / deviations(ONE_SIDE)
        first, second = (self.a or 0) * widened, (self.b or 0) * widened
        of_difference = math.hypot(first / a, second / a, between * math.hypot(1, b / a) / math.sqrt(2))
        if b <= 0:
            return of_difference + self.precision
        # A figure that has grown severalfold has an interval that has grown with it, which must not hide the change.
        reach = math.hypot(first / a, second / b, between)
        of_ratio = math.expm1(min(reach, 10)) if b > a else -math.expm1(-reach)
        return min(of_difference, of_ratio) + self.precision
