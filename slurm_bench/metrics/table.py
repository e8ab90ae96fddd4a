"""The table of all metrics. Code asks this table for a metric's properties, and never derives them from its name.

docs/reference/metrics.md defines each metric, and a test keeps the two in step.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

Requirement = Literal["gpus", "price", "power", "goodput", "two_tokens"]
"""What a run must have for a metric to be measured. `two_tokens` is a response of more than one token."""


@dataclass(frozen=True)
class Metric:
    """The properties of one metric."""

    title: str
    unit: str
    higher_is_better: bool | None = None
    """None for a metric that describes the measurement, and by which nothing is ranked."""
    latency: str | None = None
    """For a statistic of a latency, or its inverse: `ttft`, `tpot`, `itl` or `e2e`."""
    statistic: str | None = None
    """The statistic of that latency, such as `p90`."""
    is_summed: bool = False
    """Whether the values of repeats and of server starts add up. Every other metric is averaged."""
    derived_from: str | None = None
    """The metric that this one is a multiple of, or with `is_inverse` the reciprocal of."""
    is_inverse: bool = False
    needs: Requirement | None = None

    @property
    def label(self) -> str:
        """The title with the unit, for an axis or a column."""
        return f"{self.title} ({self.unit})" if self.unit else self.title

    @property
    def words(self) -> str:
        """The title as it is written inside a sentence."""
        return self.title if self.title[:2].isupper() else self.title[0].lower() + self.title[1:]


KINDS = ("input", "output", "total")
"""The kinds of token that a throughput may count."""
_LATENCIES = {"ttft": "TTFT", "tpot": "TPOT", "itl": "ITL", "e2e": "End-to-end latency"}
_STATISTICS = ("mean", "p50", "p90", "p99")


def _latency(latency: str, statistic: str) -> Metric:
    needs: Requirement | None = "two_tokens" if latency in ("tpot", "itl") else None
    return Metric(f"{_LATENCIES[latency]} {statistic}", "ms", False, latency, statistic, needs=needs)


def _interactivity(statistic: str) -> Metric:
    metric = Metric(f"Interactivity {statistic}", "output tokens/s/user", True, "tpot", statistic, needs="two_tokens")
    return replace(metric, derived_from=f"tpot_{statistic}_ms", is_inverse=True)


def _from_throughput(name: str, title: str, unit: str, needs: Requirement, is_cost: bool = False) -> dict[str, Metric]:
    """Return a metric derived from throughput for each kind of token. The kind replaces `{}` in the name and title."""
    metrics = {}
    for kind in KINDS if needs == "gpus" else ("output", "total"):
        metric = Metric(title.format(kind).capitalize(), unit, not is_cost, is_inverse=is_cost, needs=needs)
        metrics[name.format(kind)] = replace(metric, derived_from=f"{kind}_tokens_per_s")
    return metrics


TELEMETRY = {
    "kv_capacity_tokens": Metric("KV cache capacity", "tokens"),
    "kv_use_max": Metric("KV cache use, highest", "fraction"),
    "preemptions": Metric("Preemptions", "", is_summed=True),
    "queue_max": Metric("Queue, longest", "requests"),
    "prefix_hit_rate": Metric("Prefix cache hits", "fraction"),
    "offload_hit_rate": Metric("Offloaded cache hits", "fraction"),
    "draft_acceptance": Metric("Draft acceptance", "fraction"),
    "kv_transfers": Metric("KV transfers", "", is_summed=True),
    "kv_transfer_failures": Metric("KV transfers failed", "", is_summed=True),
    "kv_transfer_bytes": Metric("KV transferred", "bytes", is_summed=True),
    "kv_transfer_time_s": Metric("KV transfer time, summed", "s", is_summed=True),
    "decode_prefill_share": Metric("Prompt computed by decode", "fraction"),
    "gpu_power_w": Metric("GPU power, all GPUs", "W"),
    "gpu_memory_max_mib": Metric("GPU memory, highest", "MiB"),
    "gpu_use_percent": Metric("GPU use", "%"),
    "router_cpu_share": Metric("Front end's CPU use, highest", "cores"),
}
"""The metrics that are read from the engines, GPUs and front ends. All others come from the client's records."""
METRICS: dict[str, Metric] = {
    "requests": Metric("Requests completed", "", is_summed=True),
    "requests_failed": Metric("Requests failed", "", is_summed=True),
    "duration_s": Metric("Duration", "s", is_summed=True),
    **{f"{kind}_tokens_per_s": Metric(f"{kind.title()} throughput", "tokens/s", True) for kind in KINDS},
    **_from_throughput("{}_tokens_per_s_per_gpu", "{} throughput", "tokens/s/GPU", "gpus"),
    **{f"steady_{kind}_tokens_per_s": Metric(f"Steady {kind} throughput", "tokens/s", True) for kind in KINDS[1:]},
    "requests_per_s": Metric("Request throughput", "requests/s", True),
    "goodput_requests_per_s": Metric("Goodput", "requests/s", True, needs="goodput"),
    **{f"{name}_{s}_ms": _latency(name, s) for name in _LATENCIES for s in (*_STATISTICS, "std")},
    **{f"interactivity_{s}_tokens_per_s": _interactivity(s) for s in _STATISTICS},
    "input_tokens": Metric("Input tokens", "", is_summed=True),
    "output_tokens": Metric("Output tokens", "", is_summed=True),
    "chunks": Metric("Chunks streamed", "", is_summed=True),
    "concurrency_peak": Metric("Concurrency, peak", "requests"),
    "concurrency_mean": Metric("Concurrency, mean", "requests"),
    "send_lag_max_ms": Metric("Wait in the client, longest", "ms"),
    "client_lag_p99_ms": Metric("Client lag p99", "ms"),
    "client_cpu_s": Metric("Client CPU time", "s", is_summed=True),
    "client_cpu_share": Metric("Client CPU use", "cores"),
    **TELEMETRY,
    **_from_throughput("{}_tokens_per_joule", "{} tokens per joule", "tokens/J", "power"),
    **_from_throughput("{}_tokens_per_dollar", "{} tokens per dollar", "tokens/$", "price"),
    **_from_throughput("dollars_per_million_{}_tokens", "Cost of a million {} tokens", "$", "price", is_cost=True),
}

RISE_WITH_LOAD = [name for name, metric in METRICS.items() if metric.higher_is_better and not metric.latency]
"""The metrics that normally grow with the load: throughputs, goodput, and tokens per joule or per dollar."""
COSTS = [name for name, metric in METRICS.items() if metric.is_inverse and metric.derived_from in RISE_WITH_LOAD]
"""The costs of a token, which fall as the throughput rises."""
LATENCY_METRICS = frozenset(name for name, metric in METRICS.items() if metric.latency or metric.needs == "goodput")
"""The latencies, and the metrics that are computed from them."""
PERCENTILE = "p90"
"""Every table, frontier, plot and verdict uses this percentile and `THROUGHPUT`, unless the user names others."""
THROUGHPUT = "total_tokens_per_s_per_gpu"
INTERACTIVITY = f"interactivity_{PERCENTILE}_tokens_per_s"
TTFT, TPOT, E2E = (f"{name}_{PERCENTILE}_ms" for name in ("ttft", "tpot", "e2e"))
