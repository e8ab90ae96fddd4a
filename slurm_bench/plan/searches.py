"""What the job is told of a search."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from slurm_bench.contract.conditions import Condition
from slurm_bench.contract.ids import digest_of
from slurm_bench.contract.search import Limit, SearchPlan
from slurm_bench.errors import FieldError
from slurm_bench.plan.points import Point
from slurm_bench.spec import conditions
from slurm_bench.spec.base import canonical
from slurm_bench.spec.load import BuiltinClient
from slurm_bench.spec.parsing.expand import Case
from slurm_bench.spec.search import Search
from slurm_bench.spec.workload import LEVEL, SAMPLE_SIZE, workload_of


def curve_of(load: Mapping[str, Any]) -> str:
    """Equal for loads that differ only in their level and their sample size, and so lie on one curve of one server."""
    return digest_of([{name: load[name] for name in load if name not in (*LEVEL, *SAMPLE_SIZE)}, "rate" in load])


def level_of(load: Mapping[str, Any]) -> float:
    level: float = load.get("rate") or load.get("concurrency", [1])[0]
    return level


def _names(search: Search) -> list[str]:
    return [name for where in search.where for name in Condition(where).names]


def check(case: Case, search: Search, price_per_gpu_hour: float | None) -> None:
    load = case.load
    if not isinstance(load.client, BuiltinClient):
        problem = "cannot be steered by a search. Use the built-in client, then rerun the answer with this one."
        raise FieldError("load.client", f"is {load.client.kind}, which {problem}")
    if load.trace:
        raise FieldError("load.trace", "sets its own pace, so a search has nothing to choose. Sweep load.speed.")
    if case.profile:
        raise FieldError("profile", "slows the servers, and would mislead a search. Profile the search's answer.")
    if load.requests and load.requests < load.concurrency and not load.rate:
        problem = f"is {load.requests}, so a concurrency of {load.concurrency} is never reached."
        raise FieldError("load.requests", f"{problem} Remove it, or write ${{{{ 10 * concurrency }}}}.")
    for field, names in (("where", _names(search)), ("maximize", [search.maximize])):
        for name in names:
            if problem := _lack_of(name, case, price_per_gpu_hour):
                raise FieldError(("search", field), f"names {name}, which {problem}.")


def _lack_of(name: str, case: Case, price_per_gpu_hour: float | None) -> str:
    load = case.load
    if name == "goodput_requests_per_s" and not load.goodput:
        return "needs load.goodput"
    if "dollar" in name and not price_per_gpu_hour:
        return "needs the cluster's price_per_gpu_hour"
    if name.startswith(("tpot_", "itl_", "interactivity_")) and load.osl == 1:
        return "an answer of one token does not have"
    path = f"load.{name}" if name in ("rate", "isl", "osl") else name
    if conditions.is_path(path) and conditions.setting(path, case.deployment, load) is None:
        return "is not set"
    return ""


def levels_by_curve(points: Sequence[Point]) -> dict[str, dict[str, float]]:
    """The level of each point that is not a search, by its curve and its id."""
    curves: dict[str, dict[str, float]] = {}
    for point in points:
        if not point.search:
            load = canonical(point.point_load)
            curves.setdefault(curve_of(load), {})[point.id] = level_of(load)
    return curves


def for_node(point: Point, search: Search, curves: Mapping[str, dict[str, float]], fakes: Sequence[str]) -> SearchPlan:
    """`curves` is `levels_by_curve` of the points of the same start of the servers."""
    load, gpus = point.point_load, sum(point.gpus.values())
    recipe = canonical(load)
    paths = {name: conditions.setting(name, point.deployment, load) for name in _names(search) if "." in name}
    maximize = search.maximize if gpus else search.maximize.removesuffix("_per_gpu")
    workload = workload_of(recipe, point.deployment.model, fakes, metrics=[maximize, *_names(search)])
    return SearchPlan(
        axis=search.axis,
        min=search.bounds.min,
        max=search.bounds.max,
        precision=search.precision,
        limits=[Limit(where, conditions.steering(Condition(where))) for where in dict.fromkeys(search.where)],
        maximize=maximize,
        series=point.series,
        label=point.label,
        servers=point.servers,
        load=recipe,
        sizes=point.sizes,
        settings={"concurrency": load.concurrency, "isl": load.isl, "osl": load.osl, "gpus": gpus, **paths},
        contest=digest_of([workload.parts, maximize]),
        alike=curves.get(curve_of(recipe), {}),
        hints=list(point.start.hints),
        earlier=list(point.start.earlier),
        yields=point.start.yields,
    )
