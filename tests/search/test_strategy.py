"""The strategy and the watch, on seeded servers in virtual time."""

import random
import statistics
from dataclasses import replace

import pytest

from slurm_bench.contract.conditions import Condition
from slurm_bench.contract.search import LoadEstimates, Trial, TrialKind
from tests.helpers.search import curves
from tests.helpers.search.virtual import Batching, Job, Replayed, bisected, planned, race

CURVE = curves.MEASURED["MiniMax-M2.5, B200, vLLM, 8k/1k"]
TPOT = "tpot_p50_ms <= 17.8"
"""The curve meets it at a concurrency of 64."""


def searched(where, server, can_cut=True, load=None, **search):
    bounds = {} if "rate" in search else {"concurrency": {"max": 2048}}
    point = planned({"where": where, **bounds, **search}, **(load or {}))
    return Job(point, server, can_cut).run()


def levels(job):
    return [trial.level for trial in job.searcher.trials]


@pytest.mark.parametrize("can_cut", [True, False])
@pytest.mark.slow
def test_it_finds_the_limit_in_a_fifth_of_the_ladders_time(can_cut):
    jobs = [searched(TPOT, Replayed(CURVE, seed=seed), can_cut) for seed in range(10)]
    assert all(59 <= job.answer().level <= 64 for job in jobs), list(map(levels, jobs))
    _, ladder_s = bisected(planned({"where": TPOT}), Replayed(CURVE), Condition(TPOT))
    assert statistics.fmean(job.seconds for job in jobs) < ladder_s / 5
    for job in jobs:
        (standing,) = job.searcher.states
        evidence = job.searcher.trials[int(standing.evidence)]
        assert job.answer().level < evidence.level <= job.answer().level * 1.11
        assert evidence.estimates.metrics["tpot_p50_ms"].value > 17.8 >= job.measured[standing.answer]["tpot_p50_ms"]


@pytest.mark.parametrize(
    ("where", "server"),
    [
        ("ttft_p90_ms <= 2000", Replayed(curves.ttft_cliff(150))),
        ("interactivity_p90_tokens_per_s >= 25", Replayed(curves.tpot_cliff(150))),
        ("e2e_p99_ms <= 40000", Replayed(curves.tpot_cliff(150))),
        ("ttft_p90_ms <= 2000", Replayed(CURVE, crashes_above=150)),
    ],
)
def test_it_finds_a_cliff(where, server):
    assert 142 <= searched(where, server).answer().level <= 150


def test_it_stays_at_the_peak_when_throughput_falls_before_the_limit():
    job = searched("ttft_p90_ms <= 1300", Replayed(curves.peak(150)))
    assert 135 <= job.answer().level <= 160 and job.searcher.states[0].outcome == "peak"


@pytest.mark.parametrize(("capacity", "lowest", "first"), [(6, 1, 6), (120, 1, 45), (0.5, 1, 1), (6, 16, 16)])
def test_a_search_starts_no_higher_than_the_kv_cache_holds(capacity, lowest, first):
    point = planned({"where": TPOT, "concurrency": {"min": lowest, "max": 2048}})
    assert Job(point, Batching(capacity=capacity)).searcher.next_trial((), "").level == first


def test_our_own_opening_burst_does_not_lower_the_answer():
    """At a concurrency of 120, the opening burst waits for over 6 s. A whole load would answer under 20."""
    job = searched("ttft_p99_ms <= 1000", Batching(capacity=120))
    assert 114 <= job.answer().level <= 124
    assert job.measured[job.searcher.states[0].answer]["ttft_p99_ms"] <= 1000


@pytest.mark.slow
def test_a_search_over_whole_loads_measures_each_in_full():
    job = searched("ttft_p99_ms <= 1000", Batching(capacity=120), load={"window": "whole", "osl": 128})
    assert all(trial.kind == TrialKind.FULL and trial.estimates.ran_to_end for trial in job.searcher.trials)
    assert 15 <= job.answer().level <= 20


def test_a_hiccup_is_not_taken_for_a_cliff():
    point = planned({"where": TPOT, "concurrency": {"max": 2048}})
    job = Job(point, Replayed(curves.tpot_cliff(30)))
    job.searcher.trials.append(job._try(replace(job.searcher.next_trial((), ""), kind=TrialKind.VERDICT)))
    job.server = Replayed(CURVE)
    assert levels(job) == [45] and 59 <= job.run().answer().level <= 64


def test_a_list_of_limits_shares_its_probes():
    limits = ["tpot_p50_ms <= 17.8", "interactivity_p50_tokens_per_s >= 56", "tpot_p50_ms <= 26.66"]
    together = searched(limits, Replayed(CURVE))
    alone = [searched(limit, Replayed(CURVE)) for limit in limits]
    assert len(levels(together)) < sum(len(levels(job)) for job in alone) - 2
    assert together.answer(0) == together.answer(1) and 119 <= together.answer(2).level <= 128


@pytest.mark.parametrize(
    ("where", "ending", "level", "said"),
    [
        ("tpot_p50_ms <= 500", "bound", 48, "raise search.concurrency.max"),
        ("tpot_p50_ms <= 5", "unmet", None, "Even the lowest load breaks it. At concurrency 2, tpot_p50_ms is "),
        ("tpot_p50_ms <= 12 and output_tokens_per_s >= 1e6", "unmet", None, "does not meet the rest"),
    ],
)
def test_it_says_when_a_bound_ends_it(where, ending, level, said):
    job = searched(where, Replayed(CURVE), concurrency={"min": 2, "max": 48})
    (standing,) = job.searcher.states
    assert (standing.outcome, job.answer() and job.answer().level) == (ending, level) and said in standing.message


def test_a_rate_that_the_servers_do_not_keep_up_with_is_no_answer():
    """With 40 requests in the batch, the server manages 11.7 a second. TPOT is well within its limit at any rate."""
    job = searched("tpot_p50_ms <= 100", Batching(0.01, 40), load={"osl": 256}, rate={"min": 1, "max": 100})
    figures = job.measured[job.searcher.states[0].answer]
    assert 10.5 < job.answer().level < 11.7 and figures["requests_per_s"] > 0.95 * job.answer().level
    overloaded = max(job.searcher.trials, key=lambda trial: trial.level).estimates.metrics
    assert overloaded["requests_per_s"].value < 13 and "total_tokens_per_s" not in overloaded
    assert len(levels(job)) <= 8


def test_a_rate_does_not_pass_while_the_server_is_still_filling():
    """The limit holds with 64 requests in flight, of 4.8 s each."""
    job = searched(TPOT, Replayed(CURVE), load={"osl": 256}, rate={"min": 1, "max": 100})
    assert 11.8 <= job.answer().level <= 13.3
    assert max(trial.level for trial in job.searcher.trials if trial.kind == TrialKind.FULL) < 14


def test_a_goodput_of_nothing_is_a_cliff():
    where = "goodput_requests_per_s >= 0.9 * requests_per_s"
    job = searched(where, Replayed(CURVE), load={"goodput": {"tpot_ms": 17.8}})
    assert 56 <= job.answer().level <= 60 and len(levels(job)) <= 14


def test_a_metric_that_only_ended_requests_give_steers_too():
    job = searched("tpot_std_ms <= 0.55", Replayed(CURVE))
    assert 50 <= job.answer().level <= 68


def test_a_metric_that_no_point_has_ends_the_search_at_once():
    (standing,) = (job := searched("itl_p99_ms <= 20", Replayed(CURVE))).searcher.states
    assert (standing.outcome, len(levels(job))) == ("unmet", 2) and "has no itl_p99_ms" in standing.message


def test_earlier_points_choose_the_first_probe():
    first = searched(TPOT, Replayed(CURVE))
    point = planned({"where": TPOT, "concurrency": {"max": 100_000}})
    hints = [Trial(trial.level, LoadEstimates(trial.estimates.metrics)) for trial in first.searcher.trials]
    hinted = Job(replace(point, parameters=replace(point.parameters, hints=hints)), Replayed(CURVE, seed=1)).run()
    assert 60 <= levels(hinted)[0] <= 68


def test_layouts_that_cannot_win_stop_early_and_one_that_could_does_not():
    point = planned({"where": "ttft_p90_ms <= 2000", "concurrency": {"max": 2048}})
    shares = (0.12, 0.3, 0.22, 0.298)

    def jobs():
        return [Job(point, Replayed(curves.scaled(CURVE, share), seed=at)) for at, share in enumerate(shares)]

    raced = race(jobs())
    assert [job.searcher.states[0].outcome for job in raced] == ["outdone", "limit", "outdone", "limit"]
    assert "It cannot win: total_tokens_per_s_per_gpu is at most" in raced[0].searcher.states[0].message
    assert raced[0].seconds < 0.7 * jobs()[0].run().seconds


@pytest.mark.parametrize("curve", ["1:20:10/64:20:640", "1:20:10/2:20:19/4:20:60/64:20:2000"])
def test_it_seeks_no_peak_between_two_neighbouring_concurrencies(curve):
    """As on a CPU, where more requests bring no more throughput."""
    job = searched("tpot_p50_ms <= 15", Replayed(curve), concurrency={"max": 16})
    assert job.answer().level == 1 and len(levels(job)) <= 7, levels(job)


def ragged_curve(chance):
    """Each latency is flat in places, steep in others, and now and then jumps."""
    level, ttft, tpot, knots = 1, chance.uniform(20, 300), chance.uniform(4, 20), []
    while level < 200:
        knots.append(f"{level}:{ttft:.4g}:{tpot:.4g}")
        level = max(level + 1, round(level * chance.choice([1, 1.5, 2, 4])))
        ttft, tpot = (value * 2 ** chance.choice([0, 0.1, 0.5, 1.2]) for value in (ttft, tpot))
    return "/".join([*knots, f"{level}:{ttft:.4g}:{tpot:.4g}"])


@pytest.mark.slow
def test_every_search_settles_even_where_a_metric_hugs_its_limit():
    for seed in range(100):
        chance = random.Random(seed)
        curve, latency = ragged_curve(chance), chance.choice(["ttft", "tpot"])
        at_ms = 1000 * getattr(Replayed(curve, 0, 0).replay, latency)(chance.choice([1, 2, 3, 9, 20]), 0)
        where = f"{latency}_{chance.choice(['mean', 'p90', 'p99'])}_ms <= {at_ms * chance.uniform(1, 1.1):.4g}"
        load = {"osl": 16, "requests": chance.choice([None, "${{ concurrency }}"])}
        server = Replayed(curve, noise=chance.choice([0, 0.01, 0.1]), seed=seed)
        job = searched(where, server, load=load, concurrency={"max": 32})
        assert job.searcher.states[0].outcome != "unsettled", (seed, levels(job))


def test_a_whole_point_decides_where_probes_stay_unclear():
    job = searched("ttft_p99_ms <= 314", Replayed("1:299:10/2:587:11/4:1200:12", 0, 0), load={"osl": 64})
    assert job.answer().level == 1 and len(levels(job)) <= 8, levels(job)
