"""Decide when a changed copy of a point supersedes the original, and to which series each point belongs.

`rerun --set` never alters a point. If the settings change what is measured, it makes a copy, which names the original
as its `parent`. Such a copy is a *replacement* for its parent if the parent has not succeeded and the copy measures the
same thing: the same model, load level and workload, apart from `_MAY_DIFFER`. `_is_replacement` has the whole rule. A
replacement that fails can be replaced in turn, so an original and all its replacements form a *family*.

The newest replacement that has succeeded supersedes every member of its family that ended without success. It takes the
original's place in the original's series. A superseded point no longer fails the run, is left out of the results, and
is not submitted by a plain `rerun`. In JSON, its `mended_by` names the point that superseded it. Every other copy is an
experiment, and gets a series of its own.

For example, point A runs out of memory, and a rerun with a lower memory fraction makes the copy B. While B is queued or
running, A is still failed. Once B succeeds, B supersedes A. If A had succeeded, or if B had another concurrency, B
would be an experiment and both would stay in the results.

Nothing of this is stored. It depends on the results, so it is computed whenever a run is read.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from slurm_bench.contract.manifest import StoredSearch, StoredWork
from slurm_bench.contract.results import ACTIVE_STATES, Error, ErrorKind, State
from slurm_bench.plan import labels
from slurm_bench.plan.points import make_series_key
from slurm_bench.run.store.attempts import Attempts, best_attempt
from slurm_bench.run.store.directory import RunDirectory
from slurm_bench.spec import conditions
from slurm_bench.spec.parsing.merge import flatten
from slurm_bench.spec.workload import SAMPLE_FIELDS, SERIES_AXES, level_of, workload_of
from slurm_bench.stack.engines import ENGINES

_ROUTER_KIND = "deployment.router.kind"
_MAY_DIFFER = ("window", "api", "ignore_eos", "extra_body", "content", "client", "requests", "duration")
"""The parts of a workload that a replacement may change, because changing them is a common cure for a failure."""
_SAMPLE_SIZE_PATHS = tuple(f"load.{name}" for name in SAMPLE_FIELDS)
_BOOKKEEPING_PATHS = ("load.salt", "load.start", "load.prompts_sha256", "load.trace_sha256")
"""Settings that are never listed among the changes that a rerun made."""


@dataclass(frozen=True)
class Family:
    """A point that has not succeeded, and its replacements."""

    original: str
    states: dict[str, State]
    """The state of each member, from the original to the newest replacement."""

    def _newest(self, *states: State) -> str | None:
        """Return the newest replacement that is in one of these states."""
        replacements = (name for name in reversed(self.states) if name != self.original)
        return next((name for name in replacements if self.states[name] in states), None)

    @property
    def successor(self) -> str | None:
        """The newest replacement that has succeeded."""
        return self._newest("succeeded")

    @property
    def pending_replacement(self) -> str | None:
        """The newest replacement that is queued or running."""
        return self._newest(*ACTIVE_STATES)

    @property
    def unsuccessful(self) -> list[str]:
        """The members that have ended without success. The successor supersedes them, if there is one."""
        return [name for name, state in self.states.items() if state not in ("succeeded", *ACTIVE_STATES)]


def _is_replacement(run: RunDirectory, copy: StoredWork, parent: StoredWork, error: Error | None) -> bool:
    """Return whether a changed copy measures what its parent, which ended with `error`, was meant to measure."""
    models = {run.deployments[item.deployment_digest]["model"] for item in (copy, parent)}
    if len(models) > 1 and not (error and error.kind == "model"):  # Only a name that could not be loaded may change.
        return False
    if bool(copy.profile) != bool(parent.profile):
        return False
    if workload_of(copy.load).without(*_MAY_DIFFER) != workload_of(parent.load).without(*_MAY_DIFFER):
        return False
    are_searches = isinstance(copy, StoredSearch) and isinstance(parent, StoredSearch)
    if not are_searches and level_of(copy.load) != level_of(parent.load):
        return False
    # A copy with dummy weights, for example, cannot replace a point with real ones.
    return set(run.faking_settings(copy.id)) <= set(run.faking_settings(parent.id))


def find_families(run: RunDirectory, attempts: Attempts) -> list[Family]:
    """Return a family for each unsuccessful point that has at least one replacement."""
    family_of: dict[str, Family] = {}
    for copy in run.work.values():  # A parent always comes before its copies.
        parent = run.work.get(copy.parent or "")
        if not parent:
            continue
        outcome = best_attempt(attempts[parent.id])
        if outcome.state != "succeeded" and _is_replacement(run, copy, parent, outcome.error):
            family = family_of.setdefault(parent.id, Family(parent.id, {parent.id: outcome.state}))
            family.states[copy.id] = best_attempt(attempts[copy.id]).state
            family_of[copy.id] = family
    return [family for name, family in family_of.items() if name == family.original]


def superseded_points(run: RunDirectory, attempts: Attempts) -> dict[str, str]:
    """Return each superseded point, with the point that superseded it."""
    families = find_families(run, attempts)
    return {name: family.successor for family in families if family.successor for name in family.unsuccessful}


def pending_replacements(run: RunDirectory, attempts: Attempts) -> dict[str, str]:
    """Return each unsuccessful point for which a replacement is queued or running, with that replacement."""
    families = find_families(run, attempts)
    return {name: copy for family in families if (copy := family.pending_replacement) for name in family.unsuccessful}


@dataclass(frozen=True)
class SeriesMembership:
    """Where a point stands among the run's series."""

    label: str
    series: str
    """A key of the series. Unlike the label, it stays the same in a later run that has other series or newer images."""
    changed: Mapping[str, Any] = field(default_factory=dict)
    """The settings in which the point differs from the one that the recipe planned."""
    superseded_by: str | None = None
    supersedes_error: ErrorKind | None = None
    """For a point that has superseded another: the kind of error with which the original failed."""
    full_label: str = ""
    """The label with every setting's name and value, which is `label` itself unless that was shortened."""
    label_key: str = ""
    """If the label was shortened: the sentences that say how to read it, one on each line."""


def memberships(run: RunDirectory, attempts: Attempts) -> dict[str, SeriesMembership]:
    """Return the series of every point and search of a run."""
    by_id: dict[str, SeriesMembership] = {}
    original_of: dict[str, str] = {}
    for family in find_families(run, attempts):
        successor, error = family.successor, best_attempt(attempts[family.original]).error
        for name, state in family.states.items():
            if state == "succeeded" and name != successor:
                continue  # An earlier replacement that also succeeded becomes an experiment.
            original_of[name] = family.original
            by_id[name] = replace(
                series_membership(run, name, family.original),
                superseded_by=successor if name in family.unsuccessful else None,
                supersedes_error=error.kind if error and name == successor else None,
            )
    for name in attempts.keys() - by_id.keys():
        search = run.search_of(name)  # A trial is in the series of its search.
        by_id[name] = series_membership(run, name, original_of.get(search.id) if search else None)
    return by_id


def series_membership(run: RunDirectory, point: str, in_place_of: str | None = None) -> SeriesMembership:
    """Return a point's series. Changed settings make a new series, unless the point stands `in_place_of` another."""
    named = run.work[in_place_of or point]
    planned = _first_ancestor(run, run.search_of(named.id) or named)
    changes = _changed_settings(run, named)
    words = labels.words({path: value for path, value in changes.items() if _makes_a_series(path)}) if changes else []
    swept = {path: run.swept_images.get((path, repr(value)), value) for path, value in flatten(planned.swept).items()}
    label = labels.with_changes(labels.Label(planned.label, planned.full_label, planned.label_key), words)
    series = " ".join([make_series_key(planned.variant or "", swept), *words])
    changed = _changed_settings(run, run.work[point]) if in_place_of else changes
    return SeriesMembership(label.text, series, changed, full_label=label.full or label.text, label_key=label.key)


def _makes_a_series(path: str) -> bool:
    """Return whether a change of this setting puts a point in a new series."""
    return path not in _SAMPLE_SIZE_PATHS and not path.startswith("search.")


def _first_ancestor(run: RunDirectory, item: StoredWork) -> StoredWork:
    """Follow the `parent` links back to the work item that is not a copy of another."""
    while item.parent and item.parent in run.work:
        item = run.work[item.parent]
    return item


def _changed_settings(run: RunDirectory, item: StoredWork) -> dict[str, Any]:
    """Return what reruns have changed in a point. A trial also has the changes that were made to its search."""
    search = run.search_of(_first_ancestor(run, item).id)
    return (_changes_from_ancestor(run, search) if search else {}) | _changes_from_ancestor(run, item)


def _has_implied_router(before: Mapping[str, Any], after: Mapping[str, Any]) -> bool:
    """Return whether a copy has a router only because it has more workers than its ancestor, which needed none."""
    is_disaggregated = any(path.startswith("deployment.prefill.") for path in after)
    if _ROUTER_KIND in before or not (is_disaggregated or after.get("deployment.workers.count", 1) > 1):
        return False
    engine = ENGINES.get(after["deployment.engine.kind"])
    return engine is not None and after.get(_ROUTER_KIND) == engine.router_for(is_disaggregated)


def _changes_from_ancestor(run: RunDirectory, item: StoredWork) -> dict[str, Any]:
    """Return the settings in which a copy differs from its first ancestor, except those that vary along a series."""
    if not item.parent:
        return {}
    before, after = _settings(run, _first_ancestor(run, item)), _settings(run, item)
    ignored = {*SERIES_AXES, *_BOOKKEEPING_PATHS, *item.derived}
    if item.profile or isinstance(item, StoredSearch):
        ignored.update(_SAMPLE_SIZE_PATHS)
    changed = {path: after.get(path) for path in after | before if before.get(path) != after.get(path)}
    changed = {path: value for path, value in changed.items() if path not in ignored}
    if _has_implied_router(before, after):
        del changed[_ROUTER_KIND]
    # A record leaves out the fields that have their default, so a field that was reset has no value in `after`.
    if reset := [path for path in changed if path not in after and conditions.is_path(path)]:
        planned = run.planned(item.id)
        changed |= {path: conditions.setting_at(path, planned.deployment, planned.load) for path in reset}
    return changed


def _settings(run: RunDirectory, item: StoredWork) -> dict[str, Any]:
    search = item.search if isinstance(item, StoredSearch) else {}
    return {"load.window": "whole"} | run.settings_of(item.id) | flatten({"search": search})
