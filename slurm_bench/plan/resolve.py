"""This module turns a sweep's cases into work items. It derives and checks their settings, and hashes them into ids."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from slurm_bench.contract.ids import HASH_LENGTH, digest_of, point_digest, point_id, search_id
from slurm_bench.errors import FieldError
from slurm_bench.plan import labels, profiling, searches
from slurm_bench.plan.points import PlannedSearch, Point, WorkItem, chosen_indices
from slurm_bench.plan.site import Site
from slurm_bench.plan.validation import checks, flag_values, no_effect, rejections
from slurm_bench.spec.base import canonical
from slurm_bench.spec.benchmark import Benchmark
from slurm_bench.spec.cluster import ClusterSpec
from slurm_bench.spec.deployment import Disaggregated
from slurm_bench.spec.parsing.expand import Case, with_origin
from slurm_bench.spec.routers import DefaultRouter
from slurm_bench.stack.base import AnyDeployment, Role, Route
from slurm_bench.stack.clients import CLIENTS
from slurm_bench.stack.hardware import find_hardware
from slurm_bench.stack.routers import engine_behind, engine_stack

_PATCHES = ("mounts", "setup", "wrapper")
_INHERITED_BY_ROLES = ("args", "env", "image", *_PATCHES)


def build_roles(deployment: AnyDeployment, cluster: ClusterSpec) -> list[Role]:
    hardware = find_hardware(deployment.hardware or "", cluster)
    return [Role(deployment, key, hardware, cluster) for key in deployment.roles]


def settings_for_route(deployment: AnyDeployment, route: Route, cluster: ClusterSpec) -> dict[str, Any]:
    """Return the changes that the servers need for the clients of this route, by path.

    They follow from a point's deployment and load, so its id need not hold them.
    """
    engine = engine_stack(deployment)
    return {
        f"{role.key}.args.{flag}": value
        for role in build_roles(deployment, cluster)
        for flag, value in engine.args_for_route(role, route).items()
    }


def for_route(deployment: AnyDeployment, route: Route, cluster: ClusterSpec) -> AnyDeployment:
    """Return the deployment with the changes of `settings_for_route`."""
    settings = settings_for_route(deployment, route, cluster)
    return deployment.with_(settings) if settings else deployment


def route_of(item: WorkItem) -> Route:
    return CLIENTS[item.load.client.kind].route(item.load, item.deployment)


def _normalize(value: Any, is_command_line: bool) -> Any:
    """Return one spelling for values that give the same command: a number and its text, or an item and a list of it."""
    if is_command_line and isinstance(value, list) and len(value) == 1:
        (value,) = value
    return str(value) if type(value) in (int, float) else value


def _hash_input(roles: Sequence[Role]) -> dict[str, Any]:
    """Return a deployment in the canonical form that is hashed. Defaults are left out, so new fields change no id."""
    data = canonical(roles[0].deployment)
    for label in ("precision", "model_prefix"):
        data.pop(label, None)
    data["engine"].pop("unchecked_args", None)  # It changes only what `plan` checks.
    data["engine"] = {key: value for key, value in data["engine"].items() if key not in _INHERITED_BY_ROLES}
    for role in roles:
        engine = engine_stack(role.deployment)
        args = {
            flag: _normalize(value, engine.takes_only_flags) for flag, value in engine.normalize_args(role.args).items()
        }
        patches = {name: getattr(role, name) for name in _PATCHES if getattr(role, name)}
        data[role.key] = {**canonical(role.workers), "args": args, "env": role.env, "image": role.image, **patches}
    return data


def _item_digest(deployment_digest: str, item: Case | WorkItem) -> str:
    load = item.load
    digest = point_digest(deployment_digest, canonical(load), load.request_limit, load.warmup_requests)
    if item.profile:
        return digest_of([digest, canonical(item.profile.with_(timeout=None))])
    if isinstance(item, Case | PlannedSearch) and item.search:
        return digest_of([digest, canonical(item.search), item.sizes])
    return digest


def current_digest(cluster: ClusterSpec, item: WorkItem) -> str:
    """Return the digest that the item would get if it were planned now."""
    return _item_digest(digest_of(_hash_input(build_roles(item.deployment, cluster))), item)


def _with_defaults(deployment: AnyDeployment, site: Site) -> AnyDeployment:
    """Return the deployment with its GPU type, KV transfer and router filled in where the recipe names none."""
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
    if isinstance(deployment.router, DefaultRouter):
        kind = engine_behind(None, deployment.engine.kind).router_for(isinstance(deployment, Disaggregated))
        deployment = deployment.with_(router={**deployment.router.to_dict(), "kind": kind})
    engine = engine_stack(deployment)
    settings: dict[str, Any] = {} if deployment.hardware else {"hardware": name}
    if isinstance(deployment, Disaggregated) and not deployment.transfer:
        settings["transfer"] = engine.default_transfer(Role(deployment, "prefill", hardware, cluster))
    if not deployment.router and sum(workers.count for workers in deployment.roles.values()) > 1:
        settings["router"] = engine.router_for(isinstance(deployment, Disaggregated))
    return deployment.with_(settings) if settings else deployment


@dataclass(frozen=True)
class _Resolved:
    """A deployment whose defaults are filled in."""

    roles: list[Role]
    derived: dict[str, int]
    """The settings that `sized_for` has derived, each with the concurrency that it was sized for."""

    @cached_property
    def digest(self) -> str:
        return digest_of(_hash_input(self.roles))

    @property
    def deployment(self) -> AnyDeployment:
        return self.roles[0].deployment

    @cached_property
    def gpus(self) -> dict[str, int]:
        if self.roles[0].hardware.vendor == "none":
            return {role.name: 0 for role in self.roles}
        return {role.name: role.workers.count * role.workers.gpus for role in self.roles}

    def sized_for(self, concurrency: int, cluster: ClusterSpec) -> _Resolved:
        """Return the deployment with its MoE dispatch buffers sized for this concurrency, unless the recipe did so."""
        engine = engine_stack(self.deployment)
        settings = {}
        for role in self.roles:
            moe = role.workers.moe
            if moe and not moe.max_tokens_per_rank and (tokens := engine.moe_tokens_per_rank(moe, role, concurrency)):
                settings[f"{role.key}.moe.max_tokens_per_rank"] = tokens
        if not settings:
            return self
        derived = {f"deployment.{path}": concurrency for path in settings}
        return _Resolved(build_roles(self.deployment.with_(settings), cluster), derived)


class _Resolver:
    """Resolves cases in two passes, because MoE buffers depend on the highest concurrency of the whole sweep.

    Cases with the same deployment share one deployment object, so each object is resolved once and cached by its `id`.
    """

    def __init__(self, name: str, site: Site) -> None:
        self.warnings: list[str] = []
        self._name = name
        self._site = site
        self._unsized: dict[int, _Resolved] = {}
        self._sized: dict[int, _Resolved] = {}
        self._checked: set[int] = set()
        self._max_concurrency: dict[str, int] = {}
        """The highest concurrency of each deployment, by its digest before sizing."""

    def register(self, case: Case) -> None:
        """Fill in the defaults of the case's deployment, and record its concurrency. This is the first pass."""
        if id(case.deployment) not in self._unsized:
            deployment = _with_defaults(case.deployment, self._site)
            self._unsized[id(case.deployment)] = _Resolved(build_roles(deployment, self._site.cluster), {})
        digest = self._unsized[id(case.deployment)].digest
        self._max_concurrency[digest] = max(self._max_concurrency.get(digest, 0), case.load.concurrency)

    def check(self, case: Case) -> None:
        """Raise `FieldError` for a mistake in a case, and keep its warnings. `work_item` must have seen the case."""
        key, cluster = id(case.deployment), self._site.cluster
        roles = self._sized[key].roles
        if key not in self._checked:
            self._checked.add(key)
            for role in roles:
                self._predict(flag_values.check, role)
            self.warnings += checks.check_deployment(roles, cluster)
            self._predict(no_effect.check_deployment, self._unsized[key].roles)
            self._predict(rejections.check_deployment, roles, cluster)
        self.warnings += checks.check_load(case.load, case.accuracy, roles)
        self._predict(rejections.check_load, case.load, case.accuracy, roles)
        self._predict(no_effect.check_load, case.load)
        if case.search:
            searches.check(case, case.search, cluster.price_per_gpu_hour)
        if case.profile:
            profiling.check(case.profile, case.load, roles)
            self._predict(no_effect.check_profile, case.profile, roles)

    def work_item(self, case: Case) -> WorkItem:
        """Return a case's point or search. Every case must have been registered before."""
        resolved = self._sized_deployment(case)
        digest, series = _item_digest(resolved.digest, case), case.variant or self._name
        point = Point(
            id=point_id(series, case.load.concurrency, digest),
            digest=digest,
            variant=case.variant,
            deployment=resolved.deployment,
            deployment_digest=resolved.digest,
            load=case.load,
            accuracy=case.accuracy,
            timeouts=case.timeouts,
            gpus=resolved.gpus,
            profile=case.profile,
            swept=case.swept,
            derived=resolved.derived,
        )
        if not case.search:
            return point
        shared: dict[str, Any] = vars(point) | {"id": search_id(series, digest)}
        return PlannedSearch(**shared, search=case.search, sizes=case.sizes, series=series)

    def _sized_deployment(self, case: Case) -> _Resolved:
        if id(case.deployment) not in self._sized:
            unsized = self._unsized[id(case.deployment)]
            concurrency = self._max_concurrency[unsized.digest]
            self._sized[id(case.deployment)] = unsized.sized_for(concurrency, self._site.cluster)
        return self._sized[id(case.deployment)]

    def _predict(self, check: Callable[..., list[str] | None], *arguments: object) -> None:
        """Run a check and keep its warnings. Its `FieldError` is one more if stored points are rerun unchanged."""
        try:
            self.warnings += check(*arguments) or []
        except FieldError as error:
            if not self._site.is_unchanged_rerun:
                raise
            self.warnings.append(str(error))


def resolve(
    cases: Sequence[Case], bench: Benchmark, site: Site, only: Sequence[str], settings: Mapping[str, Any]
) -> tuple[list[WorkItem], list[str]]:
    """Return the work items of the cases that `only` chooses, with their duplicates, and the warnings about those.

    Every case is resolved, because ids and labels depend on the whole sweep. Only the chosen cases are checked.
    """
    resolver = _Resolver(bench.name, site)
    points = []
    try:
        for case in cases:
            resolver.register(case)
        for case in cases:
            points.append(resolver.work_item(case))
        points = _with_labels(_with_unique_ids(points))
        chosen = chosen_indices(points, only)
        for case in map(cases.__getitem__, chosen):
            resolver.check(case)
    except FieldError as error:
        raise with_origin(error, bench, case.variant, settings) from None
    variants = {cases[index].variant for index in chosen}
    left_out = [text for case in cases for variant, text in case.left_out if variant in variants or not only]
    return [points[index] for index in chosen], list(dict.fromkeys([*resolver.warnings, *left_out]))


def _with_labels(points: list[WorkItem]) -> list[WorkItem]:
    deployments = {point.deployment_digest: point.deployment for point in points}
    as_data = {digest: canonical(deployment) for digest, deployment in deployments.items()}
    outlines = [labels.Outline(point.variant, point.swept, as_data[point.deployment_digest]) for point in points]
    labelled = zip(points, labels.assign_labels(outlines), strict=True)
    return [replace(point, label=text, full_label=full, label_key=key) for point, (text, full, key) in labelled]


def _with_unique_ids(points: list[WorkItem]) -> list[WorkItem]:
    """Extend the ids of different points to the whole hash where their short hashes collide."""
    digests: dict[str, set[str]] = {}
    for point in points:
        digests.setdefault(point.id.lower(), set()).add(point.digest)
    return [p if len(digests[p.id.lower()]) == 1 else replace(p, id=p.id + p.digest[HASH_LENGTH:]) for p in points]
