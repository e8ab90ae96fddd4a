"""Derive estimates of a load's metrics, under their usual names, from the estimates of its latencies."""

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


def latencies_behind(names: Sequence[str]) -> list[str]:
    """Return the latencies that these metrics are estimated from. It is empty if a metric needs more than those."""
    latencies = {(name in METRICS and METRICS[name].latency) or "" for name in names if name != "requests_failed"}
    return sorted(latencies) if latencies.issubset(LATENCIES) else []


def _inverse(estimate: Estimate, numerator: float) -> Estimate:
    return Estimate(numerator / estimate.value, estimate.up, estimate.down, estimate.rough)


def _latency_metrics(estimator: Estimator, latencies: Sequence[str], may_guess: bool) -> dict[str, Estimate]:
    metrics = {}
    for latency in latencies:
        for statistic, estimate in estimator.estimate(latency, may_guess).items():
            metrics[f"{latency}_{statistic}_ms"] = estimate
            if latency == "tpot":
                metrics[f"interactivity_{statistic}_tokens_per_s"] = _inverse(estimate, 1000)
    return metrics


def _requests_per_s(metrics: dict[str, Estimate], output_tokens: float, load: LoadPlan) -> Estimate | None:
    """Return the offered rate, or at a concurrency the rate by Little's law: the concurrency over the mean latency."""
    if load.rate:
        return Estimate(load.rate)
    ttft, tpot = metrics.get("ttft_mean_ms"), metrics.get("tpot_mean_ms")
    if not tpot:
        return _inverse(ttft, 1000 * load.concurrency) if ttft and output_tokens <= 1 else None
    decoding = replace(tpot, value=tpot.value * (output_tokens - 1))
    if not ttft:
        return replace(_inverse(decoding, 1000 * load.concurrency), rough=True)
    e2e_ms = ttft.value + decoding.value
    down = (ttft.value * ttft.down + decoding.value * decoding.down) / e2e_ms
    up = (ttft.value * ttft.up + decoding.value * decoding.up) / e2e_ms
    if not (ttft.is_two_sided and tpot.is_two_sided):
        up = UNBOUNDED
    return _inverse(Estimate(e2e_ms, down, up, tpot.rough or ttft.rough), 1000 * load.concurrency)


def _throughput_metrics(
    latency_metrics: dict[str, Estimate], requests: Sequence[RequestSnapshot], load: LoadPlan, order: WatchOrder
) -> dict[str, Estimate]:
    """Return the request rate, and the throughputs and costs that follow from it and the lengths of these requests."""
    served = [request for request in requests if not request.failed]
    inputs = [request.input_tokens for request in served if request.input_tokens is not None]
    outputs = [request.output_tokens for request in served if request.output_tokens is not None]
    if not inputs or not outputs:
        return {}
    mean_tokens = {"input": statistics.fmean(inputs), "output": statistics.fmean(outputs)}
    mean_tokens["total"] = mean_tokens["input"] + mean_tokens["output"]
    rate = _requests_per_s(latency_metrics, mean_tokens["output"], load)
    if not rate:
        return {}
    throughputs = {f"{kind}_tokens_per_s": tokens * rate.value for kind, tokens in mean_tokens.items()}
    throughputs |= {f"steady_{kind}_tokens_per_s": throughputs[f"{kind}_tokens_per_s"] for kind in ("output", "total")}
    derived = compute.add_derived(throughputs, order.gpus, order.dollars_per_hour)
    scaled = {name: replace(rate, value=value) for name, value in derived.items() if value}
    costs = {name: _inverse(rate, rate.value * derived[name]) for name in scaled if METRICS[name].is_inverse}
    return {**scaled, **costs, "requests_per_s": rate}


def without_throughputs(metrics: dict[str, Estimate], keep: Sequence[str] = ()) -> dict[str, Estimate]:
    """Return only the latency metrics, and those in `keep`.

    At a rate, the projected throughputs are what was offered, and hold only if the servers keep up.
    """
    return {name: estimate for name, estimate in metrics.items() if latencies_behind([name]) or name in keep}


def project_metrics(
    estimator: Estimator, load: LoadPlan, order: WatchOrder, may_guess: bool, needed: Sequence[str] = ()
) -> dict[str, Estimate]:
    """Return every metric that can be estimated so far. If `needed` names some metrics, others may be left out.

    `may_guess` allows rough estimates where there are no measured ones.
    """
    metrics = {"requests_failed": Estimate(sum(request.failed for request in estimator.requests))}
    if latencies := latencies_behind(needed):
        return metrics | _latency_metrics(estimator, latencies, may_guess)
    metrics |= _latency_metrics(estimator, LATENCIES, may_guess)
    with_known_length = estimator.requests if load.ignore_eos else estimator.counted("e2e")
    metrics |= _throughput_metrics(metrics, with_known_length, load, order)
    rate = metrics.get("requests_per_s")
    if rate and load.goodput and (good := estimator.good_share(load.goodput)):
        errors = math.hypot(rate.down, good.down), math.hypot(rate.up, good.up)
        metrics["goodput_requests_per_s"] = Estimate(rate.value * good.value, *errors, rate.rough)
    return metrics
