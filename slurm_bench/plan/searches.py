"""Validate a recipe's search, and build the parameters with which a job runs it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from slurm_bench.contract.conditions import Condition
from slurm_bench.contract.ids import digest_of, stored_concurrency
from slurm_bench.contract.search import SLO, SearchParameters
from slurm_bench.errors import FieldError
from slurm_bench.metrics.table import METRICS
from slurm_bench.plan.points import PlannedSearch, WorkItem
from slurm_bench.spec import conditions
from slurm_bench.spec.base import canonical
from slurm_bench.spec.load import BuiltinClient
from slurm_bench.spec.parsing.expand import Case
from slurm_bench.spec.search import Search
from slurm_bench.spec.workload import LEVEL_FIELDS, SAMPLE_FIELDS, workload_of


def curve_key(load: Mapping[str, Any]) -> str:
    """Return a key that is equal for loads that lie on one curve: they differ only in level and in sample size."""
    return digest_of(
        [{name: load[name] for name in load if name not in (*LEVEL_FIELDS, *SAMPLE_FIELDS)}, "rate" in load]
    )


def search_level(load: Mapping[str, Any]) -> float:
    """Return the rate of a stored load, or its concurrency if it has no rate."""
    level: float = load.get("rate") or stored_concurrency(load)
    return level


def _slo_names(search: Search) -> list[str]:
    """Return the metrics and the settings that the search's SLOs name."""
    return [name for where in search.where for name in Condition(where).names]


def check(case: Case, search: Search, price_per_gpu_hour: float | None) -> None:
    """Raise `FieldError` if the search cannot run with the case's load, or names something that will have no value."""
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
    for field, names in (("where", _slo_names(search)), ("maximize", [search.maximize])):
        for name in names:
            if problem := _why_missing(name, case, price_per_gpu_hour):
                raise FieldError(("search", field), f"names {name}, which {problem}.")


def _why_missing(name: str, case: Case, price_per_gpu_hour: float | None) -> str:
    """Return a clause that says why a metric or a setting will have no value, or else an empty string."""
    load = case.load
    needs = METRICS[name].needs if name in METRICS else None
    if needs == "goodput" and not load.goodput:
        return "needs load.goodput"
    if needs == "price" and not price_per_gpu_hour:
        return "needs the cluster's price_per_gpu_hour"
    if needs == "two_tokens" and load.osl == 1:
        return "an answer of one token does not have"
    path = f"load.{name}" if name in ("rate", "isl", "osl") else name
    if conditions.is_path(path) and conditions.setting_at(path, case.deployment, load) is None:
        return "is not set"
    return ""


def parameters_for(planned: PlannedSearch, siblings: Iterable[WorkItem], fakes: Sequence[str]) -> SearchParameters:
    """Return the parameters with which a job runs a search.

    `siblings` are the work items on the same servers. `fakes` are the settings that fake the servers' output.
    """
    search, load, gpus = planned.search, planned.load, sum(planned.gpus.values())
    loads = {sibling.id: canonical(sibling.load) for sibling in siblings}
    stored = canonical(load)
    curve = curve_key(stored)
    paths = {name: conditions.setting_at(name, planned.deployment, load) for name in _slo_names(search) if "." in name}
    maximize = search.maximize
    if METRICS[maximize].needs == "gpus" and not gpus:
        maximize = METRICS[maximize].derived_from or maximize
    workload = workload_of(stored, planned.deployment.model, fakes, metrics=[maximize, *_slo_names(search)])
    return SearchParameters(
        axis=search.axis,
        min=search.bounds.min,
        max=search.bounds.max,
        precision=search.precision,
        slos=[SLO(where, conditions.monotone_clauses(Condition(where))) for where in dict.fromkeys(search.where)],
        maximize=maximize,
        id_prefix=planned.series,
        label=planned.label,
        deployment_digest=planned.deployment_digest,
        load=stored,
        sizes=planned.sizes,
        settings={"concurrency": load.concurrency, "isl": load.isl, "osl": load.osl, "gpus": gpus, **paths},
        workload_key=digest_of([workload.parts, maximize]),
        sibling_levels={name: search_level(other) for name, other in loads.items() if curve_key(other) == curve},
        hints=list(planned.hints),
        resumed_trials=list(planned.resumed_trials),
        prunable=planned.prunable,
    )
