"""How a run's searches stand, and what a new search can take from it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from slurm_bench.contract.search import Reading, SearchRecord, Trial
from slurm_bench.plan.points import Point, SearchStart
from slurm_bench.plan.searches import curve_of, level_of
from slurm_bench.run.rerunning import superseding
from slurm_bench.run.store.attempts import Attempt, best
from slurm_bench.run.store.directory import RunDirectory
from slurm_bench.search.searcher import from_figures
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
    about: dict[str, Any] = {"id": name, "series": label, "axis": record.axis, "maximize": record.maximize}
    answers = {standing.answer for standing in record.standings}
    probes = sum(trial.id not in answers for trial in record.trials)
    return [
        SearchStatus(**about, probes=probes, **{key: value for key, value in vars(own).items() if key != "reaches"})
        for own in record.standings
    ]


def statuses(run: RunDirectory) -> list[SearchStatus]:
    return [
        status
        for name, record in run.searches.items()
        for status in _of_record(name, superseding.place_of(run, name).label, record)
    ]


def is_unmet(made: list[Attempt]) -> bool:
    """It ran to its end, and found that nothing meets a limit. Another try would find the same."""
    error = best(made).error
    return bool(error and error.kind == "limit")


def is_outdone(run: RunDirectory, search: str) -> bool:
    """Whether a rival has an answer for each limit that this one has none for."""
    own = run.searches.get(search)
    if not own:
        return False
    rivals = [record for record in run.searches.values() if record.contest == own.contest]
    answered = {standing.where for record in rivals for standing in record.standings if standing.answer}
    return all(standing.where in answered for standing in own.standings)


def with_hints(point: Point, run: RunDirectory, made: Attempts, yields: bool = True) -> Point:
    """A search starts from what the run has measured on the same servers, with loads on the same curve."""
    if not point.search:
        return point
    curve = curve_of(canonical(point.point_load))
    hints = []
    for name, about in run.points.items():
        result = best(made[name]).result
        is_alike = about["servers"] == point.servers and curve_of(about["load"]) == curve and not about.get("search")
        if is_alike and not about.get("profile") and result and result.state == "succeeded":
            figures = from_figures(result.metrics, result.ci95, result.metrics)
            hints.append(Trial(level_of(about["load"]), Reading(figures)))
    return replace(point, start=SearchStart(hints=hints, yields=yields))


def started_from(point: Point, run: RunDirectory, made: Attempts, yields: bool) -> Point:
    """A search that was cut short goes on from its probes. For any other, the run's points are only hints."""
    record = run.searches.get(point.id)
    if record and not all(standing.ending for standing in record.standings):
        return replace(point, start=SearchStart(earlier=record.trials, yields=yields))
    return with_hints(point, run, made, yields)
