"""The figures, by their usual names, that follow from the estimates of a load's latencies."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

from slurm_bench.contract.plan import LoadPlan
from slurm_bench.contract.search import UNBOUNDED, Estimate, WatchOrder
from slurm_bench.metrics import compute
from slurm_bench.metrics.table import METRICS
from slurm_bench.search.monitor.estimates import LATENCIES, Estimator
from slurm_bench.search.monitor.snapshots import RequestSnapshot


def latencies_of(names: Sequence[str]) -> list[str]:
    """Return the latencies that these metrics are estimated from. It is empty if a metric needs more than those."""
    latencies = {(name in METRICS and METRICS[name].latency) or "" for name in names if name != "requests_failed"}
    return sorted(latencies) if latencies.issubset(LATENCIES) else []


def _inverse(estimate: Estimate, numerator: float) -> Estimate:
    return Estimate(numerator / estimate.value, estimate.up, estimate.down, estimate.rough)


def _latencies(estimator: Estimator, wanted: Sequence[str]) -> dict[str, Estimate]:
    found = {}
    for latency in wanted:
        for statistic, estimate in estimator.latency(latency).items():
            found[f"{latency}_{statistic}_ms"] = estimate
            if latency == "tpot":
                found[f"interactivity_{statistic}_tokens_per_s"] = _inverse(estimate, 1000)
    return found


def _requests_per_s(found: dict[str, Estimate], output_tokens: float, load: LoadPlan) -> Estimate | None:
    """By Little's law."""
    if load.rate:
        return Estimate(load.rate)
    ttft, tpot = found.get("ttft_mean_ms"), found.get("tpot_mean_ms")
    if not tpot:
        return _inverse(ttft, 1000 * load.concurrency) if ttft and output_tokens <= 1 else None
    decoding = replace(tpot, value=tpot.value * (output_tokens - 1))
    if not ttft:
        return replace(_inverse(decoding, 1000 * load.concurrency), rough=True)
    whole_ms = ttft.value + decoding.value
    down = (ttft.value * ttft.down + decoding.value * decoding.down) / whole_ms
    up = (ttft.value * ttft.up + decoding.value * decoding.up) / whole_ms
    whole = Estimate(
        whole_ms, down, up if ttft.is_two_sided and tpot.is_two_sided else UNBOUNDED, tpot.rough or ttft.rough
    )
    return _inverse(whole, 1000 * load.concurrency)


def _throughputs(
    found: dict[str, Estimate], requests: Sequence[RequestSnapshot], load: LoadPlan, order: WatchOrder
) -> dict[str, Estimate]:
    served = [request for request in requests if not request.failed]
    inputs = [request.input_tokens for request in served if request.input_tokens is not None]
    outputs = [request.output_tokens for request in served if request.output_tokens is not None]
    if not inputs or not outputs:
        return {}
    each = {"input": statistics.fmean(inputs), "output": statistics.fmean(outputs)}
    each["total"] = each["input"] + each["output"]
    pace = _requests_per_s(found, each["output"], load)
    if not pace:
        return {}
    rates = {f"{kind}_tokens_per_s": tokens * pace.value for kind, tokens in each.items()}
    rates |= {f"steady_{kind}_tokens_per_s": rates[f"{kind}_tokens_per_s"] for kind in ("output", "total")}
    derived = compute.add_derived(rates, order.gpus, order.dollars_per_hour)
    scaled = {name: replace(pace, value=value) for name, value in derived.items() if value}
    costs = {name: _inverse(pace, pace.value * derived[name]) for name in scaled if METRICS[name].is_inverse}
    return {**scaled, **costs, "requests_per_s": pace}


def without_throughputs(found: dict[str, Estimate], but: Sequence[str] = ()) -> dict[str, Estimate]:
    """Those of a rate are what was offered, and hold only if the servers keep up with it."""
    return {name: estimate for name, estimate in found.items() if latencies_of([name]) or name in but}


def project_metrics(
    estimator: Estimator,
    requests: Sequence[RequestSnapshot],
    load: LoadPlan,
    order: WatchOrder,
    names: Sequence[str] = (),
) -> dict[str, Estimate]:
    """All that can be told so far. With `names`, it may leave out the rest."""
    failed = {"requests_failed": Estimate(sum(request.failed for request in requests))}
    if wanted := latencies_of(names):
        return failed | _latencies(estimator, wanted)
    found = _latencies(estimator, LATENCIES)
    ended = estimator.known("e2e")
    found |= _throughputs(found, requests if load.ignore_eos else ended, load, order)  # Else lengths are not known.
    pace = found.get("requests_per_s")
    if pace and load.goodput and (good := estimator.good_share(load.goodput)):
        errors = math.hypot(pace.down, good.down), math.hypot(pace.up, good.up)
        found["goodput_requests_per_s"] = Estimate(pace.value * good.value, *errors, pace.rough)
    return failed | found
