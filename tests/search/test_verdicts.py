"""A figure in a search's verdict is the named point's own, or is plainly an estimate."""

import re
from dataclasses import replace

import pytest

from slurm_bench.contract.results import show
from slurm_bench.contract.search import TrialKind
from slurm_bench.search.pruning import Competitor
from tests.helpers.search import curves
from tests.helpers.search.virtual import Job, Replayed, planned, race

CURVE = curves.MEASURED["MiniMax-M2.5, B200, vLLM, 8k/1k"]
THROUGHPUT = "total_tokens_per_s_per_gpu"


@pytest.fixture(scope="module")
def raced():
    point = planned({"where": "tpot_p50_ms <= 17.8"}, osl=256)
    loser, winner = race([Job(point, Replayed(curves.scaled(CURVE, share))) for share in (0.5, 1)])
    return loser, winner


def test_an_outdone_layout_quotes_no_metric_for_its_competitor(raced):
    loser, winner = raced
    label = winner.searcher.parameters.label
    bound = rf"It cannot win: {THROUGHPUT} is at most an estimated [\d,.]+, and {label} has shown more\."
    assert re.match(bound, loser.searcher.states[0].message)


def test_a_competitor_whose_lead_could_be_the_luck_of_its_server_start_is_not_clearly_ahead():
    rival = Competitor("other", guaranteed=1000, level=64)
    assert (rival.is_clearly_above(960), rival.is_clearly_above(930)) == (False, True)


def test_a_layout_promises_its_competitors_no_more_than_its_answer_gives():
    """A probe at the very edge of a cliff met the limit, and the answer is then measured a little below the edge."""
    where, server = "tpot_p50_ms <= 40", Replayed(curves.tpot_cliff(100))
    edge = Job(planned({"where": where, "concurrency": {"min": 99, "max": 100}}, osl=256), server).run().answer()
    job = Job(planned({"where": where}, osl=256), server)
    job.searcher.trials.append(replace(edge, kind=TrialKind.VERDICT, meets=[], id="0"))
    promised = max(record.states[0].guaranteed or 0 for _, record in job.run().history)
    assert job.answer().level < edge.level
    assert promised <= job.measured[job.searcher.states[0].answer][THROUGHPUT]


def test_the_trial_of_a_whole_point_holds_that_points_own_metrics(raced):
    _, winner = raced
    figures, own = winner.answer().estimates.metrics, winner.measured[winner.searcher.states[0].answer]
    assert [figures[name].value for name in ("tpot_p50_ms", THROUGHPUT)] == [own["tpot_p50_ms"], own[THROUGHPUT]]


def test_the_load_past_a_peak_is_probed_and_its_rough_throughput_is_called_an_estimate():
    """A probe of a limit on TTFT ends before its requests do, so its throughput comes from the pace of the streams."""
    job = Job(planned({"where": "ttft_p50_ms <= 1100"}, osl=256), Replayed(curves.throughput_cliff(45, 4))).run()
    (standing,) = job.searcher.states
    beyond = job.searcher.trials[int(standing.evidence)]
    throughput = beyond.estimates.metrics[THROUGHPUT]
    assert (beyond.kind, throughput.rough) == (TrialKind.VERDICT, True)
    assert standing.message.endswith(
        f"{THROUGHPUT} is an estimated {show(throughput.value)} at concurrency {beyond.level}."
    )
