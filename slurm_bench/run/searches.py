"""Report the status of a run's searches, and give a new search the run's results to start from."""

from __future__ import annotations

from dataclasses import dataclass, replace

from slurm_bench.contract.manifest import StoredPoint
from slurm_bench.contract.search import SearchOutcome
from slurm_bench.plan.points import PlannedSearch, WorkItem
from slurm_bench.plan.searches import curve_key, search_level
from slurm_bench.run.rerunning.superseding import series_membership
from slurm_bench.run.store.attempts import Attempt, Attempts, best_attempt
from slurm_bench.run.store.directory import RunDirectory
from slurm_bench.search.searcher import hint_from
from slurm_bench.spec.base import canonical


@dataclass(frozen=True)
class SearchStatus:
    """The status of one layout's search for one SLO."""

    id: str
    series: str
    where: str
    axis: str
    maximize: str
    probes: int
    """The number of trials that are not an answer, over all the SLOs of the search."""
    within: float | None
    """The highest level that clearly met the SLO."""
    over: float | None
    """The lowest level above `within` that broke the SLO."""
    ending: str | None
    """Why the search has ended, as a value of `SearchOutcome`, or None if it has not."""
    answer: str | None
    """The id of the best point that met the SLO."""
    evidence: str | None
    """The id of the probe that shows why the answer is no higher."""
    message: str

    @property
    def bracket(self) -> str:
        """The bracket in words, such as `concurrency within at 60, over at 66`."""
        sides = [f"{word} at {level:g}" for word, level in (("within", self.within), ("over", self.over)) if level]
        return f"{self.axis} " + ", ".join(sides) if sides else "no verdict yet"


def statuses(run: RunDirectory) -> list[SearchStatus]:
    """Return a status for each SLO of each search that has begun."""
    rows = []
    for name, record in run.search_records.items():
        series = series_membership(run, name).label
        answers = {state.answer for state in record.states}
        probes = sum(trial.id not in answers for trial in record.trials)
        for state in record.states:
            ending = state.outcome.value if state.outcome else None
            progress = probes, state.within, state.over, ending, state.answer, state.evidence, state.message
            rows.append(SearchStatus(name, series, state.where, record.axis, record.maximize, *progress))
    return rows


def is_unmet(attempts: list[Attempt]) -> bool:
    """Return whether a search ran to its end and found no answer for an SLO."""
    error = best_attempt(attempts).error
    return bool(error and error.kind == "limit")


def is_unsettled(run: RunDirectory, search: str) -> bool:
    """Return whether a search used up its trials without an answer, so that another attempt may still find one."""
    states = record.states if (record := run.search_records.get(search)) else []
    return any(state.outcome is SearchOutcome.UNSETTLED and not state.answer for state in states)


def every_slo_is_answered(run: RunDirectory, search: str) -> bool:
    """Return whether each SLO of the search with this id has an answer, from this search or from a competing layout."""
    record = run.search_records.get(search)
    if not record:
        return False
    layouts = [other for other in run.search_records.values() if other.workload_key == record.workload_key]
    answered = {state.where for layout in layouts for state in layout.states if state.answer}
    return all(state.where in answered for state in record.states)


def with_hints(item: WorkItem, run: RunDirectory, attempts: Attempts) -> WorkItem:
    """Give a search the run's results of the same deployment and curve, from which it chooses its first load."""
    if not isinstance(item, PlannedSearch):
        return item
    curve, hints = curve_key(canonical(item.load)), []
    for point in run.work.values():
        result = best_attempt(attempts[point.id]).result
        is_alike = point.deployment_digest == item.deployment_digest and curve_key(point.load) == curve
        if is_alike and isinstance(point, StoredPoint) and not point.profile and result and result.state == "succeeded":
            hints.append(hint_from(search_level(point.load), result))
    return replace(item, hints=hints)


def for_rerun(item: WorkItem, run: RunDirectory, attempts: Attempts, prunable: bool) -> WorkItem:
    """Let a search that was cut short resume from its trials. Any other search gets the run's results as hints."""
    if not isinstance(item, PlannedSearch):
        return item
    record, item = run.search_records.get(item.id), replace(item, prunable=prunable)
    if record and not all(state.outcome for state in record.states):
        return replace(item, resumed_trials=record.trials)
    return with_hints(item, run, attempts)
