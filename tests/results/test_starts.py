"""`load.starts`: one point on several server starts."""

import pytest

import slurm_bench as sb
from tests.helpers.made_up import curve, made_up
from tests.helpers.support import bench, cli, rehearse

STARTS = {"load.starts": 3, "load.concurrency": [2, 4]}


def test_each_start_is_a_job_with_all_the_loads_or_with_pack_a_stage_of_one_job():
    plan = sb.Cluster().plan(bench(STARTS))
    assert [[(p.load.start, p.concurrency) for p in job.points] for job in plan.jobs] == [
        [(start, 2), (start, 4)] for start in (1, 2, 3)
    ]
    (job,) = sb.Cluster().plan(bench(STARTS, pack=True)).jobs
    assert len(job.sessions) == 3


def test_accuracy_is_evaluated_on_the_first_start_alone():
    jobs = sb.Cluster().plan(bench(STARTS, accuracy={"task": "gsm8k"})).jobs
    assert [bool(job.sessions[0].accuracy) for job in jobs] == [True, False, False]


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        (
            {"load.starts": 2, "load.concurrency": None, "load.requests": None, "search": {"where": "ttft_p90_ms < 9"}},
            "rerun the search's answer",
        ),
        ({"load.starts": 2, "profile": {"kind": "torch"}}, "cannot be combined with a profile"),
        ({"load.start": 3}, "write load.starts"),
        ({"load.starts": 10**7}, "the limit is"),
    ],
)
def test_a_mistake_is_named(settings, said):
    with pytest.raises(sb.InputError, match=said):
        sb.Cluster().plan(bench(settings))


@pytest.mark.slow
def test_the_row_is_the_mean_of_the_starts_with_their_scatter_as_its_interval():
    run = made_up("run", bench(STARTS), lambda point: curve(point, (0.9, 1, 1.1)[point.load.start - 1]))
    low, high = run.results()
    assert (low.starts, high.concurrency, len(run.results(attempts=True))) == (3, 4, 6)
    assert low.output_tokens_per_s == pytest.approx(1000 * 2 / 12)
    assert low.ci95["output_tokens_per_s"] / low.output_tokens_per_s == pytest.approx(4.303 * 0.1 / 3**0.5)
    assert len(sb.Cluster().plan(run.recipe(low.id)).points) == 3


@pytest.mark.slow
def test_a_start_that_failed_fails_the_row_and_the_others_are_kept():
    run = made_up("run", bench({"load.starts": 3}), lambda p: None if p.load.start == 2 else curve(p))
    (row,) = run.results()
    assert row.state == "failed" and "2 of its 3 server starts succeeded" in " ".join(row.notes)
    assert [one.state for one in run.results(attempts=True)] == ["succeeded", "failed", "succeeded"]


@pytest.mark.slow
def test_a_rehearsal_starts_the_servers_each_time_and_a_changed_copy_has_all_the_starts():
    run = rehearse({"load.starts": 2}, max_parallel=2)
    (row,) = run.results()
    assert len({start.job for start in row.each_start}) == 2 and len(run.results().requests()) == row.requests
    assert "the mean of 2 server starts" in cli("results", run.path).out
    run.rerun(row.id, set={"deployment.engine.env.CHANGED": "1"}).wait(progress=False)
    assert [(one.starts, one.state) for one in run.results()] == [(2, "succeeded")] * 2
