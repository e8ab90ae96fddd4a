"""For one limit: the load to send next, or how the search has ended."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from slurm_bench.contract.search import SearchState, Trial, TrialKind
from slurm_bench.search import dips, pruning
from slurm_bench.search.bracket import Bracket
from slurm_bench.search.curves import Curve
from slurm_bench.search.grid import Grid
from slurm_bench.search.outcomes import Outcomes
from slurm_bench.search.peak import Peak

_MOST_TRIALS_A_LIMIT, _MOST_UNCLEAR = 40, 10
# As shares of the precision: how far above the limit the evidence is sought, how far above it will do, and how far
# below it noise may put the answer.
_AIM, _NEAR_ENOUGH, _MOST_GUARD = 0.4, 0.7, 0.9
_CAPACITY_STOPS = (1, 1.15)
_NEAR = math.log(1.15)
_DOUBTED_EXCESS, _CONFIRMS_WITHIN = 0.15, 1.25
_LOOKS_PAST_THE_LIMIT = 1.5
_MOST_TRIALS_TO_LOOK = 28


class Step(NamedTuple):
    level: float
    kind: TrialKind


class Strategy:
    """`capacity` is the concurrency that the KV cache holds, where the servers tell."""

    def __init__(self, bracket: Bracket, others: Sequence[pruning.Competitor], capacity: float | None) -> None:
        self._bracket = bracket
        self._plan = bracket.plan
        self._grid = Grid(bracket.plan)
        self._rival = max(others, key=lambda rival: rival.guaranteed, default=None)
        self._capacity = capacity
        self._peak = Peak(bracket)
        self._answer = max(bracket.answers, key=self._worth, default=None)
        self._endings = Outcomes(bracket, self._answer)

    def _worth(self, trial: Trial) -> float:
        estimate = trial.estimates.metrics.get(self._plan.maximize)
        return estimate.value if estimate and self._peak.is_passed else trial.level

    def next_step(self) -> Step | SearchState:
        bracket, plan = self._bracket, self._plan
        if not bracket.sent:
            return Step(self._grid.nearest(self._start()), TrialKind.COARSE)
        if bracket.lacks(last := bracket.sent[-1]):  # It may be a figure that only a whole point has.
            return self._endings.unmeasured(last) if last.kind == TrialKind.FULL else Step(last.level, TrialKind.FULL)
        if len(bracket.sent) >= _MOST_TRIALS_A_LIMIT * len(plan.slos):
            return self._endings.unsettled()
        if bracket.over and bracket.over.level <= plan.min:
            return self._at_lowest(bracket.over)
        if outdone := self._outdone():
            return self._look_past_the_limit() or outdone
        if self._peak.is_passed:
            return self._at_peak()
        return self._settle() or self._close_in()

    def _start(self) -> float:
        if any(map(self._bracket.has_metrics, self._bracket.hints)):
            return self._bracket.crossing
        return self._rival.level if self._rival else math.sqrt(self._plan.min * self._plan.max)

    def _at_lowest(self, over: Trial) -> Step | SearchState:
        """The lowest load broke the limit. The limit is unmet only if no dip in latency lies above that load."""
        if step := self._survey(over, self._plan.max):
            return step
        return Step(self._plan.min, TrialKind.VERDICT) if self._doubts(over) else self._endings.unmet(over)

    def _look_past_the_limit(self) -> Step | None:
        """Check that latency goes on rising past the limit, where a scout is cheap and no cliff is in the way."""
        bracket, evidence = self._bracket, self._bracket.evidence
        if not evidence or not bracket.has_cheap_coarse_trials or (bracket.within and bracket.is_cliff):
            return None
        if len(bracket.sent) >= _MOST_TRIALS_TO_LOOK * len(self._plan.slos):  # The rest are for the answer.
            return None
        return self._survey(evidence, _LOOKS_PAST_THE_LIMIT * evidence.level)

    def _survey(self, over: Trial, at_least: float) -> Step | None:
        """The next load in the search for a dip above `over`. It stays within the KV cache and below any failure."""
        bracket, plan = self._bracket, self._plan
        most = min(plan.max, self._capacity or math.inf)
        if math.isfinite(bracket.failed_at):  # Each further crash would cost a start of the servers.
            most = min(most, max((sample.level for sample in bracket.samples), default=0))
        survey = dips.Survey(bracket.samples, over.level, most)
        own = [trial for trial in bracket.sent if trial.where == bracket.slo.monotone]
        promising = survey.promising()
        if promising and not any(trial.level == promising and trial.kind != TrialKind.COARSE for trial in own):
            return Step(promising, TrialKind.VERDICT)
        tried = {trial.level for trial in own} | {sample.level for sample in bracket.samples}
        levels = map(self._grid.nearest, survey.levels(at_least))
        return next((Step(level, TrialKind.COARSE) for level in levels if level not in tried), None)

    def _seek_peak(self) -> Step | None:
        if level := self._peak.cliff_level():
            return Step(
                level,
                TrialKind.COARSE
                if self._bracket.trusts_coarse_trials and self._peak.trusts_coarse_trials
                else TrialKind.VERDICT,
            )
        return Step(level, TrialKind.VERDICT) if (level := self._peak.next_level()) else None

    def _doubts(self, over: Trial) -> bool:
        """A rough figure is no evidence. And one load far over the limit may have met a hiccup."""
        bracket = self._bracket
        if bracket.is_rough(over):
            return over.kind == TrialKind.COARSE or over.where != bracket.slo.monotone
        near = [trial for trial in bracket.trials if over.level <= trial.level <= over.level * _CONFIRMS_WITHIN]
        is_alone = sum(bracket.is_within(trial) is False for trial in near) == 1
        is_sudden = bool(bracket.within) and bracket.is_cliff and bracket.excess(over).least > _DOUBTED_EXCESS
        return is_alone and is_sudden and not over.problem and not bracket.was_probed_again(over)

    def _settle(self) -> Step | SearchState | None:
        """Once the limit or the bound is found: the answer's own point, and then the end."""
        evidence, answer = self._bracket.evidence, self._answer
        is_answered = bool(evidence and answer and self._is_near_enough(answer, evidence))
        if not is_answered and not (self._is_closed(evidence) if evidence else self._is_at_bound()):
            return None
        if evidence and self._doubts(evidence):
            return Step(evidence.level, TrialKind.VERDICT)
        if step := self._look_past_the_limit() or self._seek_peak():
            return step
        level = self._answer_level(evidence) if evidence else self._plan.max
        if not is_answered and (not answer or answer.level < level):
            return Step(level, TrialKind.FULL)
        return self._endings.at_slo(evidence) if evidence else self._endings.at_bound()

    def _is_closed(self, evidence: Trial) -> bool:
        """Whether the load that breaks the limit is near enough to it."""
        within, root, precision = self._bracket.within, self._bracket.crossing, self._plan.precision
        if within and evidence.level <= self._grid.above(within.level):
            return True
        reach = min(max(_NEAR_ENOUGH * precision, self._bracket.error), precision)
        return evidence.level <= max(root * (1 + reach), self._grid.ceil(root))

    def _is_at_bound(self) -> bool:
        at_bound = [trial for trial in self._bracket.trials if trial.level >= self._plan.max]
        return any(self._bracket.is_within(trial) or trial.kind != TrialKind.COARSE for trial in at_bound)

    def _answer_level(self, evidence: Trial) -> float:
        """Within the precision of the evidence, unless the noise leaves that in doubt."""
        guard = min(self._bracket.error, _MOST_GUARD * self._plan.precision)
        level = self._grid.below(evidence.level)
        return min(level, self._grid.nearest(self._bracket.crossing / (1 + guard))) if guard else level

    def _is_near_enough(self, answer: Trial, evidence: Trial) -> bool:
        """A second answer is not worth its time for a gain that is within the precision."""
        plan = self._plan
        if evidence.level <= self._grid.above(answer.level):
            return True
        curve = Curve(plan.maximize, plan.axis, self._bracket.trials)
        gain = curve.at(self._bracket.crossing) / curve.at(answer.level) if curve.knots else math.inf
        is_near = evidence.level <= self._grid.above(answer.level * (1 + plan.precision))
        return is_near and gain <= 1 + plan.precision and not self._bracket.is_cliff

    def _close_in(self) -> Step:
        bracket, grid, precision = self._bracket, self._grid, self._plan.precision
        root, evidence, within = bracket.crossing, bracket.evidence, bracket.within
        measured = [trial for trial in bracket.trials if bracket.has_metrics(trial) or trial.kind == TrialKind.COARSE]
        is_near = any(abs(math.log(trial.level / root)) < _NEAR for trial in measured) and not bracket.is_cliff
        level = root * (1 + _AIM * precision * 2 ** self._passes_in_a_row())
        if self._answer and root <= grid.above(self._answer.level):
            level = max(level, grid.above(self._answer.level))
        if self._is_losing():  # Farther from the limit, the verdict comes sooner.
            level *= 1 + precision
            is_near = True
        if within and not evidence and (stop := self._capacity_stop(within.level, level)):
            level = stop
            is_near = False
        level = grid.ceil(level) if is_near else grid.nearest(level)
        level = min(level, grid.before(evidence.level)) if evidence else level
        level = max(level, grid.after(within.level)) if within else level
        if level > bracket.served_rate or self._probes_cannot_tell(level):
            return Step(level, TrialKind.FULL)
        was_tried = any(trial.level == level for trial in bracket.trials)
        return Step(
            level, TrialKind.VERDICT if is_near or was_tried or not bracket.trusts_coarse_trials else TrialKind.COARSE
        )

    def _probes_cannot_tell(self, level: float) -> bool:
        """Where a figure hugs the limit, probes stay unclear for ever. A whole point always has a verdict."""
        bracket = self._bracket
        unclear = [t.level for t in bracket.trials if t.kind == TrialKind.VERDICT and bracket.is_within(t) is None]
        is_last_left = bool(bracket.evidence and bracket.evidence.level <= self._grid.after(level))
        is_unclear_here = unclear.count(level) >= (1 if is_last_left else 2)
        return is_unclear_here or len(unclear) >= _MOST_UNCLEAR * len(self._plan.slos)

    def _capacity_stop(self, within: float, wanted: float) -> float | None:
        """Where the KV cache is full, a cliff is likely. So the search steps up to it, and a little past."""
        stops = [self._capacity * share for share in _CAPACITY_STOPS] if self._capacity else []
        return next((stop for stop in stops if within * (1 + self._plan.precision) < stop < wanted), None)

    def _passes_in_a_row(self) -> int:
        """On a flat curve the limit recedes with each probe, so the steps grow."""
        bracket, passes = self._bracket, 0
        for trial in reversed(bracket.trials):
            if trial.kind != TrialKind.VERDICT or bracket.excess(trial).least > 0:
                break
            passes += 1
        return max(0, passes - 1)

    def _at_peak(self) -> Step | SearchState:
        peak, grid, over = self._peak, self._grid, self._bracket.over
        if step := self._seek_peak() or self._look_past_the_limit():
            return step
        if not peak.is_confirmed:
            return Step(peak.beyond.level, TrialKind.VERDICT)
        level = min(grid.nearest(peak.level), grid.below(over.level) if over else math.inf)
        if any(answer.level == level or peak.is_reached_by(answer) for answer in self._bracket.answers):
            return self._endings.at_peak(peak.beyond)
        return Step(level, TrialKind.FULL)

    def _outdone(self) -> SearchState | None:
        rival, evidence = self._rival, self._bracket.evidence
        if not rival or not self._plan.prunable or self._answer or (evidence and self._doubts(evidence)):
            return None
        most = pruning.at_most(self._bracket)
        return self._endings.pruned(most, rival) if rival.is_clearly_above(most) else None

    def _is_losing(self) -> bool:
        if not self._rival or not self._plan.prunable or self._bracket.evidence:
            return False
        curve = Curve(self._plan.maximize, self._plan.axis, self._bracket.trials)
        if not curve.knots:
            return False
        return self._rival.is_clearly_above(curve.at(self._bracket.crossing) * (1 + 3 * self._plan.precision))
