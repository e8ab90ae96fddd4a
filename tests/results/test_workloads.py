"""Points of different workloads are never ranked together, by any command."""

import json
from pathlib import Path

import pytest

import slurm_bench as sb
from slurm_bench.spec import workload
from slurm_bench.spec.load import LoadFields
from tests.helpers.made_up import curve, made_up
from tests.helpers.support import bench, cli

LOADS = {"load.concurrency": [4, 16]}
UNLIKE = [
    {"load.isl": 2048},
    {"load.turns": 2},
    {"load.shared_prefix": 32},
    {"load.range_ratio": 0.5},
    {"load.ignore_eos": False},
    {"load.extra_body.temperature": 1},
    {"load.api": "chat"},
    {"load.content": "tasks"},
    {"load.window": "whole"},
    {"deployment.model": "org/smaller"},
    {"deployment.engine.args.load-format": "dummy"},
]


def with_an_easier(change, **more):
    """The variant `easy` is three times as fast, because it is asked something else."""
    recipe = bench(LOADS, variants={"base": {}, "easy": change, **more})
    return made_up("run", recipe, lambda point: curve(point, 3 if point.variant == "easy" else 1))


def verdicts(run, **claim):
    Path("claims.yaml").write_text(json.dumps({"metric": "output_tokens_per_s", **claim}))
    return run.check("claims.yaml")


def test_every_field_of_the_load_is_part_of_the_workload_unless_it_is_listed():
    listed = {*workload.LEVEL_FIELDS, *workload.SAMPLE_FIELDS, "client", "tolerance", "goodput", "session_header"}
    assert set(LoadFields.model_fields) - set(workload.FIELDS) == listed | {"prompts", "trace"}


def test_goodput_under_other_limits_is_another_workload_for_goodput_alone():
    strict, loose = ({"isl": 8, "osl": 8, "goodput": {"ttft_ms": limit}} for limit in (100, 900))
    assert workload.workload_of(strict) == workload.workload_of(loose)
    assert len({workload.workload_of(load, metrics=["goodput_requests_per_s"]) for load in (strict, loose)}) == 2


@pytest.mark.slow
@pytest.mark.parametrize("change", UNLIKE, ids=lambda change: next(iter(change)))
def test_each_workload_gets_its_own_best_and_its_own_frontier(change):
    run = with_an_easier(change)
    found = cli("best", run.path, "--json").ok().json
    assert found["best"] is None
    assert [(row["variant"], row["concurrency"]) for row in found["by_workload"]] == [("base", 16), ("easy", 16)]
    assert len(run.results().frontier()) == 4
    with pytest.raises(sb.InputError, match="different workloads"):
        run.results().best()


@pytest.mark.slow
@pytest.mark.parametrize("change", [{"load.requests": 99}, {"load.seed": 5}, {"deployment.engine.env.FAST": "1"}])
def test_another_sample_or_deployment_is_the_same_workload(change):
    assert with_an_easier(change).results().best().variant == "easy"


@pytest.mark.slow
def test_a_condition_on_settings_chooses_a_workload_and_one_on_metrics_does_not():
    results = with_an_easier({"load.turns": 2}).results()
    assert results.best("load.turns == 1 and tpot_p90_ms < 1000").variant == "base"
    with pytest.raises(sb.InputError, match=r"turns=1.*turns=2"):
        results.best("tpot_p90_ms < 10")
    out = " ".join(cli("best", "run", "--where", "tpot_p90_ms < 10").ok().out.split())
    assert "for ISL 64, OSL 8, turns=1 No point meets it. The nearest is base" in out


@pytest.mark.slow
def test_a_claim_gets_a_verdict_for_each_workload():
    found = verdicts(with_an_easier({"load.shared_prefix": 32}), min=1000)
    assert [(one.ok, one.claim.rpartition(", ")[2]) for one in found] == [
        (False, "shared_prefix=0)"),
        (True, "shared_prefix=32)"),
    ]
    assert [one.ok for one in verdicts(sb.Run.open("run"), min=1000, where="load.shared_prefix == 32")] == [True]


@pytest.mark.slow
def test_dummy_weights_pass_no_claim_and_win_only_against_dummy_weights():
    dummy = {"deployment.engine.args.load-format": "dummy"}
    run = with_an_easier(dummy, slow={**dummy, "deployment.engine.env.SLOW": "1"})
    assert [(one.ok, one.point[:4]) for one in verdicts(run, min=1000)] == [(False, "base")]
    (contest,) = sb.compare(run, variants=("base", "easy")).contests
    assert [pair.winner for pair in contest.pairs] == [None, None]
    assert "No winner is named, as only B is faked by --load-format dummy." in contest.findings
    assert [pair.winner for pair in sb.compare(run, variants=("slow", "easy")).contests[0].pairs] == ["b", "b"]


@pytest.mark.slow
def test_a_verdict_names_the_point_of_every_metric_that_it_quotes():
    run = made_up("run", bench(LOADS))
    low, high = run.results()
    (verdict,) = verdicts(run, value=low.total_tokens_per_s)
    assert verdict.point == high.id and f"total_tokens_per_s, which is 2,571 at {low.id}" in verdict.message


@pytest.mark.slow
def test_compare_names_the_part_of_the_workload_that_differs_and_by_compares_across_it():
    run = with_an_easier({"load.api": "chat"})
    assert "load.api: completions in A; chat in B.\n  To compare" in sb.compare(run).why_empty
    assert [pair.winner for pair in sb.compare(run, by="load.api").contests[0].pairs] == ["b", "b"]


@pytest.mark.slow
def test_within_one_run_each_series_is_compared_with_the_first_of_its_own_workload():
    run = made_up("run", bench(sweep={"deployment.workers.tp": [1, 2], "load.turns": [1, 2]}))
    assert [(contest.a, contest.b) for contest in sb.compare(run).contests] == [
        ("TP1 turns=1", "TP2 turns=1"),
        ("TP1 turns=2", "TP2 turns=2"),
    ]


def test_searches_compete_only_within_a_workload():
    variants = {
        "tp1": {},
        "tp2": {"deployment.workers.tp": 2, "load.seed": 3},
        "dummy": {"deployment.engine.args.load-format": "dummy"},
        "turns": {"load.turns": 2},
    }
    recipe = bench(
        {"load.concurrency": None, "load.requests": None}, variants=variants, search={"where": "ttft_p90_ms <= 100"}
    )
    jobs = sb.Cluster().plan(recipe).jobs
    planned = [search.parameters for job in jobs for search in job.for_node().task.sessions[0].searches]
    contests = {search.id_prefix: search.workload_key for search in planned}
    assert contests["tp1"] == contests["tp2"] and len(set(contests.values())) == 3


@pytest.mark.slow
def test_the_frontier_goes_by_the_percentile_that_the_table_shows():
    def figures(point):
        is_spiky = point.variant == "spiky"
        tail = {"interactivity_p50_tokens_per_s": 99, "interactivity_p90_tokens_per_s": 1}
        return curve(point, 0.9) | tail if is_spiky else curve(point)

    run = made_up("run", bench(variants={"even": {}, "spiky": {"deployment.engine.env.A": "1"}}), figures)
    assert [row["variant"] for row in cli("results", run.path, "--frontier", "--json").json] == ["even"]
    assert {sb.compare(run).contests[0].metric, sb.history(run.path).metric} == {
        cli("best", run.path, "--json").json["maximize"]
    }
