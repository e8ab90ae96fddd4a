"""The pages that routers and the supervisor read: metrics and server information."""

from __future__ import annotations

from typing import Any

from .batching import BLOCK, Rank
from .settings import Settings

VERSION = "simulated"


def metrics(settings: Settings, ranks: list[Rank]) -> str:
    lines = []
    for number, rank in enumerate(ranks):
        counts, running, use = rank.counts, len(rank.running) + rank.timed, rank.used / rank.capacity
        shared = {"prompt_tokens_total": counts["prompt"], "generation_tokens_total": counts["generated"]}
        if settings.engine == "sglang":
            prefix, label = "sglang", f'dp_rank="{number}"'
            series = {
                "num_running_reqs": running, "num_queue_reqs": len(rank.waiting), "token_usage": use,
                "max_total_num_tokens": rank.capacity, "num_retracted_requests_total": counts["preemptions"],
                "cached_tokens_total": counts["hits"], "num_requests_total": counts["requests"],
                "spec_accept_rate": counts["accepted"] / max(1, counts["drafted"]),
            }  # fmt: skip
        else:
            prefix, label = "vllm", f'engine="{number}"'
            series = {
                "num_requests_running": running, "num_requests_waiting": len(rank.waiting), "kv_cache_usage_perc": use,
                "num_preemptions_total": counts["preemptions"], "prefix_cache_hits_total": counts["hits"],
                "prefix_cache_queries_total": counts["prompt"], "request_success_total": counts["requests"],
                "spec_decode_num_draft_tokens_total": counts["drafted"],
                "spec_decode_num_accepted_tokens_total": counts["accepted"],
            }  # fmt: skip
            lines.append(
                f'vllm:cache_config_info{{{label},block_size="{BLOCK}",num_gpu_blocks="{rank.capacity // BLOCK}"}} 1'
            )
        lines += [f"{prefix}:{name}{{{label}}} {value}" for name, value in {**shared, **series}.items()]
    return "\n".join(lines) + "\n"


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
