"""Split a load's mean TTFT into the stages that the engines time."""

from __future__ import annotations

from slurm_bench.contract.evidence import Evidence
from slurm_bench.metrics.bottleneck import in_transfer, mean_time

PARTS = {
    "queue": "in the queue",
    "prefill": "in prefill",
    "transfer": "in KV transfer",
    "decode_queue": "waiting for room on decode",
    "other": "elsewhere",
}
"""The words for each part of TTFT. `other` is the router, the network, tokenizing and decode's first step."""
_MOST_EXCESS = 1.25
"""The engines' times may add up to this multiple of TTFT. More shows that they are of other requests."""


def ttft_parts_ms(evidence: Evidence) -> dict[str, float]:
    """Return the milliseconds of each part of the mean TTFT, or nothing if the engines do not tell them."""
    if evidence.is_open and not evidence.keeps_up:  # The queue grew, so the engines' mean is not the client's.
        return {}
    first, decodes = evidence.of_role("worker", "prefill"), evidence.of_role("decode")
    queue_s, prefill_s = mean_time(first, "queue_s"), mean_time(first, "prefill_s")
    if queue_s is None or prefill_s is None or not evidence.ttft_s or not evidence.requests_per_s:
        return {}
    parts = {"queue": queue_s, "prefill": prefill_s}
    if decodes:
        # What the engines do not time follows from the length of its queue, by Little's law.
        held = sum(worker.total("held_by_batch") + worker.total("held_by_kv") for worker in decodes)
        sending_s = mean_time(first, "transfer_s")
        parts["transfer"] = in_transfer(evidence) / evidence.requests_per_s if sending_s is None else sending_s
        # A preempted request is in that queue too, after its first token.
        parts["decode_queue"] = min(held / evidence.requests_per_s, max(0, evidence.ttft_s - sum(parts.values())))
    known_s = sum(parts.values())
    if known_s > _MOST_EXCESS * evidence.ttft_s:
        return {}
    # The engines also time a steady load's unmeasured requests, so their sum can be slightly above the client's TTFT.
    scale = 1000 * min(1, evidence.ttft_s / known_s) if known_s else 0
    return {name: scale * seconds for name, seconds in parts.items()} | {
        "other": 1000 * max(0.0, evidence.ttft_s - known_s)
    }
