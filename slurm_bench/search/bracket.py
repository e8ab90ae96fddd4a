"""Between which levels one limit lies, and where the curves put it."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import takewhile

from slurm_bench.contract import search
from slurm_bench.contract.conditions import Condition, Excess
from slurm_bench.contract.search import SLO, SearchParameters, Trial, TrialKind
from slurm_bench.search import dips
from slurm_bench.search.curves import Curve
from slurm_bench.search.grid import Grid

_MOST_GROWTH = 4
_SURPRISE = math.log(1.4)
_MISLEADS = 1.3
_NEAR = math.log(1.3)
_SERVED_ERROR, _NEAR_CAPACITY = 1.1, 1.3
_HALVINGS = 20
_PATIENCE = 2


def _served_rate(trials: Sequence[Trial]) -> float:
    """The requests a second that the servers managed, where they fell behind."""
    behind = [trial.estimates.metrics for trial in trials if trial.estimates.falls_behind]
    served = [figures["requests_per_s"].value for figures in behind if "requests_per_s" in figures]
    return statistics.median(served) if served else math.inf


class Bracket:
    def __init__(
        self, plan: SearchParameters, limit: SLO, trials: Sequence[Trial], hints: Sequence[Trial] = ()
    ) -> None:
        self.plan = plan
        self.slo = limit
        self.sent = trials
        self.hints = hints
        self.names = [name for name in Condition(limit.monotone).names if name not in (*plan.settings, plan.axis)]
        near = [trial for trial in trials if trial.level <= _NEAR_CAPACITY * _served_rate([trial])]
        self._capacity = _served_rate(near)
        self.failed_at = min((t.level for t in trials if t.problem or self.falls_behind(t)), default=math.inf)
        """The lowest level at which the servers failed or fell behind."""
        self.samples = [self._sample(trial) for trial in trials if self._can_sample(trial)]
        if floor := dips.floor_level(self.samples, plan.min):  # The lower bound moves up into the dip.
            self.plan = replace(plan, min=Grid(plan).after(floor))
            trials = [trial for trial in trials if trial.level > floor]
            self.hints = [hint for hint in hints if hint.level > floor]
        misled_at = self._misled_at(trials)
        self.trusts_coarse_trials = misled_at is None
        if misled_at:
            trials = [t for t in trials if t.level < misled_at / _MISLEADS or not self._began_well(t)]
        self.served_rate = _served_rate(trials)
        self.trials = trials = [t for t in trials if not self._was_too_short(t) and not self._was_redone(t)]
        """Those that still count."""
        # A later verdict at a level replaces an earlier one.
        judged = {trial.level: trial for trial in trials if self.is_within(trial) is not None}.values()
        self.answers = [trial for trial in judged if limit.monotone in trial.meets and self.is_within(trial)]
        proven = max((trial.level for trial in self.answers), default=0)
        broken = [trial for trial in judged if not self.is_within(trial) and trial.level > proven]
        self.broken = sorted(broken, key=lambda trial: trial.level)
        self.over = self.broken[0] if broken else None
        self.passed = [trial for trial in judged if self.is_within(trial) and trial.level < self.ceiling]
        self.within = max(self.passed, key=lambda trial: trial.level, default=None)

    def _can_sample(self, trial: Trial) -> bool:
        is_telling = self.has_metrics(trial) or self.is_within(trial) is not None
        return trial.level < self.failed_at and is_telling and not self._was_redone(trial)

    def _sample(self, trial: Trial) -> dips.Sample:
        excess = self.excess(trial)
        nearest = excess.least if excess.least > 0 else excess.most
        found = trial.estimates.metrics.get(self.plan.maximize)
        throughput = found.value if found and found.is_two_sided else 0
        return dips.Sample(trial.level, nearest, trial.kind, self.is_rough(trial), throughput)

    def _began_well(self, trial: Trial) -> bool:
        return self.is_rough(trial) and bool(self.is_within(trial))

    def was_probed_again(self, trial: Trial) -> bool:
        later = takewhile(lambda other: other is not trial, reversed(self.sent))
        return any(other.level == trial.level and other.kind != TrialKind.COARSE for other in later)

    def _was_redone(self, trial: Trial) -> bool:
        return self.is_rough(trial) and self.was_probed_again(trial)

    def _was_too_short(self, trial: Trial) -> bool:
        """Just above the rate that the servers manage, a queue takes a whole point to show."""
        return trial.level > self.served_rate and trial.kind != TrialKind.FULL and bool(self.is_within(trial))

    def _misled_at(self, trials: Sequence[Trial]) -> float | None:
        """Where a load that began well has broken the limit later, as when the KV cache fills."""
        highest = max((trial.level for trial in trials if self._began_well(trial)), default=0)
        return min((t.level for t in trials if t.level <= highest and self.is_within(t) is False), default=None)

    @property
    def ceiling(self) -> float:
        return self.over.level if self.over else math.inf

    @property
    def has_cheap_coarse_trials(self) -> bool:
        """A scout at a rate runs for several waves, and a search over whole windows sends no scouts."""
        return self.plan.axis == "concurrency" and any(trial.kind == TrialKind.COARSE for trial in self.sent)

    def settings_at(self, level: float) -> dict[str, object]:
        return {**self.plan.settings, self.plan.axis: level}

    def excess(self, trial: Trial, errors: float = 0) -> Excess:
        return search.excess(self.slo.monotone, trial.estimates.metrics, self.settings_at(trial.level), errors)

    def is_rough(self, trial: Trial) -> bool:
        figures = trial.estimates.metrics
        return any(name in figures and figures[name].rough for name in self.names) and not self._is_firm(trial)

    def _is_firm(self, trial: Trial) -> bool:
        figures = {name: estimate for name, estimate in trial.estimates.metrics.items() if not estimate.rough}
        return search.excess(self.slo.monotone, figures, self.settings_at(trial.level), 0).least > 0

    def falls_behind(self, trial: Trial) -> bool:
        """Just above the rate that the servers managed under a slight overload, a queue grows too slowly to show."""
        return trial.estimates.falls_behind or self._capacity < trial.level <= _SERVED_ERROR * self._capacity

    def is_within(self, trial: Trial) -> bool | None:
        """None where that is not clear. An answer's own point is judged by its figures."""
        if trial.problem or self.falls_behind(trial):
            return False
        is_own = trial.where == self.slo.monotone and trial.kind != TrialKind.COARSE
        if is_own and trial.kind == TrialKind.FULL:
            return self.slo.monotone in trial.meets
        excess = self.excess(trial, search.VERDICT_ERRORS)
        if excess.least > 0:
            return False
        return True if excess.most < 0 else None

    def lacks(self, trial: Trial) -> list[str]:
        """The figures that a trial for this limit did not give, where the others leave its verdict open."""
        if trial.where != self.slo.monotone or trial.problem or trial.estimates.falls_behind:
            return []
        excess = self.excess(trial)
        return [name for name in self.names if name not in trial.estimates.metrics and excess.least < 0 <= excess.most]

    @cached_property
    def evidence(self) -> Trial | None:
        """The lowest load that broke the limit. If that is not clear by itself, the curves must agree."""
        floor = max([self.crossing, *(trial.level * 1.0001 for trial in self.answers)])
        unclear = [trial for trial in self._below if trial.level >= floor and self._is_firm(trial)]
        return min(unclear, key=lambda trial: trial.level, default=self.over)

    @property
    def error(self) -> float:
        """The standard error of the root's logarithm, as far as the figures near it tell."""
        near = [t for t in self.trials if abs(math.log(t.level / self.crossing)) < _NEAR and self.has_metrics(t)]
        errors = [(self.excess(t, 1).most - self.excess(t, 1).least) / 2 for t in near if not self.is_rough(t)]
        curves = self._curves(self.trials)
        rise = self._predicted(curves, self.crossing * 1.1) - self._predicted(curves, self.crossing / 1.1)
        if not errors or not min(errors) or self.is_cliff or not rise > 0:
            return 0
        return math.log(1.1**2) / rise / math.sqrt(sum(error**-2 for error in errors))

    def has_metrics(self, trial: Trial) -> bool:
        """Such as a curve can be drawn through. A goodput of 0 does not say how far off the limit is."""
        found = [trial.estimates.metrics.get(name) for name in self.names if name != "requests_failed"]
        return not trial.problem and all(estimate and estimate.is_two_sided and estimate.value for estimate in found)

    def _curves(self, trials: Sequence[Trial]) -> dict[str, Curve]:
        """A hint counts only until the search has its own figure near it."""
        served = [trial for trial in trials if not trial.problem]
        hints = [hint for hint in self.hints if all(abs(math.log(hint.level / own.level)) > 0.3 for own in self.trials)]
        curves = {name: Curve(name, self.plan.axis, [*served, *hints]) for name in self.names}
        return {name: curve for name, curve in curves.items() if curve.knots}

    def _predicted(self, curves: dict[str, Curve], level: float) -> float:
        values = {**self.settings_at(level), **{name: curve.at(level) for name, curve in curves.items()}}
        return Condition(self.slo.monotone).excess(values, values).least

    def _root(self, trials: Sequence[Trial], low: float, high: float) -> float:
        curves = self._curves(trials)
        if self._predicted(curves, high) < 0:
            return high
        for _ in range(_HALVINGS):
            middle = math.sqrt(low * high)
            low, high = (middle, high) if self._predicted(curves, middle) < 0 else (low, middle)
        return low

    @property
    def _below(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.level < self.ceiling]

    @cached_property
    def is_cliff(self) -> bool:
        """Whether the lowest load that breaks the limit is far worse than the curves below it foretell."""
        over = self.over
        if not over:
            return False
        if over.problem or self.falls_behind(over):
            return True
        return self.excess(over).least - self._predicted(self._curves(self._below), over.level) > _SURPRISE

    @cached_property
    def crossing(self) -> float:
        """The level at which the limit is most likely met."""
        return min(self._foretold_root(), self._retreat())

    def _retreat(self) -> float:
        """Where load after load breaks the limit though the curves say otherwise, the steps down grow."""
        failures = sum(1 for _ in takewhile(self._is_near_failure, reversed(self.trials))) - _PATIENCE
        if failures < 1:
            return math.inf
        halfway = math.sqrt(self.within.level * self.ceiling) if self.within else self.plan.min
        return max(self.ceiling / math.pow(1 + self.plan.precision, 2 ** min(failures, _HALVINGS // 2)), halfway)

    def _is_near_failure(self, trial: Trial) -> bool:
        return trial.kind != TrialKind.COARSE and self.is_within(trial) is False and trial.level >= self.ceiling

    def _foretold_root(self) -> float:
        plan, over, within = self.plan, self.over, self.within
        growth = _MOST_GROWTH
        levels = [trial.level for trial in self.trials]
        high = over.level if over else min(plan.max, max(levels, default=plan.max) * growth)
        low = within.level if within else max(plan.min, min(levels, default=plan.min) / growth)
        root = self._root(self.trials, min(low, high), high)
        if not over or (self.has_metrics(over) and not self.is_cliff):
            return root
        is_outdated = (
            within and within.level >= _SERVED_ERROR * self.served_rate
        )  # Overload may have slowed the servers.
        if self.served_rate < high and not is_outdated:
            return min(root, max(self.served_rate, within.level if within else plan.min))
        tells_how_far = self.has_metrics(over) and not self.falls_behind(over)
        if not within:
            return root if tells_how_far else max(plan.min, min(root, high / 4))
        from_above = self._root(self.broken, low, high)
        if sum(map(self.has_metrics, self.broken)) > 1 and low * 1.01 < from_above < high:
            return from_above
        # A crash costs a start of the servers, so the next guess leans away from it.
        halfway = low * math.pow(high / low, 0.4 if over.problem else 0.5)
        from_below = min(self._root(self._below, low, high), halfway)
        return max(root, from_below) if tells_how_far else from_below
