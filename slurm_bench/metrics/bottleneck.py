"""Judge what limits a load's throughput. `judge` is a pure function of the evidence.

A queue alone proves little: a full KV cache is no limit if prefill could not feed a larger one. So the evidence becomes
a model of stages, each remedy is applied to that model, and the verdict is the remedy that gains most for its GPUs.
"""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from slurm_bench.contract.evidence import Bottleneck, Evidence, Judgement, Verdict, WorkerEvidence
from slurm_bench.metrics.stages import Limit, Network, Stage, queue_utilization

FEWEST_SAMPLES = 3
FEWEST_AT_A_RATE = 8
"""Fewer requests than this do not show whether the servers keep up with a rate."""
WORTHWHILE = 1.1
"""A remedy that needs no GPUs is preferred to one that does if it multiplies throughput by at least this much."""
HAS_ROOM = 1.8
"""Only the load limits a point if twice the load would multiply throughput by at least this much."""
_NO_GAIN = 1.02
"""Estimates within this factor of each other count as equal."""
BUSY_CLIENT = 0.85
"""The share of a core from which a process of the client is saturated."""
_STEP_AS_SEQUENCES, _PROMPT_TOKENS_PER_SEQUENCE = 64, 5
"""Typical costs, for what one load cannot show: a step's fixed cost, and a prompt token's, in decoding sequences."""
_HELD_SHARE = 0.03
"""A limit's queue matters from this share of the requests in flight."""
_SLOWER, _SAME_WORK = 1.25, 1.1
"""A worker is slow if it takes `_SLOWER` times as long as its twins while it does at most `_SAME_WORK` their work."""
_SIGMAS = 4
"""The difference must also be this many times what chance gives with so few requests and samples."""
_SATURATED = 0.85
_SMALL_STEP_TOKENS = 2048
"""A step with fewer prompt tokens than this leaves most GPUs underused."""


def total(workers: Sequence[WorkerEvidence], *names: str) -> float:
    """Return the sum of these fields of `RankEvidence` over all ranks of the workers."""
    return sum(worker.total(name) for worker in workers for name in names)


def rank_count(workers: Sequence[WorkerEvidence]) -> int:
    return sum(len(worker.ranks) for worker in workers)


def mean_time(workers: Sequence[WorkerEvidence], name: str) -> float | None:
    """Return the mean of one of the workers' times over all their requests, or None if no engine tells it."""
    known = [worker for worker in workers if getattr(worker, name) is not None]
    weights = [worker.requests_per_s or 1e-9 for worker in known]
    weighted = sum(getattr(worker, name) * weight for worker, weight in zip(known, weights))
    return weighted / sum(weights) if known else None


def front_is_saturated(evidence: Evidence) -> bool:
    return evidence.router_is_saturated or (evidence.client_cpu or 0) >= BUSY_CLIENT


def _prefill_s(evidence: Evidence) -> float:
    """Return a request's time in prefill. If the engine does not tell it, that is the part of TTFT outside queues."""
    workers = evidence.of_role("worker", "prefill")
    if (told := mean_time(workers, "prefill_s")) is not None:
        return told
    if evidence.of_role("prefill") and (running := total(workers, "running")):
        return running / evidence.requests_per_s
    return max(0.0, (evidence.ttft_s or 0) - total(evidence.workers, "queued") / evidence.requests_per_s)


def _running(evidence: Evidence) -> float:
    """Return the requests in the batches of the workers that decode."""
    workers = evidence.of_role("worker", "decode")
    sampled = total(workers, "running")
    if front_is_saturated(evidence) or any(worker.preemptions for worker in workers):
        return sampled
    # A gauge misses the requests that a step has just admitted, and these are many if prefill takes long.
    prefill_s = 0 if evidence.of_role("decode") else _prefill_s(evidence)
    return max(sampled, evidence.requests_per_s * (prefill_s + (evidence.decode_s or 0)))


def prompt_tokens_per_step(evidence: Evidence) -> float:
    """Return the prompt tokens that a rank of an aggregated worker computes for each token of a running request."""
    step_s = (evidence.decode_s or 0) / max(evidence.output_tokens - 1, 1)
    return evidence.requests_per_s / rank_count(evidence.workers) * evidence.input_tokens * step_s


def prefill_share(evidence: Evidence) -> float:
    """Return the share of aggregated workers' busy time that goes on prefill."""
    prefill_s, decode_s = _prefill_s(evidence), evidence.decode_s or 0
    ranks, steps = rank_count(evidence.workers), max(evidence.output_tokens - 1, 1)
    arrivals_per_s, batch = evidence.requests_per_s / ranks, _running(evidence) / ranks
    prompt_cost = prompt_tokens_per_step(evidence) / _PROMPT_TOKENS_PER_SEQUENCE
    typical = prompt_cost / (prompt_cost + batch + _STEP_AS_SEQUENCES)
    stall_share = typical if evidence.stall_share is None else evidence.stall_share
    # A request's first token takes one step, even without a prompt to compute.
    own_s = max(0.0, prefill_s - decode_s * (1 - stall_share) / steps)
    share = (own_s + decode_s * stall_share) / max(prefill_s + decode_s, 1e-9)
    in_prefill = arrivals_per_s * prefill_s
    if in_prefill >= 1 and arrivals_per_s * decode_s / steps >= 0.5:
        return max(share, typical)  # Nearly every step has a prompt, so ITL does not show a step without one.
    return min(share, in_prefill / min(1, batch)) if batch else share


def _batch_utilization(batch: float) -> float:
    """Return the share of a decode step that typically grows with the batch."""
    return batch / (batch + _STEP_AS_SEQUENCES)


def _is_held(evidence: Evidence, name: str) -> bool:
    workers = evidence.of_role("worker", "decode")
    return total(workers, name) >= max(0.25, _HELD_SHARE * evidence.in_flight)


def _unheld(workers: Sequence[WorkerEvidence], *queues: str) -> float:
    return max(0.0, total(workers, *queues) - total(workers, "held_by_batch", "held_by_kv"))


def _queue(requests: float, servers: int) -> Stage:
    return Stage(requests, queue_utilization(requests / servers))


def _aggregated_stages(evidence: Evidence) -> dict[str, Stage]:
    running, share = _running(evidence), prefill_share(evidence)
    batch = running / rank_count(evidence.workers)
    utilization = share * min(1, batch) + (1 - share) * _batch_utilization(batch)
    return {"decode": Stage(running, min(utilization, 0.99)), "queue": Stage(_unheld(evidence.workers, "waiting"))}


def in_transfer(evidence: Evidence) -> float:
    """Return the requests whose KV cache is on its way from prefill to decode."""
    if evidence.reserves_early:
        return total(evidence.of_role("prefill"), "sending")
    return _unheld(evidence.of_role("decode"), "waiting", "receiving")


def at_prefill(evidence: Evidence) -> float:
    """Return the requests that the prefill workers compute, or that wait for that."""
    prefills, rate = evidence.of_role("prefill"), evidence.requests_per_s
    return rate * _prefill_s(evidence) + max(total(prefills, "waiting"), rate * (mean_time(prefills, "queue_s") or 0))


def _prefill_stage(evidence: Evidence, computing: float, waiting: float) -> Stage:
    ranks = rank_count(evidence.of_role("prefill"))
    stage = _queue(computing + waiting, ranks)
    if waiting > 1.5 * computing:
        return stage
    # Requests wait for at most one step, so the steps can still grow, and a short one is mostly its fixed cost.
    step = max(computing / ranks, 1) * evidence.input_tokens / _PROMPT_TOKENS_PER_SEQUENCE
    return replace(stage, utilization=min(stage.utilization, _batch_utilization(step)))


def _disaggregated_stages(evidence: Evidence) -> dict[str, Stage]:
    prefills, decodes, rate = evidence.of_role("prefill"), evidence.of_role("decode"), evidence.requests_per_s
    computing, running, moving = rate * _prefill_s(evidence), _running(evidence), in_transfer(evidence)
    waiting = at_prefill(evidence) - computing
    # An engine notices that a transfer has ended only between two steps, so up to one step is no time on the link.
    step_s = (evidence.decode_s or 0) / max(evidence.output_tokens - 1, 1)
    polling = min(moving, computing if evidence.reserves_early else rate * step_s)
    moving -= polling
    if total(prefills, "held_by_kv") and moving > computing:  # Unsent KV caches fill the prefill workers.
        moving, waiting = moving + waiting, 0
    links = rank_count(prefills if evidence.reserves_early else decodes)
    return {
        "prefill": _prefill_stage(evidence, computing, waiting),
        "queue": Stage(polling),
        "kv_transfer": _queue(moving, links),
        "decode": Stage(running, _batch_utilization(running / rank_count(decodes))),
    }


def _limits(evidence: Evidence, stages: dict[str, Stage]) -> Iterator[tuple[str, Limit]]:
    """Yield the batch limit and the KV cache of the workers that decode, in requests."""
    ranks = [rank for worker in evidence.of_role("worker", "decode") for rank in worker.ranks.values()]
    holders: tuple[str, ...] = ("decode",)
    if evidence.of_role("decode"):
        holders = (*holders, "kv_transfer", "queue", *(["prefill"] if evidence.reserves_early else []))
    holding, running = sum(stages[name].requests for name in holders), stages["decode"].requests
    slots = sum(rank.batch_limit or 0 for rank in ranks)
    if _is_held(evidence, "held_by_batch"):
        is_reserved = evidence.reserves_early and running < 0.8 * slots
        yield "batch_limit", Limit(holders, holding) if is_reserved else Limit(("decode",), running)
    elif all(rank.batch_limit for rank in ranks):
        yield "batch_limit", Limit(("decode",), max(slots, running))
    if _is_held(evidence, "held_by_kv"):
        yield "kv_cache", Limit(holders, holding)
    elif use := statistics.fmean(rank.kv_use for rank in ranks):
        yield "kv_cache", Limit(holders, holding / min(use / 0.95, 1))


def _network(evidence: Evidence) -> Network:
    stages = _disaggregated_stages(evidence) if evidence.of_role("decode") else _aggregated_stages(evidence)
    decoders = evidence.of_role("worker", "decode")
    inside = sum(stage.requests for stage in stages.values()) + total(decoders, "held_by_batch", "held_by_kv")
    if evidence.reserves_early:
        inside += _unheld(decoders, "waiting", "prealloc")
    cpu = max(evidence.router_cpu or 0, evidence.client_cpu or 0)
    if front_is_saturated(evidence):
        cpu = max(cpu, BUSY_CLIENT)
    elif evidence.is_open:  # The backlog grew throughout, so the client's mean and the samples' cannot be compared.
        evidence = replace(evidence, in_flight=inside)
    stages["outside"] = Stage(max(0.0, evidence.in_flight - inside), min(cpu, 0.99))
    return Network(max(inside, evidence.in_flight), stages, dict(_limits(evidence, stages)))


def outside_engines(evidence: Evidence) -> float:
    """Return the requests in flight that no engine accounts for."""
    return _network(evidence).stages["outside"].requests


class Pace(NamedTuple):
    """A worker's seconds for one unit of work, beside the median of its twins: the other workers of its role."""

    worker: WorkerEvidence
    seconds: float
    twins_seconds: float
    is_slow: bool


def _seconds_per_unit(worker: WorkerEvidence) -> float | None:
    """Return the time between two tokens of a request, or on prefill, a rank's busy time for one prompt token."""
    if worker.role != "prefill":
        return worker.total("running") / worker.output_tokens_per_s if worker.output_tokens_per_s else None
    if not (worker.requests_per_s and worker.input_tokens_per_s and worker.prefill_s):
        return None
    present = worker.requests_per_s * (worker.prefill_s + (worker.queue_s or 0))
    return len(worker.ranks) * queue_utilization(present / len(worker.ranks)) / worker.input_tokens_per_s


def _work_explains_pace(worker: WorkerEvidence, twins: Sequence[WorkerEvidence]) -> bool:
    """Return whether a healthy worker could take longer than its twins, given the work that each does."""

    def ratio(name: str) -> float:
        usual = statistics.median(getattr(twin, name) or 0 for twin in twins)
        return float((getattr(worker, name) or 0) / usual) if usual else 1

    work = ratio("output_tokens_per_s" if worker.role == "decode" else "input_tokens_per_s")
    if work > _SAME_WORK or (worker.role == "worker" and ratio("requests_per_s") > _SAME_WORK):
        return True
    if worker.role == "prefill" or work * _SAME_WORK < 1:
        return False
    # Among workers that are all saturated, chance decides which has the larger batch.
    ranks = rank_count(twins)
    prefilling = sum((twin.requests_per_s or 0) * (twin.prefill_s or 0) for twin in twins if twin.role == "worker")
    return max(prefilling / ranks, _batch_utilization(total(twins, "running") / ranks)) > _SATURATED


def paces(evidence: Evidence) -> Iterator[Pace]:
    """Yield the pace of each worker that can be compared with twins."""
    for worker in evidence.workers:
        twins = [twin for twin in evidence.of_role(worker.role) if twin is not worker and _seconds_per_unit(twin)]
        if not twins or not worker.requests or not (seconds := _seconds_per_unit(worker)):
            continue
        usual = statistics.median(_seconds_per_unit(twin) or 0 for twin in twins)
        seen = max(worker.total("running"), 1) * evidence.samples
        noise = _SIGMAS * math.sqrt(1 / worker.requests + 1 / seen)
        is_slower = seconds >= max(_SLOWER, 1 + noise) * usual
        yield Pace(worker, seconds, usual, is_slower and not _work_explains_pace(worker, twins))


def slow_workers(evidence: Evidence) -> list[Pace]:
    """Return the workers that take clearly longer than their twins without doing more work, the slowest first."""
    return sorted(
        (pace for pace in paces(evidence) if pace.is_slow), key=lambda pace: pace.twins_seconds / pace.seconds
    )


def _with_worker_replaced(evidence: Evidence, network: Network, slow: WorkerEvidence) -> Network:
    """Return the network in which the slow worker is like the twin that holds the most requests."""
    peers = evidence.of_role(slow.role)
    twin = max((peer for peer in peers if peer is not slow), key=lambda peer: peer.total("running"))
    served = sum(peer.requests_per_s or 0 for peer in peers)
    at = len(peers) * twin.requests_per_s / served if twin.requests_per_s else 1
    name = "prefill" if slow.role == "prefill" else "decode"
    if slow.role == "prefill":
        present = (twin.requests_per_s or 0) * ((twin.prefill_s or 0) + (twin.queue_s or 0))
        stage = _queue(present * len(peers), rank_count(peers))
    else:
        running = twin.total("running") * len(peers)
        batch_share = _batch_utilization(running / rank_count(peers))
        in_prefill = at * evidence.requests_per_s * (twin.prefill_s or 0) / rank_count(peers)
        share = min(prefill_share(evidence), in_prefill) if slow.role == "worker" else 0
        stage = Stage(running, min(share + (1 - share) * batch_share, 0.99))
    healed = network.with_stage(name, replace(stage, at=at))
    return healed.with_stage("queue", Stage(0)) if slow.role == "worker" else healed


def _fullest(workers: Sequence[WorkerEvidence], *names: str) -> str:
    return max(workers, key=lambda worker: total([worker], *names)).name


def _remedies_without_gpus(evidence: Evidence, network: Network) -> Iterator[tuple[Verdict, Network]]:
    stages, decoders = network.stages, evidence.of_role("worker", "decode")
    if _is_held(evidence, "held_by_batch"):
        unlimited = replace(network, limits={k: limit for k, limit in network.limits.items() if k != "batch_limit"})
        yield Verdict("batch_limit", _fullest(decoders, "held_by_batch")), unlimited
    if _is_held(evidence, "held_by_kv"):
        yield Verdict("kv_cache", _fullest(decoders, "held_by_kv")), network.with_limits_raised(2, "kv_cache")
    if "kv_transfer" in stages:
        role, queue = ("prefill", "sending") if evidence.reserves_early else ("decode", "queued")
        verdict = Verdict("kv_transfer", _fullest(evidence.of_role(role), queue))
        yield verdict, network.with_stage("kv_transfer", stages["kv_transfer"].faster(2))
    if front_is_saturated(evidence):
        is_client = (evidence.client_cpu or 0) >= max(BUSY_CLIENT, evidence.router_cpu or 0)
        is_client = is_client or not evidence.router_is_saturated
        yield Verdict("client" if is_client else "router"), network.with_stage("outside", stages["outside"].faster(2))
    for pace in slow_workers(evidence)[:1]:
        yield Verdict("slow_worker", pace.worker.name), _with_worker_replaced(evidence, network, pace.worker)


def _with_another_worker(evidence: Evidence, network: Network, role: str) -> Network:
    factor = 1 + 1 / len(evidence.of_role(role))
    network = network.with_stage(role, network.stages[role].widened(factor))
    return network.with_limits_raised(factor, "batch_limit", "kv_cache") if role == "decode" else network


def _prefill_verdict(evidence: Evidence) -> Verdict:
    """Return the verdict for saturated prefill workers. A tiny batch limit there wastes most of each step."""
    workers = evidence.of_role("prefill")
    limits = [rank.batch_limit or 0 for worker in workers for rank in worker.ranks.values()]
    computing = evidence.requests_per_s * _prefill_s(evidence)
    is_capped = all(limits) and computing >= 0.8 * sum(limits) and total(workers, "waiting") >= len(limits)
    wastes_steps = is_capped and max(limits) * evidence.input_tokens < _SMALL_STEP_TOKENS / 4
    return Verdict("batch_limit" if wastes_steps else "prefill", _fullest(workers, "waiting", "running"))


def _aggregated_verdict(evidence: Evidence, network: Network) -> Verdict:
    workers, share = evidence.workers, prefill_share(evidence)
    has_queue = network.stages["queue"].requests >= max(rank_count(workers), 0.25 * network.stages["decode"].requests)
    if has_queue and share < 0.25:
        return Verdict("unknown", _fullest(workers, "waiting"), "unexplained_queue")
    if has_queue and share < 0.8 and prompt_tokens_per_step(evidence) < _SMALL_STEP_TOKENS < evidence.input_tokens:
        return Verdict("prefill", _fullest(workers, "waiting"), "token_budget")
    return Verdict("prefill" if share > 0.5 else "decode", _fullest(workers, "waiting", "running"))


def _remedies_with_gpus(evidence: Evidence, network: Network) -> Iterator[tuple[Verdict, Network]]:
    if decodes := evidence.of_role("decode"):
        yield _prefill_verdict(evidence), _with_another_worker(evidence, network, "prefill")
        yield Verdict("decode", _fullest(decodes, "running")), _with_another_worker(evidence, network, "decode")
    else:  # The longer of the two phases takes half its time.
        share = prefill_share(evidence)
        faster = network.stages["decode"].faster(1 / (1 - max(share, 1 - share) / 2))
        yield _aggregated_verdict(evidence, network), network.with_stage("decode", faster)


def _backlog(evidence: Evidence, network: Network, verdict: Verdict) -> float:
    """Return the requests that are held at the place that a verdict names."""
    queues = {"batch_limit": "held_by_batch", "kv_cache": "held_by_kv"}
    if verdict.bottleneck in queues:
        return total(evidence.workers, queues[verdict.bottleneck])
    name = "outside" if verdict.bottleneck in ("router", "client") else verdict.bottleneck
    return network.stages.get(name, network.stages["decode"]).requests


def judge(evidence: Evidence) -> Verdict:
    """Return what limits the throughput of the load, or `unknown` if the evidence does not show it."""
    if evidence.is_open and evidence.requests < FEWEST_AT_A_RATE:
        return Verdict("unknown", reason="few_requests")
    if evidence.keeps_up:
        return Verdict("none")
    has_all_roles = {worker.role for worker in evidence.workers} in ({"worker"}, {"prefill", "decode"})
    if not (has_all_roles and all(worker.ranks for worker in evidence.workers) and evidence.requests_per_s):
        return Verdict("unknown", reason="no_gauges")
    if not evidence.ttft_s or not evidence.output_tokens:
        return Verdict("unknown", reason="no_ttft")
    if evidence.samples < FEWEST_SAMPLES:
        return Verdict("unknown", reason="few_samples")
    network = _network(evidence)
    now = network.throughput
    gains = {verdict: changed.throughput / now for verdict, changed in _remedies_without_gpus(evidence, network)}
    with_gpus = {verdict: changed.throughput / now for verdict, changed in _remedies_with_gpus(evidence, network)}
    free, paid = max(gains, key=gains.__getitem__, default=None), max(with_gpus, key=with_gpus.__getitem__)
    cost = 1 + 1 / len(evidence.workers) if evidence.of_role("decode") else 2
    if free and gains[free] >= max(WORTHWHILE, with_gpus[paid] / cost):
        return free
    if network.stages["outside"].requests > network.in_flight / 2 and not front_is_saturated(evidence):
        return Verdict("unknown", reason="outside_engines")
    if replace(network, in_flight=2 * network.in_flight).throughput / now >= HAS_ROOM:
        return Verdict("none")
    if max([with_gpus[paid], *gains.values()]) < _NO_GAIN:  # Two stages are full, so neither remedy helps by itself.
        return max([*gains, *with_gpus], key=lambda verdict: _backlog(evidence, network, verdict))
    is_free_as_good = free and with_gpus[paid] < WORTHWHILE and gains[free] * _NO_GAIN >= with_gpus[paid]
    return free if free and is_free_as_good and gains[free] >= _NO_GAIN else paid


def majority(bottlenecks: Sequence[Bottleneck]) -> Bottleneck:
    """Return the bottleneck of more than half of a point's repeats or server starts, or else `unknown`."""
    bottleneck, votes = Counter(bottlenecks).most_common(1)[0]
    return bottleneck if 2 * votes > len(bottlenecks) else "unknown"


def representative(judgements: Sequence[Judgement]) -> Judgement | None:
    """Return the last of the repeats' judgements that has the majority's bottleneck, or None if they have none."""
    agreed = majority([judgement.verdict.bottleneck for judgement in judgements]) if judgements else None
    return next((judgement for judgement in reversed(judgements) if judgement.verdict.bottleneck == agreed), None)
