"""Points: cases with every derived setting resolved, and an id made from their content."""

from __future__ import annotations

import hashlib
import json
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

from slurm_bench.errors import FieldError, InputError, suggest
from slurm_bench.plan import checks, refusals
from slurm_bench.plan.processes import Site
from slurm_bench.spec import merge
from slurm_bench.spec.benchmark import Benchmark, Timeouts
from slurm_bench.spec.cluster import ClusterSpec
from slurm_bench.spec.deployment import Disaggregated, parse_deployment
from slurm_bench.spec.expand import Case, explain
from slurm_bench.spec.load import Accuracy, Load
from slurm_bench.stack.base import AnyDeployment, Role
from slurm_bench.stack.engines import ENGINES
from slurm_bench.stack.hardware import find_hardware
from slurm_bench.stack.moe import MOE_BACKENDS
from slurm_bench.stack.transfers import DEFAULT_TRANSFER

_HASH_LENGTH = 10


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
    load: Load
    accuracy: Accuracy | None
    timeouts: Timeouts
    gpus: dict[str, int]
    """By role."""
    swept: dict[str, Any] = field(default_factory=dict)
    derived: dict[str, int] = field(default_factory=dict)
    """Settings that were sized for the whole sweep, and the concurrency that each was sized for."""
    parent: str | None = None

    @property
    def concurrency(self) -> int:
        """Requests in flight."""
        return self.load.concurrency[0]

    def to_dict(self) -> dict[str, Any]:
        """The point as the manifest holds it, where its deployment stands once, under `servers`."""
        return {
            "id": self.id, "digest": self.digest, "variant": self.variant, "servers": self.servers,
            "load": self.load.to_dict(), "accuracy": self.accuracy.to_dict() if self.accuracy else None,
            "timeouts": self.timeouts.to_dict(), "gpus": self.gpus, "swept": self.swept, "derived": self.derived,
            "parent": self.parent,
        }  # fmt: skip

    @classmethod
    def from_dict(cls, data: Mapping[str, Any], deployment: Mapping[str, Any]) -> Point:
        """The inverse of `to_dict`."""
        specs = {
            "deployment": parse_deployment(deployment),
            "load": Load.parse(data["load"]),
            "accuracy": Accuracy.parse(data["accuracy"]) if data["accuracy"] else None,
            "timeouts": Timeouts.parse(data["timeouts"]),
        }
        return cls(**{**data, **specs})


def digest_of(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def slug(name: str, limit: int = 40) -> str:
    """A name that is safe as a file name, a job name and a shell word."""
    name = "".join(char for char in unicodedata.normalize("NFKD", name) if not unicodedata.combining(char))
    return re.sub(r"[^A-Za-z0-9_.]+", "-", name).strip("-.")[:limit].rstrip("-.") or "bench"


def _canonical(roles: Sequence[Role]) -> dict[str, Any]:
    """A deployment in the one spelling that is hashed. Defaults are left out, so that new fields change no id."""
    data = roles[0].deployment.to_dict()
    data.pop("precision", None)
    data["engine"] = {key: value for key, value in data["engine"].items() if key not in ("args", "env", "image")}
    for role in roles:
        args = {
            flag: str(value) if type(value) in (int, float) else value
            for flag, value in ENGINES[role.deployment.engine.kind].spelled(role.args).items()
        }
        data[role.key] = {**role.workers.to_dict(), "args": args, "env": role.env, "image": role.image}
    return data


def _load_digest(load: Load) -> dict[str, Any]:
    data = {**load.to_dict(), "requests": load.request_limit, "warmup": load.warmup_requests}
    data.pop("prompts", None)  # The content counts, by its hash, and not where the file lies.
    return data


def digest_today(point: Point, cluster: ClusterSpec) -> str:
    """A stored point's digest, were it planned now. It differs where a migration has changed its spelling."""
    roles = _Resolver(cluster, rehearse=True).roles(point.deployment)
    return digest_of([digest_of(_canonical(roles)), _load_digest(point.load)])


class _Resolver:
    """Resolves each distinct deployment once."""

    def __init__(self, cluster: ClusterSpec, rehearse: bool) -> None:
        self.cluster, self.rehearse = cluster, rehearse

    def roles(self, deployment: AnyDeployment) -> list[Role]:
        hardware = find_hardware(deployment.hardware or "", self.cluster)
        return [Role(deployment, key, hardware, self.cluster.images) for key in deployment.roles]

    def with_defaults(self, deployment: AnyDeployment) -> AnyDeployment:
        name = deployment.hardware or self.cluster.hardware or ("cpu" if self.cluster.scheduler == "local" else None)
        if name is None:
            raise FieldError("deployment.hardware", "is missing. Name the GPU type here, or in the cluster file.")
        hardware = find_hardware(name, self.cluster)
        if self.cluster.hardware not in (None, name) and hardware.vendor != "none" and not self.rehearse:
            raise FieldError(
                "deployment.hardware",
                f"is {name}, but the cluster {self.cluster.name} has {self.cluster.hardware}. "
                f"Choose another cluster, or --set deployment.hardware={self.cluster.hardware}.",
            )
        settings: dict[str, Any] = {} if deployment.hardware else {"hardware": name}
        if isinstance(deployment, Disaggregated) and not deployment.transfer:
            settings["transfer"] = DEFAULT_TRANSFER[hardware.vendor]
        if not deployment.router and sum(workers.count for workers in deployment.roles.values()) > 1:
            settings["router"] = ENGINES[deployment.engine.kind].default_router
        return deployment.with_(settings) if settings else deployment

    def sized(self, deployment: AnyDeployment, concurrency: int) -> tuple[AnyDeployment, dict[str, int]]:
        settings = {}
        for role in self.roles(deployment):
            moe = role.workers.moe
            tokens = moe and not moe.max_tokens_per_rank and MOE_BACKENDS[moe.kind].tokens_per_rank(role, concurrency)
            if tokens:
                settings[f"{role.key}.moe.max_tokens_per_rank"] = tokens
        derived = {f"deployment.{path}": concurrency for path in settings}
        return (deployment.with_(settings) if settings else deployment), derived


def _foreseen(site: Site, refuse: Callable[..., None], *arguments: object) -> list[str]:
    """Raise a refusal, or for a stored point return it as a warning."""
    try:
        refuse(*arguments)
    except FieldError as error:
        if not site.repeating:
            raise
        return [str(error)]
    return []


def resolve(
    cases: Sequence[Case], bench: Benchmark, site: Site, settings: Mapping[str, Any]
) -> tuple[list[Point], list[str]]:
    """A point for every case, and warnings. Equal points are all still there; `select` keeps the first."""
    resolver = _Resolver(site.cluster, site.rehearse)
    completed: dict[int, tuple[AnyDeployment, str]] = {}
    highest: dict[str, int] = {}
    finished: dict[int, tuple[list[Role], str, dict[str, int], dict[str, int]]] = {}
    warnings: dict[str, None] = {}
    points = []
    try:
        for case in cases:
            if id(case.deployment) not in completed:
                deployment = resolver.with_defaults(case.deployment)
                completed[id(case.deployment)] = deployment, digest_of(_canonical(resolver.roles(deployment)))
            key = completed[id(case.deployment)][1]
            highest[key] = max(highest.get(key, 0), case.load.concurrency[0])
        for case in cases:
            if id(case.deployment) not in finished:
                deployment, key = completed[id(case.deployment)]
                deployment, derived = resolver.sized(deployment, highest[key])
                roles = resolver.roles(deployment)
                warnings |= dict.fromkeys(checks.check_deployment(roles, site.cluster))
                warnings |= dict.fromkeys(_foreseen(site, refusals.of_deployment, roles, site.cluster))
                used = {r.name: r.workers.count * r.workers.gpus * (r.hardware.vendor != "none") for r in roles}
                finished[id(case.deployment)] = roles, digest_of(_canonical(roles)) if derived else key, derived, used
            roles, servers, derived, gpus = finished[id(case.deployment)]
            warnings |= dict.fromkeys(checks.check_load(case.load, case.accuracy, roles))
            warnings |= dict.fromkeys(_foreseen(site, refusals.of_load, case.load, case.accuracy, roles))
            digest = digest_of([servers, _load_digest(case.load)])
            name = f"{slug(case.variant or bench.name)}-c{case.load.concurrency[0]}-{digest[:_HASH_LENGTH]}"
            points.append(
                Point(name, digest, case.variant, roles[0].deployment, servers, case.load, case.accuracy,
                      case.timeouts, gpus, case.swept, derived)
            )  # fmt: skip
    except FieldError as error:
        raise explain(error, bench, case.variant, settings) from None
    return _without_clashes(points), list(warnings)


def _without_clashes(points: list[Point]) -> list[Point]:
    """Where the short hashes of different points are alike, those points carry the whole hash."""
    digests: dict[str, set[str]] = {}
    for point in points:
        digests.setdefault(point.id.lower(), set()).add(point.digest)
    return [p if len(digests[p.id.lower()]) == 1 else replace(p, id=p.id + p.digest[_HASH_LENGTH:]) for p in points]


def select(points: Sequence[Point], only: Sequence[str]) -> tuple[list[Point], list[str]]:
    """The points that `only` matches, equal ones once, and a warning for each variant that repeats another."""

    def matches(point: Point, pattern: str) -> bool:
        return any(name == pattern or fnmatchcase(name, pattern) for name in (point.variant or "", point.id))

    for pattern in only:
        if not any(matches(point, pattern) for point in points):
            names = dict.fromkeys(point.variant or point.id for point in points)
            raise InputError(f'--only "{pattern}" matches no variant and no point id. {suggest(pattern, names)}')
    kept: dict[str, Point] = {}
    warnings: dict[str, None] = {}
    for point in points:
        if only and not any(matches(point, pattern) for pattern in only):
            continue
        first = kept.setdefault(point.digest, point)
        if first.variant != point.variant:
            warnings[f"Variant {point.variant} repeats points of {first.variant}; they are measured once."] = None
        if point.accuracy and not first.accuracy:
            kept[point.digest] = replace(first, accuracy=point.accuracy)
    return list(kept.values()), list(warnings)


def as_recipe(point: Point, name: str, settings: Mapping[str, Any] | None = None) -> Benchmark:
    """The one-point benchmark that gives this point again, or its changed copy."""
    data = {"name": point.variant or name, "deployment": point.deployment.to_dict(), "load": point.load.to_dict(),
            "accuracy": point.accuracy, "timeouts": point.timeouts}  # fmt: skip
    # A buffer that was sized for the sweep stays as it was, unless the change outgrows or reshapes it.
    for path, concurrency in point.derived.items():
        wanted = (settings or {}).get("load.concurrency", 0)
        role = path.removesuffix("moe.max_tokens_per_rank")
        outgrown = any(
            isinstance(c, int) and c > concurrency for c in (wanted if isinstance(wanted, list) else [wanted])
        )
        reshaped = any(
            key in (role + "dp", role + "moe") or "speculative" in key or "chunked" in key for key in settings or {}
        )
        if outgrown or reshaped:
            data = merge.apply(data, {path: None})
    return Benchmark.parse(data)
