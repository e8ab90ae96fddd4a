"""The pages that routers and the supervisor read: metrics and server information."""

from __future__ import annotations

import time
from typing import Any

from slurm_bench.node.simulator.batching import BLOCK, Rank
from slurm_bench.node.simulator.settings import Settings

VERSION = "simulated"
KV_BYTES_PER_TOKEN = 2**16
_LINK_BYTES_PER_S = 40e9
Series = tuple[str, dict[str, Any], float]
"""A name, its own labels, and its value."""


def _vllm_series(settings: Settings, rank: Rank) -> list[Series]:
    counts, moved = rank.counts, rank.counts["transferred"] * KV_BYTES_PER_TOKEN
    plain: dict[str, float] = {
        "num_requests_running": len(rank.running) + rank.timed,
        "num_requests_waiting": len(rank.waiting),
        "kv_cache_usage_perc": rank.used / rank.capacity,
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
        plain["nixl_bytes_transferred_sum"] = moved
        plain["nixl_xfer_time_seconds_sum"] = moved / _LINK_BYTES_PER_S
        plain["nixl_num_failed_transfers_total"] = counts["failed_transfers"]
    blocks = rank.capacity // BLOCK
    cache = {"block_size": BLOCK, "kv_cache_size_tokens": blocks * BLOCK, "num_gpu_blocks": blocks * settings.ranks}
    sources = {"local_compute": "computed", "local_cache_hit": "hits", "external_kv_transfer": "received"}
    return [
        ("cache_config_info", cache, 1),
        *(("prompt_tokens_by_source_total", {"source": source}, counts[name]) for source, name in sources.items()),
        *((name, {}, value) for name, value in plain.items()),
    ]


def _sglang_series(settings: Settings, rank: Rank) -> list[Series]:
    counts, moved = rank.counts, rank.counts["transferred"] * KV_BYTES_PER_TOKEN
    gauges = {
        "num_running_reqs": len(rank.running) + rank.timed,
        "num_queue_reqs": len(rank.waiting),
        "token_usage": rank.used / rank.capacity,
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
        "kv_transfer_total_mb_sum": moved / 2**20,
        "kv_transfer_latency_ms_sum": 1000 * moved / _LINK_BYTES_PER_S,
    }
    modes = {"prefill_compute": counts["computed"], "decode": counts["generated"] * (settings.role != "prefill")}
    # It lists a counter only once it has counted.
    return [
        *((name, {}, value) for name, value in gauges.items()),
        *((name, {}, value) for name, value in counters.items() if value),
        *(("realtime_tokens_total", {"mode": mode}, value) for mode, value in modes.items() if value),
    ]


def _trtllm_series(settings: Settings, rank: Rank) -> list[Series]:
    values = {
        "num_requests_running": len(rank.running) + rank.timed,
        "num_requests_waiting": len(rank.waiting),
        "kv_cache_utilization": rank.used / rank.capacity,
        "prompt_cached_tokens_total": rank.counts["hits"],
        "prompt_tokens_total": rank.counts["prompt"],
        "generation_tokens_total": rank.counts["generated"],
        "request_success_total": rank.counts["requests"],
    }
    return [(name, {}, value) for name, value in values.items()]


def _atom_series(settings: Settings, rank: Rank) -> list[Series]:
    values = {
        "requests_running": len(rank.running) + rank.timed,
        "requests_waiting": len(rank.waiting),
        "kv_cache_usage_ratio": rank.used / rank.capacity,
        "prefix_cache_cached_tokens_total": rank.counts["hits"],
        "prefix_cache_full_tokens_total": rank.counts["prompt"],
        "generation_tokens_total": rank.counts["generated"],
        "requests_finished_total": rank.counts["requests"],
    }
    return [(name, {}, value) for name, value in values.items()]


_PAGES = {
    "vllm": ("vllm:", "engine", _vllm_series),
    "sglang": ("sglang:", "dp_rank", _sglang_series),
    "trtllm": ("trtllm_", "dp_rank", _trtllm_series),
    "atom": ("atom:", "rank", _atom_series),
}
"""The start of each series' name, the label of its rank, and the series."""


def metrics(settings: Settings, ranks: list[Rank]) -> str:
    prefix, rank_label, series_of = _PAGES.get(settings.engine, _PAGES["vllm"])
    lines = []
    for number, rank in enumerate(ranks):
        for name, labels, value in series_of(settings, rank):
            said = ",".join(f'{label}="{text}"' for label, text in {rank_label: number, **labels}.items())
            lines.append(f"{prefix}{name}{{{said}}} {value}\n")
    return "".join(lines)


def loads(ranks: list[Rank]) -> dict[str, Any]:
    """SGLang's /v1/loads."""
    return {
        "loads": [
            {
                "dp_rank": number,
                "num_running_reqs": len(rank.running) + rank.timed,
                "num_waiting_reqs": len(rank.waiting),
                "token_usage": rank.used / rank.capacity,
                "max_total_num_tokens": rank.capacity,
            }
            for number, rank in enumerate(ranks)
        ]
    }


def information(settings: Settings, path: str) -> Any:
    """The JSON at `path`, or None if the engine has no such page."""
    if path == "/v1/models":
        return {"object": "list", "data": [{"id": settings.model, "object": "model", "owned_by": VERSION}]}
    if path == "/query":  # Mooncake's bootstrap server.
        return {
            str(rank): {"engine_id": f"{settings.port}-{rank}", "worker_addr": {}} for rank in range(settings.ranks)
        }
    if settings.engine != "sglang":
        return {"version": VERSION} if path == "/version" else None
    if path in ("/get_server_info", "/server_info", "/get_model_info", "/model_info"):
        # No model or tokenizer path: sglang-router would try to download it.
        return {
            "version": VERSION,
            "served_model_name": settings.model,
            "is_generation": True,
            "dp_size": settings.ranks,
            "tp_size": settings.gpus,
            "disaggregation_mode": settings.flags.get("disaggregation-mode", "null"),
        }
    return None
