"""Points: what is measured, how some are chosen, and the recipe that gives one again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

from slurm_bench.contract.search import Trial
from slurm_bench.errors import InputError, suggest
from slurm_bench.spec.base import canonical
from slurm_bench.spec.benchmark import Benchmark, Timeouts
from slurm_bench.spec.deployment import parse_deployment
from slurm_bench.spec.load import Accuracy, Load, PointLoad
from slurm_bench.spec.parsing import merge
from slurm_bench.spec.parsing.merge import flatten
from slurm_bench.spec.profile import Profile
from slurm_bench.spec.search import Search
from slurm_bench.spec.values import listed
from slurm_bench.spec.workload import ALONG_A_SERIES
from slurm_bench.stack.base import AnyDeployment


@dataclass(frozen=True)
class SearchStart:
    """What a search knows as it begins. `contract/search.py` says what each means."""

    hints: Sequence[Trial] = ()
    earlier: Sequence[Trial] = ()
    yields: bool = True


@dataclass(frozen=True)
class Point:
    """What is measured: one resolved deployment under one load.

    Example:
        [point.id for point in cluster.plan(bench).points]
    """

    id: str
    digest: str
    variant: str | None
    deployment: AnyDeployment
    servers: str
    """The digest of the deployment alone. Points that share it share a server start."""
    point_load: PointLoad
    accuracy: Accuracy | None
    timeouts: Timeouts
    gpus: dict[str, int]
    """By role."""
    swept: dict[str, Any] = field(default_factory=dict)
    derived: dict[str, int] = field(default_factory=dict)
    """Settings that were sized for the whole sweep, and the concurrency that each was sized for."""
    parent: str | None = None
    search: Search | None = None
    """With one, it stands for the points that the job will make, and its load is the upper bound."""
    sizes: dict[str, str] = field(default_factory=dict)
    series: str = field(default="", compare=False)
    """For a search: its variant, or else the benchmark's name."""
    start: SearchStart = field(default=SearchStart(), compare=False)
    profile: Profile | None = None
    label: str = field(default="", compare=False)
    """Of its series, such as `1P2D TP8`."""

    @property
    def concurrency(self) -> int:
        """Requests in flight."""
        return self.point_load.concurrency

    @property
    def load(self) -> Load:
        """Its load as a recipe holds one."""
        return Load.parse(self.point_load.as_recipe())

    def to_dict(self) -> dict[str, Any]:
        """The point as the manifest holds it, where its deployment stands once, under `servers`."""
        return {
            "id": self.id,
            "digest": self.digest,
            "variant": self.variant,
            "label": self.label,
            "servers": self.servers,
            "load": canonical(self.point_load),
            "accuracy": canonical(self.accuracy) if self.accuracy else None,
            "timeouts": canonical(self.timeouts),
            "gpus": self.gpus,
            "swept": self.swept,
            "derived": self.derived,
            "parent": self.parent,
            **({"search": canonical(self.search), "sizes": self.sizes, "series": self.series} if self.search else {}),
            **({"profile": canonical(self.profile)} if self.profile else {}),
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any], deployment: Mapping[str, Any]) -> Point:
        """The inverse of `to_dict`."""
        return cls(
            id=data["id"],
            digest=data["digest"],
            variant=data["variant"],
            deployment=parse_deployment(deployment),
            servers=data["servers"],
            point_load=PointLoad.parse(data["load"]),
            accuracy=Accuracy.parse(data["accuracy"]) if data["accuracy"] else None,
            timeouts=Timeouts.parse(data["timeouts"]),
            gpus=data["gpus"],
            swept=data["swept"],
            derived=data["derived"],
            parent=data["parent"],
            search=Search.parse(data["search"]) if data.get("search") else None,
            sizes=data.get("sizes", {}),
            series=data.get("series", ""),
            profile=Profile.parse(data["profile"]) if data.get("profile") else None,
            label=data.get("label", ""),
        )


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


def _matching(points: Sequence[Point], pattern: str) -> set[int]:
    """Their positions. Labels count only where no variant or id matches."""
    found = {at for at, p in enumerate(points) if matches(p.variant or "", pattern) or matches(p.id, pattern)}
    found = found or {at for at, point in enumerate(points) if matches(point.label, pattern)}
    if not found:
        names = dict.fromkeys(name for point in points for name in (point.variant, point.label) if name)
        raise InputError(f'--only "{pattern}" matches no variant, label or point id. {suggest(pattern, names)}')
    return found


def select(points: Sequence[Point], only: Sequence[str]) -> tuple[list[Point], list[str]]:
    """The points that `only` matches, equal ones once, and a warning for each variant that repeats another."""
    wanted = {at for pattern in only for at in _matching(points, pattern)}
    kept: dict[str, Point] = {}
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


def as_recipe(point: Point, name: str, settings: Mapping[str, Any] | None = None, all_starts: bool = True) -> Benchmark:
    """The one-point benchmark that gives this point again, or its changed copy.

    Without `all_starts`, a point that is one of several server starts is given alone.
    """
    data = {
        "name": point.variant or name,
        "deployment": canonical(point.deployment),
        "load": point.point_load.as_recipe(),
        "accuracy": point.accuracy and canonical(point.accuracy),
        "timeouts": canonical(point.timeouts) or None,
        "profile": point.profile and canonical(point.profile),
    }
    if point.search:
        sizes = {f"load.{name}": f"${{{{ {text} }}}}" for name, text in point.sizes.items()}
        data = merge.apply({**data, "search": canonical(point.search)}, {**sizes, f"load.{point.search.axis}": None})
    if all_starts:
        data = merge.apply(data, {"load.start": None})
    resized = [path for path, level in point.derived.items() if _must_be_sized_anew(path, level, settings or {})]
    return Benchmark.parse(merge.apply(data, dict.fromkeys(resized)))
