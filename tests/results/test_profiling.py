"""A profile's plan, and what becomes of its result."""

import itertools
import json
from pathlib import Path
from types import SimpleNamespace

import pytest

import slurm_bench as sb
from slurm_bench.node.supervisor.profiling.window import Window
from tests.helpers.support import SPLIT, bench, by_name, cli, events, flag, plan, rehearse, simulate

pytestmark = pytest.mark.slow

LOAD = {"load.osl": 48, "load.requests": 8}


def test_a_point_is_profiled_by_its_name_and_the_profile_never_stands_in_for_it():
    run = rehearse(SPLIT, LOAD)
    done = cli("profile", run.path, "small-c2", "--roles=decode", "--steps=5", "--wait").ok()
    plain, profiled = run.results()
    assert (profiled.parent, profiled.profiled, plain.profiled) == (plain.id, True, False)
    (role,) = profiled.profile["roles"]
    assert (role["worker"], role["total_ms"]) == ("decode-0", 5)
    assert role["kernels"][0] == {"name": "simulated_attention", "calls": 5, "ms": 3}
    assert len(list(profiled.folder.glob("traces/decode-0/*.trace.json.gz"))) == 1
    pages = [done.out, run.results()._repr_html_(), sb.report(run).read_text(), sb.report(run, format="md").read_text()]
    assert all("60.0%" in page and "rofiled" in page for page in pages)
    assert run.results().kernels().share.sum() == pytest.approx(1)
    assert [row.id for row in run.results().succeeded()] == [plain.id] and len(run.to_inferencex()) == 1
    assert run.rerun("small-c2").resubmitted == [plain.id]
    run.wait(120, progress=False)


def test_a_run_of_profiles_alone_has_no_best_no_claim_and_nothing_to_reuse():
    run = rehearse(LOAD, profile="torch")
    Path("claims.yaml").write_text("{metric: requests, min: 1}")
    assert run.results().best() is None and not run.check("claims.yaml")[0].ok
    again = sb.Cluster.load("local").submit(bench(LOAD), rehearse=True, reuse=run)
    assert not again.wait(120, progress=False).points[0].reused
    assert not sb.compare(run, again).contests


def test_compare_shows_the_kernels_that_changed():
    variants = {"stock": {}, "patched": simulate("speed=2")}
    run = rehearse(LOAD, {"load.concurrency": [2, 3]}, profile={"steps": 10}, variants=variants)
    assert len(events(run.path, "servers_starting")) == 2
    first, _ = cli("compare", run.path, "--json").ok().json["profiles"]
    moved = first["kernels"][0]
    assert (moved["name"], moved["a"]["ms"], moved["b"]["ms"], first["total_ms"]) == (
        "simulated_attention",
        6,
        3,
        [10, 7],
    )
    assert "-50%" in cli("compare", run.path).ok().out and "-50%" in sb.report(run).read_text()
    assert "Only profiled points have succeeded" in sb.report(run).read_text()


def test_the_window_opens_though_the_engines_gauge_of_running_requests_never_moves():
    ended, opened_at = itertools.count(), []
    servers = SimpleNamespace(workers=["w"], processes={"w": SimpleNamespace(role="decode")})
    servers.agents = SimpleNamespace(background=lambda work: work())
    telemetry = SimpleNamespace(servers=servers, sample=lambda name: {"requests": next(ended), "running": 0})

    class Watched(Window):
        def _open(self, leader):
            opened_at.append(next(ended) - 1)
            self.asked[leader.name] = None

    load = SimpleNamespace(requests=10, concurrency=2, duration=None, is_open=False)
    capture = SimpleNamespace(routes=SimpleNamespace(start="/start"))
    Watched(telemetry, [SimpleNamespace(name="w", role="decode", capture=capture)], load, warmup=0)
    assert opened_at == [6]


def test_a_worker_that_will_not_record_fails_its_point_with_the_reason():
    unwilling = {"deployment.engine.args.profiler-config": {"torch_profiler_dir": ""}}
    (row,) = rehearse(LOAD, unwilling, profile="torch").results()
    assert (row.state, row.error["kind"]) == ("failed", "profile") and "would not record: 404" in row.error["message"]


def test_only_the_first_worker_of_each_chosen_role_records():
    job = plan(SPLIT, {"profile": {"kind": "rocprofv3", "roles": "decode"}}, runtime="docker").jobs[0]
    assert [process["name"] for process in job.processes if "capture" in process] == ["decode-0"]
    decode = by_name(job)["decode-0"]
    assert decode["capture"]["routes"]["body"] == {"num_steps": 20, "activities": ["ROCPROF"], "with_stack": False}
    words = decode["launcher"][decode["launcher"].index("rocprofv3") :]
    assert {"--kernel-trace", "--selected-regions"} <= set(words[: words.index("--")])
    assert "--admin-api-key" in decode["argv"] and job.task.needs_api_key


def test_vllms_prefill_is_stopped_by_its_requests_as_its_empty_steps_would_use_up_the_window():
    prefill, decode = plan({"deployment": {"prefill": {}, "decode": {}}, "profile": "torch"}).jobs[0].processes[:2]
    assert ["max_iterations" in flag(worker, "--profiler-config") for worker in (prefill, decode)] == [False, True]
    assert [worker["capture"]["routes"]["counts_requests"] for worker in (prefill, decode)] == [True, False]


def test_nsys_records_the_range_that_vllm_opens():
    worker = plan({"deployment.hardware": "h100", "profile": {"kind": "nsys", "steps": 7}}).jobs[0].processes[0]
    assert json.loads(flag(worker, "--profiler-config")) == {"profiler": "cuda", "max_iterations": 7}
    assert worker["launcher"][:2] == ["nsys", "profile"] and "--capture-range=cudaProfilerApi" in worker["launcher"]
    assert worker["env"]["VLLM_WORKER_MULTIPROC_METHOD"] == "spawn"


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"profile": "nsys"}, "does not run on mi355x"),
        ({"profile": "rocprof"}, "vllm cannot open a window"),
        ({"profile.roles": ["decode"]}, "names decode, and the deployment has workers"),
        ({"profile": "perf"}, "must be 'torch', 'nsys' or 'rocprof'"),
        ({"profile": "torch", "load.repeats": 2}, "has one window"),
        ({"profile": "torch", "deployment.engine": {"kind": "custom", "command": "x {port}"}}, "custom cannot"),
        ({"profile": "torch", "load.concurrency": None, "search.where": "ttft_p90_ms < 9"}, "would mislead a search"),
    ],
)
def test_a_profile_that_cannot_be_taken_is_refused(changes, said):
    with pytest.raises(sb.InputError, match=said):
        plan(changes)
