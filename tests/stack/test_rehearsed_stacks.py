"""Whole runs of TensorRT-LLM and ATOM with the simulator, and of real services."""

import json
import sys

import pytest

import slurm_bench as sb
from tests.helpers.support import ROOT, bench, events, eventually, processes_in, rehearse

pytestmark = pytest.mark.slow

SPLIT = {"prefill": {"dp": 4, "ep": 4}, "decode": {"count": 2, "tp": 8}}
STACKS = {
    "trtllm": {**SPLIT, "hardware": "gb200", "engine": {"kind": "trtllm", "args": {"return_perf_metrics": True}}},
    "atom": {**SPLIT, "engine": {"kind": "atom"}},
}
SEARCH = {"load.concurrency": None, "search": {"where": "ttft_p90_ms <= 60000", "concurrency": {"max": 2}}}


@pytest.mark.parametrize("engine", STACKS)
def test_prefill_and_decode_are_measured_searched_and_profiled_behind_the_engines_own_router(engine):
    variants = {
        "load": {"load.window": "whole"},
        "search": SEARCH,
        "profile": {"profile.steps": 2, "load": {"osl": 64, "requests": 8}},
    }
    rows = {row.variant: row for row in rehearse({"deployment": STACKS[engine]}, variants=variants).results()}
    assert {row.state for row in rows.values()} == {"succeeded"} and rows["search"].concurrency == 2
    served = {worker: sum(ranks.values()) for worker, ranks in rows["load"]["requests_by_rank"].items()}
    assert served == {"prefill-0": 4, "decode-0": 2, "decode-1": 2}
    result = json.loads((rows["profile"].folder / "result.json").read_text())
    assert [role["role"] for role in result["profile"]["roles"]] == ["prefill", "decode"]


SEEDED = """
import json, sys, time
record = {"start": time.time(), "ttft_ms": 1, "e2e_ms": 2, "input_tokens": 64, "output_tokens": 8, "error": None}
print(json.dumps(record), json.dumps(record), sep="\\n", file=open("records.jsonl", "w"))
print(sys.argv[1], file=open("seed", "w"))
"""


@pytest.mark.parametrize(("reuses", "seeds"), [(True, [0, 1, 2, 3]), (False, [0, 0, 1, 1])])
def test_a_client_gets_no_seed_twice_where_the_cache_cannot_be_emptied(reuses, seeds):
    engine = {"kind": "atom", "args": {"enable-prefix-caching": reuses}}
    client = {"kind": "custom", "command": [sys.executable, "-c", SEEDED, "{seed}"]}
    load = {"concurrency": [1, 2], "requests": "${{ concurrency }}", "repeats": 2, "client": client}
    run = rehearse({"deployment.engine": engine, "load": load})
    assert sorted(int(path.read_text()) for path in run.path.glob("points/*/*/custom-*/seed")) == seeds


def test_a_load_that_is_measured_twice_finds_nothing_in_a_cache_that_cannot_be_emptied():
    deployment = bench({"deployment.engine.kind": "atom"}).deployment
    load = sb.Load(isl=256, osl=2, requests=2, warmup=0)
    with sb.Cluster.load("local").serve(deployment, rehearse=True) as endpoint:
        rows = [endpoint.measure(load)[0] for _ in range(2)]
    assert [(row.provenance["seed"], row.prefix_hit_rate) for row in rows] == [(0, 0), (1, 0)]


STORE = """
import http.server, sys, time
class Store(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
    def do_POST(self):
        print("emptied")
        self.do_GET()
        if "fragile" in sys.argv:
            raise SystemExit("RuntimeError: the store is full")
time.sleep(0.5)
http.server.HTTPServer((sys.argv[1], int(sys.argv[2])), Store).serve_forever()
"""
ENGINE = f"""
import json, os, sys, urllib.request
urllib.request.urlopen(json.load(open(os.environ["CONFIG"]))["store"])
sys.path.insert(0, {str(ROOT)!r})
from slurm_bench.node.simulator.server import main
main([json.dumps(dict(engine="custom", role="worker", gpus=1, host=sys.argv[1], port=sys.argv[2], user_flags=[]))])
"""


def with_services(*words):
    store = {"command": [sys.executable, "-c", STORE, "{host}", "{port}", *words], "health": "/", "flush": "/clear"}
    watcher = {"command": ["sh", "-c", "echo up at {store.port}; exec sleep 600"], "ready_line": "^up at"}
    engine = {
        "kind": "custom",
        "command": [sys.executable, "-c", ENGINE, "{host}", "{port}"],
        "files": {"store.json": {"store": "http://{store.host}:{store.port}/"}},
        "env": {"CONFIG": "{files}/store.json"},
    }
    deployment = {"hardware": "cpu", "engine": engine, "services": {"watcher": watcher, "store": store}}
    return bench({"deployment": deployment, "load.concurrency": [1, 2]})


def test_services_are_ready_before_the_workers_flushed_before_each_point_and_ended_with_them():
    run = sb.Cluster.load("local").submit(with_services())
    assert [point.state for point in run.wait(60, progress=False).points] == ["succeeded"] * 2
    order = [command["name"] for command in events(run.path, "ready")[0]["commands"]]
    assert order == ["store-0", "watcher-0", "worker-0"]
    eventually(lambda: not processes_in(run.path))
    assert next(run.path.glob("jobs/*/logs/store-0.log")).read_text().count("emptied") == 2
    assert run.recipe(run.results()[0].id).deployment.services == with_services().deployment.services


def test_a_service_that_dies_is_the_cause():
    point = sb.Cluster.load("local").submit(with_services("fragile")).wait(60, progress=False).points[0]
    assert (point.error["kind"], point.error["process"]) == ("server_crash", "store-0")


def test_a_rehearsal_has_stand_ins_for_services():
    run = rehearse({"deployment.services.store": {"command": "absent {port}", "health": "/", "flush": "/clear"}})
    assert run.results()[0].state == "succeeded"
