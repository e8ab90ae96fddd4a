"""Fit a metric against the level of load, to predict its value at a level that has not been tried.

Both axes are logarithmic, so a metric with a slope of 0.5 doubles at four times the load.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from slurm_bench.contract.search import Axis, Estimate, Trial
from slurm_bench.metrics.table import METRICS, Metric

_LATENCY_SLOPE = {"ttft": 0.6, "tpot": 0.45, "itl": 0.45, "e2e": 0.45}
"""The slope of each latency that is usual on GPUs. It is the prior of the fit."""
THROUGHPUT_SLOPE = {"concurrency": 0.55, "rate": 1.0}
"""The usual slope of throughput along each axis. It is the prior for every metric that is not a latency."""
_PRIOR_SLOPE_ERROR = 0.3
"""The standard error of those priors."""
_MIN_LATENCY_SLOPE = 0.1
"""A fitted latency rises at least this steeply."""
_CURVATURE = 0.08
"""A curve is expected to stray from its tangent by this much, times the square of the distance."""
_MIN_ERROR = 0.003
"""No knot is taken to have a smaller standard error than this."""
_ONE_SIDED_ERROR = 0.3
"""The standard error that is given to an estimate that is only a lower or an upper bound."""


class Knot(NamedTuple):
    """One trial's estimate of one metric, on logarithmic axes."""

    log_level: float
    log_value: float
    error: float
    """The standard error of `log_value`."""


def _knot(level: float, estimate: Estimate) -> Knot:
    error = (estimate.down + estimate.up) / 2 if estimate.is_two_sided else _ONE_SIDED_ERROR
    return Knot(math.log(level), math.log(estimate.value), max(error, _MIN_ERROR))


def knots_for(name: str, trials: Sequence[Trial]) -> list[Knot]:
    """Return a knot for each trial that has a positive estimate of the metric `name`, in the order of the levels."""
    estimates = [(trial.level, trial.estimate(name)) for trial in trials]
    return sorted(_knot(level, estimate) for level, estimate in estimates if estimate and estimate.value > 0)


class Curve:
    """The metric `name` as a function of the level, fitted to these trials."""

    def __init__(self, name: str, axis: Axis, trials: Sequence[Trial]) -> None:
        metric = METRICS.get(name, Metric(name, ""))
        self._is_inverse = bool(metric.latency and metric.is_inverse)
        if self._is_inverse and metric.derived_from:  # Interactivity is fitted as TPOT.
            name = metric.derived_from
        self._prior_slope = _LATENCY_SLOPE[metric.latency] if metric.latency else THROUGHPUT_SLOPE[axis]
        self._min_slope = _MIN_LATENCY_SLOPE if metric.latency else -math.inf
        self.knots = knots_for(name, trials)

    def at(self, level: float) -> float:
        """Return the predicted value of the metric at a level. The curve must have at least one knot."""
        value = math.exp(self._local_fit(math.log(level)))
        return 1000 / value if self._is_inverse else value

    def _local_fit(self, log_level: float) -> float:
        """Evaluate a weighted regression line. Near and precise knots count most, and the prior slope a little."""
        weighted = [(1 / (k.error**2 + (_CURVATURE * (k.log_level - log_level) ** 2) ** 2), k) for k in self.knots]
        total = sum(weight for weight, _ in weighted)
        centre = sum(weight * knot.log_level for weight, knot in weighted) / total
        mean = sum(weight * knot.log_value for weight, knot in weighted) / total
        covariance = sum(weight * (knot.log_level - centre) * (knot.log_value - mean) for weight, knot in weighted)
        variance = sum(weight * (knot.log_level - centre) ** 2 for weight, knot in weighted)
        slope = (covariance + self._prior_slope / _PRIOR_SLOPE_ERROR**2) / (variance + 1 / _PRIOR_SLOPE_ERROR**2)
        return mean + max(slope, self._min_slope) * (log_level - centre)
