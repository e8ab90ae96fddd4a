"""What the trials so far predict of a figure at another level of load."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from slurm_bench.contract.search import Axis, Estimate, Trial

# On GPUs a latency grows about evenly with this power of the load.
_EVEN_IN = {"concurrency": 0.75, "rate": 2.0}
# Slopes are those of logarithms: a figure with a slope of 0.5 doubles at four times the load.
_USUAL_SLOPE = {"ttft": 0.6, "tpot": 0.45, "itl": 0.45, "e2e": 0.45}
_USUAL_THROUGHPUT_SLOPE = 0.55
_LEAST_SLOPE, _MOST_SLOPE = 0.1, 4
_SAME_KNOT = math.log(1.12)
_OUTRANKS_ROUGH = math.log(1.5)
_LEAST_ERROR, _ONE_SIDED_ERROR = 0.003, 0.3


class Knot(NamedTuple):
    """Logarithms, of one trial or of several at nearly one level."""

    level: float
    value: float
    error: float

    def agrees_with(self, other: Knot) -> bool:
        """Else there is a cliff between them."""
        apart = abs(other.level - self.level)
        allowed = 1.5 * apart + 3 * math.hypot(self.error, other.error)
        return apart < _SAME_KNOT and abs(other.value - self.value) <= allowed

    def joined(self, other: Knot) -> Knot:
        share = self.error**2 / (self.error**2 + other.error**2)
        level = self.level + share * (other.level - self.level)
        return Knot(level, self.value + share * (other.value - self.value), other.error * math.sqrt(share))


def slope(first: Knot, second: Knot) -> float:
    return (second.value - first.value) / (second.level - first.level)


def _knot(level: float, estimate: Estimate) -> Knot:
    error = (estimate.down + estimate.up) / 2 if estimate.is_two_sided else _ONE_SIDED_ERROR
    return Knot(math.log(level), math.log(estimate.value), max(error, _LEAST_ERROR))


def knots_of(name: str, trials: Sequence[Trial]) -> list[Knot]:
    """In the order of their levels. A rough figure or a floor counts only where nothing better is near."""
    known = [(trial.level, trial.reading.figures[name]) for trial in trials if name in trial.reading.figures]
    solid = [_knot(level, estimate) for level, estimate in known if estimate.is_solid and estimate.value > 0]
    others = []
    for level, estimate in known:
        if estimate.is_solid or estimate.value <= 0:
            continue
        knot = _knot(level, estimate)
        is_outranked = any(abs(near.level - knot.level) < _OUTRANKS_ROUGH for near in solid)
        if not is_outranked or not estimate.rough:
            others.append(knot)
    knots: list[Knot] = []
    for knot in sorted(solid + others):
        if knots and (knots[-1].agrees_with(knot) or math.isclose(knots[-1].level, knot.level, abs_tol=1e-6)):
            knot = knots.pop().joined(knot)
        knots.append(knot)
    return knots


class Curve:
    def __init__(self, name: str, axis: Axis, trials: Sequence[Trial]) -> None:
        self._is_inverse = name.startswith("interactivity_")
        if self._is_inverse:
            name = f"tpot_{name.split('_')[1]}_ms"
        self._axis = axis
        self._kind = name.partition("_")[0]
        self.knots = knots_of(name, trials)
        if self._kind in _USUAL_SLOPE:  # A rough TTFT holds the first wave's wait, and may lie above later ones.
            self.knots = [knot for knot in self.knots if not self._is_contradicted(knot)]

    def _is_contradicted(self, knot: Knot) -> bool:
        better = (other for other in self.knots if other.error < knot.error / 2)
        return any(other.level > knot.level and other.value < knot.value for other in better)

    def at(self, level: float) -> float:
        """It needs a knot."""
        value = math.exp(self._log_at(math.log(level)))
        return 1000 / value if self._is_inverse else value

    def _log_at(self, level: float) -> float:
        knots = self.knots
        if len(knots) == 1:
            usual = _USUAL_SLOPE.get(self._kind, 1 if self._axis == "rate" else _USUAL_THROUGHPUT_SLOPE)
            return knots[0].value + usual * (level - knots[0].level)
        after = next((at for at in range(1, len(knots)) if knots[at].level >= level), len(knots) - 1)
        first, second = knots[after - 1], knots[after]
        straight = first.value + slope(first, second) * (level - first.level)
        if self._kind not in _USUAL_SLOPE:
            return straight
        if level < first.level:
            return first.value + min(max(slope(first, second), _LEAST_SLOPE), _MOST_SLOPE) * (level - first.level)
        least = second.value + _LEAST_SLOPE * (level - second.level) if level > second.level else -math.inf
        return max(self._even_between(first, second, level), least)

    def _even_between(self, first: Knot, second: Knot, level: float) -> float:
        start, end, there = (math.exp(_EVEN_IN[self._axis] * at) for at in (first.level, second.level, level))
        low, high = math.exp(first.value), math.exp(second.value)
        return math.log(max(low + (high - low) * (there - start) / (end - start), min(low, high)))
