"""The built-in client spreads a load evenly over several front ends."""

import json
import subprocess
import sys
import threading
from collections import Counter, defaultdict
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from slurm_bench.contract import wire
from slurm_bench.contract.agents import LoadOrder
from slurm_bench.contract.results import Dialect
from slurm_bench.errors import FieldError
from slurm_bench.node.client.front_ends import FrontEnds
from slurm_bench.node.client.traffic import Ticket, WholeStreams
from slurm_bench.plan.processes.clients import client_process
from tests.helpers.support import ROOT, plan, planned_load

DIALECT = Dialect("org/model", "/v1/completions", ids=False, ignore_eos=True, usage_option=True)
EVENT = {"choices": [{"text": " word", "finish_reason": "length"}], "usage": {"completion_tokens": 1}}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        assert self.headers["Host"] == f"127.0.0.1:{self.server.server_port}"
        self.server.sessions.append(self.headers["X-Session-ID"])
        body = f"data: {json.dumps(EVENT)}\n\ndata: [DONE]\n\n".encode()
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))


@pytest.fixture
def servers():
    started = [ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(3)]
    for server in started:
        server.sessions = []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield started
    for server in started:
        server.shutdown()
        server.server_close()


def send(servers, records, **load):
    urls = [f"http://127.0.0.1:{server.server_port}" for server in servers]
    order = LoadOrder(urls, planned_load(window="whole", **load), DIALECT, 0, None, records and str(records))
    command = [sys.executable, "-c", "from slurm_bench.node.client.service import main; main([])"]
    subprocess.run(command, input=json.dumps(wire.encode(order)), text=True, check=True, cwd=ROOT, timeout=60)


def front_ends(count, concurrency, shard=0, shards=1, cycle=1):
    load = planned_load(concurrency=concurrency)
    traffic = WholeStreams(load, shard, shards, 0)
    order = LoadOrder([f"http://127.0.0.1:{port}" for port in range(1, count + 1)], load, DIALECT, 0, None)
    return FrontEnds(replace(order, routing_cycle=cycle), traffic.earlier_streams), traffic.streams


@pytest.mark.parametrize(("count", "concurrency", "shards"), [(4, 4, 4), (4, 10, 3), (10, 64, 7), (3, 2, 2)])
def test_the_streams_of_all_client_processes_are_dealt_evenly(count, concurrency, shards):
    streams = Counter(dict.fromkeys(range(1, count + 1), 0))
    for shard in range(shards):
        choice, own = front_ends(count, concurrency, shard, shards)
        streams.update(choice.assign(Ticket(session)).address[1] for session in range(own))
    assert max(streams.values()) - min(streams.values()) <= 1


def test_a_slow_front_end_does_not_collect_the_streams():
    choice, _ = front_ends(2, 2)
    choice.assign(Ticket(0))
    fast = choice.assign(Ticket(1))
    for session in range(2, 6):
        choice.release(session - 1)
        assert choice.assign(Ticket(session)) is fast


@pytest.mark.parametrize("due", [None, 0.0], ids=["concurrency", "rate"])
@pytest.mark.parametrize(("count", "workers", "in_flight"), [(4, 4, 4), (10, 8, 16), (3, 8, 8), (2, 5, 1)])
def test_the_front_ends_round_robins_together_load_the_workers_as_one_would(count, workers, in_flight, due):
    choice, _ = front_ends(count, in_flight, cycle=workers)
    routed, chosen = Counter(), []
    for session in range(2 * count * workers):
        if session >= in_flight:
            choice.release(session - in_flight)
        front_end = choice.assign(Ticket(session, due=due))
        chosen.append(routed[front_end] % workers)
        routed[front_end] += 1
    assert chosen == [*range(workers)] * 2 * count
    assert list(routed.values()) == [2 * workers] * count


def test_all_turns_of_a_session_go_to_one_front_end(servers, tmp_path):
    client = {"kind": "builtin", "processes": 2}
    send(servers, tmp_path / "requests.jsonl", concurrency=6, turns=3, requests=36, client=client)
    visits = defaultdict(list)
    for server in servers:
        for session in server.sessions:
            visits[session].append(server.server_port)
    assert [len(ports) for ports in visits.values()] == [3] * 12
    assert {len(set(ports)) for ports in visits.values()} == {1}
    assert all(server.sessions for server in servers)


def test_requests_at_a_rate_go_round_robin(servers, tmp_path):
    send(servers, tmp_path / "requests.jsonl", rate=500, requests=12, client={"kind": "builtin", "processes": 2})
    assert [len(server.sessions) for server in servers] == [4, 4, 4]


def test_the_warm_up_reaches_every_front_end(servers):
    send(servers, None, concurrency=3, warmup=3, client={"kind": "builtin", "processes": 3})
    assert [len(server.sessions) for server in servers] == [1, 1, 1]


def command_for_two_front_ends(client):
    (job,) = plan({"load.client": client}).jobs
    (session,) = job.sessions
    target = replace(session.target, urls=["http://a:1", "http://b:2"])
    return " ".join(client_process(session.work[0].load, target, session.site).argv)


def test_aiperf_is_given_every_front_end():
    assert "--url http://a:1 http://b:2 --" in command_for_two_front_ends("aiperf")


def test_a_custom_client_is_given_every_front_end():
    assert command_for_two_front_ends({"kind": "custom", "command": "load {urls}"}) == "load http://a:1,http://b:2"


@pytest.mark.parametrize(
    ("client", "advice"),
    [("vllm-bench", "Use client: builtin or aiperf"), ({"kind": "custom", "command": "load {url}"}, "Put {urls} in")],
)
def test_a_client_that_would_load_only_one_front_end_is_refused(client, advice):
    with pytest.raises(FieldError, match=advice):
        command_for_two_front_ends(client)
