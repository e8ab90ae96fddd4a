"""`--only` plans what was chosen, whatever is wrong with the rest of the recipe."""

import pytest

import slurm_bench as sb
from tests.helpers.support import SPLIT, bench

DEP8 = {"count": 1, "tp": 1, "dp": 8, "ep": 8, "moe": "mori"}
MISTAKES = {
    "fails a check": {"deployment.engine.args.port": 8000},
    "has a wrong type": {"deployment.workers.tp": "many"},
    "is for other GPUs": {"deployment.hardware": "h100"},
    "lacks its prompts": {"load.prompts": "missing.jsonl", "load.isl": None},
}


def plan(only, **variants):
    return sb.Cluster(hardware="mi355x", exclusive=True).plan(bench(variants=variants), only=only)


@pytest.mark.parametrize("mistake", MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_blocks_only_the_variant_that_has_it(mistake):
    (alone,) = plan((), good={}).points
    assert [point.id for point in plan("good", good={}, bad=mistake).points] == [alone.id]
    for only in ((), "bad", "*", ["good", "bad"]):
        with pytest.raises(sb.InputError, match=r"port|tp|hardware|missing"):
            plan(only, good={}, bad=mistake)


def test_only_the_chosen_variants_are_warned_of():
    variants = {"quiet": {}, "loud": {"deployment.engine.args.enable-warp-drive": False}}
    assert "warp-drive" in str(plan("loud", **variants).warnings)
    assert plan("quiet", **variants).warnings == []


def test_a_layout_that_was_not_chosen_is_not_said_to_be_left_out():
    search = {"search": {"where": "ttft_p90_ms <= 100", "gpus": 8}, "load.concurrency": None}
    recipe = bench(search, variants={"tp4": {"deployment.workers.tp": 4}, "tp16": {"deployment.workers.tp": 16}})
    assert "tp16 is left out" in str(sb.Cluster().plan(recipe).warnings)
    assert "tp16" not in str(sb.Cluster().plan(recipe, only="tp4").warnings)


def test_a_chosen_point_keeps_the_buffers_and_the_id_that_the_whole_recipe_gives_it():
    variants = {"low": {"load.concurrency": [8]}, "high": {"load.concurrency": [4096]}}
    layout = {"deployment": {"prefill": DEP8, "decode": DEP8}}
    whole = bench(SPLIT, layout, variants=variants)
    (chosen,) = sb.Cluster().plan(whole, only="low").points
    (alone,) = sb.Cluster().plan(bench(SPLIT, layout, variants={"low": variants["low"]})).points
    assert chosen.id == sb.Cluster().plan(whole).points[0].id != alone.id
