"""What a layout is sure to reach within a limit, and what it cannot exceed. One stops when another's is higher.

Both bounds assume that throughput grows at most as fast as the load, which holds wherever latency does not dip.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from slurm_bench.contract.results import DEFAULT_BETWEEN_STARTS
from slurm_bench.contract.search import ANSWER_ERRORS, SLO, SearchParameters, SearchRecord, Trial
from slurm_bench.search.bracket import Bracket

_FORETELLS_WITHIN = 1.6
_LUCK_OF_A_START = 1.96 * math.sqrt(2) * DEFAULT_BETWEEN_STARTS
"""Rivals run on different server starts, which alone can put one this far ahead of the other."""


class Competitor(NamedTuple):
    """Another layout's search for the same limit."""

    label: str
    guaranteed: float
    level: float
    """Its level, scaled to the GPUs of this one."""

    def is_clearly_above(self, value: float) -> bool:
        return value * (1 + _LUCK_OF_A_START) < self.guaranteed


def among(others: Iterable[SearchRecord], plan: SearchParameters, limit: SLO, gpus: int) -> list[Competitor]:
    return [
        Competitor(other.label, standing.guaranteed, level * (gpus or 1) / (other.gpus or 1))
        for other in others
        for standing in other.states
        if other.workload_key == plan.workload_key and standing.where == limit.where
        if standing.guaranteed and (level := standing.over or standing.within)
    ]


def _share_within(bracket: Bracket, trial: Trial) -> float:
    """The share of the trial's load that is sure to be within the limit."""
    if trial in bracket.answers:
        return 1 if bracket.slo.where in trial.meets else 0
    if bracket.slo.where != bracket.slo.monotone or bracket.is_rough(trial) or not bracket.has_metrics(trial):
        return 0
    if trial.level < bracket.ceiling and bracket.excess(trial, ANSWER_ERRORS).most < 0:
        return 1 / (1 + bracket.plan.precision)  # The answer may be measured at that much less load.
    if bracket.is_cliff or trial.level > bracket.crossing * _FORETELLS_WITHIN:
        return 0
    return min(bracket.crossing / trial.level, 1) / (1 + max(bracket.plan.precision, ANSWER_ERRORS * bracket.error))


def at_least(bracket: Bracket) -> float | None:
    known = [
        (trial, found) for trial in bracket.trials if (found := trial.estimates.metrics.get(bracket.plan.maximize))
    ]
    lows = [found.low(ANSWER_ERRORS) * _share_within(bracket, trial) for trial, found in known if found.is_two_sided]
    return max(lows, default=0) or None


def at_most(bracket: Bracket) -> float:
    evidence, plan = bracket.evidence, bracket.plan
    ceiling = min(bracket.ceiling, plan.max)
    if evidence and evidence is not bracket.over:  # It is not clearly over.
        ceiling = min(ceiling, evidence.level * (1 + max(plan.precision, ANSWER_ERRORS * bracket.error)))
    known = [(trial.level, found) for trial in bracket.trials if (found := trial.estimates.metrics.get(plan.maximize))]
    # Throughput may have fallen with a cliff.
    known = [(level, found) for level, found in known if level < ceiling or (level == ceiling and not bracket.is_cliff)]
    at_ceiling = min((found.high(ANSWER_ERRORS) * ceiling / level for level, found in known), default=math.inf)
    return max([at_ceiling, *(found.value for level, found in known if level < ceiling and found.is_solid)])
