"""Read what one worker says of itself: its Prometheus page, and SGLang's report of its load."""

from __future__ import annotations

import math
import re
import statistics
from typing import Any

Sample = dict[str, Any]
Ranks = dict[str, float]

_GAUGES = {
    "running": ("vllm:num_requests_running", "sglang:num_running_reqs"),
    "queued": (
        "vllm:num_requests_waiting",
        "sglang:num_queue_reqs",
        "sglang:num_prefill_bootstrap_queue_reqs",
        "sglang:num_prefill_inflight_queue_reqs",
        "sglang:num_decode_prealloc_queue_reqs",
        "sglang:num_decode_transfer_queue_reqs",
    ),
    "kv_use": ("vllm:kv_cache_usage_perc", "sglang:token_usage"),
    "kv_capacity": ("sglang:max_total_num_tokens",),
    "draft_rate": ("sglang:spec_accept_rate",),
    "logged_throughput": ("sglang:gen_throughput",),
}
_COUNTERS = {
    "preemptions": ("vllm:num_preemptions_total", "sglang:num_retracted_requests_total"),
    "prefix_hits": ("vllm:prefix_cache_hits_total", "sglang:cached_tokens_total"),
    "prefix_queries": ("vllm:prefix_cache_queries_total",),
    "external_hits": ("vllm:external_prefix_cache_hits_total",),
    "computed_tokens": (),
    "input_tokens": ("vllm:prompt_tokens_total", "sglang:prompt_tokens_total"),
    "output_tokens": ("vllm:generation_tokens_total", "sglang:generation_tokens_total"),
    "live_tokens": ("sglang:realtime_tokens_total",),
    "requests": ("vllm:request_success_total", "sglang:num_requests_total"),
    "draft_accepted": ("vllm:spec_decode_num_accepted_tokens_total",),
    "draft_tokens": ("vllm:spec_decode_num_draft_tokens_total",),
    "transfers": ("vllm:nixl_bytes_transferred_count", "sglang:kv_transfer_total_mb_count"),
    "transfer_bytes": ("vllm:nixl_bytes_transferred_sum", "sglang:kv_transfer_total_mb_sum"),
    "transfer_time_s": ("vllm:nixl_xfer_time_seconds_sum", "sglang:kv_transfer_latency_ms_sum"),
    "transfer_failures": (
        "vllm:nixl_num_failed_transfers_total",
        "sglang:num_transfer_failed_reqs_total",
        "sglang:num_bootstrap_failed_reqs_total",
    ),
}
_SCALES = {"sglang:kv_transfer_total_mb_sum": 2**20, "sglang:kv_transfer_latency_ms_sum": 1e-3}
_COMPUTED = {
    "vllm:prompt_tokens_by_source_total": ("source", "local_compute"),
    "sglang:realtime_tokens_total": ("mode", "prefill_compute"),
}
"""The series, and the label, that count the prompt tokens which a worker computed itself."""
_OLD_NAMES = {"vllm:gpu_cache_usage_perc": "vllm:kv_cache_usage_perc"}
_CACHE_CONFIG = "vllm:cache_config_info"
_SGLANG_ZEROS = ("preemptions", "prefix_hits", "transfer_failures", "input_tokens")
"""SGLang lists a counter only once it has counted."""

_NAMES = {series: name for name, group in {**_GAUGES, **_COUNTERS}.items() for series in group}
_LINE = re.compile(rf"\n({'|'.join({*_NAMES, *_COMPUTED, *_OLD_NAMES, _CACHE_CONFIG})})(?:\{{(.*)\}})? (\S+)")


def parse(page: str) -> Sample:
    """One worker's figures, over all its DP ranks."""
    ranks = _by_rank(page)
    if not ranks:
        return {}
    sample: Sample = {name: sum(values.values()) for name, values in ranks.items()}
    if "kv_use" in ranks:
        sample["kv_use"] = max(ranks["kv_use"].values())
    if "draft_rate" in ranks:
        sample["draft_rate"] = statistics.fmean([rate for rate in ranks["draft_rate"].values() if rate] or [0])
    if "kv_capacity" in ranks:
        sample["kv_capacity_of_rank"] = min(ranks["kv_capacity"].values())
    if "sglang:" in page:
        sample = {**dict.fromkeys(_SGLANG_ZEROS, 0.0), **sample}
    return {**sample, "requests_by_rank": ranks.get("requests", {})}


def _by_rank(page: str) -> dict[str, Ranks]:
    values: dict[tuple[str, str, str], float] = {}
    caches: dict[str, dict[str, str]] = {}
    for series, labels, text in _LINE.findall("\n" + page):
        series, label = _OLD_NAMES.get(series, series), dict(re.findall(r'(\w+)="([^"]*)"', labels))
        rank = label.get("engine") or label.get("dp_rank") or "0"
        if series == _CACHE_CONFIG:
            caches[rank] = label
            continue
        value = _number(text) * _SCALES.get(series, 1)
        for name in _names_of(series, label) if not math.isnan(value) else ():
            known = values.get((name, series, rank), 0)
            # Counters are split by further labels; gauges are repeated by each TP rank.
            values[name, series, rank] = known + value if name in _COUNTERS else max(known, value)
    ranks: dict[str, Ranks] = {}
    for (name, _, rank), value in values.items():
        ranks.setdefault(name, {})[rank] = ranks.get(name, {}).get(rank, 0) + value
    capacities = {rank: _vllm_capacity(label, len(caches)) for rank, label in caches.items()}
    if capacities and not any(map(math.isnan, capacities.values())):
        ranks["kv_capacity"] = capacities
    return ranks


def _names_of(series: str, label: dict[str, str]) -> list[str]:
    names = [_NAMES[series]] if series in _NAMES else []
    if series in _COMPUTED and _COMPUTED[series] in label.items():
        names.append("computed_tokens")
    return names


def _number(text: str | None) -> float:
    try:
        return float(text or "nan")
    except ValueError:
        return math.nan


def _vllm_capacity(label: dict[str, str], ranks: int) -> float:
    """Its own figure, which allows for hybrid models. In releases without it, the blocks are those of all ranks."""
    own = _number(label.get("kv_cache_size_tokens"))
    if not math.isnan(own):
        return own
    return _number(label.get("num_gpu_blocks")) * _number(label.get("block_size")) / ranks


def parse_loads(report: dict[str, Any]) -> Sample:
    """SGLang's gauges change only when it logs. This report is of the moment."""
    try:
        loads = report["loads"]
        sending = sum((load.get("disaggregation") or {}).get("prefill_inflight_queue_reqs", 0) for load in loads)
        return {
            "running": sum(load["num_running_reqs"] for load in loads),
            "queued": sum(load["num_waiting_reqs"] for load in loads) + sending,
            "kv_use": max(load["token_usage"] for load in loads),
        }
    except (KeyError, TypeError, ValueError):
        return {}
