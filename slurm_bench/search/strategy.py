"""Choose the next load for one SLO, or end its search. `Strategy.next_step` lists the rules in their order."""

from __future__ import annotations

import math
from itertools import takewhile
from typing import NamedTuple

from slurm_bench.contract.search import SearchState, Trial, TrialKind
from slurm_bench.search import dips, pruning
from slurm_bench.search.bracket import Bracket
from slurm_bench.search.curves import Curve
from slurm_bench.search.grid import Grid
from slurm_bench.search.outcomes import Outcomes
from slurm_bench.search.peak import Peak

# Numbers of trials, for each SLO of the search:
_MAX_TRIALS = 40
"""After this many trials, the search gives up."""
_MAX_TRIALS_FOR_DIPS = 28
"""After this many, it no longer looks for a dip above the evidence. The rest are kept for the answer."""
_MAX_UNCLEAR_TRIALS = 10
"""After this many unclear verdict trials, it narrows the bracket with full trials only."""
# Multiples of the search's precision:
_AIM_ABOVE = 0.4
"""A trial aims this far above the crossing, so that it is likely to become the evidence."""
_CLOSE_ENOUGH = 0.7
"""Evidence that lies this far above the crossing is always close enough."""
_MAX_NOISE_MARGIN = 0.9
"""Noise may move the answer at most this far below the crossing."""
_LOSING_MARGIN = 3
"""A layout is probably losing if it would be clearly behind a competitor even with this much more throughput."""
# Ratios between two levels:
_KV_CAPACITY_STOPS = (1, 1.15)
"""On its way up, the search stops at these multiples of the concurrency that the KV cache holds."""
_NEAR_CROSSING = 1.15
"""Once a trial lies this close to the crossing, verdict trials take over from coarse trials."""
_DIP_REACH = 1.5
"""Before the search ends, it tries a level at least this far above the evidence, to rule out a dip."""
_CONFIRMING_RANGE = 1.25
"""A second breach at most this far above a sudden one confirms it."""
_SUSPECT_EXCESS = 0.15
"""A single breach at a cliff may be a hiccup if its excess, which is a logarithm, is above this."""


class Step(NamedTuple):
    """The trial to send next."""

    level: float
    kind: TrialKind


class Strategy:
    """One decision for one SLO. A new strategy is made after every trial.

    `competitor` is the best of the other layouts. `kv_capacity` is the concurrency that the KV cache holds, if the
    servers report it.
    """

    def __init__(self, bracket: Bracket, competitor: pruning.Competitor | None, kv_capacity: float | None) -> None:
        self._bracket = bracket
        self._parameters = bracket.parameters
        self._precision = bracket.parameters.precision
        self._grid = Grid(bracket.parameters)
        self._competitor = competitor
        self._kv_capacity = kv_capacity
        self._peak = Peak(bracket)
        self._answer = max(bracket.full_passes, key=self._rank_answer, default=None)
        """The best answer that has been measured so far."""
        self._outcomes = Outcomes(bracket, self._answer)

    def next_step(self) -> Step | SearchState:
        """Return the trial to send next, or the final state if the search has ended. The first rule that fits wins."""
        bracket = self._bracket
        # 1. Nothing has been sent.
        if not bracket.sent:
            return Step(self._grid.nearest(self._first_level()), TrialKind.COARSE)
        # 2. The last trial lacks a metric of the SLO. It may be one that only a full trial gives.
        last = bracket.sent[-1]
        if bracket.missing_metrics(last):
            return self._outcomes.unmeasured(last) if last.kind == TrialKind.FULL else Step(last.level, TrialKind.FULL)
        # 3. The budget of trials is spent.
        if len(bracket.sent) >= _MAX_TRIALS * len(self._parameters.slos):
            return self._outcomes.unsettled()
        # 4. The lower bound breaks the SLO, so only a dip above it can meet the SLO.
        if bracket.clear_breach and bracket.clear_breach.level <= self._parameters.min:
            return self._look_for_dip(bracket.clear_breach, self._parameters.max) or self._end_unmet(
                bracket.clear_breach
            )
        # 5. A competing layout is clearly better, unless this one has a dip.
        if pruned := self._end_pruned():
            return self._rule_out_dip() or pruned
        # 6. Throughput has fallen past a peak, so the answer lies at the peak.
        if self._peak.is_passed:
            return self._rule_out_higher_peak() or self._rule_out_dip() or self._end_at_peak()
        # 7. The crossing is located, or the upper bound meets the SLO, so the answer lies there.
        if self._is_located():
            check = self._confirm_evidence() or self._rule_out_dip() or self._rule_out_higher_peak()
            return check or self._end_at_slo_or_bound()
        # 8. The bracket is still too wide.
        return self._narrow_bracket()

    def _rank_answer(self, answer: Trial) -> float:
        """Rank answers by their level, or by their throughput once more load is known to give less."""
        throughput = answer.estimate(self._parameters.maximize)
        return throughput.value if throughput and self._peak.is_passed else answer.level

    def _first_level(self) -> float:
        """Return where the hints put the crossing, or else a competitor's level.

        Without either, return the middle of the bounds, or the concurrency that the KV cache holds if that is lower.
        """
        if any(map(self._bracket.can_fit, self._bracket.hints)):
            return self._bracket.crossing
        if self._competitor:
            return self._competitor.level
        return min(math.sqrt(self._parameters.min * self._parameters.max), self._kv_capacity or math.inf)

    # The checks before an end. Each returns the trial that it still needs, or None if it is satisfied.

    def _confirm_evidence(self) -> Step | None:
        evidence = self._bracket.evidence
        return Step(evidence.level, TrialKind.VERDICT) if evidence and self._is_doubtful(evidence) else None

    def _is_doubtful(self, breach: Trial) -> bool:
        """Return whether a breach must be repeated: it is rough, or is so sudden that it may have met a hiccup."""
        bracket = self._bracket
        if bracket.is_rough(breach):
            return breach.is_coarse or breach.where != bracket.slo.monotone
        near = [trial for trial in bracket.trials if breach.level <= trial.level <= breach.level * _CONFIRMING_RANGE]
        is_alone = sum(bracket.is_within(trial) is False for trial in near) == 1
        is_sudden = bool(bracket.within) and bracket.is_cliff and bracket.excess(breach).least > _SUSPECT_EXCESS
        return is_alone and is_sudden and not breach.problem and not bracket.was_repeated(breach)

    def _rule_out_dip(self) -> Step | None:
        """Check that latency goes on rising above the evidence, if trials are cheap and no cliff is in the way."""
        bracket, evidence = self._bracket, self._bracket.evidence
        if not evidence or not bracket.has_cheap_coarse_trials or (bracket.within and bracket.is_cliff):
            return None
        if len(bracket.sent) >= _MAX_TRIALS_FOR_DIPS * len(self._parameters.slos):
            return None
        return self._look_for_dip(evidence, _DIP_REACH * evidence.level)

    def _look_for_dip(self, breach: Trial, at_least: float) -> Step | None:
        """Look for a dip from `breach` up to the level `at_least`, but within the KV cache and below any failure."""
        bracket = self._bracket
        highest = min(self._parameters.max, self._kv_capacity or math.inf)
        if math.isfinite(bracket.failed_at):  # Each further crash would cost a start of the servers.
            highest = min(highest, max((sample.level for sample in bracket.samples), default=0))
        survey = dips.DipSurvey(bracket.samples, breach.level, highest)
        sent_for_slo = [trial for trial in bracket.sent if trial.where == bracket.slo.monotone]
        promising = survey.level_to_confirm()
        if promising and not any(trial.level == promising and not trial.is_coarse for trial in sent_for_slo):
            return Step(promising, TrialKind.VERDICT)
        tried = {trial.level for trial in sent_for_slo} | {sample.level for sample in bracket.samples}
        levels = map(self._grid.nearest, survey.levels_to_explore(at_least))
        return next((Step(level, TrialKind.COARSE) for level in levels if level not in tried), None)

    def _rule_out_higher_peak(self) -> Step | None:
        """Check that no untried level gives clearly more throughput, at the edge of a cliff or on a smooth peak."""
        if level := self._peak.level_near_cliff():
            trusts_coarse_trials = self._bracket.trusts_coarse_trials and self._peak.trusts_coarse_trials
            return Step(level, TrialKind.COARSE if trusts_coarse_trials else TrialKind.VERDICT)
        level = self._peak.level_near_peak()
        return Step(level, TrialKind.VERDICT) if level else None

    # The ends of rules 4 to 7.

    def _end_unmet(self, lowest: Trial) -> Step | SearchState:
        """End as unmet, once the breach at the lower bound is beyond doubt."""
        if self._is_doubtful(lowest):
            return Step(self._parameters.min, TrialKind.VERDICT)
        return self._outcomes.unmet(lowest)

    def _end_pruned(self) -> SearchState | None:
        """Return the final state if this layout cannot beat the competitor. A layout with an answer is never pruned."""
        competitor = self._competitor
        if not competitor or not self._parameters.prunable or self._answer or self._confirm_evidence():
            return None
        max_throughput = pruning.max_possible_throughput(self._bracket)
        if not competitor.is_clearly_above(max_throughput):
            return None
        return self._outcomes.pruned(max_throughput, competitor)

    def _end_at_peak(self) -> Step | SearchState:
        """Confirm the fall past the peak, then measure the answer at the peak, and then end."""
        peak, grid, over = self._peak, self._grid, self._bracket.clear_breach
        if not peak.is_confirmed:
            return Step(peak.evidence.level, TrialKind.VERDICT)
        level = min(grid.nearest(peak.level), grid.precision_below(over.level) if over else math.inf)
        if any(answer.level == level or peak.is_reached_by(answer) for answer in self._bracket.full_passes):
            return self._outcomes.at_peak(peak.evidence)
        return Step(level, TrialKind.FULL)

    def _end_at_slo_or_bound(self) -> Step | SearchState:
        """Measure the answer just below the evidence, or at the upper bound if there is no evidence, and then end."""
        evidence, answer = self._bracket.evidence, self._answer
        level = self._answer_level(evidence) if evidence else self._parameters.max
        if answer and (answer.level >= level or self._is_answer_good_enough()):
            return self._outcomes.at_slo(evidence) if evidence else self._outcomes.at_bound()
        return Step(level, TrialKind.FULL)

    def _is_located(self) -> bool:
        """Return whether the evidence is close enough to the crossing, or else whether the upper bound has held."""
        bracket, evidence, grid = self._bracket, self._bracket.evidence, self._grid
        if not evidence:
            at_bound = [trial for trial in bracket.trials if trial.level >= self._parameters.max]
            return any(bracket.is_within(trial) or not trial.is_coarse for trial in at_bound)
        if self._is_answer_good_enough():
            return True
        if bracket.within and evidence.level <= grid.precision_above(bracket.within.level):
            return True
        tolerance = min(max(_CLOSE_ENOUGH * self._precision, bracket.crossing_error), self._precision)
        return evidence.level <= max(bracket.crossing * (1 + tolerance), grid.ceil(bracket.crossing))

    def _is_answer_good_enough(self) -> bool:
        """Return whether the answer is so close to the evidence that a second one would gain at most the precision."""
        bracket, evidence, answer = self._bracket, self._bracket.evidence, self._answer
        if not evidence or not answer:
            return False
        if evidence.level <= self._grid.precision_above(answer.level):
            return True
        curve = self._throughput_curve()
        gain = curve.at(bracket.crossing) / curve.at(answer.level) if curve.knots else math.inf
        is_within_twice = evidence.level <= self._grid.precision_above(answer.level * (1 + self._precision))
        return is_within_twice and gain <= 1 + self._precision and not bracket.is_cliff

    def _answer_level(self, evidence: Trial) -> float:
        """Return a level within the precision of the evidence, or a lower one if noise leaves the crossing in doubt."""
        margin = min(self._bracket.crossing_error, _MAX_NOISE_MARGIN * self._precision)
        level = self._grid.precision_below(evidence.level)
        return min(level, self._grid.nearest(self._bracket.crossing / (1 + margin))) if margin else level

    def _throughput_curve(self) -> Curve:
        return Curve(self._parameters.maximize, self._parameters.axis, self._bracket.trials)

    # Rule 8.

    def _narrow_bracket(self) -> Step:
        """Aim just above the crossing and strictly inside the bracket, with the shortest kind of trial that will do."""
        bracket, grid = self._bracket, self._grid
        level, needs_verdict = self._aim()
        level = grid.ceil(level) if needs_verdict else grid.nearest(level)
        if bracket.evidence:
            level = min(level, grid.before(bracket.evidence.level))
        if bracket.within:
            level = max(level, grid.after(bracket.within.level))
        if level > bracket.served_rate or self._verdicts_stay_unclear(level):
            return Step(level, TrialKind.FULL)
        if needs_verdict or not bracket.trusts_coarse_trials or any(trial.level == level for trial in bracket.trials):
            return Step(level, TrialKind.VERDICT)
        return Step(level, TrialKind.COARSE)

    def _aim(self) -> tuple[float, bool]:
        """Return the level to try, before rounding, and whether a coarse trial there would be too rough to help."""
        bracket, grid, crossing = self._bracket, self._grid, self._bracket.crossing
        # On a flat curve the crossing recedes with each trial, so the step doubles with each pass after the first.
        doublings = max(0, self._passes_in_a_row() - 1)
        level = crossing * (1 + _AIM_ABOVE * self._precision * 2**doublings)
        if self._answer and crossing <= grid.precision_above(self._answer.level):  # Only the evidence is missing.
            level = max(level, grid.precision_above(self._answer.level))
        is_losing = self._is_losing()
        if is_losing:  # Farther above the crossing, the breach that prunes this layout is clear sooner.
            level *= 1 + self._precision
        if stop := self._kv_capacity_stop(level):
            return stop, False
        levels = [trial.level for trial in bracket.trials if bracket.can_fit(trial) or trial.is_coarse]
        is_near = any(abs(math.log(tried / crossing)) < math.log(_NEAR_CROSSING) for tried in levels)
        return level, is_losing or (is_near and not bracket.is_cliff)

    def _passes_in_a_row(self) -> int:
        """Return how many of the latest trials were verdict trials whose estimates did not break the SLO."""
        verdicts = takewhile(lambda trial: trial.kind == TrialKind.VERDICT, reversed(self._bracket.trials))
        return len(list(takewhile(lambda trial: self._bracket.excess(trial).least <= 0, verdicts)))

    def _is_losing(self) -> bool:
        """Return whether this layout will probably be pruned as soon as a trial breaks the SLO."""
        if not self._competitor or not self._parameters.prunable or self._bracket.evidence:
            return False
        curve = self._throughput_curve()
        if not curve.knots:
            return False
        optimistic = curve.at(self._bracket.crossing) * (1 + _LOSING_MARGIN * self._precision)
        return self._competitor.is_clearly_above(optimistic)

    def _kv_capacity_stop(self, target: float) -> float | None:
        """Return a stop on the way up to `target`, at or just past a full KV cache, where a cliff is likely."""
        within = self._bracket.within
        if not self._kv_capacity or not within or self._bracket.evidence:
            return None
        stops = [self._kv_capacity * multiple for multiple in _KV_CAPACITY_STOPS]
        return next((stop for stop in stops if within.level * (1 + self._precision) < stop < target), None)

    def _verdicts_stay_unclear(self, level: float) -> bool:
        """Return whether a full trial must decide. Where a metric hugs its threshold, verdict trials never will."""
        bracket = self._bracket
        unclear = [t.level for t in bracket.trials if t.kind == TrialKind.VERDICT and bracket.is_within(t) is None]
        is_last_candidate = bracket.evidence and bracket.evidence.level <= self._grid.after(level)
        allowed_here = 1 if is_last_candidate else 2
        return unclear.count(level) >= allowed_here or len(unclear) >= _MAX_UNCLEAR_TRIALS * len(self._parameters.slos)
