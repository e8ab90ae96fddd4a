"""Render the pages that routers and the supervisor read: Prometheus metrics and server information."""

from __future__ import annotations

import time
from typing import Any

from slurm_bench.node.simulator.batching import BLOCK, KV_BYTES_PER_TOKEN, Rank
from slurm_bench.node.simulator.settings import Settings

_VERSION = "simulated"
_LINK_BYTES_PER_S = 40e9
Series = tuple[str, dict[str, Any], float]
"""A Prometheus series: its name without the engine's prefix, its labels besides the rank, and its value."""


def _waiting(rank: Rank) -> int:
    """Return the requests that are not running, as the engines that have a single queue count them."""
    return len(rank.waiting) + len(rank.unreserved) + len(rank.receiving)


def _kv_use(rank: Rank) -> float:
    return min(rank.used / rank.capacity, 1)


def _histogram(rank: Rank, stage: str, name: str, labels: dict[str, str] | None = None) -> list[Series]:
    return [(f"{name}_sum", labels or {}, rank.seconds[stage]), (f"{name}_count", labels or {}, rank.counts[stage])]


def _sglang_queues(rank: Rank) -> dict[str, int]:
    return {
        "prefill_bootstrap_queue_reqs": 0,
        "prefill_inflight_queue_reqs": len(rank.sending),
        "decode_prealloc_queue_reqs": len(rank.unreserved),
        "decode_transfer_queue_reqs": len(rank.receiving),
    }


def _vllm_series(settings: Settings, rank: Rank) -> list[Series]:
    counts, transferred_bytes = rank.counts, rank.counts["transferred"] * KV_BYTES_PER_TOKEN
    plain: dict[str, float] = {
        "num_requests_running": rank.running_count,
        "num_requests_waiting": _waiting(rank),
        "kv_cache_usage_perc": _kv_use(rank),
        "num_preemptions_total": counts["preemptions"],
        "prefix_cache_hits_total": counts["hits"],
        "prefix_cache_queries_total": counts["prompt"],
        "external_prefix_cache_hits_total": counts["received"],
        "prompt_tokens_total": counts["prompt"],
        "generation_tokens_total": counts["generated"],
        "request_success_total": counts["requests"],
    }
    if rank.draft:
        plain["spec_decode_num_draft_tokens_total"] = counts["drafted"]
        plain["spec_decode_num_accepted_tokens_total"] = counts["accepted"]
    if settings.transfer.get("kv_connector") == "NixlConnector":
        plain["nixl_bytes_transferred_count"] = counts["transfers"]
        plain["nixl_bytes_transferred_sum"] = transferred_bytes
        plain["nixl_xfer_time_seconds_sum"] = transferred_bytes / (rank.link_bytes_per_s or _LINK_BYTES_PER_S)
        plain["nixl_num_failed_transfers_total"] = counts["failed_transfers"]
    blocks = rank.capacity // BLOCK
    cache = {"block_size": BLOCK, "kv_cache_size_tokens": blocks * BLOCK, "num_gpu_blocks": blocks * settings.ranks}
    sources = {"local_compute": "computed", "local_cache_hit": "hits", "external_kv_transfer": "received"}
    return [
        ("cache_config_info", cache, 1),
        ("num_requests_waiting_by_reason", {"reason": "deferred"}, len(rank.receiving) + len(rank.received)),
        *_histogram(rank, "queue", "request_queue_time_seconds"),
        *_histogram(rank, "prefill", "request_prefill_time_seconds"),
        *(("prompt_tokens_by_source_total", {"source": source}, counts[name]) for source, name in sources.items()),
        *((name, {}, value) for name, value in plain.items()),
    ]


def _sglang_series(settings: Settings, rank: Rank) -> list[Series]:
    counts, transferred_bytes = rank.counts, rank.counts["transferred"] * KV_BYTES_PER_TOKEN
    gauges = {
        "num_running_reqs": rank.running_count,
        "num_queue_reqs": len(rank.waiting),
        **{f"num_{queue}": requests for queue, requests in _sglang_queues(rank).items()},
        "token_usage": _kv_use(rank),
        "max_total_num_tokens": rank.capacity,
        "spec_accept_rate": counts["accepted"] / max(1, counts["drafted"]),
        "gen_throughput": counts["generated"] / (time.monotonic() - settings.started),
    }
    counters = {
        "num_retracted_requests_total": counts["preemptions"],
        "cached_tokens_total": counts["hits"],
        "prompt_tokens_total": counts["prompt"],
        "generation_tokens_total": counts["generated"],
        "num_requests_total": counts["requests"],
        "num_transfer_failed_reqs_total": counts["failed_transfers"],
        "kv_transfer_total_mb_count": counts["transfers"],
        "kv_transfer_total_mb_sum": transferred_bytes / 2**20,
        "kv_transfer_latency_ms_sum": 1000 * transferred_bytes / (rank.link_bytes_per_s or _LINK_BYTES_PER_S),
    }
    modes = {"prefill_compute": counts["computed"], "decode": 0 if settings.role == "prefill" else counts["generated"]}
    stages = _histogram(rank, "queue", "queue_time_seconds")
    if settings.role != "decode":
        stages += _histogram(rank, "prefill", "per_stage_req_latency_seconds", {"stage": "prefill_forward"})
        stages += _histogram(rank, "sending", "per_stage_req_latency_seconds", {"stage": "prefill_transfer_kv_cache"})
    # SGLang lists a counter only once it is above 0.
    return [
        *((name, labels, value) for name, labels, value in stages if value),
        *((name, {}, value) for name, value in gauges.items()),
        *((name, {}, value) for name, value in counters.items() if value),
        *(("realtime_tokens_total", {"mode": mode}, value) for mode, value in modes.items() if value),
    ]


def _trtllm_or_atom_series(settings: Settings, rank: Rank) -> list[Series]:
    """Return the series that TensorRT-LLM and ATOM both report. Each row has their two names for it, and its value."""
    rows: list[tuple[str, str, float]] = [
        ("num_requests_running", "requests_running", rank.running_count),
        ("num_requests_waiting", "requests_waiting", _waiting(rank)),
        ("kv_cache_utilization", "kv_cache_usage_ratio", _kv_use(rank)),
        ("prompt_cached_tokens_total", "prefix_cache_cached_tokens_total", rank.counts["hits"]),
        ("prompt_tokens_total", "prefix_cache_full_tokens_total", rank.counts["prompt"]),
        ("generation_tokens_total", "generation_tokens_total", rank.counts["generated"]),
        ("request_success_total", "requests_finished_total", rank.counts["requests"]),
    ]
    return [(atom if settings.engine == "atom" else trtllm, {}, value) for trtllm, atom, value in rows]


_PAGES = {
    "vllm": ("vllm:", "engine", _vllm_series),
    "sglang": ("sglang:", "dp_rank", _sglang_series),
    "trtllm": ("trtllm_", "dp_rank", _trtllm_or_atom_series),
    "atom": ("atom:", "rank", _trtllm_or_atom_series),
}
"""For each engine: the prefix of its metric names, the label for the DP rank, and a function that lists its series."""


def metrics(settings: Settings, ranks: list[Rank]) -> str:
    """Return the engine's Prometheus page. A custom engine gets vLLM's."""
    prefix, rank_label, list_series = _PAGES.get(settings.engine, _PAGES["vllm"])
    lines = []
    for number, rank in enumerate(ranks):
        rank.make_reservations()
        for name, labels, value in list_series(settings, rank):
            label_text = ",".join(f'{label}="{text}"' for label, text in {rank_label: number, **labels}.items())
            lines.append(f"{prefix}{name}{{{label_text}}} {value}\n")
    return "".join(lines)


def loads(ranks: list[Rank]) -> dict[str, Any]:
    """Return SGLang's /v1/loads page."""
    return {
        "loads": [
            {
                "dp_rank": number,
                "num_running_reqs": rank.running_count,
                "num_waiting_reqs": _waiting(rank),
                "token_usage": _kv_use(rank),
                "max_total_num_tokens": rank.capacity,
                "max_running_requests": rank.max_batch,
                "disaggregation": _sglang_queues(rank),
            }
            for number, rank in enumerate(ranks)
        ]
    }


def information(settings: Settings, path: str) -> Any:
    """Return the JSON page at `path`, or None if the engine does not have it."""
    if path == "/v1/models":
        return {"object": "list", "data": [{"id": settings.model, "object": "model", "owned_by": _VERSION}]}
    if path == "/query":  # Mooncake's bootstrap server.
        return {str(n): {"engine_id": f"{settings.port}-{n}", "worker_addr": {}} for n in range(settings.ranks)}
    if settings.engine != "sglang":
        return {"version": _VERSION} if path == "/version" else None
    if path in ("/get_server_info", "/server_info", "/get_model_info", "/model_info"):
        # The model and tokenizer paths are left out, because sglang-router would try to download them.
        return {
            "version": _VERSION,
            "served_model_name": settings.model,
            "is_generation": True,
            "dp_size": settings.ranks,
            "tp_size": settings.gpus,
            "disaggregation_mode": settings.flags.get("disaggregation-mode", "null"),
        }
    return None
