"""Dynamo's real front end and a real etcd, with simulated workers."""

import json
import re
from itertools import pairwise
from pathlib import Path

import pytest

from slurm_bench.contract.placeholders import API_KEY, OUT, SCRATCH, port
from tests.helpers.sandbox import stranger
from tests.helpers.sandbox.rig import ENDLESS, SHORT, assert_nothing_is_left, slurm
from tests.helpers.support import (
    SPLIT,
    by_name,
    commands_of,
    events,
    eventually,
    plan,
    simulate,
    temporary_folder,
    tool,
)

pytestmark = pytest.mark.needs("dynamo")

DYNAMO = {"deployment.router": "dynamo", "deployment.transfer": "nixl"}


@pytest.fixture
def user(login):
    programs = {"ai-dynamo": str(tool("dynamo/bin/python3")), "etcd": str(tool("etcd/usr/bin/etcd"))}
    login.cluster(programs=programs)
    login.write("here.yaml", json.dumps({"scheduler": "local", "programs": programs}))
    return login


def test_prefill_and_decode_are_served_across_nodes_and_searched_and_nothing_is_left(user):
    search = {"load.concurrency": None, "search": {"where": "ttft_p90_ms <= 60000", "concurrency": {"max": 2}}}
    late = {"deployment.decode.env.SLURM_BENCH_SIMULATE": "startup_s=2"}
    variants = {"load": {"load.concurrency": 4}, "search": search}
    run = user.submit(SPLIT, DYNAMO, late, {"deployment.engine.kind": "vllm"}, variants=variants)
    row = next(row for row in user.results(run) if row["variant"] == "load")
    served = {worker: sum(ranks.values()) for worker, ranks in row["requests_by_rank"].items()}
    assert served["prefill-0"] == served["decode-0"] + served["decode-1"] >= 8
    assert abs(served["decode-0"] - served["decode-1"]) <= 1
    assert (row["decode_prefill_share"], row["output_tokens"], row["input_tokens"]) == (0, 64, 512)
    assert not [warning for warning in row["warnings"] if "flush" in warning]
    result = json.loads((run / "points" / row["id"] / "attempt-1/result.json").read_text())
    assert result["provenance"]["tools"]["ai-dynamo"] == "1.6.1"
    commands = commands_of(run)
    assert len({command["node"] for command in commands.values()}) == 3
    assert commands["decode-1"]["env"]["ETCD_ENDPOINTS"] in commands["etcd-0"]["argv"]
    assert_nothing_is_left()
    assert not temporary_folder(run).exists()


COUNT_REQUESTS = r"""
import re, requests

def served(endpoint):
    '''The requests that each front end has answered, by its own count. Each connection goes to the next one.'''
    headers = {"Authorization": f"Bearer {endpoint.api_key}"}
    pages = [requests.get(f"{endpoint.url}/metrics", headers=headers).text for _ in range(2)]
    counter = r'^dynamo_frontend_requests_total{.*status="success".*} (\d+)'
    return [sum(map(int, re.findall(counter, page, re.MULTILINE))) for page in pages]

deployment = sb.Benchmark.from_yaml("recipe.yaml").deployment
with sb.Cluster.load("site").serve(deployment, rehearse=True) as endpoint:
    counts = [served(endpoint)]
    for _ in range(2):
        endpoint.chat("Hello", max_tokens=3)
    counts.append(served(endpoint))
    (row,) = endpoint.measure(sb.Load(isl=64, osl=8, concurrency=4, requests=24, warmup=0, window="whole"))
    counts.append(served(endpoint))
print(json.dumps([counts, row.state, str(endpoint.run.path)]))
"""


def test_two_front_ends_on_a_head_node_share_the_requests_to_workers_on_three_other_nodes(user):
    user.recipe(SPLIT, DYNAMO, {"deployment": {"router": {"count": 2, "policy": "kv"}, "head_node": True}})
    counts, state, run = user.python(COUNT_REQUESTS)
    chats, load = ([now - then for then, now in zip(*pair, strict=True)] for pair in pairwise(counts))
    assert chats == [1, 1]
    assert state == "succeeded" and min(load) >= 8 and sum(load) >= 24
    nodes = {name: command["node"] for name, command in commands_of(Path(run)).items()}
    assert nodes["router-0"] == nodes["router-1"] == nodes["etcd-0"]
    assert len({nodes[name] for name in ("router-0", "prefill-0", "decode-0", "decode-1")}) == 4
    assert_nothing_is_left()


def test_on_one_node_files_do_and_a_second_start_does_not_count_the_workers_of_the_first(user):
    changes = {"deployment.router": {"kind": "dynamo", "policy": "kv"}, "deployment.workers.count": 2}
    loads = {"load": {"concurrency": [8, 1], "osl": 64, "warmup": 0}}
    run = user.submit(changes, loads, simulate("fault=crash,at=3,once"))
    assert user.cli("wait", run).code == 1
    points = user.cli("status", run, "--json").json["points"]
    assert sorted(point["state"] for point in points) == ["failed", "succeeded"]
    assert [point["error"]["process"][:6] for point in points if point["error"]] == ["worker"]
    folders = {ready["commands"][0]["env"]["DYN_FILE_KV"] for ready in events(run, "ready")}
    assert len(folders) == 2 and "etcd-0" not in commands_of(run)
    assert_nothing_is_left()
    assert not temporary_folder(run).exists()


def test_a_stranger_gets_nothing_and_a_cancelled_job_takes_etcd_and_its_data_with_it(user):
    run = user.submit(SPLIT, DYNAMO, ENDLESS, {"deployment.router.count": 2, "deployment.head_node": True})
    eventually(lambda: events(run, "point_started"))
    assert list(temporary_folder(run).glob("etcd-*/member"))
    assert user.cli("shell", run, "decode-1", "--", "printenv", "DYN_SYSTEM_HOST").ok().out.strip() == "127.0.0.1"
    stranger.assert_dynamo_is_closed(stranger.visit(run))
    user.cli("cancel", run).ok()
    assert_nothing_is_left()
    assert not temporary_folder(run).exists()


def test_a_stranger_reaches_no_port_of_a_job_on_one_node(user):
    run = user.submit({"deployment.router": "dynamo", "deployment.workers.count": 2}, ENDLESS)
    eventually(lambda: events(run, "point_started"))
    visit = stranger.visit(run)
    assert visit.port_of("router-0", "--http-port") and visit.port_of("worker-0", "DYN_SYSTEM_PORT")
    assert visit.reachable == set()


def test_the_shipped_recipe_rehearses_and_is_profiled(user):
    options = ("--cluster=here.yaml", "--rehearse", "--json", "--only=tep8", "--set=profile=torch", *SHORT)
    run = Path(user.cli("submit", "dsr1-fp4-gb300-trtllm-dynamo", *options).ok().json["run"])
    (row,) = user.results(run)
    assert row["gpus"] == 26 and any("decode-0 recorded its steps 100 to 120" in text for text in row["warnings"])
    result = json.loads(next(run.glob("points/*/attempt-1/result.json")).read_text())
    assert [role["role"] for role in result["profile"]["roles"]] == ["prefill", "decode"]


def test_without_etcd_a_job_across_nodes_is_refused_before_the_queue(login):
    login.cluster(programs={"ai-dynamo": str(tool("dynamo/bin/python3"))})
    done = login.cli("submit", login.recipe(SPLIT, DYNAMO), "--cluster=site", "--rehearse")
    assert done.code == 3 and "etcd was not found" in done.err and not slurm("squeue", "--noheader")


JOIN_NATS = """
import asyncio
from dynamo.runtime import DistributedRuntime
async def join():
    DistributedRuntime(asyncio.get_running_loop(), "mem", "nats")
asyncio.run(join())
"""
GREETING_OF_NATS = "import socket; print(socket.create_connection(('127.0.0.1', 24222)).makefile().readline())"


def test_the_planned_nats_takes_long_prompts_and_lets_dynamo_in_only_with_the_planned_token(login):
    """A rehearsal has no NATS, so the planned command is started by hand, on the login host's loopback."""
    found = by_name(plan({"deployment.router": {"kind": "dynamo", "request_plane": "nats"}}).jobs[0])
    nats, worker = found["nats-0"], found["worker-0"]
    values = {API_KEY: "123e4567", OUT: str(login.home), SCRATCH: str(login.home), port("nats-0", "port"): "24222"}

    def filled(text):
        return re.sub("<<[^<>]*>>", lambda placeholder: values[placeholder[0]], text)

    login.write("nats.conf", nats["files"]["nats.conf"])
    env = {name: filled(value) for name, value in nats["env"].items()}
    server = login.start(tool("nats/usr/sbin/nats-server"), *map(filled, nats["argv"][1:]), **env)
    assert any("Server is ready" in line for line in server.stderr)
    greeting = login.run("python3", "-c", GREETING_OF_NATS).ok().out
    assert json.loads(greeting.removeprefix("INFO"))["max_payload"] == 64 * 2**20
    env = {name: filled(value) for name, value in worker["env"].items() if name.startswith("NATS_")}
    login.run(tool("dynamo/bin/python3"), "-c", JOIN_NATS, **env).ok()
    login.start(tool("dynamo/bin/python3"), "-c", JOIN_NATS, NATS_SERVER=env["NATS_SERVER"])
    assert any("authentication error" in line for line in server.stderr)
