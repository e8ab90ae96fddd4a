"""From per-request records to figures. Every client's records pass through here, so one definition holds for all."""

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


def _latencies(tally: Tally) -> dict[str, Any]:
    summaries = {name: summary(histogram(getattr(tally, name))) for name in ("ttft", "tpot", "e2e")}
    summaries["itl"] = summary(tally.itl, ITL_STEP_MS)
    if tally.arrived_whole:
        summaries["ttft"] = summaries["tpot"] = summaries["itl"] = dict.fromkeys(STATISTICS)
    figures = {f"{name}_{statistic}_ms": summaries[name][statistic] for name in summaries for statistic in STATISTICS}
    for statistic, tpot in summaries["tpot"].items():
        if statistic != "std":
            figures[f"interactivity_{statistic}_tokens_per_s"] = 1000 / tpot if tpot else None
    return figures


def queue_growth(tally: Tally) -> overload.Growth:
    """For a load at a rate."""
    requests = zip(tally.dues, tally.ttft, tally.e2e, tally.outputs) if tally.has_starts else ()
    return overload.growth(
        overload.Served(due, ttft / 1000, (e2e - ttft) / 1000, tokens)
        for due, ttft, e2e, tokens in requests
        if not math.isnan(ttft)
    )


def _steady_duration(tally: Tally, concurrency: int, is_open: bool) -> float:
    """The time that the measured requests took of a load that was fully on. It has no edges to cut."""
    if not is_open:  # Little's law: each request held one of the streams for its whole time.
        return (math.fsum(end - send for send, end in zip(tally.sends, tally.ends)) + tally.idle_s) / concurrency
    if len(tally.dues) < 2:
        return max(0.0, tally.end - tally.start)
    offered_s = (max(tally.dues) - min(tally.dues)) * len(tally.dues) / (len(tally.dues) - 1)
    return offered_s * (1 + queue_growth(tally).slope)


def compute_metrics(tally: Tally, concurrency: int, is_open: bool = False) -> dict[str, Any]:
    """`concurrency` is the one that was asked for. An open load is sent by the clock."""
    levels = steady.in_flight(tally)
    peak = max((level for _, level in levels), default=0)
    if tally.is_steady:
        duration = _steady_duration(tally, concurrency, is_open)
        held = (tally.input_tokens / duration, tally.output_tokens / duration) if duration and tally.completed else None
        peak = peak if is_open else max(peak, tally.peak)
    else:
        duration = max(0.0, tally.end - tally.start)
        held = steady.throughput(tally, levels, concurrency, is_open)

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
        "steady_output_tokens_per_s": held[1] if held else None,
        "steady_total_tokens_per_s": sum(held) if held else None,
        "goodput_requests_per_s": rate(sum(tally.good)) if tally.goodput else None,
        "concurrency_peak": peak if tally.has_starts else None,
        "concurrency_mean": rate(math.fsum(end - send for send, end in zip(tally.sends, tally.ends))),
        "send_lag_max_ms": tally.send_lag_ms,
        "client_cpu_s": tally.cpu_s or None,
        "client_cpu_share": tally.cpu_share or None,
        "client_lag_p99_ms": summary(tally.lag)["p99"],
        **_latencies(tally),
    }


def add_derived(figures: dict[str, Any], gpus: int, dollars_per_hour: float | None) -> dict[str, Any]:
    """Add the figures per GPU, per joule and per dollar. `dollars_per_hour` is the price of the whole job."""
    derived = dict(figures)
    power, dollars_per_s = figures.get("gpu_power_w"), (dollars_per_hour or 0) / 3600
    for kind in ("input", "output", "total"):
        rate = figures[f"{kind}_tokens_per_s"]
        derived[f"{kind}_tokens_per_s_per_gpu"] = rate / gpus if rate is not None and gpus else None
        if kind != "input":
            derived[f"{kind}_tokens_per_joule"] = rate / power if rate and power else None
            derived[f"{kind}_tokens_per_dollar"] = rate / dollars_per_s if rate and dollars_per_s else None
            derived[f"dollars_per_million_{kind}_tokens"] = (
                1e6 * dollars_per_s / rate if rate and dollars_per_s else None
            )
    return derived


def combine_repeats(repeats: Sequence[dict[str, Any]]) -> tuple[dict[str, Any], dict[str, float]]:
    """Of two or more, counts add up and other figures are averaged. Also the half-width of each average's interval."""
    t = student_t(len(repeats))
    figures: dict[str, Any] = dict.fromkeys(repeats[0])
    intervals = {}
    for name in figures:
        values = [repeat[name] for repeat in repeats]
        if None in values:
            continue
        figures[name] = sum(values) if METRICS[name].is_summed else statistics.fmean(values)
        if not METRICS[name].is_summed:
            intervals[name] = t * statistics.stdev(values) / math.sqrt(len(values))
    return figures, intervals
