"""How the search for one limit stands, and why it has ended, in words."""

from __future__ import annotations

from dataclasses import replace

from slurm_bench.contract.results import show
from slurm_bench.contract.search import Ending, Standing, Trial
from slurm_bench.search import pruning
from slurm_bench.search.bracket import Bracket


def _finely(value: float) -> str:
    """The evidence may be over the limit by less than three digits show."""
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"


def so_far(bracket: Bracket) -> Standing:
    within, over = (trial.level if trial else None for trial in (bracket.within, bracket.evidence))
    return Standing(bracket.limit.where, within, over, pruning.at_least(bracket))


class Endings:
    def __init__(self, bracket: Bracket, answer: Trial | None) -> None:
        self._bracket = bracket
        self._plan = bracket.plan
        self._answer = answer

    def at_limit(self, evidence: Trial) -> Standing:
        return self._end("limit", evidence, self._breach(evidence))

    def at_bound(self) -> Standing:
        return self._end("bound", None, f"It is the upper bound: raise search.{self._plan.axis}.max to find more.")

    def at_peak(self, beyond: Trial) -> Standing:
        name = self._plan.maximize
        estimate = beyond.reading.figures[name]
        less = f"an estimated {show(estimate.value)}" if estimate.rough else show(estimate.value)
        return self._end("peak", beyond, f"More load gives less: {name} is {less} at {self._at(beyond)}.")

    def unmet(self, lowest: Trial) -> Standing:
        message = f"Even the lowest load breaks it. {self._breach(lowest)}"
        highest = max(trial.level for trial in self._bracket.sent)
        if highest > lowest.level:
            message += f" No load that was tried, up to {self._plan.axis} {highest:g}, gave an answer."
        return self._end("unmet", lowest, message)

    def unmeasured(self, point: Trial) -> Standing:
        names = " and ".join(self._bracket.lacks(point))
        return self._end("unmet", point, f"It cannot be judged: a whole point at {self._at(point)} has no {names}.")

    def outdone(self, most: float, rival: pruning.Rival) -> Standing:
        """The message gives no figure for the rival, whose own answer may not have been measured yet."""
        why = f"{self._plan.maximize} is at most an estimated {show(most)}, and {rival.label} has shown more."
        evidence = self._bracket.evidence
        breach = f" {self._breach(evidence)}" if evidence else ""
        return self._end("outdone", evidence, f"It cannot win: {why}{breach}")

    def unsettled(self) -> Standing:
        probes = len(self._bracket.sent)
        return self._end("unsettled", self._bracket.evidence, f"It did not settle in {probes} probes.")

    def _at(self, trial: Trial) -> str:
        return f"{self._plan.axis} {trial.level:g}"

    def _figure(self, trial: Trial, name: str) -> str:
        estimate = trial.reading.figures[name]
        if estimate.is_two_sided:
            return f"{name} is {_finely(estimate.value)}"
        return f"{name} is at {'least' if estimate.up > estimate.down else 'most'} {_finely(estimate.value)}"

    def _breach(self, over: Trial) -> str:
        if over.problem:
            return f"At {self._at(over)}: {over.problem}"
        if self._bracket.falls_behind(over):
            return f"At {self._at(over)}, the servers do not keep up."
        names, figures = self._bracket.names, over.reading.figures
        said = [self._figure(over, name) for name in names if name in figures and not figures[name].rough]
        said = said or [f"{name} was not measured" for name in names]
        return f"At {self._at(over)}, {' and '.join(said)}."

    def _end(self, ending: Ending, evidence: Trial | None, message: str) -> Standing:
        answer, limit = self._answer, self._bracket.limit
        standing = replace(so_far(self._bracket), ending=ending, evidence=evidence.id if evidence else None)
        if not answer:
            return replace(standing, message=message)
        if limit.where in answer.meets:
            measured = answer.reading.figures.get(self._plan.maximize)
            reaches = min(standing.reaches or 0, measured.value) if measured else None
            return replace(standing, message=message, answer=answer.id, reaches=reaches)
        rest = f"The most load within {limit.steering} is {self._at(answer)}, which does not meet the rest."
        return replace(standing, ending="unmet", reaches=None, evidence=answer.id, message=rest)
