"""For one limit: the load to send next, or how the search has ended. It reads no clock and no file."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from slurm_bench.contract.results import show
from slurm_bench.contract.search import Ending, Purpose, SearchPlan, Standing, Trial
from slurm_bench.node.supervisor.search import rivals
from slurm_bench.node.supervisor.search.bracket import Bracket
from slurm_bench.node.supervisor.search.curves import Curve
from slurm_bench.node.supervisor.search.peak import Peak
from slurm_bench.node.supervisor.search.rivals import Rival

MOST_TRIALS = 40
# As shares of the precision: how far above the limit the evidence is sought, and how far above it will do.
_AIM, _NEAR_ENOUGH = 0.4, 0.7
_GUARD_ERRORS, _MOST_GUARD = 1.0, 0.9
_CAPACITY_STOPS = (1, 1.15)
_NEAR = math.log(1.15)
_DOUBTED_EXCESS, _CONFIRMS_WITHIN = 0.15, 1.25


class Step(NamedTuple):
    level: float
    purpose: Purpose


def on_grid(plan: SearchPlan, level: float, rounding: float = 0) -> float:
    """A whole concurrency, or a rate of three digits. `rounding` is -1 for down, and 1 for up."""
    unit = 1 if plan.axis == "concurrency" else 10.0 ** (math.floor(math.log10(level)) - 2)
    units = round(level / unit + rounding * (0.5 - 1e-6))
    bounded = min(max(round(units * unit, 12), plan.min), plan.max)
    return int(bounded) if plan.axis == "concurrency" else float(bounded)


def _finely(value: float) -> str:
    """The evidence may be over the limit by less than three digits show."""
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"


class Strategy:
    """`capacity` is the concurrency that the KV cache holds, where the servers tell."""

    def __init__(self, bracket: Bracket, others: Sequence[Rival] = (), capacity: float | None = None) -> None:
        self._bracket = bracket
        self._plan = bracket.plan
        self._rival = max(others, key=lambda rival: rival.reaches, default=None)
        self._capacity = capacity
        self._peak = Peak(bracket)
        self._answer = max(bracket.answers, key=self._worth, default=None)

    def _worth(self, trial: Trial) -> float:
        estimate = trial.reading.figures.get(self._plan.maximize)
        return estimate.value if estimate and self._peak.is_passed else trial.level

    def _above(self, level: float) -> float:
        """The highest level that is within the precision of this one, or else the next."""
        return max(on_grid(self._plan, level * (1 + self._plan.precision), -1), on_grid(self._plan, level * 1.0001, 1))

    def _below(self, level: float) -> float:
        return min(on_grid(self._plan, level / (1 + self._plan.precision), 1), on_grid(self._plan, level / 1.0001, -1))

    def advise(self) -> Step | Standing:
        bracket, plan = self._bracket, self._plan
        if not bracket.trials:
            return Step(on_grid(plan, self._start()), "scout")
        if len(bracket.trials) >= MOST_TRIALS * len(plan.limits):
            return self._end("unsettled", bracket.over, f"It did not settle in {len(bracket.trials)} probes.")
        if bracket.over and bracket.over.level <= plan.min:
            return Step(plan.min, "probe") if self._doubts(bracket.over) else self._unmet(bracket.over)
        if outdone := self._outdone():
            return outdone
        if self._peak.is_passed:
            return self._at_peak()
        return self._settle() or self._close_in()

    def _start(self) -> float:
        if self._bracket.hints:
            return self._bracket.root
        if self._rival:
            return self._rival.level
        return min(math.sqrt(self._plan.min * self._plan.max), self._capacity or math.inf)

    def _doubts(self, over: Trial) -> bool:
        """One load far over the limit, with nothing like it nearby, may have met a hiccup."""
        bracket = self._bracket
        if bracket.is_rough(over):
            return over.purpose == "scout" or over.where != bracket.limit.steering
        near = [trial for trial in bracket.trials if over.level <= trial.level <= over.level * _CONFIRMS_WITHIN]
        is_alone = sum(bracket.is_within(trial) is False for trial in near) == 1
        is_sudden = bool(bracket.within) and bracket.is_cliff and bracket.excess(over).least > _DOUBTED_EXCESS
        return is_alone and is_sudden and not over.problem

    def _is_closed(self) -> bool:
        """Whether a load that breaks the limit is near enough to it."""
        evidence, within, root = self._bracket.evidence, self._bracket.within, self._bracket.root
        if not evidence:
            return False
        if within and evidence.level <= self._above(within.level):
            return True
        reach = min(max(_NEAR_ENOUGH * self._plan.precision, self._bracket.error), self._plan.precision)
        return evidence.level <= max(root * (1 + reach), on_grid(self._plan, root, 1))

    def _answer_level(self, evidence: Trial) -> float:
        """Within the precision of the evidence, unless the noise leaves that in doubt."""
        guard = min(_GUARD_ERRORS * self._bracket.error, _MOST_GUARD * self._plan.precision)
        level = self._below(evidence.level)
        return min(level, on_grid(self._plan, self._bracket.root / (1 + guard))) if guard else level

    def _settle(self) -> Step | Standing | None:
        """Once the limit or the bound is found: the answer's own point, and then the end."""
        bracket, plan, answer = self._bracket, self._plan, self._answer
        evidence = bracket.evidence
        if self._is_near_answer(evidence):
            assert evidence
            return Step(evidence.level, "probe") if self._doubts(evidence) else self._at_limit(evidence)
        if not (self._is_closed() if evidence else self._is_at_bound()):
            return None
        if evidence and self._doubts(evidence):
            return Step(evidence.level, "probe")
        if level := self._peak.next_level():
            return Step(on_grid(plan, level), "probe")
        level = self._answer_level(evidence) if evidence else plan.max
        if not answer or answer.level < level:
            return Step(on_grid(plan, level), "answer")
        if evidence:
            return self._at_limit(evidence)
        return self._end("bound", None, f"It is the upper bound: raise search.{plan.axis}.max to find more.")

    def _is_at_bound(self) -> bool:
        at_bound = [trial for trial in self._bracket.trials if trial.level >= self._plan.max]
        return any(self._bracket.is_within(trial) or trial.purpose != "scout" for trial in at_bound)

    def _is_near_answer(self, evidence: Trial | None) -> bool:
        """A second answer is not worth its time for a gain that is within the precision."""
        plan, answer = self._plan, self._answer
        if not evidence or not answer or self._peak.next_level():
            return False
        if evidence.level <= self._above(answer.level):
            return True
        curve = Curve(plan.maximize, plan.axis, self._bracket.trials)
        gain = curve.at(self._bracket.root) / curve.at(answer.level) if curve.knots else math.inf
        is_near = evidence.level <= self._above(answer.level * (1 + plan.precision))
        return is_near and gain <= 1 + plan.precision and not self._bracket.is_cliff

    def _at_limit(self, evidence: Trial) -> Standing:
        return self._end("limit", evidence, self._breach(evidence))

    def _close_in(self) -> Step:
        bracket, plan = self._bracket, self._plan
        root, evidence, within = bracket.root, bracket.evidence, bracket.within
        measured = [trial for trial in bracket.trials if bracket.has_figures(trial) or trial.purpose == "scout"]
        is_near = any(abs(math.log(trial.level / root)) < _NEAR for trial in measured) and not bracket.is_cliff
        level = root * (1 + _AIM * plan.precision * 2 ** self._passes_in_a_row())
        if self._answer and root <= self._above(self._answer.level):
            level = max(level, self._above(self._answer.level))
        if self._is_losing():  # Farther from the limit, the verdict comes sooner.
            level, is_near = level * (1 + plan.precision), True
        if within and not evidence and (stop := self._capacity_stop(within.level, level)):
            level, is_near = stop, False
        level = on_grid(plan, level, 1 if is_near else 0)
        if evidence:
            level = min(level, on_grid(plan, evidence.level / 1.0001, -1))
        if within:
            level = max(level, on_grid(plan, within.level * 1.0001, 1))
        was_tried = any(trial.level == level for trial in bracket.trials)
        return Step(level, "probe" if is_near or was_tried or not bracket.trusts_scouts else "scout")

    def _capacity_stop(self, within: float, wanted: float) -> float | None:
        """Where the KV cache is full, a cliff is likely. So the search steps up to it, and a little past."""
        stops = [self._capacity * share for share in _CAPACITY_STOPS] if self._capacity else []
        return next((stop for stop in stops if within * 1.05 < stop < wanted), None)

    def _passes_in_a_row(self) -> int:
        """On a flat curve the limit recedes with each probe, so the steps grow."""
        bracket, passes = self._bracket, 0
        for trial in reversed(bracket.trials):
            if trial.purpose != "probe" or bracket.excess(trial).least > 0:
                break
            passes += 1
        return max(0, passes - 1)

    def _at_peak(self) -> Step | Standing:
        peak, plan, answer = self._peak, self._plan, self._answer
        if level := peak.next_level():
            return Step(on_grid(plan, level), "probe")
        if not answer or abs(math.log(answer.level / peak.level)) > 2 * _NEAR:
            return Step(min(on_grid(plan, peak.level), self._below(min(self._bracket.ceiling, 2 * plan.max))), "answer")
        beyond = peak.beyond
        less = show(beyond.reading.figures[plan.maximize].value)
        return self._end("peak", beyond, f"More load gives less: {plan.maximize} is {less} at {self._at(beyond)}.")

    def _outdone(self) -> Standing | None:
        rival, evidence = self._rival, self._bracket.evidence
        if not rival or not self._plan.yields or self._answer or (evidence and self._doubts(evidence)):
            return None
        most = rivals.at_most(self._bracket)
        if most >= rival.reaches:
            return None
        why = f"{self._plan.maximize} is at most {show(most)}, and {rival.label} reaches {show(rival.reaches)}."
        return self._end(
            "outdone", evidence, f"It cannot win: {why} {self._breach(evidence) if evidence else ''}".strip()
        )

    def _is_losing(self) -> bool:
        curve = Curve(self._plan.maximize, self._plan.axis, self._bracket.trials)
        if not self._rival or not self._plan.yields or not curve.knots or self._bracket.evidence:
            return False
        return curve.at(self._bracket.root) * (1 + 3 * self._plan.precision) < self._rival.reaches

    def _at(self, trial: Trial) -> str:
        return f"{self._plan.axis} {trial.level:g}"

    def _figures(self, trial: Trial) -> str:
        said = []
        for name in self._bracket.names:
            if estimate := trial.reading.figures.get(name):
                bound = "at most " if name.startswith("interactivity") else "at least "
                said.append(f"{name} is {'' if estimate.is_two_sided else bound}{_finely(estimate.value)}")
            else:
                said.append(f"{name} was not measured")
        return " and ".join(said) or "the condition does not hold"

    def _breach(self, over: Trial) -> str:
        if over.problem:
            return f"At {self._at(over)}: {over.problem}"
        if over.reading.falls_behind:
            return f"At {self._at(over)}, the servers do not keep up."
        return f"At {self._at(over)}, {self._figures(over)}."

    def _unmet(self, lowest: Trial) -> Standing:
        return self._end("unmet", lowest, f"Even the lowest load breaks it. {self._breach(lowest)}")

    def _end(self, ending: Ending, evidence: Trial | None, message: str) -> Standing:
        answer, limit = self._answer, self._bracket.limit
        standing = replace(self.standing(), ending=ending, message=message)
        standing = replace(standing, evidence=evidence.id) if evidence else standing
        if answer and limit.where not in answer.meets:
            rest = f"The most load within {limit.steering} is {self._at(answer)}, which does not meet the rest."
            return replace(standing, ending="unmet", reaches=None, evidence=answer.id, message=rest)
        return replace(standing, answer=answer.id) if answer else standing

    def standing(self) -> Standing:
        within, over = (trial.level if trial else None for trial in (self._bracket.within, self._bracket.evidence))
        return Standing(self._bracket.limit.where, within, over, rivals.at_least(self._bracket))
