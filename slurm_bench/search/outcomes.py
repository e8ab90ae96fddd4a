"""Build the `SearchState` of one SLO: the bracket while the search runs, and the outcome and message when it ends."""

from __future__ import annotations

from dataclasses import replace

from slurm_bench.contract.results import show
from slurm_bench.contract.search import Estimate, SearchOutcome, SearchState, Trial
from slurm_bench.search import pruning
from slurm_bench.search.bracket import Bracket


def _describe_metric(name: str, estimate: Estimate) -> str:
    """Return a clause with the metric's value. It has four digits, as three may hide that it is over the SLO."""
    value = f"{estimate.value:,.0f}" if estimate.value >= 1000 else f"{estimate.value:.4g}"
    if estimate.is_two_sided:
        return f"{name} is {value}"
    return f"{name} is at {'least' if estimate.up > estimate.down else 'most'} {value}"


def current_state(bracket: Bracket) -> SearchState:
    """Return the state of a search that has not ended."""
    within, over = (trial.level if trial else None for trial in (bracket.within, bracket.evidence))
    return SearchState(bracket.slo.where, within, over, pruning.guaranteed_throughput(bracket))


class Outcomes:
    """The ways in which the search for one SLO can end. Each public method returns a final state."""

    def __init__(self, bracket: Bracket, answer: Trial | None) -> None:
        self._bracket = bracket
        self._axis, self._maximize = bracket.parameters.axis, bracket.parameters.maximize
        self._answer = answer

    def at_slo(self, evidence: Trial) -> SearchState:
        return self._final_state(SearchOutcome.AT_SLO, evidence, self._describe_breach(evidence))

    def at_bound(self) -> SearchState:
        message = f"It is the upper bound: raise search.{self._axis}.max to find more."
        return self._final_state(SearchOutcome.AT_BOUND, None, message)

    def at_peak(self, evidence: Trial) -> SearchState:
        estimate = evidence.estimates.metrics[self._maximize]
        throughput = f"an estimated {show(estimate.value)}" if estimate.rough else show(estimate.value)
        message = f"More load gives less: {self._maximize} is {throughput} at {self._load_label(evidence)}."
        return self._final_state(SearchOutcome.AT_PEAK, evidence, message)

    def unmet(self, lowest: Trial) -> SearchState:
        message = f"Even the lowest load breaks it. {self._describe_breach(lowest)}"
        highest = max(trial.level for trial in self._bracket.sent)
        if highest > lowest.level:
            message += f" No load that was tried, up to {self._axis} {highest:g}, gave an answer."
        return self._final_state(SearchOutcome.UNMET, lowest, message)

    def unmeasured(self, trial: Trial) -> SearchState:
        """End as unmet, because even this full trial lacks a metric that the SLO names."""
        names = " and ".join(self._bracket.missing_metrics(trial))
        message = f"It cannot be judged: a whole point at {self._load_label(trial)} has no {names}."
        return self._final_state(SearchOutcome.UNMET, trial, message)

    def pruned(self, max_throughput: float, competitor: pruning.Competitor) -> SearchState:
        """End as pruned. The message quotes no throughput for the competitor, which may have no answer yet."""
        reason = f"{self._maximize} is at most an estimated {show(max_throughput)}"
        message = f"It cannot win: {reason}, and {competitor.label} has shown more."
        if evidence := self._bracket.evidence:
            message += f" {self._describe_breach(evidence)}"
        return self._final_state(SearchOutcome.PRUNED, evidence, message)

    def unsettled(self) -> SearchState:
        message = f"It did not settle in {len(self._bracket.sent)} probes."
        return self._final_state(SearchOutcome.UNSETTLED, self._bracket.evidence, message)

    def _load_label(self, trial: Trial) -> str:
        return f"{self._axis} {trial.level:g}"

    def _describe_breach(self, trial: Trial) -> str:
        """Return a sentence on how the trial broke the SLO. It quotes no rough estimate."""
        if trial.problem:
            return f"At {self._load_label(trial)}: {trial.problem}"
        if self._bracket.is_overloaded(trial):
            return f"At {self._load_label(trial)}, the servers do not keep up."
        names, metrics = self._bracket.metric_names, trial.estimates.metrics
        measured = [name for name in names if name in metrics and not metrics[name].rough]
        clauses = [_describe_metric(name, metrics[name]) for name in measured]
        clauses = clauses or [f"{name} was not measured" for name in names]
        return f"At {self._load_label(trial)}, {' and '.join(clauses)}."

    def _final_state(self, outcome: SearchOutcome, evidence: Trial | None, message: str) -> SearchState:
        """Return the state with its answer. If the answer fails a clause that is not monotone, the SLO is unmet."""
        answer, slo = self._answer, self._bracket.slo
        state = replace(current_state(self._bracket), outcome=outcome, evidence=evidence.id if evidence else None)
        if not answer:
            return replace(state, message=message)
        if slo.where in answer.meets:
            throughput = answer.estimate(self._maximize)
            guaranteed = min(state.guaranteed or 0, throughput.value) if throughput else None
            return replace(state, message=message, answer=answer.id, guaranteed=guaranteed)
        message = f"The most load within {slo.monotone} is {self._load_label(answer)}, which does not meet the rest."
        return replace(state, outcome=SearchOutcome.UNMET, guaranteed=None, evidence=answer.id, message=message)
