"""How the search for one limit stands, and why it has ended, in words."""

from __future__ import annotations

from dataclasses import replace

from slurm_bench.contract.results import show
from slurm_bench.contract.search import SearchOutcome, SearchState, Trial
from slurm_bench.search import pruning
from slurm_bench.search.bracket import Bracket


def _finely(value: float) -> str:
    """The evidence may be over the limit by less than three digits show."""
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"


def so_far(bracket: Bracket) -> SearchState:
    within, over = (trial.level if trial else None for trial in (bracket.within, bracket.evidence))
    return SearchState(bracket.slo.where, within, over, pruning.at_least(bracket))


class Outcomes:
    def __init__(self, bracket: Bracket, answer: Trial | None) -> None:
        self._bracket = bracket
        self._plan = bracket.plan
        self._answer = answer

    def at_slo(self, evidence: Trial) -> SearchState:
        return self._end(SearchOutcome.AT_SLO, evidence, self._breach(evidence))

    def at_bound(self) -> SearchState:
        return self._end(
            SearchOutcome.AT_BOUND, None, f"It is the upper bound: raise search.{self._plan.axis}.max to find more."
        )

    def at_peak(self, beyond: Trial) -> SearchState:
        name = self._plan.maximize
        estimate = beyond.estimates.metrics[name]
        less = f"an estimated {show(estimate.value)}" if estimate.rough else show(estimate.value)
        return self._end(
            SearchOutcome.AT_PEAK, beyond, f"More load gives less: {name} is {less} at {self._at(beyond)}."
        )

    def unmet(self, lowest: Trial) -> SearchState:
        message = f"Even the lowest load breaks it. {self._breach(lowest)}"
        highest = max(trial.level for trial in self._bracket.sent)
        if highest > lowest.level:
            message += f" No load that was tried, up to {self._plan.axis} {highest:g}, gave an answer."
        return self._end(SearchOutcome.UNMET, lowest, message)

    def unmeasured(self, point: Trial) -> SearchState:
        names = " and ".join(self._bracket.lacks(point))
        return self._end(
            SearchOutcome.UNMET, point, f"It cannot be judged: a whole point at {self._at(point)} has no {names}."
        )

    def pruned(self, most: float, rival: pruning.Competitor) -> SearchState:
        """The message gives no figure for the rival, whose own answer may not have been measured yet."""
        why = f"{self._plan.maximize} is at most an estimated {show(most)}, and {rival.label} has shown more."
        evidence = self._bracket.evidence
        breach = f" {self._breach(evidence)}" if evidence else ""
        return self._end(SearchOutcome.PRUNED, evidence, f"It cannot win: {why}{breach}")

    def unsettled(self) -> SearchState:
        probes = len(self._bracket.sent)
        return self._end(SearchOutcome.UNSETTLED, self._bracket.evidence, f"It did not settle in {probes} probes.")

    def _at(self, trial: Trial) -> str:
        return f"{self._plan.axis} {trial.level:g}"

    def _figure(self, trial: Trial, name: str) -> str:
        estimate = trial.estimates.metrics[name]
        if estimate.is_two_sided:
            return f"{name} is {_finely(estimate.value)}"
        return f"{name} is at {'least' if estimate.up > estimate.down else 'most'} {_finely(estimate.value)}"

    def _breach(self, over: Trial) -> str:
        if over.problem:
            return f"At {self._at(over)}: {over.problem}"
        if self._bracket.falls_behind(over):
            return f"At {self._at(over)}, the servers do not keep up."
        names, figures = self._bracket.names, over.estimates.metrics
        said = [self._figure(over, name) for name in names if name in figures and not figures[name].rough]
        said = said or [f"{name} was not measured" for name in names]
        return f"At {self._at(over)}, {' and '.join(said)}."

    def _end(self, ending: SearchOutcome, evidence: Trial | None, message: str) -> SearchState:
        answer, limit = self._answer, self._bracket.slo
        standing = replace(so_far(self._bracket), outcome=ending, evidence=evidence.id if evidence else None)
        if not answer:
            return replace(standing, message=message)
        if limit.where in answer.meets:
            measured = answer.estimates.metrics.get(self._plan.maximize)
            reaches = min(standing.guaranteed or 0, measured.value) if measured else None
            return replace(standing, message=message, answer=answer.id, guaranteed=reaches)
        rest = f"The most load within {limit.monotone} is {self._at(answer)}, which does not meet the rest."
        return replace(standing, outcome=SearchOutcome.UNMET, guaranteed=None, evidence=answer.id, message=rest)
