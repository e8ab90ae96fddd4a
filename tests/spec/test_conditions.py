import pytest

import slurm_bench as sb
from slurm_bench.contract.conditions import Condition
from slurm_bench.spec import conditions
from tests.helpers.support import SPLIT, bench, by_name, cli, flag

LIMIT = "ttft_p90_ms <= 2000"


def searching(*changes, **search):
    return bench({"load": {"concurrency": None, "requests": None}, "search": {"where": LIMIT, **search}}, *changes)


@pytest.mark.parametrize(
    ("text", "holds"),
    [
        ("ttft_p90_ms <= 100", True),
        ("ttft_p90_ms < 100", False),
        ("50 < ttft_p90_ms <= 2 * concurrency + 90", True),
        ("${{ ttft_p90_ms ≤ 100 and variant == 'tp8' }}", True),
        ("preemptions == 0 and not variant != 'tp8'", True),
        ("tpot_p50_ms < 5", False),
        ("not tpot_p50_ms < 5", False),
        ("tpot_p50_ms != 5", False),
        ("tpot_p50_ms < 5 or ttft_p90_ms <= 100", True),
        ("ttft_p90_ms / preemptions > 1", False),
    ],
)
def test_a_condition_holds_by_its_comparisons_and_an_empty_metric_meets_none(text, holds):
    values = {"ttft_p90_ms": 100.0, "tpot_p50_ms": None, "preemptions": 0, "concurrency": 8, "variant": "tp8"}
    assert conditions.parse_condition(text).holds(values) is holds


def test_a_condition_is_in_doubt_while_its_metrics_could_lie_on_either_side():
    condition = Condition("ttft_p90_ms <= 100 and interactivity_p90_tokens_per_s >= 50")
    low, high = ({"ttft_p90_ms": ttft, "interactivity_p90_tokens_per_s": 100} for ttft in (50, 200))
    assert condition.excess(low, high) == pytest.approx((-0.693, 0.693), abs=1e-3)


def test_a_least_throughput_does_not_steer_a_search_but_a_share_of_good_requests_does():
    assert conditions.monotone_clauses(Condition(f"{LIMIT} and output_tokens_per_s >= 500")) == f"({LIMIT})"
    attained = "goodput_requests_per_s >= 0.9 * requests_per_s"
    assert conditions.monotone_clauses(Condition(attained)) == attained


def test_a_cap_on_cost_beside_a_latency_limit_does_not_push_the_load_down():
    assert conditions.monotone_clauses(Condition(f"{LIMIT} and dollars_per_million_output_tokens <= 2")) == f"({LIMIT})"


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"search.where": "ttft_p95_ms <= 2000"}, r'"ttft_p95_ms", which is no metric.*Did you mean "ttft_p9'),
        ({"search.where": [LIMIT, "tokens_per_s > 5"]}, "ambiguous"),
        ({"search.where": "ttft_p90_ms / 1000 <= 2s"}, "the unit is in the metric's name"),
        ({"search.where": "ttft_p90_ms <= 2,000"}, "without commas"),
        ({"search.where": "ttft_p90_ms"}, "compares nothing"),
        ({"search.where": "ttft_p90_ms <= '2000'"}, "other than a number"),
        ({"search.where": "__import__('os').system('true') == 0"}, "only arithmetic"),
        ({"search.where": "(" * 400 + "1" + ")" * 400}, "not valid syntax"),
        ({"search.where": "output_tokens_per_s >= 5"}, "more load cannot break"),
        ({"search.where": "goodput_requests_per_s >= 0.9 * requests_per_s"}, "needs load.goodput"),
        ({"search.where": f"{LIMIT} * deployment.workers.tpp"}, "deployment.workers.tpp, which is not set"),
        ({"search.where": []}, "at least one value"),
        ({"search.concurrency": {"min": 64, "max": 8}}, "search.concurrency.min is 64, which is above max, 8"),
        ({"search.concurrency": {"max": 8}, "search.rate": {"max": 8}}, "Search over one of them"),
        ({"search.precision": 5}, "written as 5% or 0.05"),
        ({"search.maximize": "ttft_p50_ms"}, "maximizes a throughput"),
        ({"search.maximize": "output_tokens_per_dollar"}, "price_per_gpu_hour"),
        ({"load.concurrency": [8, 16]}, "load.concurrency cannot be combined with a search"),
        ({"load.concurrency": [8, 16], "search.rate": {"max": 8}}, "Give one number"),
        ({"load.rate": 4}, "load.rate cannot be combined with a search"),
        ({"load.requests": 100}, "a concurrency of 1024 is never reached"),
        ({"load.requests": "${{ concurrency - 1 }}"}, "at the search's lowest concurrency"),
        ({"load.client": "aiperf"}, "cannot be steered by a search"),
        ({"search.gpus": 12, "deployment.workers.tp": 8}, "search.gpus is 12, which no count of workers fills"),
        ({"search": None, "load.precision": "2%", "load.client": "aiperf"}, "precision cannot be given to aiperf"),
    ],
)
def test_a_mistake_in_a_search_is_refused_by_plan(changes, said):
    with pytest.raises(sb.InputError, match=said):
        sb.Cluster().plan(searching(changes))


def test_a_refusal_names_the_file_and_the_line(tmp_path):
    lines = searching().to_yaml().replace("ttft_p90_ms", "ttft_ms").splitlines()
    (tmp_path / "recipe.yaml").write_text("\n".join(lines))
    done = cli("plan", "recipe.yaml")
    at = 1 + next(at for at, line in enumerate(lines) if "where" in line)
    assert done.code == 2 and f"recipe.yaml:{at}: search.where" in done.err


def test_gpus_gives_every_split_that_fills_them_and_names_what_cannot():
    variants = {"tp8": {}, "tp4": {"deployment.prefill.tp": 4}, "tp3": {"deployment": {"prefill": {"tp": 7}}}}
    plan = sb.Cluster().plan(searching(SPLIT, {"variants": variants}, gpus=32))
    splits = {(p.variant, p.deployment.prefill.count, p.deployment.decode.count) for p in plan.points}
    assert splits == {("tp8", 1, 3), ("tp8", 2, 2), ("tp8", 3, 1), ("tp4", 2, 3), ("tp4", 4, 2), ("tp4", 6, 1)}
    assert {job.gpus for job in plan.jobs} == {32}
    assert any(warning.startswith("tp3 is left out: search.gpus is 32") for warning in plan.warnings)


def test_what_depends_on_the_concurrency_is_sized_for_the_upper_bound():
    dep8 = {"count": 1, "tp": 1, "dp": 8, "ep": 8, "moe": "mori"}
    changes = {"deployment.decode": dep8, "deployment.engine.args.x": "${{ 2 * concurrency }}"}
    searched = sb.Cluster().plan(searching(SPLIT, changes, concurrency={"max": 4096}))
    fixed = sb.Cluster().plan(bench(SPLIT, changes, {"load.concurrency": 4096}))
    assert searched.points[0].deployment_digest == fixed.points[0].deployment_digest and searched.points[0].derived
    assert flag(by_name(searched.jobs[0])["decode-0"], "--x") == "8192"


def test_the_shipped_search_has_the_servers_of_the_recipe_beside_it():
    searched = sb.Cluster().plan("dsr1-fp4-mi355x-search", set={"search.gpus": 24})
    fixed = sb.Cluster().plan("dsr1-fp4-mi355x-disagg", only="tp8")
    assert fixed.points[0].deployment_digest in {point.deployment_digest for point in searched.points}
