"""A list of benchmarks becomes a run each, and nothing is queued unless all of them plan."""

import json
from pathlib import Path

import pytest

import slurm_bench as sb
from slurm_bench.cli.main import main
from slurm_bench.run.submitting import new_run
from tests.helpers import made_up
from tests.helpers.support import bench


def local():
    return sb.Cluster.load("local")


def test_a_list_gets_a_plan_for_each_benchmark_with_the_same_settings():
    bench(name="b").to_yaml("b.yaml")
    plans = local().plan([bench(name="a"), Path("b.yaml")], set={"load.osl": 7}, rehearse=True)
    assert [(plan.benchmark.name, plan.points[0].load.osl) for plan in plans] == [("a", 7), ("b", 7)]


@pytest.mark.parametrize(
    ("benchmarks", "message"),
    [
        ([bench(), bench({"load.burstiness": 0.5}, name="b")], r"Benchmark 2 of 2 \(b\): load.burstiness"),
        ([bench(), "missing.yaml"], "missing.yaml: no such file"),
        ([bench(), sb.Load()], "not this Load"),
        (bench().deployment, "not this Aggregated"),
        ([], "empty"),
    ],
)
def test_nothing_is_queued_unless_every_benchmark_plans(benchmarks, message):
    with pytest.raises(sb.InputError, match=message):
        local().submit(benchmarks, rehearse=True)
    assert sb.runs() == []


def test_nothing_is_queued_if_a_later_run_directory_is_taken():
    made_up.made_up("out/b", bench())
    with pytest.raises(sb.InputError, match="already holds a run"):
        local().submit([bench(name="a"), bench(name="b")], rehearse=True, out="out")
    assert not Path("out/a").exists()


def test_several_runs_may_not_share_one_allocation(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    with pytest.raises(sb.InputError, match="one recipe at a time"):
        local().submit([bench(), bench()], rehearse=True, here=True)


def test_a_refusal_by_the_cluster_names_the_runs_that_are_queued(monkeypatch, caplog):
    def create(new, out):
        if new.benchmark == "b":
            raise sb.ClusterError("sbatch refused the job")
        return made_up.made_up("first", bench()).directory

    monkeypatch.setattr(new_run, "create", create)
    monkeypatch.setattr("slurm_bench.api.several.log.handlers", [])
    with pytest.raises(sb.ClusterError, match="sbatch refused"):
        local().submit([bench(name="a"), bench(name="b")], rehearse=True)
    assert str(Path("first").resolve()) in caplog.text


@pytest.mark.slow
def test_the_command_submits_several_recipes_and_their_results_add_up(capsys):
    for osl in (4, 5):
        bench({"load.osl": osl, "load.concurrency": 1}, name="same").to_yaml(f"{osl}.yaml")
    assert (
        main(["submit", "4.yaml", "5.yaml", "--cluster", "local", "--rehearse", "--wait", "--out", "both", "--json"])
        == 0
    )
    runs = [sb.Run.open(status["run"]) for status in json.loads(capsys.readouterr().out)]
    assert [run.path.name for run in runs] == ["same", "same-2"]
    assert [(row.osl, row.state) for row in sum(run.results() for run in runs)] == [(4, "succeeded"), (5, "succeeded")]


def test_an_empty_list_of_runs_cannot_be_reported():
    with pytest.raises(sb.InputError, match="empty"):
        sb.report([])


def test_a_list_of_runs_gives_one_report_and_is_refused_where_one_run_is_needed():
    runs = [made_up.made_up(name, bench(name=name)) for name in ("first", "second")]
    assert sb.report(runs, out="list.html").read_text() == sb.report(*runs, out="each.html").read_text()
    with pytest.raises(sb.InputError, match="Give one run"):
        sb.compare(runs)
