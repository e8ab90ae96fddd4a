"""A run's work items are points, each with one fixed load, and searches, which choose their loads in the job."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

from slurm_bench.contract.ids import id_ending
from slurm_bench.contract.manifest import StoredWork
from slurm_bench.contract.search import Trial
from slurm_bench.errors import InputError, suggest
from slurm_bench.spec.base import canonical
from slurm_bench.spec.benchmark import Benchmark, Timeouts
from slurm_bench.spec.load import Accuracy, PointLoad
from slurm_bench.spec.parsing import merge
from slurm_bench.spec.parsing.layouts import listed_concurrencies
from slurm_bench.spec.parsing.merge import flatten
from slurm_bench.spec.profile import Profile
from slurm_bench.spec.search import Search
from slurm_bench.spec.workload import SERIES_AXES
from slurm_bench.stack.base import AnyDeployment


@dataclass(frozen=True, kw_only=True)
class WorkItem:
    """What a point and a search have in common. Each has an id, attempts and a result, and can be rerun."""

    id: str
    digest: str
    """The hash of the settings that determine the measurement. The id ends with a part of it."""
    variant: str | None
    deployment: AnyDeployment
    deployment_digest: str
    """Items with the same deployment digest can share one start of the servers."""
    load: PointLoad
    accuracy: Accuracy | None
    timeouts: Timeouts
    gpus: dict[str, int]
    """The number of GPUs of each role."""
    profile: Profile | None = None
    swept: dict[str, Any] = field(default_factory=dict)
    """The values that the sweep chose for this item, by dotted path."""
    derived: dict[str, int] = field(default_factory=dict)
    """The settings that were sized for the whole sweep, each with the concurrency that it was sized for."""
    parent: str | None = None
    """The id of the item that `rerun --set` made this one from."""
    label: str = field(default="", compare=False)
    """The label of the item's series, such as `1P2D TP8`."""
    full_label: str = field(default="", compare=False)
    """If `label` was shortened: the label with every setting's name and value."""
    label_key: str = field(default="", compare=False)
    """If `label` was shortened: a sentence that says how to read it."""

    @property
    def concurrency(self) -> int:
        return self.load.concurrency


@dataclass(frozen=True, kw_only=True)
class Point(WorkItem):
    """One resolved deployment under one load."""


@dataclass(frozen=True, kw_only=True)
class PlannedSearch(WorkItem):
    """A search of one resolved deployment. Its `load` is the one at its upper bound."""

    search: Search
    sizes: dict[str, str]
    """The expressions of `requests` and `warmup`, where these depend on the concurrency."""
    series: str = field(compare=False)
    """The prefix of the trials' ids: the search's variant, or else the benchmark's name."""
    hints: Sequence[Trial] = field(default=(), compare=False)
    """Earlier results of the same deployment, from which the search chooses its first load."""
    resumed_trials: Sequence[Trial] = field(default=(), compare=False)
    """The trials of an earlier attempt that was cut short."""
    prunable: bool = field(default=True, compare=False)
    """True if the search may stop once a competing layout is clearly better."""


def make_series_key(name: str, swept: Mapping[str, Any]) -> str:
    """Return a series key from a variant's name and the swept settings. Unlike a label, it ignores the other points."""
    omitted = list(SERIES_AXES)
    words = [name]
    if "deployment.prefill.count" in swept and "deployment.decode.count" in swept:
        words.append(f"{swept['deployment.prefill.count']}P{swept['deployment.decode.count']}D")
        omitted += ["deployment.prefill.count", "deployment.decode.count"]
    words += [f"{path.rpartition('.')[2]}={value}" for path, value in swept.items() if path not in omitted]
    return " ".join(words)


def matches(name: str, pattern: str) -> bool:
    """Return whether a name matches a glob pattern or equals it. A name may itself contain brackets."""
    return name == pattern or fnmatchcase(name, pattern)


def matches_label(item: WorkItem | StoredWork, pattern: str) -> bool:
    """Return whether the item's label matches a pattern, in its short or its full form."""
    return any(matches(label, pattern) for label in (item.label, item.full_label) if label)


def _matching_indices(points: Sequence[WorkItem], pattern: str) -> set[int]:
    """Return the indices of the points that match a pattern. Labels count only if no variant or id matches."""
    indices = {i for i, p in enumerate(points) if matches(p.variant or "", pattern) or matches(p.id, pattern)}
    indices = indices or {i for i, point in enumerate(points) if matches_label(point, pattern)}
    indices = indices or {i for i, point in enumerate(points) if id_ending(point.id) == pattern}
    if not indices:
        names = dict.fromkeys(name for point in points for name in (point.variant, point.label) if name)
        raise InputError(f'--only "{pattern}" matches no variant, label or point id. {suggest(pattern, names)}')
    return indices


def chosen_indices(points: Sequence[WorkItem], only: Sequence[str]) -> Sequence[int]:
    """Return the indices of the points that `only` matches, in order.

    An empty `only` chooses every point. Raise `InputError` for a pattern that matches none.
    """
    if not only:
        return range(len(points))
    return sorted({index for pattern in only for index in _matching_indices(points, pattern)})


def without_repeats(points: Sequence[WorkItem]) -> tuple[list[WorkItem], list[str]]:
    """Return the points without duplicates, and a warning for each variant that repeats another."""
    kept: dict[str, WorkItem] = {}
    warnings = []
    for point in points:
        first = kept.setdefault(point.digest, point)
        if first.variant != point.variant:
            warnings.append(f"Variant {point.variant} repeats points of {first.variant}; they are measured once.")
        if point.accuracy and not first.accuracy:
            kept[point.digest] = replace(first, accuracy=point.accuracy)
    return list(kept.values()), list(dict.fromkeys(warnings))


def _needs_resizing(path: str, sized_for: int, settings: Mapping[str, Any]) -> bool:
    """Return whether changed `settings` outgrow or reshape a MoE buffer. `sized_for` is its planned concurrency."""
    levels = listed_concurrencies(
        settings.get("load.concurrency", flatten(settings).get("search.concurrency.max")) or 0
    )
    if any(isinstance(level, int) and level > sized_for for level in levels):
        return True
    role = path.removesuffix("moe.max_tokens_per_rank")
    return any(key in (role + "dp", role + "moe") or "speculative" in key or "chunked" in key for key in settings)


def as_recipe(
    point: WorkItem, name: str, settings: Mapping[str, Any] | None = None, all_starts: bool = True
) -> Benchmark:
    """Return a benchmark that plans exactly this point again.

    `settings` are the changes that the caller is about to apply. A derived setting that they invalidate is left out, so
    that it is derived again. With `all_starts` false, a point that is one of several server starts is planned alone.
    """
    data = {
        "name": point.variant or name,
        "deployment": canonical(point.deployment),
        "load": point.load.as_recipe(),
        "accuracy": point.accuracy and canonical(point.accuracy),
        "timeouts": canonical(point.timeouts) or None,
        "profile": point.profile and canonical(point.profile),
    }
    if isinstance(point, PlannedSearch):
        sizes = {f"load.{name}": f"${{{{ {text} }}}}" for name, text in point.sizes.items()}
        data = merge.apply({**data, "search": canonical(point.search)}, {**sizes, f"load.{point.search.axis}": None})
    if all_starts:
        data = merge.apply(data, {"load.start": None})
    resized = [path for path, level in point.derived.items() if _needs_resizing(path, level, settings or {})]
    return Benchmark.parse(merge.apply(data, dict.fromkeys(resized)))
