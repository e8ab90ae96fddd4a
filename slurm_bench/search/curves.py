"""What the trials so far predict of a figure at another level of load."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from slurm_bench.contract.search import Axis, Estimate, Trial
from slurm_bench.metrics.table import METRICS, Metric

# A slope is one of logarithms: a figure with a slope of 0.5 doubles at four times the load. These are usual on GPUs.
_USUAL_SLOPE = {"ttft": 0.6, "tpot": 0.45, "itl": 0.45, "e2e": 0.45}
_THROUGHPUT_SLOPE = {"concurrency": 0.55, "rate": 1.0}
_SLOPE_ERROR = 0.3
_LEAST_SLOPE = 0.1
_BEND = 0.08
"""How far a curve strays from its tangent, for each square of the distance."""
_LEAST_ERROR, _ONE_SIDED_ERROR = 0.003, 0.3


class Knot(NamedTuple):
    """Logarithms."""

    level: float
    value: float
    error: float


def _knot(level: float, estimate: Estimate) -> Knot:
    error = (estimate.down + estimate.up) / 2 if estimate.is_two_sided else _ONE_SIDED_ERROR
    return Knot(math.log(level), math.log(estimate.value), max(error, _LEAST_ERROR))


def knots_of(name: str, trials: Sequence[Trial]) -> list[Knot]:
    """In the order of their levels."""
    known = [
        (trial.level, found) for trial in trials if (found := trial.estimates.metrics.get(name)) and found.value > 0
    ]
    return sorted(_knot(level, found) for level, found in known)


class Curve:
    def __init__(self, name: str, axis: Axis, trials: Sequence[Trial]) -> None:
        metric = METRICS.get(name, Metric(name, ""))
        self._is_inverse = bool(metric.latency and metric.is_inverse)
        if self._is_inverse and metric.derived_from:  # Interactivity is fitted as TPOT.
            name = metric.derived_from
        self._usual_slope = _USUAL_SLOPE[metric.latency] if metric.latency else _THROUGHPUT_SLOPE[axis]
        self._least_slope = _LEAST_SLOPE if metric.latency else -math.inf
        self.knots = knots_of(name, trials)

    def at(self, level: float) -> float:
        """It needs a knot."""
        value = math.exp(self._log_at(math.log(level)))
        return 1000 / value if self._is_inverse else value

    def _log_at(self, level: float) -> float:
        """A line through the knots, in which the near and the precise count most, and the usual slope a little."""
        weighted = [(1 / (k.error**2 + (_BEND * (k.level - level) ** 2) ** 2), k) for k in self.knots]
        total = sum(weight for weight, _ in weighted)
        centre = sum(weight * knot.level for weight, knot in weighted) / total
        mean = sum(weight * knot.value for weight, knot in weighted) / total
        rise = sum(weight * (knot.level - centre) * (knot.value - mean) for weight, knot in weighted)
        run = sum(weight * (knot.level - centre) ** 2 for weight, knot in weighted)
        slope = (rise + self._usual_slope / _SLOPE_ERROR**2) / (run + 1 / _SLOPE_ERROR**2)
        return mean + max(slope, self._least_slope) * (level - centre)
