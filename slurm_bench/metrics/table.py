"""The table of all metrics. Code asks this table for a metric's properties, and never derives them from its name.

docs/reference/metrics.md is generated from it.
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
    definition: str = ""
    """What the metric measures, in Markdown. Neighbours with the same definition share a row of the reference."""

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
_STATISTICS = ("mean", "p50", "p90", "p99")


def _describing(title: str, unit: str, definition: str) -> Metric:
    return Metric(title, unit, definition=definition)


def _summed(title: str, unit: str, definition: str) -> Metric:
    return Metric(title, unit, is_summed=True, definition=definition)


def _rate(title: str, unit: str, definition: str, needs: Requirement | None = None) -> Metric:
    return Metric(title, unit, True, needs=needs, definition=definition)


def _latency(latency: str, title: str, definition: str) -> dict[str, Metric]:
    """Return a metric for each statistic of a latency."""
    needs: Requirement | None = "two_tokens" if latency in ("tpot", "itl") else None
    shared = Metric(title, "ms", False, latency, needs=needs, definition=definition)
    return {f"{latency}_{s}_ms": replace(shared, title=f"{title} {s}", statistic=s) for s in (*_STATISTICS, "std")}


def _interactivity(statistic: str) -> Metric:
    definition = "The speed that one user sees: 1000 divided by the same statistic of TPOT. So p99 is the slow end."
    metric = Metric(f"Interactivity {statistic}", "output tokens/s/user", True, "tpot", statistic, needs="two_tokens")
    return replace(metric, derived_from=f"tpot_{statistic}_ms", is_inverse=True, definition=definition)


def _from_throughput(
    name: str, title: str, unit: str, needs: Requirement, definition: str, is_cost: bool = False
) -> dict[str, Metric]:
    """Return a metric derived from throughput for each kind of token. The kind replaces `{}` in the name and title."""
    metrics = {}
    for kind in KINDS if needs == "gpus" else ("output", "total"):
        metric = Metric(title.format(kind).capitalize(), unit, not is_cost, is_inverse=is_cost, needs=needs)
        metrics[name.format(kind)] = replace(metric, derived_from=f"{kind}_tokens_per_s", definition=definition)
    return metrics


_THROUGHPUTS = {
    "requests": _summed("Requests completed", "", "The number of measured requests that completed."),
    "requests_failed": _summed("Requests failed", "", "The number of measured requests that did not complete."),
    "duration_s": _summed(
        "Duration",
        "s",
        "The measured time: a throughput is a count of tokens or requests divided by it. In a whole window it runs "
        "from the first send to the last token. In a steady window it is the summed time that the measured requests "
        "held a stream, divided by the concurrency. In a steady window at a `rate`, it is their number divided by "
        "that rate, or by the lower rate that the servers managed if they fell behind.",
    ),
    **{
        f"{kind}_tokens_per_s": _rate(
            f"{kind.title()} throughput",
            "tokens/s",
            "The tokens of the completed requests, divided by `duration_s`. Total is input plus output: "
            "4,000 input and 780 output tokens/s are 4,780 in total.",
        )
        for kind in KINDS
    },
    **_from_throughput(
        "{}_tokens_per_s_per_gpu",
        "{} throughput",
        "tokens/s/GPU",
        "gpus",
        "The throughput divided by **all** the deployment's GPUs, prefill and decode together.",
    ),
    **{
        f"steady_{kind}_tokens_per_s": _rate(
            f"Steady {kind} throughput",
            "tokens/s",
            "The throughput during the time in which the load was fully on. In a steady window it equals the plain "
            "throughput.",
        )
        for kind in KINDS[1:]
    },
    "requests_per_s": _rate("Request throughput", "requests/s", "The completed requests, divided by `duration_s`."),
    "goodput_requests_per_s": _rate(
        "Goodput",
        "requests/s",
        "The requests that met every SLO in `load.goodput`, divided by `duration_s`.",
        "goodput",
    ),
}
_LATENCIES = {
    **_latency(
        "ttft",
        "TTFT",
        "Time to first token: from the send to the first chunk that holds a token. At a `rate`, it counts from the "
        "scheduled send.",
    ),
    **_latency(
        "tpot",
        "TPOT",
        "Time per output token: for each request, (e2e − TTFT) divided by the output tokens that came after its first "
        "chunk.",
    ),
    **_latency(
        "itl",
        "ITL",
        "Inter-token latency: for each token, the gap before its chunk divided by the tokens in that chunk. The "
        "resolution is 0.01 ms.",
    ),
    **_latency(
        "e2e",
        "End-to-end latency",
        "End-to-end latency: from the same moment as TTFT to the last token. The last token is timed by the event that "
        "finishes the response, because a token may have no text.",
    ),
    **{f"interactivity_{s}_tokens_per_s": _interactivity(s) for s in _STATISTICS},
}
_COUNTS = {
    "input_tokens": _summed("Input tokens", "", "The prompt tokens of the completed requests."),
    "output_tokens": _summed("Output tokens", "", "The generated tokens of the completed requests."),
    "chunks": _summed("Chunks streamed", "", "The number of streamed chunks that carried the output tokens."),
}
_CLIENT = {
    "concurrency_peak": _describing("Concurrency, peak", "requests", "The most requests that were in flight at once."),
    "concurrency_mean": _describing("Concurrency, mean", "requests", "The mean number of requests in flight."),
    "send_lag_max_ms": _describing(
        "Wait in the client, longest", "ms", "The longest wait between a request's scheduled send and its real send."
    ),
    "client_lag_p99_ms": _describing(
        "Client lag p99",
        "ms",
        "How long a chunk can have waited for the built-in client to read it, at p99. It includes the client's other "
        "work between two reads.",
    ),
    "client_cpu_s": _summed("Client CPU time", "s", "The CPU time that the built-in client used."),
    "client_cpu_share": _describing(
        "Client CPU use", "cores", "The share of a core that the built-in client's busiest process used."
    ),
}
_ENGINES = {
    "kv_capacity_tokens": _describing(
        "KV cache capacity", "tokens", "The KV cache of all the DP ranks that decode, as the engine sizes it."
    ),
    "kv_use_max": _describing(
        "KV cache use, highest", "fraction", "The fullest that the KV cache of any one of the decoding DP ranks was."
    ),
    "preemptions": _summed("Preemptions", "", "How often the engines evicted a request from a batch."),
    "queue_max": _describing(
        "Queue, longest", "requests", "The longest queue at any worker. Requests that wait for a KV transfer count."
    ),
    "prefix_hit_rate": _describing(
        "Prefix cache hits",
        "fraction",
        "The share of input tokens that came from the prefix cache, including an offloaded cache. Decode workers are "
        "left out.",
    ),
    "offload_hit_rate": _describing(
        "Offloaded cache hits",
        "fraction",
        "The share of input tokens that came from an offloaded cache. See docs/topics/services.md#offloaded-caches.",
    ),
    "draft_acceptance": _describing(
        "Draft acceptance",
        "fraction",
        "The share of draft tokens that were accepted. SGLang updates it once every `decode-log-interval` steps, so a "
        "short point has none.",
    ),
}
_KV_TRANSFER = {
    "kv_transfers": _summed("KV transfers", "", "The number of KV transfers from prefill to decode."),
    "kv_transfer_failures": _summed("KV transfers failed", "", "The number of KV transfers that failed."),
    "kv_transfer_bytes": _summed("KV transferred", "bytes", "The size of all the transfers."),
    "kv_transfer_time_s": _summed(
        "KV transfer time, summed",
        "s",
        "The sum of all the transfers' times. Transfers overlap, so bytes divided by this time is not the link's "
        "bandwidth.",
    ),
    "decode_prefill_share": _describing(
        "Prompt computed by decode",
        "fraction",
        "The share of input tokens that decode workers computed themselves, beyond 2 tokens for each request.",
    ),
}
_NODES = {
    "gpu_power_w": _describing(
        "GPU power, all GPUs",
        "W",
        "The mean power of each of the deployment's GPUs, summed. The host's power is left out. It is missing unless "
        "each GPU was read at least three times in the measured window.",
    ),
    "gpu_memory_max_mib": _describing("GPU memory, highest", "MiB", "The most memory that was in use on any GPU."),
    "gpu_use_percent": _describing(
        "GPU use", "%", "The mean utilization of the GPUs that were read at least three times."
    ),
    "router_cpu_share": _describing(
        "Front end's CPU use, highest",
        "cores",
        "The cores that the busiest front end (router process) used, as a mean over the measured window.",
    ),
}
_EFFICIENCY = {
    **_from_throughput(
        "{}_tokens_per_joule", "{} tokens per joule", "tokens/J", "power", "The throughput divided by `gpu_power_w`."
    ),
    **_from_throughput(
        "{}_tokens_per_dollar",
        "{} tokens per dollar",
        "tokens/$",
        "price",
        "The tokens that a dollar buys, at the cluster's `price_per_gpu_hour` for **all the GPUs that the job held**.",
    ),
    **_from_throughput(
        "dollars_per_million_{}_tokens",
        "Cost of a million {} tokens",
        "$",
        "price",
        "The cost of a million tokens, at the same price and for the same GPUs.",
        is_cost=True,
    ),
}

TELEMETRY = {**_ENGINES, **_KV_TRANSFER, **_NODES}
"""The metrics that are read from the engines, GPUs and front ends. All others come from the client's records."""
METRICS = {**_THROUGHPUTS, **_LATENCIES, **_COUNTS, **_CLIENT, **TELEMETRY, **_EFFICIENCY}
"""Every metric, in the order of a result's columns."""
SECTIONS = {
    "throughput": {**_THROUGHPUTS, **_COUNTS},
    "latency": _LATENCIES,
    "client": _CLIENT,
    "telemetry": {**_ENGINES, **_NODES, **_EFFICIENCY},
    "kv_transfer": _KV_TRANSFER,
}
"""The metrics of each table in the reference."""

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
