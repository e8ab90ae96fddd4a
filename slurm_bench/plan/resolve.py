"""From cases to points: every derived setting resolved and checked, and an id made from the content."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from slurm_bench.contract.ids import HASH_LENGTH, digest_of, point_digest, point_id, search_id
from slurm_bench.errors import FieldError
from slurm_bench.plan import labels, profiling, searches
from slurm_bench.plan.points import PlannedSearch, Point, WorkItem
from slurm_bench.plan.site import Site
from slurm_bench.plan.validation import checks, no_effect, rejections
from slurm_bench.spec.base import canonical
from slurm_bench.spec.benchmark import Benchmark
from slurm_bench.spec.cluster import ClusterSpec
from slurm_bench.spec.deployment import Disaggregated
from slurm_bench.spec.parsing.expand import Case, explain
from slurm_bench.stack.base import AnyDeployment, Role
from slurm_bench.stack.hardware import find_hardware
from slurm_bench.stack.routers import engine_of

_PATCHES = ("mounts", "setup", "wrapper")
_GIVEN_TO_ROLES = ("args", "env", "image", *_PATCHES)


def roles_of(deployment: AnyDeployment, cluster: ClusterSpec) -> list[Role]:
    hardware = find_hardware(deployment.hardware or "", cluster)
    return [Role(deployment, key, hardware, cluster.images, cluster.env) for key in deployment.roles]


def _as_words(value: Any, is_command_line: bool) -> Any:
    """On a command line, a number is the same as its text, and a list of one is the same as its member."""
    if is_command_line and isinstance(value, list) and len(value) == 1:
        (value,) = value
    return str(value) if type(value) in (int, float) else value


def _hashed(roles: Sequence[Role]) -> dict[str, Any]:
    """A deployment in the one spelling that is hashed. Defaults are left out, so that new fields change no id."""
    data = canonical(roles[0].deployment)
    for label in ("precision", "model_prefix"):
        data.pop(label, None)
    data["engine"] = {key: value for key, value in data["engine"].items() if key not in _GIVEN_TO_ROLES}
    for role in roles:
        engine = engine_of(role.deployment)
        args = {flag: _as_words(value, engine.takes_only_flags) for flag, value in engine.spelled(role.args).items()}
        patches = {name: getattr(role, name) for name in _PATCHES if getattr(role, name)}
        data[role.key] = {**canonical(role.workers), "args": args, "env": role.env, "image": role.image, **patches}
    return data


def _digest(deployment_digest: str, item: Case | WorkItem) -> str:
    load = item.load
    digest = point_digest(deployment_digest, canonical(load), load.request_limit, load.warmup_requests)
    if item.profile:
        return digest_of([digest, canonical(item.profile.with_(timeout=None))])
    if isinstance(item, Case | PlannedSearch) and item.search:
        return digest_of([digest, canonical(item.search), item.sizes])
    return digest


def digest_on(cluster: ClusterSpec, item: WorkItem) -> str:
    """Return the digest that the item would get if it were planned now."""
    return _digest(digest_of(_hashed(roles_of(item.deployment, cluster))), item)


def _with_defaults(deployment: AnyDeployment, site: Site) -> AnyDeployment:
    cluster = site.cluster
    name = deployment.hardware or cluster.hardware or ("cpu" if cluster.is_local else None)
    if name is None:
        raise FieldError("deployment.hardware", "is missing. Name the GPU type here, or in the cluster file.")
    hardware = find_hardware(name, cluster)
    if cluster.hardware not in (None, name) and hardware.vendor != "none" and not site.rehearse:
        raise FieldError(
            "deployment.hardware",
            f"is {name}, but the cluster {cluster.name} has {cluster.hardware}. "
            f"Choose another cluster, or --set deployment.hardware={cluster.hardware}.",
        )
    engine = engine_of(deployment)
    settings: dict[str, Any] = {} if deployment.hardware else {"hardware": name}
    if isinstance(deployment, Disaggregated) and not deployment.transfer:
        settings["transfer"] = engine.default_transfer(Role(deployment, "prefill", hardware))
    if not deployment.router and sum(workers.count for workers in deployment.roles.values()) > 1:
        settings["router"] = engine.router_for(isinstance(deployment, Disaggregated))
    return deployment.with_(settings) if settings else deployment


@dataclass(frozen=True)
class _Resolved:
    """A deployment, as far as it has been resolved."""

    roles: list[Role]
    digest: str
    derived: dict[str, int]

    @classmethod
    def of(cls, deployment: AnyDeployment, cluster: ClusterSpec, derived: dict[str, int]) -> _Resolved:
        roles = roles_of(deployment, cluster)
        return cls(roles, digest_of(_hashed(roles)), derived)

    @property
    def deployment(self) -> AnyDeployment:
        return self.roles[0].deployment

    @cached_property
    def gpus(self) -> dict[str, int]:
        if self.roles[0].hardware.vendor == "none":
            return {role.name: 0 for role in self.roles}
        return {role.name: role.workers.count * role.workers.gpus for role in self.roles}

    def sized_for(self, concurrency: int, cluster: ClusterSpec) -> _Resolved:
        engine = engine_of(self.deployment)
        settings = {}
        for role in self.roles:
            moe = role.workers.moe
            if moe and not moe.max_tokens_per_rank and (tokens := engine.moe_tokens_per_rank(moe, role, concurrency)):
                settings[f"{role.key}.moe.max_tokens_per_rank"] = tokens
        if not settings:
            return self
        derived = {f"deployment.{path}": concurrency for path in settings}
        return self.of(self.deployment.with_(settings), cluster, derived)


class _Resolver:
    """Cases that are alike share one deployment object, and each such object is resolved once."""

    def __init__(self, name: str, site: Site) -> None:
        self.warnings: dict[str, None] = {}
        self._name = name
        self._site = site
        self._completed: dict[int, _Resolved] = {}
        self._sized: dict[int, _Resolved] = {}
        self._highest: dict[str, int] = {}
        """The highest concurrency of each deployment."""

    def note(self, case: Case) -> None:
        if id(case.deployment) not in self._completed:
            deployment = _with_defaults(case.deployment, self._site)
            self._completed[id(case.deployment)] = _Resolved.of(deployment, self._site.cluster, {})
        digest = self._completed[id(case.deployment)].digest
        self._highest[digest] = max(self._highest.get(digest, 0), case.load.concurrency)

    def work_item(self, case: Case) -> WorkItem:
        """Once every case has been noted."""
        servers = self._servers(case)
        self._warn(checks.check_load(case.load, case.accuracy, servers.roles))
        self._foresee(rejections.check_load, case.load, case.accuracy, servers.roles)
        self._foresee(no_effect.check_load, case.load)
        self._warn(case.warnings)
        digest, series = _digest(servers.digest, case), case.variant or self._name
        if case.search:
            searches.check(case, case.search, self._site.cluster.price_per_gpu_hour)
        if case.profile:
            profiling.check(case.profile, case.load, servers.roles)
            self._foresee(no_effect.check_profile, case.profile, servers.roles)
        point = Point(
            id=point_id(series, case.load.concurrency, digest),
            digest=digest,
            variant=case.variant,
            deployment=servers.deployment,
            deployment_digest=servers.digest,
            load=case.load,
            accuracy=case.accuracy,
            timeouts=case.timeouts,
            gpus=servers.gpus,
            profile=case.profile,
            swept=case.swept,
            derived=servers.derived,
        )
        if not case.search:
            return point
        shared: dict[str, Any] = vars(point) | {"id": search_id(series, digest)}
        return PlannedSearch(**shared, search=case.search, sizes=case.sizes, series=series)

    def _servers(self, case: Case) -> _Resolved:
        if id(case.deployment) not in self._sized:
            cluster = self._site.cluster
            completed = self._completed[id(case.deployment)]
            sized = self._sized[id(case.deployment)] = completed.sized_for(self._highest[completed.digest], cluster)
            self._warn(checks.check_deployment(sized.roles, cluster))
            self._foresee(no_effect.check_deployment, completed.roles)
            self._foresee(rejections.check_deployment, sized.roles, cluster)
        return self._sized[id(case.deployment)]

    def _warn(self, warnings: Sequence[str]) -> None:
        self.warnings |= dict.fromkeys(warnings)

    def _foresee(self, refuse: Callable[..., None], *arguments: object) -> None:
        """Raise a refusal. For a stored point it is only a warning."""
        try:
            refuse(*arguments)
        except FieldError as error:
            if not self._site.repeating:
                raise
            self._warn([str(error)])


def resolve(
    cases: Sequence[Case], bench: Benchmark, site: Site, settings: Mapping[str, Any]
) -> tuple[list[WorkItem], list[str]]:
    """A point for every case, and warnings. Equal points are all still there; `select` keeps the first."""
    resolver = _Resolver(bench.name, site)
    points = []
    try:
        for case in cases:
            resolver.note(case)
        for case in cases:
            points.append(resolver.work_item(case))
    except FieldError as error:
        raise explain(error, bench, case.variant, settings) from None
    return _labelled(_without_clashes(points)), list(resolver.warnings)


def _labelled(points: list[WorkItem]) -> list[WorkItem]:
    deployments = {point.deployment_digest: point.deployment for point in points}
    written = {servers: canonical(deployment) for servers, deployment in deployments.items()}
    found = labels.labels_of(
        [labels.Outline(point.variant, point.swept, written[point.deployment_digest]) for point in points]
    )
    return [replace(point, label=label) for point, label in zip(points, found, strict=True)]


def _without_clashes(points: list[WorkItem]) -> list[WorkItem]:
    """Where the short hashes of different points are alike, those points carry the whole hash."""
    digests: dict[str, set[str]] = {}
    for point in points:
        digests.setdefault(point.id.lower(), set()).add(point.digest)
    return [p if len(digests[p.id.lower()]) == 1 else replace(p, id=p.id + p.digest[HASH_LENGTH:]) for p in points]
