"""Curves on which more load does not simply mean more latency and more throughput, on seeded servers."""

import pytest

from slurm_bench.contract.search import Estimate, LoadEstimates, Trial, TrialKind
from tests.helpers.search import curves
from tests.helpers.search.virtual import Job, Replayed, planned

LIMIT = "ttft_p50_ms <= 3000"


def searched(where, server, osl=256, **bounds):
    return Job(planned({"where": where, "concurrency": bounds or {"max": 1024}}, osl=osl), server).run()


def levels(job):
    return [trial.level for trial in job.searcher.trials]


@pytest.mark.parametrize(("until", "most"), [(16, 64), (32, 128), (128, 1024)])
def test_a_limit_that_only_higher_loads_meet_is_not_called_unmet(until, most):
    job = searched(LIMIT, Replayed(curves.slow_start(until)), osl=1024, max=most)
    assert job.searcher.states[0].outcome in ("limit", "bound"), levels(job)
    assert 3.6 * until <= job.answer().level <= 4.1 * until


def test_a_probe_that_met_the_limit_outweighs_a_lower_bound_that_broke_it_just_below():
    job = Job(planned({"where": LIMIT, "concurrency": {"min": 20, "max": 64}}), Replayed("1:1000:10/64:1500:20"))
    for level, ttft_ms in ((24, 1300), (20, 4000)):
        job.searcher.trials.append(
            Trial(level, LoadEstimates({"ttft_p50_ms": Estimate(ttft_ms, 0.02, 0.02)}), TrialKind.VERDICT, LIMIT)
        )
    assert job.run().answer().level == 64


def test_the_answer_is_past_a_hump_in_latency():
    """The limit holds up to a concurrency of 38, and again from 59 to 160."""
    job = searched("ttft_p50_ms <= 400", Replayed("4:100:6/32:360:10/48:460:12/72:350:14/160:400:20/640:1600:40"))
    assert 140 <= job.answer().level <= 165, levels(job)


def test_a_limit_is_unmet_only_once_higher_loads_have_been_tried():
    job = searched("ttft_p50_ms <= 100", Replayed("1:200:10/256:400:30"), max=256)
    (standing,) = job.searcher.states
    assert standing.outcome == "unmet"
    assert "No load that was tried, up to concurrency 256, gave an answer." in standing.message


def test_the_search_for_a_dip_stays_within_the_kv_cache():
    server = Replayed("1:200:10/256:400:30")
    server.capacity = 100
    assert max(levels(searched("ttft_p50_ms <= 100", server))) == 100


def test_the_search_for_a_dip_ends_at_the_first_crash():
    job = searched("ttft_p50_ms <= 100", Replayed("1:200:10/256:400:30", crashes_above=100))
    assert job.searcher.states[0].outcome == "unmet"
    assert sum(bool(trial.problem) for trial in job.searcher.trials) == 1


@pytest.mark.parametrize("at", [26, 45, 80, 150])
def test_where_throughput_rises_until_a_cliff_the_peak_is_at_its_edge(at):
    """TTFT reaches its limit at 2.5 times the cliff's concurrency. The first load, 32, is past the lowest cliff."""
    job = searched(f"ttft_p50_ms <= {25 * at}", Replayed(curves.throughput_cliff(at, slower=4)))
    assert job.searcher.states[0].outcome == "peak"
    assert 0.93 * at <= job.answer().level <= at, levels(job)


def test_a_cliff_is_no_peak_if_throughput_recovers_before_the_limit():
    job = searched("ttft_p50_ms <= 3000", Replayed(curves.throughput_cliff(36, slower=3)), osl=1024)
    assert job.searcher.states[0].outcome == "limit"
    assert 275 <= job.answer().level <= 305, levels(job)


def test_coarse_trials_that_overstate_throughput_do_not_keep_the_search_from_settling():
    """TTFT is most of each request's time, and a scout's guess at throughput can lack it."""
    server = Replayed("1:279:6.9/4:140:3.4/16:321:3/24:321:3/36:344:4.2/37:369:9.7/74:395:22", seed=119)
    job = searched("tpot_p50_ms <= 7.5", server, osl=32, max=64)
    assert 34 <= job.answer().level <= 36
    assert len(levels(job)) <= 20, levels(job)
