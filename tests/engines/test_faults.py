"""What goes wrong on a real engine is named rightly, and a rerun mends it. Most of this is driven from Python."""

import functools
import json
import os
import signal
from pathlib import Path

import pytest

from tests.helpers.engines import recordings, rig
from tests.helpers.sandbox.rig import assert_nothing_is_left, cancel_all_jobs, finish, on_nodes
from tests.helpers.support import events, eventually

KEY = "open-sesame-4711"
LONG = {"isl": 64, "osl": 64, "requests": 1}
PREFIX = {"isl": 300, "shared_prefix": 256, "requests": 3}
SUBMIT = """
run = sb.Cluster.load("site").submit(sb.Benchmark.from_yaml("recipe.yaml"), out="run")
run.wait()
"""
PRINT_ROWS = "print(json.dumps([row.to_dict() for row in run.results()]))"


def kill_worker(name, run):
    """As the kernel does when memory runs out. Only a process of this run has its port."""
    (ready,) = events(run, "ready")
    argv = next(command["argv"] for command in ready["commands"] if command["name"] == name)
    port = f" --port {argv[argv.index('--port') + 1]} "
    os.kill(min(pid for pid, command in on_nodes() if port in command), signal.SIGKILL)


def measure_then_kill_decode(name):
    """Returns the user, and the rows by variant. A start takes minutes, so vLLM's serves other tests too."""
    user = rig.engineer("killed")
    variants, changes = {"first": {}}, {"deployment.engine.args.api-key": KEY}
    if name == "vllm-nixl":
        changes |= rig.STORE
        prompts = user.write("prompts.jsonl", json.dumps({"prompt": "the old man and the sea " * 30}))
        variants["prefix"] = {"load": PREFIX}
        variants["again"] = {"load": {"isl": None, "prompts": str(prompts), "requests": 1, "warmup": 1}}
        variants["bypass"] = {"load": rig.recorder(user, "bypass")}
    variants["long"] = {"load": LONG}
    rig.recipe(user, name, changes, variants=variants)
    try:
        waiting = user.start_python(SUBMIT + PRINT_ROWS)
        # The cluster's copy of the run, as the user's is up to a poll behind.
        live = eventually(lambda: next(user.home.glob("slurm-bench/runs/run-*"), None))
        eventually(lambda: len(events(live, "point_started")) == len(variants) or waiting.poll() is not None, 600)
        kill_worker("decode-0", live)
        rows = finish(waiting).ok().json
        assert_nothing_is_left()
    finally:
        user.stop()
        cancel_all_jobs()
    return user, {row["variant"]: row for row in rows}


@pytest.fixture(scope="module")
def killed():
    yield functools.cache(measure_then_kill_decode)
    cancel_all_jobs()


@pytest.mark.parametrize("name", ["vllm-nixl", "sglang-mooncake"])
def test_a_killed_decode_worker_fails_its_own_point_alone(killed, name):
    user, rows = killed(name)
    first, lost = rows["first"], rows["long"]
    assert (first["state"], first["kv_transfers"]) == ("succeeded", 2)
    assert (lost["state"], lost["error"]["kind"]) == ("failed", "server_crash")
    assert (lost["error"]["process"], lost["error"]["role"]) == ("decode-0", "decode")
    assert "SIGKILL" in lost["error"]["message"] and "/metrics" not in lost["error"]["message"]
    assert not [path for path in (user.home / "run").rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


def test_a_rerun_supersedes_the_point_of_a_killed_worker(killed):
    """On one engine, as a rerun starts the same servers anew whichever it is."""
    user, rows = killed("sglang-mooncake")
    lost = rows["long"]
    after = user.python(f"run = sb.Run.open('run').rerun({lost['id']!r})\nrun.wait()\n{PRINT_ROWS}")
    outcomes = {row["variant"]: (row["state"], row["attempt"], row["output_tokens"]) for row in after}
    assert (outcomes["first"], outcomes["long"]) == (("succeeded", 1, 8), ("succeeded", 2, LONG["osl"]))


def test_a_point_whose_decode_worker_computed_the_prompts_is_invalid(killed):
    """The client goes past the router, so nothing is sent from prefill."""
    _, rows = killed("vllm-nixl")
    row = rows["bypass"]
    assert (row["state"], row["error"]["kind"], row["kv_transfers"]) == ("invalid", "kv_transfer", 0)
    assert row["decode_prefill_share"] > 0.95


def test_a_store_beside_the_transfer_serves_a_shared_prefix_and_never_a_repeated_prompt(killed):
    _, rows = killed("vllm-nixl")
    prefix, again = rows["prefix"], rows["again"]
    assert prefix["offload_hit_rate"] == prefix["prefix_hit_rate"] == pytest.approx(2 * 256 / 900)
    assert (prefix["kv_transfers"], prefix["decode_prefill_share"]) == (3, 0)
    assert again["input_tokens"] > 128 and again["offload_hit_rate"] == 0


SERVE = """
import threading
deployment = sb.Benchmark.from_yaml("recipe.yaml").deployment
with sb.Cluster.load("site").serve(deployment, out="run") as endpoint:
    answer = endpoint.chat("What is the capital of France?", max_tokens=10, temperature=0)
    (row,) = endpoint.measure(sb.Load(isl=32, osl=2, concurrency=4, requests=16, warmup=0))
    done = threading.Event()
    stranger = threading.Thread(target=lambda: [endpoint.chat("Count to ten.", 8) for _ in iter(done.is_set, True)])
    stranger.start()
    (disturbed,) = endpoint.measure(sb.Load(isl=32, osl=4, requests=6, warmup=0))
    done.set()
    stranger.join()
print(json.dumps([answer, row.to_dict(), disturbed.to_dict()]))
"""


def test_dp_ranks_behind_a_consistent_hash_are_served_to_a_notebook_and_a_strangers_requests_are_seen(user):
    rig.recipe(user, "vllm-dp2")
    answer, row, disturbed = user.python(SERVE)
    assert "Paris" in answer and row["state"] == "succeeded"
    assert sum(map(bool, row["requests_by_rank"]["worker-0"].values())) == 2
    assert (disturbed["state"], disturbed["error"]["kind"]) == ("invalid", "disturbed")
    assert all("someone else sent requests" in what for what in disturbed["disturbances"])
    assert rig.tracebacks(user.home / "run") == []
    assert_nothing_is_left()


TOO_SMALL = {"vllm": {"kv-cache-memory-bytes": 300 * rig.KV_BYTES_PER_TOKEN}, "sglang": {"max-total-tokens": 256}}
ENOUGH = {"vllm": "kv-cache-memory-bytes=256M", "sglang": "max-total-tokens=8192"}


def fail_then_mend(user, engine):
    """Returns the run, its first rows by variant, the rows that then succeeded by their parents, and the visit."""
    context = rig.CONTEXT_FLAGS[engine]
    recorder = rig.recorder(user, "record", says_it_sends_the_key=False)
    variants = {
        "refused": {f"deployment.engine.args.{context}": 100_000, "load": recorder, **rig.UNFORESEEN},
        "small": {"deployment.engine.args": TOO_SMALL[engine], "load": {"isl": 240, "osl": 32, "requests": 1}},
    }
    recipe = rig.recipe(user, engine, variants=variants)
    run = Path(user.cli("submit", recipe, "--cluster=site", "--wait", "--json").json["run"])
    rows = {row["variant"]: row for row in rig.rows_of(user, run)}
    settings = [f"--set=deployment.engine.args.{setting}" for setting in (ENOUGH[engine], f"{context}=1024")]
    _, visit = rig.watched(user, "rerun", run, *settings, "--wait")
    return run, rows, {row["parent"]: row for row in rig.rows_of(user, run) if row["state"] == "succeeded"}, visit


@pytest.fixture(scope="module")
def failed_and_mended():
    return rig.on_both_engines(fail_then_mend)


@pytest.mark.parametrize("engine", rig.CONTEXT_FLAGS)
def test_a_refusal_and_a_kv_cache_that_is_too_small_are_named_and_mended(failed_and_mended, finished, engine):
    run, rows, mended, _ = failed_and_mended[engine].result()
    errors = {name: row["error"] for name, row in rows.items()}
    assert (errors["refused"]["kind"], errors["small"]["kind"]) == ("bad_argument", "out_of_memory"), errors
    assert "100000" in errors["refused"]["line"] and "8192" in errors["refused"]["line"]
    assert "KV cache" in errors["small"]["hint"] and errors["small"]["process"] == "worker-0"

    assert mended[rows["small"]["id"]]["output_tokens"] == 32
    alone = mended[rows["refused"]["id"]]
    split = finished({"vllm": "vllm-nixl", "sglang": "sglang-mooncake"}[engine])
    assert recordings.answers(rig.recording(run, alone)) == recordings.answers(split.recording)


@pytest.mark.parametrize("engine", rig.CONTEXT_FLAGS)
def test_a_second_user_reaches_no_http_port_of_a_job_on_one_node(failed_and_mended, engine):
    *_, visit = failed_and_mended[engine].result()
    assert visit.port_of("worker-0") not in visit.reachable and visit.speaking_http == set()
