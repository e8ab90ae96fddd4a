"""What the user wrote is what runs, however it was written."""

import json
import shlex
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

import slurm_bench as sb
from slurm_bench.spec.parsing import merge, yamlio
from tests.helpers.support import bench, plan

DEP8 = {"tp": 1, "dp": 8, "ep": 8, "moe": "mori", "count": 2, "args": {"max-running-requests": 64}}
ARGUMENTS = {
    "mem-fraction-static": st.sampled_from([0.85, 1]),
    "cuda-graph-bs": st.sampled_from([[8], [1, 2]]),
    "random-seed": st.sampled_from([-1, 7]),
    "trust-remote-code": st.just(True),
    "json-model-override-args": st.sampled_from([{"a": 1}, {"a": {"b": "two words"}, "c": 0.5}]),
}
WORKERS = st.fixed_dictionaries(
    {},
    optional={
        "tp": st.sampled_from([1, 4]),
        "dp": st.sampled_from([1, 2]),
        "ep": st.just(1),
        "count": st.sampled_from([1, 2]),
        "args": st.fixed_dictionaries({}, optional=ARGUMENTS),
    },
)
LOADS = st.fixed_dictionaries(
    {"isl": st.just(64), "osl": st.just(8)},
    optional={
        "concurrency": st.sampled_from([1, 4]),
        "rate": st.just(20),
        "window": st.sampled_from(["steady", "whole"]),
        "range_ratio": st.sampled_from([1, 0.5]),
        "seed": st.sampled_from([0, 3]),
    },
)
OTHER_LOAD = {"isl": 128, "osl": 16, "concurrency": [2, 32], "window": "whole", "range_ratio": 0.8, "seed": 9}


def recipe(workers, load, **more):
    deployment = {"model": "org/model", "hardware": "mi355x", "engine": {"kind": "sglang"}, "workers": workers}
    return {"name": "one", "deployment": deployment, "load": load, **more}


def pasted(args):
    def words(value):
        values = value if isinstance(value, list) else [value]
        return [] if value is True else [json.dumps(each) for each in values]

    return shlex.join(word for flag, value in args.items() for word in (f"--{flag}", *words(value)))


def digests(benchmark, **options):
    return [point.digest for point in sb.Cluster().plan(benchmark, **options).points]


def from_file(name, data):
    Path(name).write_text(yamlio.dump(data))
    return sb.Benchmark.from_yaml(name)


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(WORKERS, LOADS)
def test_one_benchmark_plans_the_same_however_it_is_spelled(workers, load):
    objects = {"deployment.workers": sb.Workers(**workers), "load": sb.Load(**load)}
    resets = {"deployment.workers": dict.fromkeys(DEP8) | workers, "load": dict.fromkeys(OTHER_LOAD) | load}
    resets["deployment.workers"]["args"] = {"max-running-requests": None, **workers.get("args", {})}
    leaves = {f"{path}.{name}": value for path, fields in resets.items() for name, value in fields.items()}
    assignments = merge.parse_settings(f"{path}={json.dumps(value)}" for path, value in leaves.items())
    other = from_file("base.yaml", recipe(DEP8, OTHER_LOAD))
    varied = other.with_(
        variants={"a": {"load": {"concurrency": [8, 16]}, "deployment.workers.count": 3}},
        sweep={"load.seed": [1, 2], "deployment.workers": [{"count": 1}, {"count": 4}]},
    )
    deployment = sb.Aggregated(model="org/model", hardware="mi355x", engine=sb.SGLang(), workers=sb.Workers(**workers))
    spellings = {
        "YAML": from_file("plain.yaml", recipe(workers, load)),
        "objects": sb.Benchmark(name="one", deployment=deployment, load=sb.Load(**load)),
        "pasted": from_file("pasted.yaml", recipe({**workers, "args": pasted(workers.get("args", {}))}, load)),
        "a variant of objects": other.with_(variants={"a": objects}),
        "a variant of mappings": other.with_(variants={"a": resets}),
        "a sweep": other.with_(sweep={path: [value] for path, value in objects.items()}),
        "extends": from_file("child.yaml", {"extends": "base.yaml", **merge.compose(resets)}),
        "with_ objects": varied.with_(objects),
        "with_ keywords": varied.with_(deployment=deployment, load=objects["load"]),
        "with_ paths": varied.with_(leaves),
    }
    planned = {name: digests(benchmark) for name, benchmark in spellings.items()}
    planned |= {f"{name}, saved": digests(from_file("saved.yaml", one.to_dict())) for name, one in spellings.items()}
    planned |= {"set objects": digests(varied, set=objects), "--set": digests(varied, set=assignments)}
    (expected,) = planned["YAML"]
    assert planned == {name: [expected] for name in planned}


@pytest.mark.parametrize("workers", [sb.Workers(tp=4), sb.Workers(tp=4, dp=1, ep=1, moe=None)], ids=repr)
def test_an_object_stands_for_exactly_what_it_shows(workers):
    base = sb.Benchmark.parse(recipe(DEP8, {"isl": 64, "osl": 8}))
    changed = [
        base.with_(variants={"a": {"deployment": {"workers": workers}}}),
        base.with_(sweep={"deployment.workers": [workers]}),
        base.with_({"deployment.workers": workers}),
    ]
    assert [sb.Cluster().plan(one).jobs[0].gpus for one in changed] == [4, 4, 4]


def test_a_swept_object_is_shown_as_it_was_written():
    planned = sb.Cluster().plan(bench(sweep={"deployment.workers": [sb.Workers(tp=1), sb.Workers(tp=2)]}))
    assert [(p.label, p.swept["deployment.workers"]) for p in planned.points] == [
        ("TP1", {"tp": 1}),
        ("TP2", {"tp": 2}),
    ]


def test_with_wins_over_variants_as_set_does():
    shipped, change = sb.Benchmark.from_yaml("dsr1-fp4-mi355x-disagg"), {"load.concurrency": [4]}
    assert [point.concurrency for point in sb.Cluster().plan(shipped.with_(change)).points] == [4] * 4
    assert digests(shipped.with_(change)) == digests(shipped, set=change)


def test_a_later_sweep_wins_over_an_earlier_with():
    swept = bench().with_({"load.osl": 4}).with_(sweep={"load.osl": [1, 2]})
    assert [point.load.osl for point in sb.Cluster().plan(swept).points] == [1, 2]


def test_a_childs_variant_wins_however_the_base_spelled_the_path():
    from_file("base.yaml", bench(variants={"a": {"load": {"osl": 2}, "load.concurrency": 4}}).to_dict())
    child = from_file("child.yaml", {"extends": "base.yaml", "variants": {"a": {"load": {"concurrency": 8}}}})
    assert [(point.concurrency, point.load.osl) for point in sb.Cluster().plan(child).points] == [(8, 2)]


def test_a_concurrency_of_one_that_was_given_is_not_taken_for_the_default():
    search = {"search": {"where": "ttft_p90_ms <= 100", "rate": {"max": 10}}}
    for changes in (search, {"load.rate": 5}):
        assert plan({"load.concurrency": 1}, changes).points[0].concurrency == 1
        assert plan({"load.concurrency": None}, changes).points[0].concurrency == 1024
    Path("t.jsonl").write_text('{"timestamp": 0, "input_length": 8, "output_length": 2}\n')
    with pytest.raises(sb.InputError, match="at 1 no trace keeps its times"):
        plan({"load": sb.Load(trace="t.jsonl", concurrency=1)})


@pytest.mark.parametrize(
    ("time", "minutes"),
    [("240", 240), ("'240'", 240), ("4h", 240), ("4:00:00", 240), ("90:30", 91), ("1-12", 2160), ("7200s", 120)],
)
def test_a_clusters_time_is_read_as_slurm_reads_it(time, minutes):
    Path("site.yaml").write_text(f"time: {time}\n")
    cluster = sb.Cluster.load("site.yaml")
    for same in (cluster, cluster.with_(name="copy"), sb.Cluster(time=cluster.time)):
        assert f"--time={minutes}\n" in same.plan(bench()).jobs[0].script


def test_a_time_limit_below_the_start_up_limit_is_warned_of():
    assert any("may take 1 h to start" in warning for warning in plan({"timeouts.job": 240}).warnings)
    assert not any("to start" in warning for warning in plan({"timeouts": {"job": 240, "startup": 60}}).warnings)


def test_a_swept_section_keeps_a_swept_field_of_its_own():
    sweep = {"deployment.workers.tp": [1, 2], "deployment.workers": [sb.Workers(count=1), sb.Workers(count=3)]}
    assert [job.gpus for job in sb.Cluster().plan(bench(sweep=sweep)).jobs] == [1, 3, 2, 6]


@pytest.mark.parametrize("value", [True, None])
def test_a_flag_replaces_its_pasted_opposite(value):
    change = {"deployment.engine.args.enable-prefix-caching": value}
    assert digests(bench({"deployment.engine.args": "--no-enable-prefix-caching"}), set=change) == digests(
        bench(change)
    )


@pytest.mark.parametrize(
    "path", ["deployment.engine.args.speculative-config", "deployment.engine.env", "load.extra_body"]
)
def test_the_replace_mark_never_reaches_a_program(path):
    with pytest.raises(sb.InputError, match="cannot hold `replace: true`"):
        digests(bench(), set={path: {"replace": True, "a": 1}})


def test_setting_an_engines_flag_that_every_role_overrides_is_refused():
    shadowed = bench({"deployment.workers.args.max-num-seqs": 16})
    with pytest.raises(sb.InputError, match=r"no effect.*Set deployment.workers.args.max-num-seqs"):
        digests(shadowed, set={"deployment.engine.args.max_num_seqs": 99})
