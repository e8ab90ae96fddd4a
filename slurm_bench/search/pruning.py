"""Bound the throughput that a layout can reach within an SLO, so that a search that cannot win is pruned.

Each search publishes its `guaranteed_throughput`. A search is pruned when a competitor's is clearly above its own
`max_possible_throughput`. Both bounds assume that throughput grows at most as fast as the load, which holds wherever
latency does not dip.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from slurm_bench.contract.results import DEFAULT_BETWEEN_STARTS
from slurm_bench.contract.search import ANSWER_SIGMAS, SLO, Estimate, SearchRecord, Trial
from slurm_bench.search.bracket import Bracket

_MAX_EXTRAPOLATION = 1.6
"""A trial that lies more than this factor above the crossing guarantees nothing."""
_NOISE_BETWEEN_STARTS = 1.96 * math.sqrt(2) * DEFAULT_BETWEEN_STARTS
"""Competitors run on different server starts, which alone can put one ahead of the other by this share."""


class Competitor(NamedTuple):
    """Another layout's search for the same SLO, on the same workload."""

    label: str
    guaranteed: float
    """The throughput that the competitor is sure to reach within the SLO."""
    level: float
    """An end of the competitor's bracket, scaled to the number of GPUs of this search."""

    def is_clearly_above(self, throughput: float) -> bool:
        return throughput * (1 + _NOISE_BETWEEN_STARTS) < self.guaranteed


def best_competitor(others: Iterable[SearchRecord], workload_key: str, slo: SLO, gpus: int) -> Competitor | None:
    """Return the search with the highest guaranteed throughput, of the `others` that have this workload and SLO."""
    competitors = [
        Competitor(other.label, state.guaranteed, level * (gpus or 1) / (other.gpus or 1))
        for other in others
        for state in other.states
        if other.workload_key == workload_key and state.where == slo.where
        if state.guaranteed and (level := state.over or state.within)
    ]
    return max(competitors, key=lambda competitor: competitor.guaranteed, default=None)


def _throughputs(bracket: Bracket) -> list[tuple[Trial, Estimate]]:
    return [(trial, estimate) for trial in bracket.trials if (estimate := trial.estimate(bracket.parameters.maximize))]


def _level_margin(bracket: Bracket) -> float:
    """Return the factor by which the answer's level may differ from the predicted crossing."""
    return 1 + max(bracket.parameters.precision, ANSWER_SIGMAS * bracket.crossing_error)


def _share_within(bracket: Bracket, trial: Trial) -> float:
    """Return the share of the trial's load, and so of its throughput, that is sure to be within the SLO."""
    if trial in bracket.full_passes:
        return 1 if bracket.slo.where in trial.meets else 0
    if bracket.slo.where != bracket.slo.monotone or bracket.is_rough(trial) or not bracket.can_fit(trial):
        return 0
    if trial.level < bracket.ceiling and bracket.excess(trial, ANSWER_SIGMAS).most < 0:
        return 1 / (1 + bracket.parameters.precision)  # The answer may be measured at that much less load.
    if bracket.is_cliff or trial.level > bracket.crossing * _MAX_EXTRAPOLATION:
        return 0
    return min(bracket.crossing / trial.level, 1) / _level_margin(bracket)


def guaranteed_throughput(bracket: Bracket) -> float | None:
    """Return a lower bound on the throughput of the answer, or None if no trial gives one."""
    known = [(trial, estimate) for trial, estimate in _throughputs(bracket) if estimate.is_two_sided]
    bounds = [estimate.low(ANSWER_SIGMAS) * _share_within(bracket, trial) for trial, estimate in known]
    return max(bounds, default=0) or None


def max_possible_throughput(bracket: Bracket) -> float:
    """Return an upper bound on the throughput of the answer, which is infinite if no trial gives one."""
    evidence, ceiling = bracket.evidence, min(bracket.ceiling, bracket.parameters.max)
    # The evidence is not a clear breach, so the answer may be higher.
    if evidence and evidence is not bracket.clear_breach:
        ceiling = min(ceiling, evidence.level * _level_margin(bracket))
    known = [(trial.level, estimate) for trial, estimate in _throughputs(bracket) if trial.level <= ceiling]
    below = [(level, estimate) for level, estimate in known if level < ceiling]
    if bracket.is_cliff:  # At the ceiling, throughput may have fallen with the cliff.
        known = below
    at_ceiling = min((estimate.high(ANSWER_SIGMAS) * ceiling / level for level, estimate in known), default=math.inf)
    return max([at_ceiling, *(estimate.value for _, estimate in below if estimate.is_reliable)])
