"""Reduce one load's telemetry and records to the evidence from which `metrics/bottleneck.py` judges it."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from slurm_bench.contract.diagnostics import MetricNames
from slurm_bench.contract.evidence import QUEUES, Evidence, RankEvidence, WorkerEvidence
from slurm_bench.contract.plan import LoadPlan
from slurm_bench.contract.processes import Process
from slurm_bench.contract.results import Metrics
from slurm_bench.metrics import compute
from slurm_bench.metrics.bottleneck import front_is_saturated
from slurm_bench.metrics.distribution import Distribution
from slurm_bench.metrics.tally import Tally
from slurm_bench.node.supervisor.measuring import front_ends
from slurm_bench.node.supervisor.measuring.engine_metrics import Sample
from slurm_bench.node.supervisor.measuring.readings import Readings

_WORKER_ROLES = ("worker", "prefill", "decode")
Gauges = Mapping[str, float]
"""One sample of one DP rank."""
_FULL_BATCH_SHARE, _FULL_CACHE_SHARE = 0.1, 0.3
"""A limit holds a rank's queue if it is reached in this share of the samples that have a queue.

Engines update their gauges after finished requests have left and before others are admitted, so many samples miss it.
"""
_FEWEST_WITHOUT_FILLER = 8
"""The end of a steady load has shortened requests. It is left out if this many samples of each worker remain."""
_FULL_BATCH, _FULL_CACHE = 0.9, 0.93
_PLATEAU_SHARE = 0.5
"""An engine that does not tell its batch limit has one if this share of the samples with a queue has the same batch."""
_UNINTERRUPTED_QUANTILE = 0.2
"""The quantile of ITL that is taken for a decode step that no prefill interrupts."""
_BEHIND = 0.1
"""An open loop is behind if its latency grows by this many seconds in each second, even if chance may explain that."""


class _Requests(NamedTuple):
    """What the client knows of the requests on the ranks that decode."""

    growth: float
    """A request's final KV cache, as a multiple of its mean size while it runs."""
    batch: float
    """The requests between their first and their last token, on each rank."""


def batch_limits(workers: Mapping[str, Process], engines: Sequence[MetricNames]) -> dict[str, int]:
    """Return the batch limit of one DP rank of each worker whose command line gives that."""
    flags = {f"--{names.flags.batch_limit}" for names in engines if names.flags.batch_limit_is_per_rank}
    return {
        name: int(value)
        for name, process in workers.items()
        for flag, value in zip(process.argv, process.argv[1:])
        if flag in flags and value.isdecimal()
    }


def _waits_for_room(gauges: Gauges) -> float:
    """Return the requests that the rank could start if it had room."""
    return gauges["queued"] - gauges.get("queued_bootstrap", 0) - gauges.get("queued_sending", 0)


def _cache_is_full(gauges: Gauges, growth: float) -> bool:
    """Return whether the KV cache lacks room for one more request, with what the running ones will still need."""
    holders = gauges["running"] + gauges.get("queued_receiving", 0) + gauges.get("queued_sending", 0)
    return gauges.get("kv_use", 0) * (growth + 1 / max(holders, 1)) >= _FULL_CACHE


def _plateau(samples: Sequence[Gauges], with_queue: Sequence[Gauges]) -> int | None:
    """Return the batch size that the rank kept reaching and never passed while requests waited, if there is one."""
    most = max(gauges["running"] for gauges in samples)
    at_most = [gauges for gauges in with_queue if gauges["running"] >= _FULL_BATCH * most]
    return int(most) if most and len(at_most) >= max(3, _PLATEAU_SHARE * len(with_queue)) else None


def _rank(samples: Sequence[Gauges], role: str, limit: int | None, seen: _Requests, preempted: bool) -> RankEvidence:
    def mean(name: str) -> float:
        return statistics.fmean(gauges.get(name, 0) for gauges in samples)

    bootstrap, sending, prealloc, receiving = map(mean, QUEUES)
    waiting = max(0.0, mean("queued") - bootstrap - sending - prealloc - receiving)
    reserves_early = "queued_prealloc" in samples[0]
    with_queue = [gauges for gauges in samples if _waits_for_room(gauges) > 0]
    kv_use_max = max(gauges.get("kv_use", 0) for gauges in samples)
    full_caches = sum(_cache_is_full(gauges, seen.growth) for gauges in with_queue)
    cache_is_full = full_caches >= max(1, _FULL_CACHE_SHARE * len(with_queue))
    cache_is_full = cache_is_full or (preempted and kv_use_max >= _FULL_CACHE)
    limit = int(samples[-1].get("batch_limit", 0)) or limit
    if not limit and not cache_is_full and role != "prefill" and waiting + prealloc >= 1:
        limit = _plateau(samples, with_queue)

    def batch_is_full(gauges: Gauges) -> bool:
        # A request whose KV cache has been reserved holds a slot too.
        reserved = gauges.get("queued_receiving", 0) if gauges.get("queued_prealloc") else 0
        if not limit or cache_is_full:
            return bool(limit and gauges["running"] >= limit)
        return gauges["running"] + reserved >= max(1, min(_FULL_BATCH * limit, limit - 1))

    rank = RankEvidence(mean("running"), waiting, mean("kv_use"), kv_use_max, limit)
    is_at_limit = sum(map(batch_is_full, with_queue)) >= max(1, _FULL_BATCH_SHARE * len(with_queue))
    if is_at_limit or (limit and with_queue and not cache_is_full and seen.batch >= _FULL_BATCH * limit):
        # Without early reservation, a request whose KV cache has arrived counts as receiving until it gets a slot.
        arrived = 0 if reserves_early else receiving
        rank = replace(rank, held_by_batch=waiting + prealloc + arrived)
    elif cache_is_full:
        rank = replace(rank, held_by_kv=waiting + prealloc)
    return replace(rank, bootstrap=bootstrap, sending=sending, prealloc=prealloc, receiving=receiving)


def _mean_time(stage: str, spans: Sequence[tuple[Sample, Sample]]) -> float | None:
    """Return a request's mean seconds in a stage, over the first of these spans in which the engine counted any."""
    for first, last in spans:
        if (count := last.get(f"{stage}_count", 0) - first.get(f"{stage}_count", 0)) > 0:
            return float((last.get(f"{stage}_s", 0) - first.get(f"{stage}_s", 0)) / count)
    return None


def _with_times(worker: WorkerEvidence, spans: Sequence[tuple[Sample, Sample]]) -> WorkerEvidence:
    queue_s, prefill_s, first_token_s = (_mean_time(stage, spans) for stage in ("queue", "prefill", "first_token"))
    if queue_s is not None and prefill_s is not None and first_token_s is not None:
        # A request that arrives during a step reaches the scheduler's queue only when that step has ended.
        queue_s += min(max(first_token_s - queue_s - prefill_s, 0), prefill_s)
    return replace(
        worker,
        queue_s=queue_s,
        prefill_s=prefill_s,
        bootstrap_s=_mean_time("bootstrap", spans),
        transfer_s=_mean_time("sending", spans),
    )


def _rate(samples: Sequence[Sample], *names: str) -> float | None:
    """Return how fast the first of these counters that the worker has grew."""
    first, last = samples[0], samples[-1]
    name = next((name for name in names if name in last), None)
    seconds = last["time"] - first["time"]
    return (last[name] - first.get(name, 0)) / seconds if name and seconds > 0 else None


def _worker(
    name: str, samples: list[Sample], readings: Readings, tally: Tally, limit: int | None, seen: _Requests
) -> WorkerEvidence:
    role = readings.roles[name]
    preemptions = samples[-1].get("preemptions", 0) - samples[0].get("preemptions", 0)
    by_rank: dict[str, list[Gauges]] = {}
    for sample in samples:
        for rank, gauges in sample["gauges_by_rank"].items():
            if "running" in gauges and "queued" in gauges:
                by_rank.setdefault(rank, []).append(gauges)
    seen = _Requests(1, 0) if role == "prefill" else seen
    worker = WorkerEvidence(
        name,
        role,
        {rank: _rank(gauges, role, limit, seen, preemptions > 0) for rank, gauges in by_rank.items()},
        requests=samples[-1].get("requests", 0) - samples[0].get("requests", 0),
        requests_per_s=_rate(samples, "requests"),
        input_tokens_per_s=_rate(samples, "computed_tokens", "input_tokens"),
        output_tokens_per_s=_rate(samples, "decoded_tokens", "output_tokens"),
        preemptions=preemptions,
    )
    # Some engines count a request's times when it ends, so the warm-up's queue shows until the first measured one has.
    settled = [sample for sample in samples if tally.is_steady and sample["time"] <= min(tally.ends)]
    whole = readings.first.get(name) or {}, readings.last.get(name) or samples[-1]
    return _with_times(worker, [(settled[-1], samples[-1]), whole] if settled else [whole])


def _stall_share(tally: Tally) -> float | None:
    if not (itl := tally.itl) or tally.was_not_streamed:
        return None
    gaps = Distribution(itl)
    return max(0.0, 1 - gaps.quantile(_UNINTERRUPTED_QUANTILE) / gaps.mean) if gaps.mean else None


def _keeps_up(tally: Tally, load: LoadPlan, requests_per_s: float) -> bool:
    if load.rate and not tally.has_starts:
        return requests_per_s * (1 + _BEHIND) >= load.rate
    trend = compute.queue_growth(tally)
    return load.is_open and not trend.is_overload and trend.slope < _BEHIND


def _window(readings: Readings, tally: Tally) -> Readings:
    """Return the readings without the end of a steady load, unless too few samples would remain."""
    last_send = max(tally.sends)
    early = [sample for sample in readings.during if sample["time"] <= last_send]
    counts = Counter(sample["source"] for sample in early)
    has_enough = early and all(counts[name] >= _FEWEST_WITHOUT_FILLER for name in readings.roles if counts[name])
    return replace(readings, during=early) if tally.is_steady and has_enough else readings


def _with_whole_batches(evidence: Evidence) -> Evidence:
    """Scale the batches up to the requests that the client saw decoding. A gauge misses those just admitted."""
    decoders = evidence.of_role("worker", "decode")
    sampled = sum(worker.total("running") for worker in decoders)
    if not sampled or evidence.is_open or front_is_saturated(evidence) or any(each.preemptions for each in decoders):
        return evidence
    factor = max(1, evidence.requests_per_s * (evidence.decode_s or 0) / sampled)

    def scaled(worker: WorkerEvidence) -> WorkerEvidence:
        ranks = {
            name: replace(rank, running=min(factor * rank.running, rank.batch_limit or math.inf))
            for name, rank in worker.ranks.items()
        }
        return worker if worker.role == "prefill" else replace(worker, ranks=ranks)

    return replace(evidence, workers=list(map(scaled, evidence.workers)))


def gather(tally: Tally, load: LoadPlan, readings: Readings, metrics: Metrics, limits: Mapping[str, int]) -> Evidence:
    """Return the evidence of a load that completed requests. `limits` is what `batch_limits` returned."""
    prompt, output = tally.input_tokens / tally.completed, tally.output_tokens / tally.completed
    readings = _window(readings, tally)
    samples: dict[str, list[Sample]] = {name: [] for name, role in readings.roles.items() if role in _WORKER_ROLES}
    for sample in readings.during:
        if sample["source"] in samples and "running" in sample and "queued" in sample:
            samples[sample["source"]].append(sample)
    fewest = min(map(len, samples.values()), default=0)
    reporting = samples if fewest else {}
    ttft_ms, e2e_ms = metrics["ttft_mean_ms"], metrics["e2e_mean_ms"]
    decode_s, rate = None if ttft_ms is None else (e2e_ms - ttft_ms) / 1000, metrics["requests_per_s"] or 0
    ranks = sum(len(own[0]["gauges_by_rank"]) for name, own in reporting.items() if readings.roles[name] != "prefill")
    seen = _Requests((prompt + output) / max(prompt + output / 2, 1), rate * (decode_s or 0) / max(ranks, 1))
    is_full = load.is_steady and not load.is_open
    evidence = Evidence(
        workers=[_worker(name, own, readings, tally, limits.get(name), seen) for name, own in reporting.items()],
        samples=fewest,
        requests=tally.completed,
        in_flight=load.concurrency if is_full else metrics["concurrency_mean"] or 0,
        requests_per_s=rate,
        input_tokens=prompt * (1 - (metrics.get("prefix_hit_rate") or 0)),
        output_tokens=output,
        ttft_s=None if ttft_ms is None else ttft_ms / 1000,
        decode_s=decode_s,
        stall_share=_stall_share(tally),
        is_open=load.is_open,
        keeps_up=_keeps_up(tally, load, rate),
        reserves_early=any("queued_prealloc" in sample for sample in readings.during),
        client_cpu=metrics["client_cpu_share"],
    )
    return _with_whole_batches(front_ends.with_cpu_evidence(evidence, readings))
