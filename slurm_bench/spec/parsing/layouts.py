"""What a search makes of a recipe's load and worker counts, before they become a case."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from slurm_bench.errors import FieldError
from slurm_bench.spec.deployment import Aggregated, Disaggregated
from slurm_bench.spec.load import streams_for_rate
from slurm_bench.spec.parsing.expressions import evaluate, inside, is_expression, with_layout
from slurm_bench.spec.search import Search
from slurm_bench.spec.values import listed

_FOLLOW_THE_CONCURRENCY = ("requests", "warmup")


def at_upper_bound(search: Search, load: Any) -> dict[str, Any]:
    """The load that the servers are sized for."""
    if not isinstance(load, dict):
        raise FieldError("load", "must be a mapping with isl and osl.")
    if "rate" in load:
        raise FieldError("load.rate", "cannot stand beside a search. Remove it; search.rate looks for the highest.")
    if not search.rate:
        if "concurrency" in load:
            raise FieldError("load.concurrency", "cannot stand beside a search, which chooses it. Remove it.")
        return {**load, "concurrency": [search.bounds.max]}
    streams = listed(load.get("concurrency", streams_for_rate(search.rate.max)))
    if not isinstance(streams, list) or len(streams) != 1 or "range(" in str(streams):
        raise FieldError("load.concurrency", "is the most in flight in a search over the rate. Give one number.")
    return {**load, "concurrency": streams, "rate": search.rate.max}


def sizes(search: Search, load: dict[str, Any], at_least: Mapping[str, Any]) -> dict[str, str]:
    """The expressions that the job works out for each concurrency. `at_least` holds the lowest."""
    if search.rate:
        return {}
    found = {name: load[name] for name in _FOLLOW_THE_CONCURRENCY if is_expression(load.get(name))}
    for name, text in found.items():
        least = evaluate(text, at_least, ("load", name))
        if not isinstance(least, int | float) or least < (name == "requests"):
            raise FieldError(("load", name), f"is {least!r} at the search's lowest concurrency.")
    return {name: with_layout(inside(text), at_least) for name, text in found.items()}


def filling(deployment: Aggregated | Disaggregated, gpus: int) -> list[dict[str, int]]:
    """Every count of workers that uses exactly these GPUs, as settings."""
    if isinstance(deployment, Aggregated):
        count, rest = divmod(gpus, deployment.workers.gpus)
        return [] if rest else [{"deployment.workers.count": count}]
    found = []
    for prefills in range(1, gpus // deployment.prefill.gpus + 1):
        decodes, rest = divmod(gpus - prefills * deployment.prefill.gpus, deployment.decode.gpus)
        if decodes and not rest:
            found.append({"deployment.prefill.count": prefills, "deployment.decode.count": decodes})
    # The best split is seldom a lopsided one, and the sooner it is found the sooner the others stop.
    return sorted(
        found, key=lambda counts: abs(counts["deployment.prefill.count"] * deployment.prefill.gpus - gpus / 2)
    )


def unfilled(deployment: Aggregated | Disaggregated, gpus: int) -> FieldError:
    each = " and ".join(f"{workers.gpus} ({role})" for role, workers in deployment.roles.items())
    return FieldError("search.gpus", f"is {gpus}, which no count of workers fills: each takes {each}.")
