"""Derive a search's load and its worker counts from a recipe, before the search becomes a case."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from slurm_bench.errors import FieldError
from slurm_bench.spec.deployment import Aggregated, Disaggregated
from slurm_bench.spec.load import default_concurrency_cap
from slurm_bench.spec.parsing import quantities
from slurm_bench.spec.parsing.expressions import evaluate, is_expression, strip_braces, substitute_layout
from slurm_bench.spec.search import Search

_MIN_REQUEST_COUNTS = {"requests": 1, "warmup": 0}
"""The load's fields that may depend on a search's concurrency, and the smallest valid value of each."""


def listed_concurrencies(given: Any) -> list[Any]:
    """Return a load's `concurrency` as a list, whose items may still be expressions."""
    try:
        levels = quantities.concurrencies(given)
    except ValueError as error:
        raise FieldError("load.concurrency", str(error)) from None
    if not isinstance(levels, list):
        raise FieldError("load.concurrency", "must be a number or a list of numbers.")
    return levels


def load_at_upper_bound(search: Search, load: Any) -> dict[str, Any]:
    """Return the load at the search's highest concurrency or rate. The servers are sized for this load."""
    if not isinstance(load, dict):
        raise FieldError("load", "must be a mapping with isl and osl.")
    if "rate" in load:
        raise FieldError("load.rate", "cannot be combined with a search. Remove it; search.rate looks for the highest.")
    if not search.rate:
        if "concurrency" in load:
            raise FieldError("load.concurrency", "cannot be combined with a search, which chooses it. Remove it.")
        return {**load, "concurrency": [search.bounds.max]}
    streams = listed_concurrencies(load.get("concurrency", default_concurrency_cap(search.rate.max)))
    if len(streams) != 1 or "range(" in str(streams):
        raise FieldError("load.concurrency", "is the most in flight in a search over the rate. Give one number.")
    return {**load, "concurrency": streams, "rate": search.rate.max}


def size_expressions(search: Search, load: dict[str, Any], names: Mapping[str, Any]) -> dict[str, str]:
    """Return the expressions for `requests` and `warmup`, which the job evaluates at each concurrency.

    `names` has the values at the search's lowest concurrency, where each expression is checked.
    """
    if search.rate:
        return {}
    texts = {name: load[name] for name in _MIN_REQUEST_COUNTS if is_expression(load.get(name))}
    for name, text in texts.items():
        lowest = evaluate(text, names, ("load", name))
        if not isinstance(lowest, int | float) or lowest < _MIN_REQUEST_COUNTS[name]:
            raise FieldError(("load", name), f"is {lowest!r} at the search's lowest concurrency.")
    return {name: substitute_layout(strip_braces(text), names) for name, text in texts.items()}


def worker_counts_filling(deployment: Aggregated | Disaggregated, gpus: int) -> list[dict[str, int]]:
    """Return every set of worker counts that uses exactly `gpus` GPUs, as settings keyed by dotted path."""
    if isinstance(deployment, Aggregated):
        count, rest = divmod(gpus, deployment.workers.gpus)
        return [] if rest else [{"deployment.workers.count": count}]
    splits = []
    for prefills in range(1, gpus // deployment.prefill.gpus + 1):
        decodes, rest = divmod(gpus - prefills * deployment.prefill.gpus, deployment.decode.gpus)
        if decodes and not rest:
            splits.append((prefills, decodes))
    # The best split is seldom a lopsided one, and the sooner it is found, the sooner the others are pruned.
    splits.sort(key=lambda split: abs(split[0] * deployment.prefill.gpus - gpus / 2))
    return [{"deployment.prefill.count": prefills, "deployment.decode.count": decodes} for prefills, decodes in splits]


def unfillable_error(deployment: Aggregated | Disaggregated, gpus: int) -> FieldError:
    worker_sizes = " and ".join(f"{workers.gpus} ({role})" for role, workers in deployment.roles.items())
    return FieldError("search.gpus", f"is {gpus}, which no count of workers fills: each takes {worker_sizes}.")
