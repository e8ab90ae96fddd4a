"""Put the evidence for a verdict into words."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from slurm_bench import markup
from slurm_bench.contract.evidence import Evidence, Judgement, WorkerEvidence
from slurm_bench.contract.results import show
from slurm_bench.metrics import bottleneck
from slurm_bench.metrics.bottleneck import rank_count, total

TITLES = {
    "prefill": "Prefill-bound",
    "decode": "Decode-bound",
    "kv_cache": "KV-cache-bound",
    "batch_limit": "At the batch limit",
    "kv_transfer": "KV-transfer-bound",
    "router": "Router-bound",
    "client": "Client-bound",
    "slow_worker": "Slow worker",
    "none": "No bottleneck",
    "unknown": "Unknown",
}
_NEARLY_FULL = 0.85
_UNEVEN = 2
"""A rank is said to have more than its share from this multiple of the mean of its role's other ranks."""


def amount(requests: float) -> str:
    """Format a mean number of requests, with a decimal only if it is small."""
    return f"{requests:,.0f}" if requests >= 10 else f"{round(requests, 1):g}"


def _requests(number: float, verb: str, singular: str) -> str:
    return f"1 request {singular}" if amount(number) == "1" else f"{amount(number)} requests {verb}"


def _place(workers: Sequence[WorkerEvidence]) -> str:
    if len(workers) == 1:
        return workers[0].name
    return f"the {len(workers)} {'' if workers[0].role == 'worker' else workers[0].role + ' '}workers"


def _batch(workers: Sequence[WorkerEvidence]) -> str:
    """Return the mean batch of one rank, with its limit if that is known."""
    limits = {rank.batch_limit for worker in workers for rank in worker.ranks.values()}
    limit = limits.pop() if len(limits) == 1 else None
    each = " on each DP rank" if rank_count(workers) > len(workers) else " on each worker" * (len(workers) > 1)
    return amount(total(workers, "running") / rank_count(workers)) + (f" of {limit:,}" if limit else "") + each


def _kv_use(workers: Sequence[WorkerEvidence]) -> str:
    return f"{total(workers, 'kv_use') / rank_count(workers):.0%}"


def _prefill(evidence: Evidence) -> str:
    if prefills := evidence.of_role("prefill"):
        present = _requests(bottleneck.at_prefill(evidence), "wait or run", "waits or runs")
        return f"{present} at {_place(prefills)}, and decode's batch is {_batch(evidence.of_role('decode'))}."
    workers, share = evidence.workers, bottleneck.prefill_share(evidence)
    waiting = _requests(total(workers, "waiting"), "wait", "waits")
    return f"prefill takes about {share:.0%} of the busy time of {_place(workers)}, and {waiting} in the queue."


def _decode(evidence: Evidence) -> str:
    workers, decode_s = evidence.of_role("worker", "decode"), evidence.decode_s or 0
    if evidence.of_role("decode"):
        time = f"a request spends {decode_s / (decode_s + (evidence.ttft_s or 0)):.0%} of its time decoding"
    else:
        time = (
            f"decoding takes about {1 - bottleneck.prefill_share(evidence):.0%} of the busy time of {_place(workers)}"
        )
    return f"{time}. The batch is {_batch(workers)}, and the KV cache is {_kv_use(workers)} full."


def _held(workers: Sequence[WorkerEvidence], by: str) -> list[WorkerEvidence]:
    return [worker for worker in workers if worker.total(by)] or list(workers)


def _kv_cache(evidence: Evidence) -> str:
    workers = _held(evidence.of_role("worker", "decode"), "held_by_kv")
    peak = max(rank.kv_use_max for worker in workers for rank in worker.ranks.values())
    return (
        f"{_requests(total(workers, 'held_by_kv'), 'wait', 'waits')} for room at {_place(workers)}. The KV cache is "
        f"{_kv_use(workers)} full and peaks at {peak:.0%}, and the batch is {_batch(workers)}."
    )


def _batch_limit(evidence: Evidence, role: str) -> str:
    workers = _held(evidence.of_role(role), "held_by_batch")
    waiting = _requests(total(workers, "held_by_batch") or total(workers, "waiting"), "wait", "waits")
    state = f"the batch is {_batch(workers)} and the KV cache is {_kv_use(workers)} full"
    return f"{waiting} at {_place(workers)}, while {state}."


def _kv_transfer(evidence: Evidence) -> str:
    moving = _requests(bottleneck.in_transfer(evidence), "wait for their", "waits for its")
    return (
        f"{moving} KV cache to arrive, while {amount(bottleneck.at_prefill(evidence))} are at prefill and decode's "
        f"batch is {_batch(evidence.of_role('decode'))}."
    )


def _outside(evidence: Evidence) -> str:
    outside = amount(bottleneck.outside_engines(evidence))
    return f"{outside} of the {amount(evidence.in_flight)} requests in flight are in no engine's batch or queue"


def _router(evidence: Evidence) -> str:
    if evidence.router_lacks_cpus:
        return f"the front ends had to wait for a CPU, and {_outside(evidence)}."
    return (
        f"the busiest thread of {evidence.router} used {evidence.router_cpu:.0%} of a core, and {_outside(evidence)}."
    )


def _slow_worker(pace: bottleneck.Pace) -> str:
    if pace.worker.role == "prefill":
        speeds = (
            f"computes {1 / pace.seconds:,.0f} prompt tokens/s while busy, and its twins {1 / pace.twins_seconds:,.0f}"
        )
        return f"{pace.worker.name} {speeds}."
    times = f"takes {show(1000 * pace.seconds)} ms for a token and its twins {show(1000 * pace.twins_seconds)} ms"
    return f"{pace.worker.name} {times}, although it does no more work than they do."


def _none(evidence: Evidence) -> str:
    workers, text = evidence.of_role("worker", "decode"), "the servers have room for more requests."
    if evidence.keeps_up:
        text = f"the servers keep up with {show(evidence.requests_per_s)} requests/s."
    if not rank_count(workers):
        return text
    return f"{text} The batch is {_batch(workers)}, and the KV cache is {_kv_use(workers)} full."


def _unknown(judgement: Judgement) -> str:
    evidence, reason = judgement.evidence, judgement.verdict.reason
    if reason == "few_samples":
        samples = markup.count(evidence.samples, "sample")
        return f"the point ended after {samples} of the workers, and a verdict needs {bottleneck.FEWEST_SAMPLES}."
    if reason == "few_requests":
        return f"fewer than {bottleneck.FEWEST_AT_A_RATE} requests do not show whether the servers keep up."
    if reason == "outside_engines":
        return f"{_outside(evidence)}, but neither a router nor the client was seen to be short of CPU time."
    if reason == "unexplained_queue":
        return (
            f"{_requests(total(evidence.workers, 'waiting'), 'wait', 'waits')} at {_place(evidence.workers)}, but the "
            f"batch is {_batch(evidence.workers)}, the KV cache is {_kv_use(evidence.workers)} full, and there is "
            "little prefill."
        )
    if reason == "no_ttft":
        return "the responses were not streamed, or had no token counts, so prefill cannot be told from decode."
    return "not every worker reported its batch and its queue while the point ran."


def role_at_fault(judgement: Judgement) -> str:
    """Return the role of the worker that the verdict names, or else the role that decodes."""
    workers = judgement.evidence.workers
    named = [worker.role for worker in workers if worker.name == judgement.verdict.worker]
    return next(iter(named), "decode" if judgement.evidence.of_role("decode") else "worker")


def reason(judgement: Judgement) -> str:
    """Return the evidence for the verdict, as text that follows its title and a colon."""
    evidence = judgement.evidence
    match judgement.verdict.bottleneck:
        case "batch_limit":
            return _batch_limit(evidence, role_at_fault(judgement))
        case "client":
            return f"a process of the client used {evidence.client_cpu:.0%} of a core, and {_outside(evidence)}."
        case "slow_worker":
            paces = bottleneck.paces(evidence)
            return _slow_worker(next(pace for pace in paces if pace.worker.name == judgement.verdict.worker))
        case "unknown":
            return _unknown(judgement)
    by_kind = {"prefill": _prefill, "decode": _decode, "kv_cache": _kv_cache, "kv_transfer": _kv_transfer}
    return (by_kind | {"router": _router, "none": _none})[judgement.verdict.bottleneck](evidence)


def _uneven(workers: Sequence[WorkerEvidence]) -> Iterator[str]:
    held = {
        f"DP rank {name} of {worker.name}" if len(worker.ranks) > 1 else worker.name: rank.running + rank.queued
        for worker in workers
        for name, rank in worker.ranks.items()
    }
    if len(held) > 1:
        fullest = max(held, key=held.__getitem__)
        others = (sum(held.values()) - held[fullest]) / (len(held) - 1)
        if held[fullest] >= _UNEVEN * others + 4:
            yield (
                f"The load is uneven: {fullest} holds {amount(held[fullest])} requests, and the others "
                f"{amount(others)} each. Another deployment.router.policy may spread it better."
            )


def side_notes(judgement: Judgement) -> Iterator[str]:
    """Yield what the evidence shows besides the bottleneck."""
    evidence, verdict = judgement.evidence, judgement.verdict
    if evidence.samples < bottleneck.FEWEST_SAMPLES or not all(worker.ranks for worker in evidence.workers):
        return
    slow = bottleneck.slow_workers(evidence)
    for pace in slow:
        if (verdict.bottleneck, verdict.worker) != ("slow_worker", pace.worker.name):
            yield f"One worker is slow: {_slow_worker(pace)}"
    for role in sorted({worker.role for worker in evidence.workers} - {pace.worker.role for pace in slow}):
        yield from _uneven(evidence.of_role(role))
    decoders = evidence.of_role("worker", "decode")
    peak = max((rank.kv_use_max for worker in decoders for rank in worker.ranks.values()), default=0)
    if verdict.bottleneck in ("prefill", "kv_transfer", "router", "client") and peak >= _NEARLY_FULL:
        yield f"The KV cache peaks at {peak:.0%}, but a larger one would gain little while this bottleneck lasts."
