"""What a team shares and pastes: `extends`, `args` as text, and expressions over the layout."""

from pathlib import Path

import jsonschema
import pytest

import slurm_bench as sb
from slurm_bench.spec.schema import json_schema
from tests.helpers.support import SPLIT, bench, cli, flag, plan

BASE = """\
name: base
deployment:
  model: org/model
  hardware: mi355x
  engine: {kind: vllm, args: --max-model-len 4096 --trust-remote-code}
  workers: {tp: 2}
load: {isl: 64, osl: 8, concurrency: [2]}
variants:
  plain: {}
  wide: {deployment: {workers: {tp: 4}}}
"""


def write(**texts):
    for name, text in texts.items():
        path = Path(name.replace("__", "/") + ".yaml")
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)


def test_a_recipe_is_laid_over_its_bases_as_a_variant_would_be():
    write(
        team__base=BASE,
        team__long="extends: base.yaml\nload: {isl: 128}\n",
        mine="extends: [team/long.yaml, team/base.yaml]\nname: mine\n"
        "deployment: {engine: {args: {max_model_len: 512}}}\n"
        "variants: {plain: null, one: {deployment: {workers: {tp: null}}}}\n",
    )
    points = sb.Cluster().plan("mine.yaml").points
    assert [(point.variant, point.deployment.workers.tp, point.load.isl) for point in points] == [
        ("wide", 4, 128),
        ("one", 1, 128),
    ]
    assert points[0].deployment.engine.args == {"max-model-len": 512, "trust-remote-code": True}
    jsonschema.validate({"extends": "base.yaml", "load": {"isl": 1}}, json_schema())


def test_a_shipped_recipe_is_extended_by_name_and_a_bases_prompts_lie_beside_the_base():
    write(
        shipped="extends: dsr1-fp8-mi300x\n",
        team__base=BASE.replace("isl: 64", "prompts: asks.jsonl"),
        mine="extends: team/base.yaml\n",
    )
    Path("team/asks.jsonl").write_text('{"prompt": "hi"}\n')
    assert sb.Benchmark.from_yaml("shipped.yaml") == sb.Benchmark.from_yaml("dsr1-fp8-mi300x")
    assert sb.Cluster().plan("mine.yaml").points[0].load.prompts_sha256


@pytest.mark.parametrize(
    ("base", "mine", "said"),
    [
        (BASE.replace("tp: 2", "tpp: 2"), "", "base.yaml:6: deployment.workers.tpp is not a field"),
        (BASE.replace("tp: 4", "tp: 4, ep: 3"), "", "base.yaml:10: deployment.workers.ep is 3"),
        (BASE, "load:\n  osl: many\n", "mine.yaml:3: load.osl must be"),
        (
            BASE + "extends: mine.yaml\n",
            "",
            "base.yaml:11: extends goes in a circle: mine.yaml -> base.yaml -> mine.yaml",
        ),
        (BASE + "extends: gone.yaml\n", "", "base.yaml:11: extends gone.yaml: no such file"),
        (BASE + "extends: {a: 1}\n", "", "base.yaml:11: extends must be a file"),
        ("- 1\n", "", "base.yaml:1: a recipe that is extended must be a mapping"),
    ],
)
def test_a_mistake_is_named_by_the_file_and_line_that_hold_it(base, mine, said):
    write(base=base, mine=f"extends: base.yaml\n{mine}")
    done = cli("plan", "mine.yaml", "--set=retries=1")
    assert done.code == 2 and said in done.err


def test_pasted_args_give_the_point_that_a_mapping_does():
    pasted = "--max_model_len=4096 \\\n --trust-remote-code \\ --seed -1 --cuda-graph-sizes 1 2 --chat-template 'a $B'"
    mapping = {"max-model-len": 4096, "trust-remote-code": True, "seed": -1, "cuda-graph-sizes": [1, 2]}
    mapping["chat-template"] = "a $B"
    first, second = (plan({"deployment.engine.args": args}).points[0].id for args in (pasted, mapping))
    assert first == second


def test_pasted_args_merge_hold_expressions_and_keep_their_key_secret():
    variants = {"a": {"deployment.engine.args": "--max-num-seqs ${{ 2 * concurrency }} --api-key open-sesame"}}
    made = sb.Cluster().plan(bench({"deployment.engine.args": "--seed 3"}, variants=variants))
    worker = made.jobs[0].processes[0]
    assert (flag(worker, "--seed"), flag(worker, "--max-num-seqs")) == ("3", "4")
    assert "open-sesame" not in str(made.to_dict()) + str(made.points[0].deployment)


@pytest.mark.parametrize(
    ("args", "said"),
    [
        ("vllm serve m", "must begin with a flag"),
        ("-tp 2", "Use the field `tp`"),
        ("--seed 1 --seed 2", "gives seed twice"),
        ("--seed '1", "Close the quote"),
        ("--seed 1 \u2014trust-remote-code", "an editor has changed"),
        ("--seed 1 > log", "no shell reads it"),
    ],
)
def test_pasted_args_that_would_not_mean_what_they_seem_to_are_refused(args, said):
    with pytest.raises(sb.InputError, match=said):
        plan({"deployment.engine.args": args})


def test_expressions_use_the_layout_and_each_other():
    changes = {
        "deployment.decode.count": "${{ 4 - prefill.count }}",
        "load.concurrency": "${{ 8 * decode.count }}",
        "deployment.decode.args.max-running-requests": "${{ concurrency * decode.gpus }}",
    }
    points = sb.Cluster().plan(bench(SPLIT, changes, sweep={"deployment.prefill.count": [1, 3]})).points
    decodes = [point.deployment.decode for point in points]
    assert [(one.count, one.args["max-running-requests"]) for one in decodes] == [(3, 192), (1, 64)]
    assert [point.concurrency for point in points] == [24, 8]


def test_a_search_is_told_the_layouts_numbers_in_its_sizes():
    load = {"load.concurrency": None, "load.requests": "${{ concurrency * decode.count }}"}
    (point,) = sb.Cluster().plan(bench(SPLIT, load, search={"where": "ttft_p90_ms < 9"})).points
    assert point.sizes == {"requests": "concurrency * 2"}


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        (
            {"deployment.decode.count": "${{ prefill.count }}", "deployment.prefill.count": "${{ decode.count }}"},
            "depends on itself",
        ),
        ({"deployment.decode.count": "${{ workers.count }}"}, "workers.count has no value here"),
        ({"deployment.decode.count": "${{ prefil.count }}"}, 'Did you mean "prefill.count"'),
        ({"deployment.decode.count": "${{ 1 - prefill.count }}"}, "decode.count must be greater than or equal to 1"),
        (
            {
                "load.concurrency": None,
                "load.osl": "${{ decode.count }}",
                "search": {"where": "e2e_p90_ms < 9", "gpus": 32},
            },
            "search.gpus chooses decode.count",
        ),
    ],
)
def test_an_expression_over_the_layout_that_has_no_value_says_why(changes, said):
    with pytest.raises(sb.InputError, match=said):
        plan(SPLIT, changes)
