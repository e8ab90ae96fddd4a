"""Whole jobs on the local cluster."""

import json
import os
import signal
import sys
import textwrap

import pytest

import slurm_bench as sb
from tests.helpers.support import (
    ROOT,
    SPLIT,
    bench,
    events,
    eventually,
    processes_in,
    program,
    rehearse,
    simulate,
    tool,
)

pytestmark = pytest.mark.slow

NASTY = 'it\'s "$(touch pwned)" `id` \\n {port}\n; second line é'
SERVER = f"""#!{sys.executable}
import json, os, sys
sys.path.insert(0, {str(ROOT)!r})
json.dump([sys.argv, dict(os.environ)], open(os.environ["SEEN"], "w"))
print('{{"slurm_bench": a line like the messages of our client')
print("token is", os.environ.get("HF_TOKEN"), flush=True)
from slurm_bench.node.simulator.server import main
main([json.dumps(dict(engine="custom", role="worker", gpus=1, host=sys.argv[1], port=sys.argv[2], user_flags=[]))])
"""


def real(tmp_path, *changes, **cluster):
    """A run that is no rehearsal: a custom engine that records how it was started."""
    engine = {
        "kind": "custom",
        "command": [str(program(tmp_path / "bin", "server", SERVER)), "{host}", "{port}"],
        "env": {"SEEN": str(tmp_path / "seen")},
    }
    run = sb.Cluster.load("local").with_(**cluster).submit(bench({"deployment.engine": engine}, *changes))
    run.wait(120, progress=False)
    return run


def test_values_reach_the_process_unchanged_and_secrets_reach_no_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hunter2-hunter2")
    run = real(
        tmp_path,
        {"deployment.engine.args.note": NASTY, "deployment.engine.env.NOTE": NASTY},
        secrets=["HF_TOKEN"],
        env={"SITE": NASTY},
    )
    argv, env = json.loads((tmp_path / "seen").read_text())
    assert (argv[-1], env["NOTE"], env["SITE"], env["HF_TOKEN"]) == (NASTY, NASTY, NASTY, "hunter2-hunter2")
    assert run.status().state == "succeeded" and run.results()[0].simulated is False
    assert "token is [secret]" in run.logs("worker")["jobs/small/logs/worker-0.log"]
    assert not list(tmp_path.rglob("pwned"))
    assert not [path for path in run.path.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


@pytest.mark.parametrize(
    ("command", "kind", "said"),
    [
        ("sh -c 'echo last words; exit 7' {port}", "server_crash", "exited with code 7"),
        ("no-such-engine {port}", "image", "no-such-engine"),
    ],
)
def test_a_server_that_exits_fails_the_job_with_the_end_of_its_log(tmp_path, command, kind, said):
    error = real(tmp_path, {"deployment.engine.command": command}).status().points[0].error
    assert (
        error["kind"] == kind
        and said in error["message"]
        and ("last words" in error["message"]) == (kind == "server_crash")
    )


def test_a_child_that_daemonizes_does_not_outlive_the_job(tmp_path):
    run = real(
        tmp_path, {"deployment.engine.command": "sh -c '(setsid sleep 300 &); sleep 300' {port}", "timeouts.startup": 1}
    )
    assert run.status().points[0].error["kind"] == "startup_timeout"
    eventually(lambda: not processes_in(run.path), 10)


def test_nothing_survives_a_killed_agent():
    run = sb.Cluster.load("local").submit(bench({"load.duration": 300, "load.requests": None}), rehearse=True)
    eventually(lambda: events(run.path, "point_started"))
    agents = [pid for pid, command in processes_in(run.path) if command.endswith("agent ")]
    os.kill(min(agents), signal.SIGKILL)
    assert run.wait(60, progress=False).points[0].error["kind"] == "node_failure"
    eventually(lambda: not processes_in(run.path), 10)


def test_a_port_that_was_taken_meanwhile_is_chosen_anew():
    run = rehearse(simulate("fault=port,once"))
    assert run.status().state == "succeeded" and len(events(run.path, "servers_starting")) == 2


def test_a_stranger_on_the_servers_port_is_neither_measured_nor_ended(tmp_path):
    import http.server
    import threading

    class Healthy(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()

    run = sb.Cluster.load("local").submit(bench(simulate("startup_s=3")), rehearse=True)
    port = eventually(lambda: events(run.path, "servers_starting"))[0]["ports"]["worker-0.http"]
    with http.server.HTTPServer(("127.0.0.1", port), Healthy) as stranger:
        threading.Thread(target=stranger.serve_forever, daemon=True).start()
        assert run.wait(60, progress=False).state == "succeeded"
        stranger.shutdown()
    assert "not ours" in events(run.path, "port_taken")[0]["message"]


def test_a_healthy_server_that_refuses_every_request_gets_no_load():
    run = rehearse(simulate("status=503"), {"timeouts.startup": 3})
    assert run.status().points[0].error["kind"] == "request_errors" and not events(run.path, "point_started")


def test_pack_runs_deployments_in_turn_and_one_failure_spares_the_others():
    run = rehearse(pack=True, variants={"bad": simulate("fault=oom"), "good": {}})
    assert len(run.status().jobs) == 1 and [point.state for point in run.status().points] == ["failed", "succeeded"]


@pytest.mark.parametrize(
    "changes",
    [
        {"deployment.transfer": "nixl", "deployment.engine.kind": "vllm"},
        {"deployment.transfer": "mooncake", "deployment.engine.kind": "vllm"},
        {
            "deployment.engine.kind": "vllm",
            "deployment.prefill": {"tp": 16},
            "deployment.decode": {"count": 1, "tp": 1, "dp": 16, "ep": 16},
        },
        {
            "deployment.prefill": {"count": 3, "tp": 2},
            "deployment.decode": {"count": 1, "tp": 1, "dp": 16, "ep": 16, "moe": "mori"},
            "load.api": "chat",
        },
        {"deployment": {"workers": {"count": 2}}},
        {"deployment": {"workers": {"count": 2}, "router": "sglang-router"}, "deployment.engine.kind": "vllm"},
    ],
    ids=["nixl", "mooncake", "vllm-spanning", "sglang-spanning-chat", "replicas", "vllm-behind-sglang-router"],
)
def test_a_layout_comes_up_behind_its_real_router_and_every_worker_is_used(changes):
    (result,) = rehearse(SPLIT, changes, {"load.concurrency": 16}).results()
    assert result.state == "succeeded", result.error
    assert len(result.requests_by_rank) >= 2 and all(sum(ranks.values()) for ranks in result.requests_by_rank.values())


def test_power_and_price_give_tokens_per_joule_and_dollar_for_our_gpus_only(tmp_path):
    program(
        tmp_path / "bin",
        "nvidia-smi",
        'while :; do for n in 0 1 2 3; do echo "$n, GPU-$n, ${n}00.0, 512, 80"; done; '
        'case "$*" in *loop*) sleep 0.2;; *) exit;; esac; done',
    )
    site = {
        "env": {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "2,3"},
        "price_per_gpu_hour": 3.6,
    }
    run = rehearse(
        {"deployment.hardware": "h100", "deployment.workers.tp": 2, "load.duration": 1.5, "load.requests": None},
        cluster=site,
    )
    (result,) = run.results()
    assert (result.gpu_power_w, result.gpu_memory_max_mib) == (500, 512)
    assert result.output_tokens_per_joule == pytest.approx(result.output_tokens_per_s / 500)
    assert result.dollars_per_million_output_tokens == pytest.approx(2000 / result.output_tokens_per_s)
    assert {"kv_use", "power_w"} <= set(run.results().telemetry().metric)
    eventually(lambda: not processes_in(run.path), 10)


def test_a_custom_client_is_held_to_the_same_checks(tmp_path):
    client = program(
        tmp_path / "bin",
        "client",
        textwrap.dedent("""
        [ "$2" != 3 ] || { echo "RuntimeError: it broke"; exit 1; }
        now=$(date +%s)
        for n in $(seq $((now - 1)) $((now + 2))); do
            echo '{"start": '$n', "ttft_ms": 100, "e2e_ms": 1000, "input_tokens": 64, "output_tokens": '$((4 * $2))'}'
        done >"$1/records.jsonl"
    """),
    )
    run = rehearse(
        {
            "load": {
                "concurrency": [1, 3, 2],
                "requests": 4,
                "client": {"kind": "custom", "command": [str(client), "{out}", "{concurrency}"]},
            }
        }
    )
    short, good, broken = run.results()
    assert (short.error["kind"], broken.error["kind"], good.output_tokens_per_s) == ("token_mismatch", "client", 8)
    assert "it broke" in broken.error["message"] and len(events(run.path, "servers_starting")) == 1


@pytest.mark.needs("aiperf")
def test_the_builtin_client_and_aiperf_agree_on_a_server_with_known_timing():
    aiperf = {"programs": {"aiperf": str(tool("aiperf/bin/aiperf"))}}
    load = {
        "load": {"isl": 128, "osl": 11, "concurrency": 4, "requests": 8, "api": "chat", "goodput": {"ttft_ms": 60_000}}
    }
    run = rehearse(
        simulate("ttft_ms=1000,tpot_ms=200"),
        load,
        variants={"ours": {}, "theirs": {"load": {"client": "aiperf"}}},
        cluster=aiperf,
    )
    ours, theirs = run.results()
    assert (theirs.state, theirs.client, theirs.output_tokens) == ("succeeded", "aiperf", ours.output_tokens), (
        theirs.error
    )
    own = json.loads((theirs.folder / "aiperf" / "profile_export_aiperf.json").read_text())
    assert theirs.ttft_p50_ms == pytest.approx(own["time_to_first_token"]["p50"], rel=1e-3)
    assert theirs.tpot_p50_ms == pytest.approx(own["inter_token_latency"]["p50"], rel=1e-3)
    for name in ("output_tokens_per_s", "ttft_p50_ms", "tpot_p50_ms", "goodput_requests_per_s"):
        assert theirs[name] == pytest.approx(ours[name], rel=0.15)


DOCKER = f"""#!{sys.executable}
import json, os, subprocess, sys
args = sys.argv[1:]
print(json.dumps(args), file=open(os.environ["CALLS"], "a"))
if args[:2] == ["image", "inspect"]:
    print("org/engine@sha256:" + "a" * 64)
if args[0] == "run":
    sys.exit(subprocess.call(["/bin/sh", *args[args.index("--entrypoint") + 3 :]]))
"""


def test_a_container_is_removed_by_name_and_a_rerun_uses_the_recorded_digest(tmp_path):
    program(tmp_path / "bin", "docker", DOCKER)
    run = real(
        tmp_path,
        runtime="docker",
        env={"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "CALLS": str(tmp_path / "calls")},
    )
    assert run.rerun("*").wait(60, progress=False).state == "succeeded"
    calls = list(map(json.loads, (tmp_path / "calls").read_text().splitlines()))
    runs = [call for call in calls if call[0] == "run"]
    assert [call[call.index("--entrypoint") + 2] for call in runs] == ["org/engine:1", "org/engine@sha256:" + "a" * 64]
    assert all(["rm", "--force", call[call.index("--name") + 1]] in calls for call in runs)
    assert f"{os.getuid()}:{os.getgid()}" in runs[0] and "<<" not in str(runs)


def test_a_point_of_very_many_requests_ends_with_all_of_them():
    load = {"isl": 8, "osl": 2, "concurrency": 64, "requests": 25_000}
    (result,) = rehearse({"load": load}, simulate("ttft_ms=1,tpot_ms=1")).results()
    assert (result.state, result.requests, result.output_tokens) == ("succeeded", 25_000, 50_000)
    assert sorted(path.name for path in result.folder.iterdir()) == ["requests.jsonl", "result.json"]
