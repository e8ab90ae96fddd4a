"""The planned work of a run: points, each with one fixed load, and searches, which choose their loads in the job."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

from slurm_bench.contract.search import Trial
from slurm_bench.errors import InputError, suggest
from slurm_bench.spec.base import canonical
from slurm_bench.spec.benchmark import Benchmark, Timeouts
from slurm_bench.spec.load import Accuracy, PointLoad
from slurm_bench.spec.parsing import merge
from slurm_bench.spec.parsing.merge import flatten
from slurm_bench.spec.profile import Profile
from slurm_bench.spec.search import Search
from slurm_bench.spec.values import listed
from slurm_bench.spec.workload import ALONG_A_SERIES
from slurm_bench.stack.base import AnyDeployment


@dataclass(frozen=True, kw_only=True)
class WorkItem:
    """What a point and a search have in common. Each has an id, attempts and a result, and can be rerun."""

    id: str
    digest: str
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
    derived: dict[str, int] = field(default_factory=dict)
    """The settings that were sized for the whole sweep, each with the concurrency that it was sized for."""
    parent: str | None = None
    """The id of the item that `rerun --set` made this one from."""
    label: str = field(default="", compare=False)
    """The label of its series, such as `1P2D TP8`."""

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
    """The name with which the ids of its trials begin: its variant, or else the benchmark's name."""
    hints: Sequence[Trial] = field(default=(), compare=False)
    """Earlier results of the same deployment, from which it chooses its first load."""
    resumed_trials: Sequence[Trial] = field(default=(), compare=False)
    """The trials of an earlier attempt that was cut short."""
    prunable: bool = field(default=True, compare=False)
    """Whether it may stop once another layout is clearly better."""


def series_of(name: str, swept: Mapping[str, Any]) -> str:
    """A point's variant, and all that the sweep set. Unlike its label, this does not depend on the other points."""
    own = list(ALONG_A_SERIES)
    words = [name]
    if "deployment.prefill.count" in swept and "deployment.decode.count" in swept:
        words.append(f"{swept['deployment.prefill.count']}P{swept['deployment.decode.count']}D")
        own += ["deployment.prefill.count", "deployment.decode.count"]
    return " ".join(
        [*words, *(f"{path.rpartition('.')[2]}={value}" for path, value in swept.items() if path not in own)]
    )


def matches(name: str, pattern: str) -> bool:
    """A name may itself hold a glob's brackets."""
    return name == pattern or fnmatchcase(name, pattern)


def _matching(points: Sequence[WorkItem], pattern: str) -> set[int]:
    """Their positions. Labels count only where no variant or id matches."""
    found = {at for at, p in enumerate(points) if matches(p.variant or "", pattern) or matches(p.id, pattern)}
    found = found or {at for at, point in enumerate(points) if matches(point.label, pattern)}
    if not found:
        names = dict.fromkeys(name for point in points for name in (point.variant, point.label) if name)
        raise InputError(f'--only "{pattern}" matches no variant, label or point id. {suggest(pattern, names)}')
    return found


def select(points: Sequence[WorkItem], only: Sequence[str]) -> tuple[list[WorkItem], list[str]]:
    """The points that `only` matches, equal ones once, and a warning for each variant that repeats another."""
    wanted = {at for pattern in only for at in _matching(points, pattern)}
    kept: dict[str, WorkItem] = {}
    warnings: dict[str, None] = {}
    for at, point in enumerate(points):
        if only and at not in wanted:
            continue
        first = kept.setdefault(point.digest, point)
        if first.variant != point.variant:
            warnings[f"Variant {point.variant} repeats points of {first.variant}; they are measured once."] = None
        if point.accuracy and not first.accuracy:
            kept[point.digest] = replace(first, accuracy=point.accuracy)
    return list(kept.values()), list(warnings)


def _must_be_sized_anew(path: str, sized_for: int, settings: Mapping[str, Any]) -> bool:
    """A buffer that was sized for the sweep stays as it was, unless a change outgrows or reshapes it."""
    wanted = listed(settings.get("load.concurrency", flatten(settings).get("search.concurrency.max", 0)))
    if isinstance(wanted, list) and any(isinstance(level, int) and level > sized_for for level in wanted):
        return True
    role = path.removesuffix("moe.max_tokens_per_rank")
    return any(key in (role + "dp", role + "moe") or "speculative" in key or "chunked" in key for key in settings)


def as_recipe(
    point: WorkItem, name: str, settings: Mapping[str, Any] | None = None, all_starts: bool = True
) -> Benchmark:
    """The one-point benchmark that gives this point again, or its changed copy.

    Without `all_starts`, a point that is one of several server starts is given alone.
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
    resized = [path for path, level in point.derived.items() if _must_be_sized_anew(path, level, settings or {})]
    return Benchmark.parse(merge.apply(data, dict.fromkeys(resized)))
