import random

import pytest
from hypothesis import given, strategies as st

import slurm_bench as sb
from slurm_bench.plan.points import as_recipe
from tests.helpers.support import SMALL, SPLIT, bench, by_name, plan

SETTINGS = st.fixed_dictionaries(
    {
        "deployment.workers.tp": st.sampled_from([1, 2]),
        "deployment.workers.dp": st.sampled_from([1, 2]),
        "deployment.engine.args.a": st.sampled_from(
            [1, 2, "b", True, [1, 2], [2, 1], "1 2", {"x": 1, "y": 2}, {"x": "1", "y": 2}]
        ),
        "deployment.engine.env.A": st.sampled_from(["1", "01", ""]),
        "load.isl": st.sampled_from([1, 11]),
        "load.osl": st.sampled_from([1, 11]),
    }
)


def shuffled(data, chance):
    if not isinstance(data, dict):
        return data
    return {key: shuffled(data[key], chance) for key in chance.sample(list(data), len(data))}


@given(st.lists(SETTINGS, min_size=2, max_size=12))
@pytest.mark.slow
def test_different_points_never_share_an_id(many):
    distinct = {repr(sorted(settings.items())): settings for settings in many}.values()
    assert len({plan(settings).points[0].id for settings in distinct}) == len(distinct)


@given(SETTINGS, st.integers())
def test_key_order_never_changes_an_id(settings, seed):
    data = bench(settings).to_dict()
    again = sb.Benchmark.parse(shuffled(data, random.Random(seed)))
    assert sb.Cluster().plan(again).points[0].id == plan(settings).points[0].id


def test_the_cluster_time_limits_and_labels_are_not_in_the_hash():
    plain = plan().points[0]
    other = plan(
        {"timeouts.job": "1h", "name": "other", "deployment.precision": "fp8", "load.requests": 4}, partition="x"
    ).points[0]
    assert plain.digest == other.digest and plain.id == "small-c2-" + plain.digest[:10]


def test_an_id_stays_the_same_between_releases():
    assert plan({"load.window": "whole"}).points[0].id == "small-c2-c220954cef"
    assert plan().points[0].id == "small-c2-8c83d80ee6"


def test_equal_points_are_measured_once_wherever_a_flag_is_written():
    made = plan(
        {
            "variants": {
                "a": {"deployment": {"engine": {"args": {"x": 1}}}},
                "b": {"deployment": {"workers": {"args": {"x": "1"}}}},
            }
        }
    )
    assert len(made.points) == 1 and "measured once" in made.warnings[0]


def test_moris_buffer_is_sized_for_the_whole_sweep_even_for_one_point():
    decode = {
        "count": 1,
        "tp": 1,
        "dp": 8,
        "ep": 8,
        "moe": "mori",
        "args": {"speculative-algorithm": "NEXTN", "speculative-num-steps": 2},
    }
    recipe = bench(SPLIT, {"deployment.decode": decode, "load.concurrency": [16, 512]})
    first = sb.Cluster().plan(recipe).points[0]
    for alone in (sb.Cluster().plan(recipe, only=first.id), sb.Cluster().plan(as_recipe(first, SMALL["name"]))):
        assert [point.id for point in alone.points] == [first.id]
        assert by_name(alone.jobs[0])["decode-0"]["env"]["SGLANG_MORI_NUM_MAX_DISPATCH_TOKENS_PER_RANK"] == str(
            512 // 8 * 3
        )
    grown = {"load.concurrency": 1024}
    assert (
        sb.Cluster()
        .plan(as_recipe(first, "small", grown), set=grown)
        .points[0]
        .deployment.decode.moe.max_tokens_per_rank
        == 384
    )
