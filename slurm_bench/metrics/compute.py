"""Compute a load's metrics from its tally. Every client's records pass through here, so all share one definition."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import Any

from slurm_bench.metrics import overload, steady
from slurm_bench.metrics.distribution import STATISTICS, histogram, summary
from slurm_bench.metrics.intervals import student_t
from slurm_bench.metrics.table import METRICS
from slurm_bench.metrics.tally import ITL_STEP_MS, Tally


def _latency_metrics(tally: Tally) -> dict[str, Any]:
    summaries = {name: summary(histogram(getattr(tally, name))) for name in ("ttft", "tpot", "e2e")}
    summaries["itl"] = summary(tally.itl, ITL_STEP_MS)
    if tally.was_not_streamed:
        summaries["ttft"] = summaries["tpot"] = summaries["itl"] = dict.fromkeys(STATISTICS)
    metrics = {f"{name}_{statistic}_ms": summaries[name][statistic] for name in summaries for statistic in STATISTICS}
    for statistic, tpot in summaries["tpot"].items():
        if statistic != "std":
            metrics[f"interactivity_{statistic}_tokens_per_s"] = 1000 / tpot if tpot else None
    return metrics


def queue_growth(tally: Tally) -> overload.Growth:
    """Return how latency grew during a load at a rate, and whether that shows an overload."""
    if not tally.has_starts:
        return overload.Growth()
    return overload.latency_growth(
        overload.Served(due, ttft / 1000, (e2e - ttft) / 1000, tokens)
        for due, ttft, e2e, tokens in zip(tally.dues, tally.ttft, tally.e2e, tally.outputs)
        if not math.isnan(ttft)
    )


def _steady_duration(tally: Tally, concurrency: int, is_open: bool) -> float:
    """Return the measured requests' share of the time of a steady load, which has no ramp-up or drain to leave out."""
    if not is_open:  # Little's law: each request held one of the streams for its whole time.
        return (math.fsum(tally.in_flight_s) + tally.idle_s) / concurrency
    if len(tally.dues) < 2:
        return max(0.0, tally.end - tally.start)
    offered_s = (max(tally.dues) - min(tally.dues)) * len(tally.dues) / (len(tally.dues) - 1)
    return offered_s * (1 + queue_growth(tally).slope)


def compute_metrics(tally: Tally, concurrency: int, is_open: bool = False) -> dict[str, Any]:
    """Return the metrics that come from the client's records. A metric that cannot be computed is None.

    `concurrency` is the one that was asked for. `is_open` is true for a load that is sent by the clock.
    """
    timeline = steady.in_flight(tally)
    peak = max((count for _, count in timeline), default=0)
    if tally.is_steady:
        duration = _steady_duration(tally, concurrency, is_open)
        has_rates = duration and tally.completed
        steady_rates = (tally.input_tokens / duration, tally.output_tokens / duration) if has_rates else None
        peak = peak if is_open else max(peak, tally.peak)
    else:
        duration = max(0.0, tally.end - tally.start)
        steady_rates = steady.throughput(tally, timeline, concurrency, is_open)

    def rate(amount: float) -> float | None:
        return amount / duration if duration and tally.completed else None

    return {
        "requests": tally.completed,
        "requests_failed": tally.failed,
        "duration_s": duration,
        "input_tokens": tally.input_tokens,
        "output_tokens": tally.output_tokens,
        "chunks": tally.chunks or None,
        "requests_per_s": rate(tally.completed),
        "input_tokens_per_s": rate(tally.input_tokens),
        "output_tokens_per_s": rate(tally.output_tokens),
        "total_tokens_per_s": rate(tally.input_tokens + tally.output_tokens),
        "steady_output_tokens_per_s": steady_rates[1] if steady_rates else None,
        "steady_total_tokens_per_s": sum(steady_rates) if steady_rates else None,
        "goodput_requests_per_s": rate(sum(tally.good)) if tally.goodput else None,
        "concurrency_peak": peak if tally.has_starts else None,
        "concurrency_mean": rate(math.fsum(tally.in_flight_s)),
        "send_lag_max_ms": tally.send_lag_ms,
        "client_cpu_s": tally.cpu_s or None,
        "client_cpu_share": tally.cpu_share or None,
        "client_lag_p99_ms": summary(tally.lag)["p99"],
        **_latency_metrics(tally),
    }


def add_derived(metrics: dict[str, Any], gpus: int, dollars_per_hour: float | None) -> dict[str, Any]:
    """Return the metrics with those per GPU, per joule and per dollar. `dollars_per_hour` is for the whole job."""
    derived = dict(metrics)
    power, dollars_per_s = metrics.get("gpu_power_w"), (dollars_per_hour or 0) / 3600
    for kind in ("input", "output", "total"):
        rate = metrics[f"{kind}_tokens_per_s"]
        derived[f"{kind}_tokens_per_s_per_gpu"] = rate / gpus if rate is not None and gpus else None
        if kind != "input":
            derived[f"{kind}_tokens_per_joule"] = rate / power if rate and power else None
            has_cost = rate and dollars_per_s
            derived[f"{kind}_tokens_per_dollar"] = rate / dollars_per_s if has_cost else None
            derived[f"dollars_per_million_{kind}_tokens"] = 1e6 * dollars_per_s / rate if has_cost else None
    return derived


def combine_repeats(repeats: Sequence[dict[str, Any]]) -> tuple[dict[str, Any], dict[str, float]]:
    """Return the combined metrics of two or more repeats, and the half-width of the 95% interval of each average.

    Counts and durations add up, and the other metrics are averaged. A metric that any repeat lacks is None.
    """
    t = student_t(len(repeats))
    metrics: dict[str, Any] = dict.fromkeys(repeats[0])
    ci95 = {}
    for name in metrics:
        values = [repeat[name] for repeat in repeats]
        if None in values:
            continue
        if METRICS[name].is_summed:
            metrics[name] = sum(values)
        else:
            metrics[name] = statistics.fmean(values)
            ci95[name] = t * statistics.stdev(values) / math.sqrt(len(values))
    return metrics, ci95
