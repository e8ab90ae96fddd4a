"""A value in the form that a stranger would type works, or gets the form to type. None is misread in silence."""

import itertools
import re
from datetime import timedelta
from pathlib import Path

import numpy
import pytest

import slurm_bench as sb
from slurm_bench.results.comparison.iso import parse_targets
from slurm_bench.spec.conditions import parse_condition
from slurm_bench.spec.parsing import merge, yamlio
from tests.helpers.made_up import made_up

BASE = {
    "name": "forms",
    "deployment": {"model": "org/model", "hardware": "h100", "engine": "vllm", "workers": {"count": 2}},
    "load": {"isl": 8192, "osl": 128, "concurrency": 4},
}


def ids(bench, **options):
    return [point.id for point in sb.Cluster().plan(bench, **options).points]


def ways_to_type(path, text):
    """Plan a setting as `--set`, in a recipe file, in a variant, and as a string in Python."""
    base, typed = sb.Benchmark(**BASE), merge.parse_settings([f"{path}={text}"])
    Path("recipe.yaml").write_text(yamlio.dump(merge.apply(BASE, {path: "TEXT"})).replace("TEXT", text))
    yield lambda: ids(base, set=typed)
    yield lambda: ids(sb.Benchmark.from_yaml("recipe.yaml"))
    yield lambda: ids(base.with_(variants={"forms": typed}))
    if not text.startswith(("[", "{")):
        yield lambda: ids(sb.Benchmark(**merge.apply(BASE, {path: text})))


def digests(point_ids):
    return [each.rpartition("-")[2] for each in point_ids]


@pytest.mark.parametrize(
    ("path", "text", "plain"),
    [
        ("load.isl", "4k", 4096),
        ("load.isl", "4K", 4096),
        ("load.isl", "1.5k", 1536),
        ("load.isl", "1M", 1048576),
        ("load.isl", "1e3", 1000),
        ("load.isl", "4_096", 4096),
        ("load.osl", "1k", 1024),
        ("load.shared_prefix", "2k", 2048),
        ("load.concurrency", "16,32", [16, 32]),
        ("load.concurrency", "16, 32", [16, 32]),
        ("load.concurrency", "16 32", [16, 32]),
        ("load.concurrency", "(16, 32)", [16, 32]),
        ("load.concurrency", "64,128", [64, 128]),
        ("load.concurrency", "100,200,300", [100, 200, 300]),
        ("load.concurrency", "[8,192]", [8, 192]),
        ("load.duration", "5min", 300),
        ("load.duration", "5 minutes", 300),
        ("load.duration", "1h 30m", 5400),
        ("load.duration", "1m30", 90),
        ("load.duration", "1e2", 100),
        ("load.rate", "2.5/s", 2.5),
        ("load.rate", "2 QPS", 2),
        ("load.rate", "600/min", 10),
        ("load.range_ratio", "57%", 0.57),
        ("load.tolerance.failed_requests", "0.7%", 0.007),
        ("load.goodput.ttft_ms", "2s", 2000),
        ("load.goodput.ttft_ms", "1.001s", 1001),
        ("load.goodput.tpot_ms", "25ms", 25),
    ],
)
def test_a_natural_form_gives_the_point_of_the_plain_one(path, text, plain):
    expected = digests(ids(sb.Benchmark(**BASE), set={path: plain}))
    assert expected != digests(ids(sb.Benchmark(**BASE)))
    for plan in ways_to_type(path, text):
        assert digests(plan()) == expected


@pytest.mark.parametrize(
    ("path", "text", "form"),
    [
        ("load.isl", "8,192", "write 8192"),
        ("load.isl", "128,256", "For several, use a sweep"),
        ("load.isl", "[1024,8192]", "--set 'sweep.load.isl=[1024, 8192]'"),
        ("load.isl", "1k,8k", 'sweep={"load.isl": ["1k", "8k"]}'),
        ("load.duration", "[1m, 2m]", 'sweep={"load.duration": ["1m", "2m"]}'),
        ("deployment.engine.image", "[a, b]", 'sweep.deployment.engine.image=["a", "b"]'),
        ("load.isl", "1024 tokens", "without a unit"),
        ("load.rate", "[1, 2.5]", "sweep: {load.rate: [1, 2.5]}"),
        ("load.rate", "0,5", "Write 0.5"),
        ("load.rate", "20/gpu", "600/min"),
        ("timeouts.job", "30:00", "Write 0:30:00 for minutes and seconds"),
        ("deployment.engine.args.max-num-seqs", "64,128", "'sweep.deployment.engine.args.max-num-seqs=[64, 128]'"),
        ("deployment.workers.args.gpu-memory-utilization", "[0.8, 0.9]", "utilization=[0.8, 0.9]'"),
        ("deployment.engine.args.gpu-memory-utilization", "0,8", "Write 0.8"),
        ("deployment.engine.args.max-num-batched-tokens", "8k,16K", 'tokens=["8k", "16K"]'),
        ("deployment.engine.args.max-num-batched-tokens", "8,192", "write 8192"),
        ("load.rate", "inf", "Leave it out"),
        ("load.requests", "1k", "Write 1000 or 1024"),
        ("load.concurrency", "8,192", "write 8192. For two points, write [8, 192]"),
        ("load.concurrency", "512, 1,024", "write 1024"),
        ("load.concurrency", "[512, 1,024]", "Write 1024"),
        ("load.concurrency", "1k", "Write 1000 or 1024"),
        ("load.concurrency", "range(8, 33, 8)", "${{ range(8, 33, 8) }}"),
        ("load.concurrency", "16-64", "16,32,64"),
        ("load.duration", "1h30", "1h30m"),
        ("load.duration", "5 10", "90s"),
        ("load.duration", "1:30", "1:30:00"),
        ("load.range_ratio", "80", "write 80%"),
        ("load.goodput", "2000", "ttft_ms, tpot_ms, e2e_ms"),
        ("deployment.workers.tp", "[1, 2]", "sweep.deployment.workers.tp=[1, 2]"),
        ("deployment.workers.env", "A=1", "{A: VALUE}"),
    ],
)
def test_a_form_with_no_single_meaning_gets_the_form_to_type(path, text, form):
    for plan in ways_to_type(path, text):
        with pytest.raises(sb.InputError, match=re.escape(form)):
            plan()


def test_the_sweep_that_a_list_of_lengths_is_told_to_use_works():
    with pytest.raises(sb.InputError) as error:
        sb.Load(isl=[1024, "8k"], osl=8)
    settings = merge.parse_settings([re.search("--set '(.*?)'", str(error.value))[1]])
    assert [point.load.isl for point in sb.Cluster().plan(sb.Benchmark(**BASE), set=settings).points] == [1024, 8192]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("sweep.load.isl=1k,8k", "--set: sweep.load.isl needs brackets. To measure each value, write [1k, 8k]."),
        ("sweep.deployment.engine.args.max-num-seqs=64,128", "write [64, 128]"),
        ("sweep.deployment.engine.args.kv-cache-dtype=auto,fp8", "write [auto, fp8]"),
        ("sweep.load.isl=1,024", "write 1024"),
        ("sweep.load.isl=[1k, many]", "--set sweep.load.isl: load.isl must be"),
        ("sweep.isl=[1k, 8k]", 'Did you mean "load.isl"?'),
        ("variants.a.tp=2", 'Did you mean "deployment.workers.tp"?'),
        ("isl=1k", 'Did you mean "load.isl"?'),
        ("image=a", 'Did you mean "deployment.engine.image"?'),
        ("workers.tp=2", 'Did you mean "deployment.workers.tp"?'),
        ("workers.max-num-seqs=8", 'Did you mean "deployment.workers.args.max-num-seqs"?'),
        ("engine.NCCL_DEBUG=INFO", 'Did you mean "deployment.engine.env.NCCL_DEBUG"?'),
        ("max-num-seqs=8", 'Did you mean "deployment.engine.args.max-num-seqs"?'),
        ("max-parallel=2", 'Did you mean "max_parallel"?'),
    ],
)
def test_a_mistyped_setting_gets_the_form_to_type(setting, message):
    with pytest.raises(sb.InputError, match=re.escape(message)):
        ids(sb.Benchmark(**BASE), set=merge.parse_settings([setting]))


@pytest.mark.parametrize(
    ("setting", "points"),
    [
        ("sweep.load.concurrency=16,32", 2),
        ("sweep.load.osl=${{ range(8, 25, 8) }}", 3),
        ('sweep.deployment.engine.env.NCCL_IB_HCA=["mlx5_0,mlx5_1"]', 1),
        ("deployment.engine.args.cudagraph-capture-sizes=[1, 2, 4]", 1),
        ("deployment.engine.args.a-newer-flag=64,128", 1),
        ("deployment.engine.args.max-num-seqs=[64]", 1),
        ("deployment.engine.args.max-num-batched-tokens=16k", 1),
    ],
)
def test_lists_and_commas_pass_where_they_can_work(setting, points):
    assert len(ids(sb.Benchmark(**BASE), set=merge.parse_settings([setting]))) == points


@pytest.mark.parametrize(
    ("flag", "message"),
    [("context-length", "is 8k, which the engine reads as 8000"), ("chunked-prefill-size", "Write 8000 or 8192")],
)
def test_a_suffix_in_a_flag_is_read_as_the_engine_reads_it(flag, message):
    with pytest.raises(sb.InputError, match=message):
        ids(sb.Benchmark(**BASE), set={"deployment.engine": {"kind": "sglang", "args": {flag: "8k"}}})


def test_a_swept_length_is_a_number_in_the_results_and_in_expressions():
    bench = sb.Benchmark(**BASE, sweep={"load.isl": ["1k", "8K"], "load.osl": ["${{ isl // 8 }}"]})
    points = sb.Cluster().plan(bench).points
    assert [(point.swept["load.isl"], point.load.osl) for point in points] == [(1024, 128), (8192, 1024)]


def test_a_sweep_that_splits_a_number_at_its_comma_is_refused():
    with pytest.raises(sb.InputError, match="Write 4096"):
        sb.Benchmark(**BASE).with_(merge.parse_settings(["sweep.load.isl=[512, 4,096]"]))


@pytest.mark.parametrize(
    ("path", "value", "plain"),
    [
        ("load.isl", numpy.int64(512), 512),
        ("load.range_ratio", numpy.float64(0.5), 0.5),
        ("load.ignore_eos", numpy.False_, False),
        ("load.concurrency", 2 ** numpy.arange(3), [1, 2, 4]),
        ("load.concurrency", list(numpy.arange(1, 3)), [1, 2]),
        ("load.concurrency", range(8, 25, 8), [8, 16, 24]),
        ("load.concurrency", (1, 8), [1, 8]),
        ("load.concurrency", {64, 8}, [8, 64]),
        ("load.duration", timedelta(minutes=5), 300),
        ("load.goodput.ttft_ms", timedelta(seconds=1.5), 1500),
        ("deployment.model", Path("/models/m"), "/models/m"),
        ("deployment.workers.args.max-num-seqs", numpy.int32(8), 8),
        ("deployment.workers.args.cudagraph-capture-sizes", numpy.array([1, 2]), [1, 2]),
        ("deployment.workers.env.LEVEL", numpy.int64(1), 1),
    ],
)
def test_a_python_value_gives_the_point_of_the_plain_one(path, value, plain):
    base = sb.Benchmark(**BASE)
    expected = ids(base, set={path: plain})
    assert ids(base, set={path: value}) == expected
    assert ids(base.with_({path: value})) == expected
    assert ids(sb.Benchmark(**merge.apply(BASE, {path: value}))) == expected


def test_names_and_arguments_may_be_one_string():
    cluster = sb.Cluster(secrets="HF_TOKEN,WANDB_API_KEY", fabric={"devices": "rdma0, rdma1"}, time=timedelta(hours=2))
    assert (cluster.secrets, cluster.fabric.devices) == (("HF_TOKEN", "WANDB_API_KEY"), ("rdma0", "rdma1"))
    assert cluster.time == 7200
    assert sb.Profile(roles="prefill,decode").roles == ("prefill", "decode")
    assert sb.Cluster(runtime_args="--shm-size 8g").runtime_args == ("--shm-size", "8g")
    assert sb.Cluster(runtime_args="--env=A=b c").runtime_args == ("--env=A=b c",)


@pytest.mark.parametrize(
    ("text", "plain"),
    [
        ("ttft_p90_ms <= 2s", "ttft_p90_ms <= 2000"),
        ("e2e_p90_ms<1min and (25 ms>=tpot_p90_ms)", "e2e_p90_ms<60000 and (25>=tpot_p90_ms)"),
        ("0.5s < ttft_p90_ms < 1.5s", "500 < ttft_p90_ms < 1500"),
        ("duration_s > 2m", "duration_s > 120.0"),
        ("isl == 8k and not load.osl > 1K", "isl == 8192 and not load.osl > 1024"),
        ("kv_use_max < 90% or gpu_use_percent > 90%", "kv_use_max < 0.9 or gpu_use_percent > 90.0"),
        ("variant == '2s' and ttft_p90_ms < 2s", "variant == '2s' and ttft_p90_ms < 2000"),
    ],
)
def test_a_condition_takes_units(text, plain):
    assert parse_condition(text).text == plain


@pytest.mark.parametrize(
    "text", ["ttft_p90_ms / 1000 <= 2s", "ttft_p90_ms <= 2k", "output_tokens_per_s > 2k", "ttft_p90_ms < 50%"]
)
def test_a_unit_that_could_be_misread_in_a_condition_is_refused(text):
    with pytest.raises(ValueError, match="Write plain numbers"):
        parse_condition(text)


@pytest.mark.parametrize(("engine", "router"), [("sglang", "sglang-router"), ("vllm", "vllm-router")])
def test_a_router_without_a_kind_follows_the_engine_of_each_variant(engine, router):
    bench = sb.Benchmark(**BASE).with_({"deployment.router.count": 2}, variants={"a": {"deployment.engine": engine}})
    bench.to_yaml("recipe.yaml")
    (point,) = sb.Cluster().plan("recipe.yaml").points
    assert (point.deployment.router.kind, point.deployment.router.count) == (router, 2)
    assert ids(bench, set={"deployment.router.kind": router}) == [point.id]


def test_stacked_overrides_of_a_router_do_what_they_do_one_after_another():
    base = {"router": {"kind": "dynamo", "count": 4, "policy": "kv"}}
    layers = ["dynamo", "atomesh", {"kind": "vllm-router", "count": 2}, {"replace": True, "kind": "atomesh"}, None]
    for stack in itertools.product(({"router": layer} for layer in layers), repeat=3):
        one_by_one = base
        for layer in stack:
            one_by_one = merge.apply(one_by_one, layer)
        assert merge.apply(base, merge.compose(*stack)) == one_by_one, stack


def test_a_router_keeps_its_count_when_a_variant_and_a_setting_both_change_its_kind():
    bench = sb.Benchmark(**BASE, variants={"a": {"deployment.router": "sglang-router"}})
    bench = sb.Benchmark(**merge.apply(bench.to_dict(), {"deployment.router": {"kind": "dynamo", "count": 2}}))
    bench.with_({"deployment.router": "vllm-router"}).to_yaml("recipe.yaml")
    (point,) = sb.Cluster().plan("recipe.yaml").points
    assert (point.deployment.router.kind, point.deployment.router.count) == ("vllm-router", 2)


def test_a_level_to_compare_at_takes_a_unit():
    assert parse_targets(["ttft_p90_ms=2s", "tpot_p90_ms = 25ms"], "requests_per_s") == [
        ("ttft_p90_ms", 2000),
        ("tpot_p90_ms", 25),
    ]


def test_a_time_to_wait_takes_a_unit():
    run = made_up("run", sb.Benchmark(**BASE))
    assert run.wait("5min", progress=False).done
    with pytest.raises(sb.InputError, match="timeout must be seconds, or a time such as 90s"):
        run.wait("soon")
