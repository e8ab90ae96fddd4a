"""Drawn deployments with planted limits, and the truth about each: what every remedy really gains in the simulator."""

import math
import random
from dataclasses import replace
from typing import NamedTuple

from slurm_bench.metrics.compute import queue_growth
from slurm_bench.node.simulator.batching import KV_BYTES_PER_TOKEN
from tests.helpers.bottlenecks.virtual import Setup, Trial

LIMITS = ("batch_limit", "kv_cache", "kv_transfer", "router", "client", "slow_worker")
KINDS = ("prefill", "decode", *LIMITS, "none")
WORTHWHILE, HAS_ROOM, TIE = 1.1, 1.8, 1.02
MEASURED_S = 30


def _log_uniform(draw, low, high):
    return math.exp(draw.uniform(math.log(low), math.log(high)))


def _unlimited(draw, kind, seed):
    """A deployment in which only compute limits the load."""
    is_split = kind == "kv_transfer" or draw.random() < 0.5
    decodes = draw.choice([2, 3, 4] if kind == "slow_worker" else [1, 1, 2, 3])
    dp = draw.choice([1, 1, 2])
    isl = {"prefill": (2000, 12000), "decode": (64, 600), "none": (64, 1500)}.get(kind, (128, 3000))
    is_light = kind == "none" and draw.random() < 0.5
    return Setup(
        engine=draw.choice(["vllm", "sglang"]),
        prefills=draw.choice([1, 1, 2, 3]) if is_split else 0,
        decodes=decodes,
        gpus=draw.choice([2, 4, 8]),
        dp=dp,
        routes_by_load=draw.random() < 0.5,
        isl=round(_log_uniform(draw, *isl)),
        osl=round(_log_uniform(draw, *((12, 64) if kind == "prefill" else (40, 128)))),
        range_ratio=draw.choice([1, 0.8, 0.5]),
        concurrency=round(decodes * dp * _log_uniform(draw, *((1, 4) if is_light else (8, 64)))),
        tells_batch_limit=draw.random() < 0.7,
        prefill_speed=_log_uniform(draw, 0.5, 3),
        batch_cost=_log_uniform(draw, 0.5, 2),
        seed=seed,
    )


def _planted(draw, setup, kind, room, free):
    """The setup with a resource that has `room` times what the unlimited trial `free` used of it."""
    rate = free.metrics["requests_per_s"]
    batch = max(
        1, rate * (free.metrics["e2e_mean_ms"] - free.metrics["ttft_mean_ms"]) / 1000 / setup.decodes / setup.dp
    )
    if kind == "batch_limit":
        return replace(setup, batch_limit=max(2, round(room * batch)))
    if kind == "kv_cache":
        return replace(setup, kv_tokens=round(max(2.5, room * batch) * (setup.isl + setup.osl)))
    if kind == "kv_transfer":
        links = setup.prefills if setup.engine == "sglang" else setup.decodes * setup.dp
        bytes_per_s = free.metrics["input_tokens_per_s"] * KV_BYTES_PER_TOKEN
        return replace(setup, link_gb_per_s=room * bytes_per_s / links / 1e9) if setup.prefills else setup
    if kind == "slow_worker":
        roles = ["decode" if setup.prefills else "worker"] * (setup.decodes > 1) + ["prefill"] * (setup.prefills > 1)
        return replace(setup, slow_worker=f"{draw.choice(roles)}-1", slowness=1 / room) if roles and room < 1 else setup
    return replace(setup, **{f"{kind}_s": 1 / (room * rate)})


def drawn(seed):
    """The setup of a seed. One kind is planted, half have a second limit, and one in five is sent at a rate."""
    draw, kind = random.Random(seed), KINDS[seed % len(KINDS)]
    setup = _unlimited(draw, kind, seed)
    # A real point lasts for many samples, so the clock is slowed until this one does.
    setup = replace(setup, speed=setup.speed * Trial(setup, sampled=False).metrics["duration_s"] / MEASURED_S)
    free = Trial(setup, sampled=False)
    rooms = {limit: draw.uniform(3, 12) for limit in LIMITS}
    if draw.random() < 0.5:
        rooms[draw.choice(LIMITS)] = draw.uniform(0.6, 1.3)
    if kind in LIMITS:
        rooms[kind] = draw.uniform(0.25, 0.75)
    for limit, room in rooms.items():
        setup = _planted(draw, setup, limit, room, free)
    is_heavy = setup.concurrency > 4 * setup.decodes * setup.dp
    if is_heavy and (kind == "none" or draw.random() < 0.12):
        share = draw.uniform(0.2, 0.7) if kind == "none" else draw.uniform(1.4, 2)
        setup = replace(setup, rate=share * Trial(setup, sampled=False).metrics["requests_per_s"])
    return setup


def remedies(setup):
    """For each verdict: the setup with its remedy, and the factor by which that multiplies the GPUs."""
    changes = {
        "batch_limit": {"batch_limit": 4096},
        "kv_cache": {"kv_tokens": 2 * setup.kv_tokens},
        "router": {"router_s": setup.router_s / 2},
        "client": {"client_s": setup.client_s / 2},
    }
    if setup.slow_worker:
        changes["slow_worker"] = {"slow_worker": None}
    if setup.prefills:
        changes["kv_transfer"] = {"link_gb_per_s": 2 * setup.link_gb_per_s}
        compute = {"prefill": {"prefills": setup.prefills + 1}, "decode": {"decodes": setup.decodes + 1}}
        cost = 1 + 1 / (setup.prefills + setup.decodes)
    else:  # More GPUs would speed up both phases, so each phase is given twice the speed by itself.
        compute = {"prefill": {"prefill_speed": 2 * setup.prefill_speed}, "decode": {"decode_speed": 2}}
        cost = 2
    changes["none"] = {"rate": 2 * setup.rate} if setup.rate else {"concurrency": 2 * setup.concurrency}
    return {
        kind: (replace(setup, **change), cost if kind in compute else 1) for kind, change in (changes | compute).items()
    }


class Outcome(NamedTuple):
    setup: Setup
    verdict: str
    naive: str
    gains: dict
    """The factor by which each remedy multiplied throughput."""
    costs: dict

    @property
    def planted(self):
        return KINDS[self.setup.seed % len(KINDS)]

    @property
    def right(self):
        """The verdicts whose remedy is the best, or within 2% of it, the best first.

        Of the changes to the servers that gain 10%, the best gives the most throughput per GPU. Unless that needs no
        GPUs, the load is the limit if doubling it gains 80%, and also if no change gains 10% at a rate.
        """
        changes = {kind: gain for kind, gain in self.gains.items() if kind != "none"}
        scores = {kind: gain / self.costs[kind] for kind, gain in changes.items() if gain >= WORTHWHILE}
        is_free = scores and self.costs[max(scores, key=scores.get)] == 1
        if not is_free and (self.gains["none"] >= HAS_ROOM or (self.setup.rate and not scores)):
            return ["none"]
        scores = scores or changes
        return sorted((kind for kind in scores if scores[kind] * TIE >= max(scores.values())), key=scores.get)[::-1]


def naive_verdict(trial):
    """What a dashboard suggests: a full cache, else a queue, else the longer of TTFT and decode."""
    telemetry, metrics = trial.readings.all_metrics(), trial.metrics
    if trial.setup.rate and not queue_growth(trial.tally).is_overload:
        return "none"
    if telemetry["kv_use_max"] >= 0.9:
        return "kv_cache"
    batches = [sample["running"] for sample in trial.readings.during if "running" in sample]
    if telemetry["queue_max"] and max(batches) >= trial.setup.batch_limit * trial.setup.dp:
        return "batch_limit"
    return "prefill" if metrics["ttft_mean_ms"] > metrics["e2e_mean_ms"] / 2 else "decode"


def outcome(seed):
    setup = drawn(seed)
    trial, changed = Trial(setup), remedies(setup)
    gains = {kind: Trial(each, sampled=False).throughput / trial.throughput for kind, (each, _) in changed.items()}
    costs = {kind: cost for kind, (_, cost) in changed.items()}
    return Outcome(setup, trial.judgement.verdict.bottleneck, naive_verdict(trial), gains, costs)
