import json
import pickle
import re

import jsonschema
import pytest
import yaml
from hypothesis import given, strategies as st

import slurm_bench as sb
from slurm_bench import shipped
from slurm_bench.spec.parsing import yamlio
from slurm_bench.spec.parsing.merge import parse_settings
from slurm_bench.spec.schema import json_schema
from tests.helpers.support import bench, cli, flag

RECIPE = """\
name: demo
deployment:
  model: org/model
  hardware: mi355x
  engine:
    kind: vllm
    args: {max-model-len: 4096}
  workers: {tp: 2}
load:
  isl: 256
  osl: 32
  concurrency: [8]
"""


def read(tmp_path, text):
    (tmp_path / "recipe.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return sb.Benchmark.from_yaml(tmp_path / "recipe.yaml")


def worker(recipe, **options):
    return sb.Cluster().plan(recipe, **options).jobs[0].processes[0]


def test_yaml_and_python_give_equal_objects(tmp_path):
    built = sb.Benchmark(
        name="demo",
        deployment=sb.Aggregated(
            model="org/model", hardware="mi355x", engine=sb.VLLM(args={"max-model-len": 4096}), workers=sb.Workers(tp=2)
        ),
        load=sb.Load(isl=256, osl=32, concurrency=8),
    )
    assert read(tmp_path, RECIPE) == built == pickle.loads(pickle.dumps(built))


@pytest.mark.parametrize("name", shipped.recipes())
def test_a_shipped_recipe_survives_a_round_trip_and_fits_the_schema(name, tmp_path):
    recipe = sb.Benchmark.from_yaml(name)
    assert read(tmp_path, recipe.to_yaml()) == recipe
    for schema in (json_schema(), json_schema("recipe")):
        jsonschema.validate(yaml.safe_load(shipped.recipes()[name].read_text()), schema)


@pytest.mark.slow
def test_the_schema_takes_a_recipe_and_refuses_an_unknown_key():
    schema = cli("schema").ok().json
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(RECIPE.replace("tp:", "tpp:")), schema)
    jsonschema.validate(yaml.safe_load(RECIPE), schema)
    jsonschema.validate({"name": "site", "ssh": {"host": "login"}, "mounts": ["/models:/models:ro"]}, schema)


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + RECIPE,
        RECIPE.replace("\n", "\r\n"),
        RECIPE.encode("utf-16"),
        "---\n" + RECIPE + "...\n",
        RECIPE.replace("mi355x", "MI355X"),
        RECIPE.replace("[8]", "8"),
        RECIPE.replace("max-model-len", "max_model_len"),
        RECIPE.replace("max-model-len", "--max-model-len"),
        RECIPE.replace("    kind: vllm", "    kind: vLLM\n    env:"),
    ],
)
def test_a_file_as_people_save_it_equals_the_clean_one(saved, tmp_path):
    assert read(tmp_path, saved) == read(tmp_path, RECIPE)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (RECIPE.replace("tp:", "tpp:"), r':8: deployment.workers.tpp is not a field. Did you mean "tp"\?'),
        (RECIPE + "  isl: 512\n", r":13: load.isl is a duplicate key \(first on line 10\)"),
        (RECIPE.replace("256", "many"), r":10: load.isl must be a whole number, not 'many'"),
        (RECIPE.replace("tp: 2", "tp: true"), r":8: deployment.workers.tp must be a number"),
        (RECIPE.replace("  osl", "\tosl"), r":11: this line is indented with a tab"),
        (RECIPE.replace("osl: ", "osl:\u00a0"), r":11: a no-break space follows the colon"),
        (f"```yaml\n{RECIPE}```\n", r":1: this line is a Markdown code fence"),
        (RECIPE.replace("vllm", "vlm"), r':6: deployment.engine.kind cannot be "vlm". Did you mean "vllm"'),
        (RECIPE.replace("tp: 2", "tp: 12"), r":8: deployment.workers.tp makes a worker of 12 GPUs"),
        (RECIPE.replace("mi355x", "mi355"), r':4: deployment.hardware cannot be "mi355". Did you mean "mi355x"'),
        (RECIPE.replace("max-model-len", "tensor_parallel_size"), r":7: .*is set by the planner. Use the field `tp`"),
        (RECIPE.replace("4096}", "4096, max_model_len: 1}"), r":7: .*duplicate"),
        (RECIPE.replace("  model: org/model\n", ""), r":2: deployment.model is missing"),
        (
            RECIPE + "variants:\n  wide:\n    deployment:\n      workers: {dpp: 2}\n",
            r":16: .*dpp is not a field.*variant wide",
        ),
        (RECIPE + "sweep:\n  load.ils: [1, 2]\n", r':14: load.ils is not a field. Did you mean "isl"'),
        (RECIPE + "  requests: ${{ __import__('os') }}\n", r":13: load.requests has an expression that cannot be used"),
        (RECIPE + "  requests: ${{ 9 ** 9 ** 9 }}\n", r":13: load.requests has an expression"),
        (RECIPE + "  requests: ${{ concurency }}\n", r'Did you mean "concurrency"'),
        (RECIPE + "timeouts: {job: soon}\n", r":13: timeouts.job must be seconds"),
        (
            RECIPE + "sweep:\n  load.isl: ${{ range(1, 1000) }}\n  load.osl: ${{ range(1, 1000) }}\n",
            "the limit is 100,000",
        ),
        ("", ":1: the file is empty"),
        ("- a\n", ":1: must be a mapping"),
        (
            "a: &a [1,1,1,1,1,1,1,1,1]\n"
            + "".join(f"{b}: &{b} [{f'*{a},' * 9}]\n" for a, b in zip("abcdefgh", "bcdefghi", strict=True)),
            "aliases",
        ),
        ("#" * 5_000_001, "over 5 MB"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_mistake_is_named_with_its_line(text, message, tmp_path):
    with pytest.raises(sb.InputError, match=message) as raised:
        sb.Cluster().plan(read(tmp_path, text))
    assert str(raised.value).startswith(str(tmp_path / "recipe.yaml"))


def test_yamls_traps_do_not_change_what_was_typed(tmp_path):
    args = (
        "{a: 0.10, b: 1:30:00, c: off, d: 1e5, e: 010, f: True, g: {t: 0.60, n: 1e3, mode: off}}\n"
        "    env: {A: 1, B: true, C: 0.10, D: no}"
    )
    recipe = read(tmp_path, RECIPE.replace("{max-model-len: 4096}", args).replace("256", "1e3"))
    process = worker(recipe)
    assert process["argv"][-13:] == [
        "--a",
        "0.10",
        "--b",
        "1:30:00",
        "--c",
        "off",
        "--d",
        "1e5",
        "--e",
        "010",
        "--f",
        "--g",
        '{"t":0.6,"n":1000,"mode":"off"}',
    ]
    assert [process["env"][name] for name in "ABCD"] == ["1", "true", "0.10", "no"]
    assert recipe.load.isl == 1000
    assert read(tmp_path, recipe.to_yaml()) == recipe


@given(
    st.text(st.characters(exclude_categories=["Cs", "Co"], exclude_characters="\0$<"))
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.integers(-99, 10**9)
)
def test_any_value_survives_being_written_and_read(value):
    assert yamlio.parse(yamlio.dump({"a": value, "b": [value]}), "text")[0] == {"a": value, "b": [value]}


def test_variants_sweeps_and_expressions_make_the_product():
    recipe = bench(
        {
            "load.concurrency": "${{ range(2, 7, 2) }}",
            "deployment.engine.args.max-num-seqs": "${{ 8 if concurrency <= 4 else isl // 2 }}",
        },
        variants={"one": {}, "two": {"deployment": {"workers": {"tp": 2}}}},
        sweep={"load.isl": [64, 128]},
    )
    points = sb.Cluster().plan(recipe).points
    assert len(points) == 12
    assert {(p.load.isl, p.concurrency, p.deployment.engine.args["max-num-seqs"]) for p in points} == {
        (64, 2, 8),
        (64, 4, 8),
        (64, 6, 32),
        (128, 2, 8),
        (128, 4, 8),
        (128, 6, 64),
    }


def test_set_wins_over_variants_and_sweeps_in_any_spelling():
    recipe = bench(
        variants={"a": {"deployment": {"engine": {"args": {"max_num_seqs": 1}}}}}, sweep={"load.isl": [1, 2]}
    )
    settings = parse_settings(["deployment.engine.args.--max-num-seqs=7", "load.isl=99", "load.concurrency=[3]"])
    (point,) = sb.Cluster().plan(recipe, set=settings).points
    assert (point.load.isl, point.concurrency, flag(worker(recipe, set=settings), "--max-num-seqs")) == (
        99,
        3,
        "7",
    )
    with pytest.raises(sb.InputError, match=re.escape('--set load.ils: load.ils is not a field. Did you mean "isl"?')):
        sb.Cluster().plan(recipe, set={"load.ils": 1})


def test_the_role_wins_and_each_kind_of_value_has_its_form():
    engine = {"on": True, "off": True, "list": [1, "a b"], "json": '{"x": 1}', "dash": "-v"}
    argv = worker(
        bench({"deployment.engine.args": engine, "deployment.workers.args": {"off": False, "json": {"y": 2}}})
    )["argv"]
    assert argv[argv.index("--on") :] == [
        "--on",
        "--list",
        "1",
        "a b",
        "--json",
        json.dumps({"x": 1, "y": 2}, separators=(",", ":")),
        "--dash=-v",
    ]


def test_a_spec_is_varied_without_mutation():
    first = bench()
    second = first.with_({"deployment.workers.tp": 4}, name="wider")
    assert (first.deployment.workers.tp, second.deployment.workers.tp, second.name) == (1, 4, "wider")
    with pytest.raises(TypeError, match="with_"):
        first.deployment.engine.args["x"] = 1
    with pytest.raises(sb.SlurmBenchError, match='Did you mean "tp"'):
        sb.Workers(tpp=8)


def test_an_unknown_key_in_a_cluster_file_is_an_error(tmp_path):
    (tmp_path / "site.yaml").write_text("partition: gpu\nacount: x\n")
    with pytest.raises(sb.InputError, match=r'site.yaml:2: acount is not a field. Did you mean "account"'):
        sb.Cluster.load(tmp_path / "site.yaml")
