"""Verdicts on deployments that run in virtual time, from the evidence that the supervisor's own code gathers."""

import random
from dataclasses import replace

import pytest

from slurm_bench.contract.evidence import Verdict
from slurm_bench.metrics import bottleneck
from slurm_bench.results.explaining import facts, times
from tests.helpers.bottlenecks import cases
from tests.helpers.bottlenecks.virtual import Setup, Trial

SMALL = Setup(isl=256, osl=32, concurrency=32, speed=0.05)
SPLIT = replace(SMALL, prefills=1)
PLANTED = {
    "prefill": replace(SMALL, isl=8000, osl=8, concurrency=8),
    "prefill-split": replace(SPLIT, isl=8000, osl=8, concurrency=16),
    "decode": SMALL,
    "decode-split": replace(SPLIT, isl=32, concurrency=64, gpus=2),
    "batch_limit": replace(SMALL, batch_limit=8),
    "batch_limit-untold": replace(SMALL, batch_limit=8, tells_batch_limit=False),
    "batch_limit-split": replace(SPLIT, batch_limit=4, dp=2),
    "kv_cache": replace(SMALL, kv_tokens=2000),
    "kv_cache-split": replace(SPLIT, kv_tokens=2000),
    "kv_transfer": replace(SPLIT, link_gb_per_s=0.02),
    "router": replace(SMALL, router_s=1),
    "client": replace(SMALL, client_s=1),
    "slow_worker": replace(SMALL, decodes=3, slow_worker="worker-1", slowness=3),
    "slow_worker-prefill": replace(SPLIT, prefills=2, isl=4000, osl=8, slow_worker="prefill-1", slowness=3),
    "none": replace(SMALL, concurrency=1, isl=32),
    "none-rate": replace(SMALL, rate=1),
}


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_limit_is_named_and_worded(name, engine):
    judgement = Trial(replace(PLANTED[name], engine=engine)).judgement
    assert judgement.verdict.bottleneck == name.partition("-")[0]
    assert any(map(str.isdigit, facts.reason(judgement)))


@pytest.mark.parametrize("seed", range(20, 25))
def test_the_remedy_of_a_drawn_case_is_the_one_that_really_gains_most(seed):
    outcome = cases.outcome(seed)
    assert outcome.verdict in outcome.right, outcome.gains


def test_a_cache_that_is_full_of_requests_that_wait_for_prefill_is_no_limit():
    roomy = replace(PLANTED["prefill-split"], engine="sglang")
    empty, full = (Trial(setup).judgement for setup in (roomy, replace(roomy, kv_tokens=100_000)))
    uses = [judgement.evidence.workers[1].total("kv_use") for judgement in (empty, full)]
    assert uses[0] < 0.02 and uses[1] > 0.9
    assert empty.verdict == full.verdict == Verdict("prefill", "prefill-0")
    assert "a larger one would gain little" in " ".join(facts.side_notes(full))


def test_a_rate_that_the_servers_fall_behind_gets_the_limit_of_the_servers():
    judgement = Trial(replace(SMALL, batch_limit=4, rate=4)).judgement
    assert judgement.verdict.bottleneck == "batch_limit" and times.ttft_parts_ms(judgement.evidence) == {}


def test_the_slow_worker_is_the_one_that_is_named():
    assert Trial(PLANTED["slow_worker"]).judgement.verdict == Verdict("slow_worker", "worker-1")


@pytest.mark.parametrize("seed", range(3))
def test_no_healthy_worker_is_called_slow(seed):
    setup = replace(SMALL, decodes=3, isl=(64, 1000, 6000)[seed], range_ratio=0.2, seed=seed)
    assert bottleneck.slow_workers(Trial(setup).judgement.evidence) == []


def test_a_worker_that_takes_longer_because_it_gets_more_work_is_not_slow():
    evidence = Trial(PLANTED["slow_worker"]).judgement.evidence
    first, slow, last = evidence.workers
    busy = replace(slow, input_tokens_per_s=2 * first.input_tokens_per_s)
    assert bottleneck.slow_workers(replace(evidence, workers=[first, busy, last])) == []


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("prefill-split", "queue"),
        ("kv_transfer", "transfer"),
        ("batch_limit-split", "decode_queue"),
        ("router", "other"),
    ],
)
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_most_of_ttft_is_put_where_the_requests_waited(name, part, engine):
    trial = Trial(replace(PLANTED[name], engine=engine))
    parts = times.ttft_parts_ms(trial.judgement.evidence)
    assert sum(parts.values()) == pytest.approx(trial.metrics["ttft_mean_ms"])
    assert parts[part] > 0.6 * trial.metrics["ttft_mean_ms"]


@pytest.fixture(scope="module")
def evidence():
    return Trial(PLANTED["batch_limit-split"]).judgement.evidence


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"workers": []}, "no_gauges"),
        ({"samples": 2}, "few_samples"),
        ({"ttft_s": None}, "no_ttft"),
        ({"is_open": True, "keeps_up": True, "requests": 4}, "few_requests"),
        ({"in_flight": 1000, "router_cpu": 0.99}, "outside_engines"),
    ],
)
def test_missing_evidence_gives_unknown(evidence, change, reason):
    assert bottleneck.judge(replace(evidence, **change)) == Verdict("unknown", reason=reason)


def test_a_role_without_metrics_gives_unknown(evidence):
    assert bottleneck.judge(replace(evidence, workers=evidence.workers[:1])).bottleneck == "unknown"


def _with_zeros(thing, draw):
    """A copy in which some of the numbers are 0, as an idle worker or an engine without a counter leaves them."""
    numbers = [name for name, value in vars(thing).items() if isinstance(value, float)]
    return replace(thing, **{name: 0.0 for name in numbers if draw.random() < 0.25})


@pytest.mark.parametrize("name", ["slow_worker", "slow_worker-prefill", "kv_cache-split"])
def test_evidence_with_zeros_anywhere_is_judged_and_worded(name):
    judgement, draw = Trial(PLANTED[name]).judgement, random.Random(0)
    for _ in range(100):
        workers = [
            replace(_with_zeros(each, draw), ranks={n: _with_zeros(rank, draw) for n, rank in each.ranks.items()})
            for each in judgement.evidence.workers
        ]
        evidence = replace(_with_zeros(judgement.evidence, draw), workers=workers)
        changed = replace(judgement, verdict=bottleneck.judge(evidence), evidence=evidence)
        assert all([facts.reason(changed), *facts.side_notes(changed)])
        assert min(times.ttft_parts_ms(evidence).values(), default=0) >= 0


def test_repeats_need_a_majority():
    assert bottleneck.majority(["prefill", "decode", "prefill"]) == "prefill"
    assert bottleneck.majority(["prefill", "decode"]) == "unknown"
