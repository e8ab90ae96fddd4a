"""Where each point stands among a run's series. One that `rerun --set` made may mend its parent, and take its place."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from slurm_bench.plan import labels
from slurm_bench.plan.points import series_of
from slurm_bench.run.store.attempts import ACTIVE, Attempt, best
from slurm_bench.run.store.directory import RunDirectory
from slurm_bench.spec.parsing.merge import flatten
from slurm_bench.spec.workload import ALONG_A_SERIES, SAMPLE_SIZE, level_of, workload_of

_AMOUNTS = tuple(f"load.{name}" for name in SAMPLE_SIZE)
_MAY_MEND = ("window", "api", "ignore_eos", "extra_body", "content", "client", "requests", "duration")
"""A copy that changes these parts of a failed point's workload still takes that point's place."""
_BOOKKEEPING = ("load.salt", "load.start", "load.prompts_sha256", "load.trace_sha256")


@dataclass(frozen=True)
class Place:
    label: str
    series: str
    """Unlike the label, it stays the same in a later run that has other series, or newer images."""
    changed: Mapping[str, Any] = field(default_factory=dict)
    """The settings in which it differs from the point that the recipe planned."""
    mended_by: str | None = None
    mends: str | None = None
    """The kind of error of the failed point whose place it has taken."""


def _root(run: RunDirectory, point: str) -> str:
    while (parent := run.points[point]["parent"]) in run.points:
        point = parent
    return point


def _since_root(run: RunDirectory, point: str) -> dict[str, Any]:
    about = run.points[point]
    if not about["parent"]:
        return {}
    before, after = (
        {"load.window": "whole"} | run.settings_of(name) | flatten({"search": run.points[name].get("search") or {}})
        for name in (_root(run, point), point)
    )
    ignored = {*ALONG_A_SERIES, *_BOOKKEEPING, *about["derived"]}
    if about.get("profile") or about.get("search"):
        ignored |= set(_AMOUNTS)
    changed = {path: after.get(path) for path in after | before if before.get(path) != after.get(path)}
    return {path: value for path, value in changed.items() if path not in ignored}


def _changes(run: RunDirectory, point: str) -> dict[str, Any]:
    """An answer has those of its search."""
    search = run.found_by.get(_root(run, point))
    return (_since_root(run, search) if search else {}) | _since_root(run, point)


def _makes_a_series(path: str) -> bool:
    return path not in _AMOUNTS and not path.startswith("search.")


def place_of(run: RunDirectory, point: str, stands_for: str | None = None, mended_by: str | None = None) -> Place:
    """It is in a series of its own if it has other settings, unless it `stands_for` a point that failed."""
    named = stands_for or point
    root = run.points[_root(run, run.found_by.get(named, named))]
    more = labels.words({path: value for path, value in _changes(run, named).items() if _makes_a_series(path)})
    swept = {path: run.swept_images.get((path, repr(value)), value) for path, value in flatten(root["swept"]).items()}
    series = series_of(root["variant"] or "", swept)
    return Place(" ".join([root["label"], *more]), " ".join([series, *more]), _changes(run, point), mended_by)


def _measures_the_same(child: Mapping[str, Any], parent: Mapping[str, Any]) -> bool:
    if bool(child.get("profile")) != bool(parent.get("profile")):
        return False
    if workload_of(child["load"]).without(*_MAY_MEND) != workload_of(parent["load"]).without(*_MAY_MEND):
        return False
    return bool(child.get("search") and parent.get("search")) or level_of(child["load"]) == level_of(parent["load"])


def _families(run: RunDirectory, states: Mapping[str, str]) -> dict[str, list[str]]:
    """Each point without a result, and the tries at it with other settings, oldest first."""
    heads: dict[str, str] = {}
    families: dict[str, list[str]] = {}
    for point, about in run.points.items():
        parent = about["parent"]
        if parent not in states or states[parent] == "succeeded" or not _measures_the_same(about, run.points[parent]):
            continue
        if set(run.fakes_of(point)) <= set(run.fakes_of(parent)):  # Dummy weights do not mend a point with real ones.
            head = heads[point] = heads.get(parent, parent)
            families.setdefault(head, [head]).append(point)
    return families


class _Try(NamedTuple):
    stands_for: str
    mended_by: str | None


def _tries(run: RunDirectory, made: Mapping[str, list[Attempt]]) -> dict[str, _Try]:
    """The members of each family that share its first point's place. Of those that succeeded, only the last does."""
    states = {point: best(attempts).state for point, attempts in made.items()}
    found: dict[str, _Try] = {}
    for head, family in _families(run, states).items():
        mender = next((point for point in reversed(family) if states[point] == "succeeded"), None)
        for point in family:
            if point == mender or states[point] != "succeeded":
                found[point] = _Try(head, None if states[point] in ("succeeded", *ACTIVE) else mender)
    return found


def places(run: RunDirectory, made: Mapping[str, list[Attempt]]) -> dict[str, Place]:
    tries = _tries(run, made)

    def place(point: str) -> Place:
        if point in tries:
            found, failure = place_of(run, point, *tries[point]), best(made[tries[point].stands_for]).error
            is_mender = failure and best(made[point]).state == "succeeded"
            return replace(found, mends=failure.kind) if failure and is_mender else found
        search = tries.get(run.found_by.get(point, ""))
        return place_of(run, point, search.stands_for if search else None)

    return {point: place(point) for point in made}


def being_mended(run: RunDirectory, made: Mapping[str, list[Attempt]]) -> dict[str, str]:
    """The points without a result whose changed copy is queued or running, and that copy of each."""
    states = {point: best(attempts).state for point, attempts in made.items()}
    found: dict[str, str] = {}
    for family in _families(run, states).values():
        if copy := next((point for point in reversed(family[1:]) if states[point] in ACTIVE), None):
            found |= {point: copy for point in family if states[point] not in ("succeeded", *ACTIVE)}
    return found


def mended(run: RunDirectory, made: Mapping[str, list[Attempt]]) -> set[str]:
    return {point for point, tried in _tries(run, made).items() if tried.mended_by}
