"""Every figure's name, unit and meaning. `docs/metrics.md` defines them, and a test keeps the two in step."""

from __future__ import annotations

import re
from dataclasses import dataclass

from slurm_bench.errors import InputError, suggest


@dataclass(frozen=True)
class Metric:
    title: str
    unit: str
    higher_is_better: bool | None = None

    @property
    def label(self) -> str:
        return f"{self.title} ({self.unit})" if self.unit else self.title

    @property
    def words(self) -> str:
        """The title within a sentence."""
        return self.title if self.title[:2].isupper() else self.title[0].lower() + self.title[1:]


KINDS = ("input", "output", "total")
_STATISTICS = ("mean", "p50", "p90", "p99")
_LATENCIES = {"ttft": "TTFT", "tpot": "TPOT", "itl": "ITL", "e2e": "End-to-end latency"}
TELEMETRY = {
    "kv_capacity_tokens": Metric("KV cache capacity", "tokens"),
    "kv_use_max": Metric("KV cache use, highest", "fraction"),
    "preemptions": Metric("Preemptions", ""),
    "queue_max": Metric("Queue, longest", "requests"),
    "prefix_hit_rate": Metric("Prefix cache hits", "fraction"),
    "offload_hit_rate": Metric("Offloaded cache hits", "fraction"),
    "draft_acceptance": Metric("Draft acceptance", "fraction"),
    "kv_transfers": Metric("KV transfers", ""),
    "kv_transfer_failures": Metric("KV transfers failed", ""),
    "kv_transfer_bytes": Metric("KV transferred", "bytes"),
    "kv_transfer_time_s": Metric("KV transfer time, summed", "s"),
    "decode_prefill_share": Metric("Prompt computed by decode", "fraction"),
    "gpu_power_w": Metric("GPU power, all GPUs", "W"),
    "gpu_memory_max_mib": Metric("GPU memory, highest", "MiB"),
    "gpu_use_percent": Metric("GPU use", "%"),
}
METRICS: dict[str, Metric] = {
    "requests": Metric("Requests completed", ""),
    "requests_failed": Metric("Requests failed", ""),
    "duration_s": Metric("Duration", "s"),
    **{f"{kind}_tokens_per_s": Metric(f"{kind.title()} throughput", "tokens/s", True) for kind in KINDS},
    **{f"{kind}_tokens_per_s_per_gpu": Metric(f"{kind.title()} throughput", "tokens/s/GPU", True) for kind in KINDS},
    **{f"steady_{kind}_tokens_per_s": Metric(f"Steady {kind} throughput", "tokens/s", True) for kind in KINDS[1:]},
    "requests_per_s": Metric("Request throughput", "requests/s", True),
    "goodput_requests_per_s": Metric("Goodput", "requests/s", True),
    **{
        f"{name}_{s}_ms": Metric(f"{title} {s}", "ms", False)
        for name, title in _LATENCIES.items()
        for s in (*_STATISTICS, "std")
    },
    **{
        f"interactivity_{s}_tokens_per_s": Metric(f"Interactivity {s}", "output tokens/s/user", True)
        for s in _STATISTICS
    },
    "input_tokens": Metric("Input tokens", ""),
    "output_tokens": Metric("Output tokens", ""),
    "chunks": Metric("Chunks streamed", ""),
    "concurrency_peak": Metric("Concurrency, peak", "requests"),
    "concurrency_mean": Metric("Concurrency, mean", "requests"),
    "send_lag_max_ms": Metric("Wait in the client, longest", "ms"),
    "client_lag_p99_ms": Metric("Client lag p99", "ms"),
    "client_cpu_s": Metric("Client CPU time", "s"),
    "client_cpu_share": Metric("Client CPU use", "cores"),
    **TELEMETRY,
    **{f"{kind}_tokens_per_joule": Metric(f"{kind.title()} tokens per joule", "tokens/J", True) for kind in KINDS[1:]},
    **{
        f"{kind}_tokens_per_dollar": Metric(f"{kind.title()} tokens per dollar", "tokens/$", True) for kind in KINDS[1:]
    },
    **{
        f"dollars_per_million_{kind}_tokens": Metric(f"Cost of a million {kind} tokens", "$", False)
        for kind in KINDS[1:]
    },
}
RISE_WITH_LOAD = [name for name, about in METRICS.items() if about.higher_is_better and "interactivity" not in name]
LATENCY_METRICS = frozenset(name for name in METRICS if name.split("_")[0] in (*_LATENCIES, "interactivity", "goodput"))
"""The latencies, and the metrics that are made from them."""
PERCENTILE = "p90"
"""Every table, frontier, plot and verdict goes by this percentile and by `THROUGHPUT`, unless the user names others."""
THROUGHPUT = "total_tokens_per_s_per_gpu"
INTERACTIVITY = f"interactivity_{PERCENTILE}_tokens_per_s"
TTFT, TPOT, E2E = (f"{name}_{PERCENTILE}_ms" for name in ("ttft", "tpot", "e2e"))


def refuse_ambiguous(name: str) -> None:
    if re.search(r"tok|throughput|tps|tput", name, re.IGNORECASE) and not re.search(
        "|".join(KINDS) + r"|inter|\.", name, re.IGNORECASE
    ):
        kinds = ", ".join(f"{kind}_tokens_per_s" for kind in KINDS)
        raise InputError(
            f'"{name}" is ambiguous: it does not say which tokens count. Choose {kinds}, or one of them _per_gpu.'
        )


def metric(name: str) -> Metric:
    if name in METRICS:
        return METRICS[name]
    refuse_ambiguous(name)
    raise InputError(f'"{name}" is not a metric. {suggest(name, METRICS)}')
