"""How a run's searches stand, and what a new search can take from it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from slurm_bench.contract.manifest import StoredPoint
from slurm_bench.contract.search import SearchRecord
from slurm_bench.plan.points import PlannedSearch, WorkItem
from slurm_bench.plan.searches import curve_of, search_level
from slurm_bench.run.rerunning import superseding
from slurm_bench.run.store.attempts import Attempt, best
from slurm_bench.run.store.directory import RunDirectory
from slurm_bench.search.searcher import hint_from
from slurm_bench.spec.base import canonical

Attempts = Mapping[str, list[Attempt]]


@dataclass(frozen=True)
class SearchStatus:
    """One layout's search for one limit."""

    id: str
    series: str
    where: str
    axis: str
    maximize: str
    probes: int
    """Of the whole search, which its limits share."""
    within: float | None
    over: float | None
    """The limit lies between these levels."""
    ending: str | None
    answer: str | None
    evidence: str | None
    message: str

    @property
    def bracket(self) -> str:
        sides = [f"{word} at {level:g}" for word, level in (("within", self.within), ("over", self.over)) if level]
        return f"{self.axis} " + ", ".join(sides) if sides else "no verdict yet"


def _of_record(name: str, label: str, record: SearchRecord) -> list[SearchStatus]:
    answers = {state.answer for state in record.states}
    probes = sum(trial.id not in answers for trial in record.trials)
    return [
        SearchStatus(
            *(name, label, state.where, record.axis, record.maximize, probes, state.within, state.over),
            ending=state.outcome.value if state.outcome else None,
            answer=state.answer,
            evidence=state.evidence,
            message=state.message,
        )
        for state in record.states
    ]


def statuses(run: RunDirectory) -> list[SearchStatus]:
    return [
        status
        for name, record in run.search_records.items()
        for status in _of_record(name, superseding.membership_of(run, name).label, record)
    ]


def is_unmet(made: list[Attempt]) -> bool:
    """It ran to its end, and found that nothing meets a limit. Another try would find the same."""
    error = best(made).error
    return bool(error and error.kind == "limit")


def is_beaten(run: RunDirectory, search: str) -> bool:
    """Whether a rival has an answer for each limit that this one has none for."""
    own = run.search_records.get(search)
    if not own:
        return False
    rivals = [record for record in run.search_records.values() if record.workload_key == own.workload_key]
    answered = {standing.where for record in rivals for standing in record.states if standing.answer}
    return all(standing.where in answered for standing in own.states)


def with_hints(item: WorkItem, run: RunDirectory, made: Attempts) -> WorkItem:
    """Give a search the run's results of the same deployment and curve, from which it chooses its first load."""
    if not isinstance(item, PlannedSearch):
        return item
    curve, hints = curve_of(canonical(item.load)), []
    for point in run.work.values():
        result = best(made[point.id]).result
        is_alike = point.deployment_digest == item.deployment_digest and curve_of(point.load) == curve
        if is_alike and isinstance(point, StoredPoint) and not point.profile and result and result.state == "succeeded":
            hints.append(hint_from(search_level(point.load), result))
    return replace(item, hints=hints)


def for_rerun(item: WorkItem, run: RunDirectory, made: Attempts, prunable: bool) -> WorkItem:
    """Let a search that was cut short resume from its trials. Any other search gets the run's results as hints."""
    if not isinstance(item, PlannedSearch):
        return item
    record, item = run.search_records.get(item.id), replace(item, prunable=prunable)
    if record and not all(state.outcome for state in record.states):
        return replace(item, resumed_trials=record.trials)
    return with_hints(item, run, made)
