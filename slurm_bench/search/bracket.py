"""Work out what the trials so far say about one SLO: between which levels it is crossed, and where most likely.

    level ->   ... within ............ crossing ...... evidence ...... over ...
                   the highest         predicted by    the lowest      the lowest
                   clear pass          the curves      likely breach   clear breach

A `Bracket` only draws conclusions. `strategy.py` chooses the next load from them.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import takewhile

from slurm_bench.contract.conditions import Condition, Excess
from slurm_bench.contract.search import SLO, VERDICT_SIGMAS, SearchParameters, Trial, TrialKind, estimated_excess
from slurm_bench.search import dips
from slurm_bench.search.curves import Curve
from slurm_bench.search.grid import Grid

_MAX_STEP = 4
"""The crossing is predicted at most this factor beyond the levels that have been tried."""
_CLIFF_EXCESS = math.log(1.4)
"""A breach that is this much worse than the curves predicted is a cliff."""
_CRASH_SPLIT = 0.4
"""Below a crash, the bracket is split at this share and not at half, as each crash costs a start of the servers."""
_DISTRUST_RATIO = 1.3
"""Once a rough pass has proved wrong, rough passes are dropped down to this factor below the level that broke."""
_ERROR_WINDOW = math.log(1.3)
"""Trials within this distance of the crossing, as a logarithm, determine its standard error."""
_HINT_WINDOW = 0.3
"""A hint is dropped once a trial lies within this distance of it, as a logarithm."""
_SLIGHT_OVERLOAD = 1.3
"""An overload is slight if the offered rate was at most this factor above the served rate."""
_HIDDEN_OVERLOAD = 1.1
"""Up to this factor above the rate that the servers can serve, a queue grows too slowly to show."""
_BREACHES_BEFORE_RETREAT = 2
"""After more breaches in a row than this, the search steps down whatever the curves predict."""
_MAX_RETREAT_DOUBLINGS = 10
"""Those steps down double at most this many times."""
_BISECTIONS = 20
"""The number of bisections with which the fitted curves are solved for the crossing."""


def _served_rate(trials: Sequence[Trial]) -> float:
    """Return the median requests/s that were served in the overloaded trials, or infinity if there is none."""
    served = [trial.estimate("requests_per_s") for trial in trials if trial.estimates.falls_behind]
    return statistics.median([estimate.value for estimate in served if estimate] or [math.inf])


class Bracket:
    """The conclusions for one SLO from all the trials that were `sent`, for this SLO or for another.

    `hints` are results from outside the search. They shape the curves, and never count as a pass or a breach.
    """

    def __init__(self, parameters: SearchParameters, slo: SLO, sent: Sequence[Trial], hints: Sequence[Trial]) -> None:
        self.parameters = parameters
        """The search's parameters. Step 2 raises their `min` if there is a dip."""
        self.slo = slo
        self.sent = sent
        """Every trial, in the order in which it was sent. `trials` has only those that still count."""
        settings = parameters.settings_at(parameters.min)
        self.metric_names = [name for name in Condition(slo.monotone).names if name not in settings]
        """The metrics that decide whether a load meets the SLO."""

        # 1. Find where the servers give out. This comes first, because `is_within` depends on it.
        slight_overloads = [trial for trial in sent if trial.level <= _SLIGHT_OVERLOAD * _served_rate([trial])]
        self._max_rate = _served_rate(slight_overloads)
        """The rate that the servers can serve, as slight overloads have shown it, or infinity."""
        self.failed_at = min((t.level for t in sent if t.problem or self.is_overloaded(t)), default=math.inf)
        """The lowest level at which the servers failed or were overloaded, or infinity."""

        # 2. If there is a dip, move the lower bound up into it, and drop everything below. Without one, the floor is 0.
        self.samples = [self._dip_sample(trial) for trial in sent if self._is_dip_sample(trial)]
        """The trials as `dips.py` reads them, including those below a dip."""
        floor = dips.floor_level(self.samples, parameters.min)
        if floor:
            self.parameters = replace(parameters, min=Grid(parameters).after(floor))
        self.hints = [hint for hint in hints if hint.level > floor]
        above_floor = [trial for trial in sent if trial.level > floor]

        # 3. If a rough pass has proved wrong, drop the rough passes near and above the breach that shows it.
        breach = self._lowest_breach_under_rough_pass(above_floor)
        self.trusts_coarse_trials = math.isinf(breach)
        """False once a rough pass has proved wrong. The search then sends verdict trials in place of coarse ones."""
        trusted = [t for t in above_floor if t.level < breach / _DISTRUST_RATIO or not self._is_rough_pass(t)]

        # 4. Drop the passes that were too short to show an overload, and the rough trials that were repeated.
        self.served_rate = _served_rate(trusted)
        """The rate that was served under any overload, slight or heavy, or infinity."""
        self.trials = [t for t in trusted if not self._may_hide_overload(t) and not self._is_rough_and_repeated(t)]
        """The trials that still count, in the order in which they were sent."""

        # 5. Sort the clear verdicts to the two sides of the crossing. No breach below an answer counts.
        passes, breaches = self._latest_verdicts()
        self.full_passes = [trial for trial in passes if slo.monotone in trial.meets]
        """The full trials whose measured metrics meet the SLO's monotone clauses. The best of them is the answer."""
        highest_answer = max((trial.level for trial in self.full_passes), default=0)
        self._breaches = [trial for trial in breaches if trial.level > highest_answer]
        self.clear_breach = self._breaches[0] if self._breaches else None
        """The upper end of the bracket: the lowest trial above all answers that clearly broke the SLO."""
        self.ceiling = self.clear_breach.level if self.clear_breach else math.inf
        """The level of `clear_breach`, or infinity."""
        self.within = max((t for t in passes if t.level < self.ceiling), key=lambda trial: trial.level, default=None)
        """The lower end of the bracket: the highest trial below `clear_breach` that clearly met the SLO."""

    # The helpers of those steps.

    def _is_dip_sample(self, trial: Trial) -> bool:
        is_informative = self.can_fit(trial) or self.is_within(trial) is not None
        return trial.level < self.failed_at and is_informative and not self._is_rough_and_repeated(trial)

    def _dip_sample(self, trial: Trial) -> dips.Sample:
        """Return a trial as a sample. Where its excess is a range, the sample passes only if all of the range does."""
        bounds = self.excess(trial)
        excess = bounds.least if bounds.least > 0 else bounds.most
        estimate = trial.estimate(self.parameters.maximize)
        throughput = estimate.value if estimate and estimate.is_two_sided else 0
        return dips.Sample(trial.level, excess, trial.kind, self.is_rough(trial), throughput)

    def _is_rough_pass(self, trial: Trial) -> bool:
        return self.is_rough(trial) and bool(self.is_within(trial))

    def _lowest_breach_under_rough_pass(self, trials: Sequence[Trial]) -> float:
        """Return the lowest level that broke the SLO although it, or a higher level, had a rough pass; or infinity.

        A load can begin well and break the SLO later, as when the KV cache fills.
        """
        highest = max((trial.level for trial in trials if self._is_rough_pass(trial)), default=0)
        return min((t.level for t in trials if t.level <= highest and self.is_within(t) is False), default=math.inf)

    def _may_hide_overload(self, trial: Trial) -> bool:
        """Return whether a short trial passed above the served rate, where only a full trial shows the queue."""
        return trial.level > self.served_rate and trial.kind != TrialKind.FULL and bool(self.is_within(trial))

    def _is_rough_and_repeated(self, trial: Trial) -> bool:
        return self.is_rough(trial) and self.was_repeated(trial)

    def _latest_verdicts(self) -> tuple[list[Trial], list[Trial]]:
        """Return the passes, and the breaches from the lowest up. At each level, only the last clear verdict counts."""
        latest = {trial.level: trial for trial in self.trials if self.is_within(trial) is not None}.values()
        breaches = sorted((trial for trial in latest if not self.is_within(trial)), key=lambda trial: trial.level)
        return [trial for trial in latest if self.is_within(trial)], breaches

    # What one trial shows.

    def is_within(self, trial: Trial) -> bool | None:
        """Return the trial's verdict: True for a clear pass, False for a clear breach, and None if it is unclear.

        A full trial that was sent for this SLO is never unclear. It passes if its measured metrics meet the SLO, and
        one that was aborted is a breach.
        """
        if trial.problem or self.is_overloaded(trial):
            return False
        if trial.kind == TrialKind.FULL and trial.where == self.slo.monotone:
            return self.slo.monotone in trial.meets
        excess = self.excess(trial, VERDICT_SIGMAS)
        if excess.least > 0:
            return False
        return True if excess.most < 0 else None

    def excess(self, trial: Trial, sigmas: float = 0) -> Excess:
        """Return the range of the trial's excess, if each metric is within `sigmas` standard errors of its estimate."""
        settings = self.parameters.settings_at(trial.level)
        return estimated_excess(self.slo.monotone, trial.estimates.metrics, settings, sigmas)

    def is_overloaded(self, trial: Trial) -> bool:
        """Return whether the servers fell behind the trial's rate, or must have, by too little for a queue to show."""
        return trial.estimates.falls_behind or self._max_rate < trial.level <= _HIDDEN_OVERLOAD * self._max_rate

    def is_rough(self, trial: Trial) -> bool:
        """Return whether what the trial says about the SLO depends on a rough estimate."""
        estimates = map(trial.estimate, self.metric_names)
        return any(estimate and estimate.rough for estimate in estimates) and not self._has_measured_breach(trial)

    def _has_measured_breach(self, trial: Trial) -> bool:
        """Return whether the estimates that are not rough break the SLO by themselves, if only within their noise."""
        measured = {name: estimate for name, estimate in trial.estimates.metrics.items() if not estimate.rough}
        return estimated_excess(self.slo.monotone, measured, self.parameters.settings_at(trial.level), 0).least > 0

    def can_fit(self, trial: Trial) -> bool:
        """Return whether the trial shows how far it is from the SLO. A failure, a bound or a goodput of 0 does not."""
        estimates = [trial.estimate(name) for name in self.metric_names if name != "requests_failed"]
        return not trial.problem and all(each and each.is_two_sided and each.value for each in estimates)

    def was_repeated(self, trial: Trial) -> bool:
        """Return whether a verdict trial or a full trial was sent later at the same level."""
        later = takewhile(lambda other: other is not trial, reversed(self.sent))
        return any(other.level == trial.level and not other.is_coarse for other in later)

    def missing_metrics(self, trial: Trial) -> list[str]:
        """Return the metrics that a trial for this SLO did not give, if its other metrics leave the verdict open."""
        if trial.where != self.slo.monotone or trial.problem or trial.estimates.falls_behind:
            return []
        excess = self.excess(trial)
        is_open = excess.least < 0 <= excess.most
        return [name for name in self.metric_names if name not in trial.estimates.metrics] if is_open else []

    # What the trials show together.

    @property
    def has_cheap_coarse_trials(self) -> bool:
        """False at a rate, where a coarse trial runs for several waves, and with `window: whole`, which sends none."""
        return self.parameters.axis == "concurrency" and any(trial.is_coarse for trial in self.sent)

    @property
    def _below_ceiling(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.level < self.ceiling]

    @cached_property
    def evidence(self) -> Trial | None:
        """The lowest trial that broke the SLO: `clear_breach`, or a lower, unclear one with which the curves agree."""
        # Strictly above any answer.
        floor = max([self.crossing, *(trial.level * 1.0001 for trial in self.full_passes)])
        unclear = [trial for trial in self._below_ceiling if trial.level >= floor and self._has_measured_breach(trial)]
        return min(unclear, key=lambda trial: trial.level, default=self.clear_breach)

    @cached_property
    def is_cliff(self) -> bool:
        """Whether `clear_breach` is a failure, an overload, or far worse than the trials below it predict."""
        breach = self.clear_breach
        if not breach:
            return False
        if breach.problem or self.is_overloaded(breach):
            return True
        predicted = self._predicted_excess(self._fit(self._below_ceiling), breach.level)
        return self.excess(breach).least - predicted > _CLIFF_EXCESS

    @cached_property
    def crossing(self) -> float:
        """The best guess at the highest level that meets the SLO. It need not lie on the grid."""
        return min(self._predicted_crossing(), self._retreat_level())

    @property
    def crossing_error(self) -> float:
        """The standard error of the crossing's logarithm, or 0 if it cannot be estimated.

        It is the pooled error of the excess in the trials near the crossing, over the slope of the curves there.
        """
        near = [t for t in self.trials if abs(math.log(t.level / self.crossing)) < _ERROR_WINDOW and self.can_fit(t)]
        errors = [(self.excess(t, 1).most - self.excess(t, 1).least) / 2 for t in near if not self.is_rough(t)]
        curves = self._fit(self.trials)
        rise = self._predicted_excess(curves, self.crossing * 1.1) - self._predicted_excess(curves, self.crossing / 1.1)
        if not errors or not min(errors) or self.is_cliff or not rise > 0:
            return 0
        return math.log(1.1**2) / rise / math.sqrt(sum(error**-2 for error in errors))

    def _predicted_crossing(self) -> float:
        """Return where the curves cross the SLO inside the bracket, unless they cannot be trusted that far."""
        parameters, breach, within = self.parameters, self.clear_breach, self.within
        levels = [trial.level for trial in self.trials]
        high = breach.level if breach else min(parameters.max, max(levels, default=parameters.max) * _MAX_STEP)
        low = within.level if within else max(parameters.min, min(levels, default=parameters.min) / _MAX_STEP)
        fitted = self._solve(self.trials, min(low, high), high)
        if not breach or (self.can_fit(breach) and not self.is_cliff):
            return fitted

        # After an overload, try the rate that was served. But the overload may have slowed the servers.
        has_passed_served_rate = within and within.level >= _HIDDEN_OVERLOAD * self.served_rate
        if self.served_rate < high and not has_passed_served_rate:
            return min(fitted, max(self.served_rate, within.level if within else parameters.min))

        # With no pass yet, take the largest step down, unless `clear_breach` shows how far off it is.
        shows_distance = self.can_fit(breach) and not self.is_overloaded(breach)
        if not within:
            return fitted if shows_distance else max(parameters.min, min(fitted, high / _MAX_STEP))

        # Several breaches give a curve beyond the cliff. Follow it down, if it crosses clearly inside the bracket.
        from_above = self._solve(self._breaches, low, high)
        if sum(map(self.can_fit, self._breaches)) > 1 and low * 1.01 < from_above < high:
            return from_above

        # Otherwise bisect, or stop lower if the trials below the cliff predict a crossing before the middle.
        middle = low * math.pow(high / low, _CRASH_SPLIT if breach.problem else 0.5)
        from_below = min(self._solve(self._below_ceiling, low, high), middle)
        return max(fitted, from_below) if shows_distance else from_below

    def _retreat_level(self) -> float:
        """Return a cap on the crossing, for when trial after trial breaks the SLO although the curves predict a pass.

        The step down from the ceiling doubles with each breach, as far as the middle of the bracket.
        """
        breaches = sum(1 for _ in takewhile(self._prolongs_retreat, reversed(self.trials)))
        if breaches <= _BREACHES_BEFORE_RETREAT:
            return math.inf
        doublings = min(breaches - _BREACHES_BEFORE_RETREAT, _MAX_RETREAT_DOUBLINGS)
        lowest = math.sqrt(self.within.level * self.ceiling) if self.within else self.parameters.min
        return max(self.ceiling / math.pow(1 + self.parameters.precision, 2**doublings), lowest)

    def _prolongs_retreat(self, trial: Trial) -> bool:
        return not trial.is_coarse and self.is_within(trial) is False and trial.level >= self.ceiling

    def _fit(self, trials: Sequence[Trial]) -> dict[str, Curve]:
        """Return a curve for each metric of the SLO that has data, from these trials and the hints far from any."""
        served = [trial for trial in trials if not trial.problem]
        hints = [h for h in self.hints if all(abs(math.log(h.level / t.level)) > _HINT_WINDOW for t in self.trials)]
        curves = {name: Curve(name, self.parameters.axis, [*served, *hints]) for name in self.metric_names}
        return {name: curve for name, curve in curves.items() if curve.knots}

    def _predicted_excess(self, curves: dict[str, Curve], level: float) -> float:
        values = self.parameters.settings_at(level) | {name: curve.at(level) for name, curve in curves.items()}
        return Condition(self.slo.monotone).excess(values, values).least

    def _solve(self, trials: Sequence[Trial], low: float, high: float) -> float:
        """Return the level between `low` and `high` at which the curves through these trials cross the SLO."""
        curves = self._fit(trials)
        if self._predicted_excess(curves, high) < 0:
            return high
        for _ in range(_BISECTIONS):
            middle = math.sqrt(low * high)
            low, high = (middle, high) if self._predicted_excess(curves, middle) < 0 else (low, middle)
        return low
