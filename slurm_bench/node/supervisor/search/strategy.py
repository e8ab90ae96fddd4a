"""For one limit: the load to send next, or how the search has ended. It reads no clock and no file."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from slurm_bench.contract.results import show
from slurm_bench.contract.search import ANSWER_ERRORS, Ending, Purpose, SearchPlan, Standing, Trial
from slurm_bench.node.supervisor.search.bracket import Bracket
from slurm_bench.node.supervisor.search.curves import Curve
from slurm_bench.node.supervisor.search.peak import Peak

MOST_TRIALS = 40
# As shares of the precision: how far above the limit the evidence is sought, and how far above it will do.
_AIM, _NEAR_ENOUGH = 0.4, 0.7
_NEAR = math.log(1.15)
_DOUBTED_EXCESS, _CONFIRMS_WITHIN = 0.15, 1.25


class Step(NamedTuple):
    level: float
    purpose: Purpose


class Rival(NamedTuple):
    """Another layout's search for the same limit."""

    label: str
    reaches: float
    level: float
    """Its level, scaled to the GPUs of this one."""


def on_grid(plan: SearchPlan, level: float, rounding: float = 0) -> float:
    """A whole concurrency, or a rate of three digits. `rounding` is -1 for down, and 1 for up."""
    unit = 1 if plan.axis == "concurrency" else 10.0 ** (math.floor(math.log10(level)) - 2)
    units = round(level / unit + rounding * (0.5 - 1e-6))
    bounded = min(max(round(units * unit, 12), plan.min), plan.max)
    return int(bounded) if plan.axis == "concurrency" else float(bounded)


class Strategy:
    """`capacity` is the concurrency that the KV cache holds, where the servers tell."""

    def __init__(self, bracket: Bracket, rivals: Sequence[Rival] = (), capacity: float | None = None) -> None:
        self._bracket = bracket
        self._plan = bracket.plan
        self._rival = max(rivals, key=lambda rival: rival.reaches, default=None)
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
        if bracket.over and bracket.over.level <= plan.min and not self._doubts(bracket.over):
            return self._unmet(bracket.over)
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
        """Whether the lowest load that breaks the limit is near enough to it to be the evidence."""
        over, within = self._bracket.over, self._bracket.within
        if not over:
            return False
        if within and over.level <= self._above(within.level):
            return True
        root = self._bracket.root
        return over.level <= max(root * (1 + _NEAR_ENOUGH * self._plan.precision), on_grid(self._plan, root, 1))

    def _settle(self) -> Step | Standing | None:
        """Once the limit or the bound is found: the answer's own point, and then the end."""
        over, within, answer = self._bracket.over, self._bracket.within, self._answer
        is_at_bound = within and within.level >= self._plan.max
        if not is_at_bound and not self._is_closed():
            return None
        if over and self._doubts(over):
            return Step(over.level, "probe")
        if level := self._peak.next_level():
            return Step(on_grid(self._plan, level), "probe")
        level = self._below(over.level) if over else self._plan.max
        if not answer or answer.level < level:
            return Step(on_grid(self._plan, level), "answer")
        if over:
            return self._end("limit", over, self._breach(over))
        return self._end("bound", None, f"It is the upper bound: raise search.{self._plan.axis}.max to find more.")

    def _close_in(self) -> Step:
        bracket, plan = self._bracket, self._plan
        root, over, within = bracket.root, bracket.over, bracket.within
        measured = [trial for trial in bracket.trials if bracket.has_figures(trial) or trial.purpose == "scout"]
        is_near = any(abs(math.log(trial.level / root)) < _NEAR for trial in measured)
        level = root * (1 + _AIM * plan.precision * 2 ** self._passes_in_a_row())
        if self._answer and root <= self._above(self._answer.level):
            level = max(level, self._above(self._answer.level))
        if self._is_losing():  # Farther from the limit, the verdict comes sooner.
            level, is_near = level * (1 + plan.precision), True
        if self._capacity and within and within.level * 1.25 < self._capacity < level:
            level, is_near = self._capacity, False
        level = on_grid(plan, level, 1 if is_near else 0)
        if over:
            level = min(level, on_grid(plan, over.level / 1.0001, -1))
        if within:
            level = max(level, on_grid(plan, within.level * 1.0001, 1))
        was_tried = any(trial.level == level for trial in bracket.trials)
        return Step(level, "probe" if is_near or was_tried or not bracket.trusts_scouts else "scout")

    def _passes_in_a_row(self) -> int:
        """On a flat curve the limit recedes with each probe, so the steps grow."""
        bracket, passes = self._bracket, 0
        for trial in reversed(bracket.trials):
            if trial.purpose != "probe" or not bracket.is_within(trial):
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

    def _most(self) -> float:
        """What is maximized cannot be more than this, within the limit."""
        bracket, name = self._bracket, self._plan.maximize
        ceiling = min(bracket.ceiling, self._plan.max)
        known = [trial for trial in bracket.trials if trial.level <= ceiling and name in trial.reading.figures]
        if not known or (bracket.over and self._doubts(bracket.over)):
            return math.inf
        # No latency falls with more load, so throughput grows at most as fast as the load.
        highs = [(trial.level, trial.reading.figures[name].high(ANSWER_ERRORS)) for trial in known]
        at_ceiling = min(high * ceiling / level for level, high in highs)
        lower = [trial.reading.figures[name].value for trial in known if trial.level < ceiling]
        if bracket.is_cliff and bracket.within:  # Throughput may have fallen with the cliff.
            at_ceiling = min((high * ceiling / level for level, high in highs if level < ceiling), default=math.inf)
        return max([at_ceiling, *lower])

    def _outdone(self) -> Standing | None:
        rival, most = self._rival, self._most()
        if not rival or not self._plan.yields or self._answer or most >= rival.reaches:
            return None
        over = self._bracket.over
        why = f"{self._plan.maximize} is at most {show(most)}, and {rival.label} reaches {show(rival.reaches)}."
        return self._end("outdone", over, f"It cannot win: {why} {self._breach(over) if over else ''}".strip())

    def _is_losing(self) -> bool:
        curve = Curve(self._plan.maximize, self._plan.axis, self._bracket.trials)
        if not self._rival or not self._plan.yields or not curve.knots:
            return False
        return curve.at(self._bracket.root) * (1 + 3 * self._plan.precision) < self._rival.reaches

    def _reaches(self) -> float | None:
        """A rival stops for this figure, so it is a cautious one."""
        bracket, name = self._bracket, self._plan.maximize
        if bracket.limit.where != bracket.limit.steering and not self._answer:
            return None
        clear = [trial for trial in bracket.passed if bracket.excess(trial, ANSWER_ERRORS).most < 0]
        shares = [(trial, 1.0) for trial in (*clear, *bracket.answers) if not bracket.is_rough(trial)]
        if bracket.over and self._is_closed() and not bracket.is_cliff and not bracket.is_rough(bracket.over):
            shares.append((bracket.over, self._below(bracket.over.level) / bracket.over.level))
        figures = [(trial.reading.figures.get(name), share) for trial, share in shares]
        return max((figure.low(ANSWER_ERRORS) * share for figure, share in figures if figure), default=None)

    def _at(self, trial: Trial) -> str:
        return f"{self._plan.axis} {trial.level:g}"

    def _figures(self, trial: Trial) -> str:
        said = []
        for name in self._bracket.names:
            if estimate := trial.reading.figures.get(name):
                bound = "at most " if name.startswith("interactivity") else "at least "
                said.append(f"{name} is {'' if estimate.is_two_sided else bound}{show(estimate.value)}")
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
        within, over = (trial.level if trial else None for trial in (self._bracket.within, self._bracket.over))
        return Standing(self._bracket.limit.where, within, over, self._reaches())
