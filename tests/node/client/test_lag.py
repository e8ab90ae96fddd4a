"""The built-in client keeps its own delays out of the server's latency, and reports those that it cannot."""

import io
import json
import os
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from itertools import islice

from slurm_bench.contract import wire
from slurm_bench.contract.agents import CLIENT_MARK, LoadOrder
from slurm_bench.contract.results import Dialect
from slurm_bench.node.client import driver
from slurm_bench.node.client.datasets import FilePrompts
from slurm_bench.node.client.prompts import SyntheticPrompts
from slurm_bench.node.client.traffic import Ticket, WholeStreams
from tests.helpers.support import ROOT, let_the_fault_last, planned_load

DIALECT = Dialect("org/model", "/v1/completions", ids=False, ignore_eos=True, usage_option=True)
BODY = b'data: {"choices": [{"text": " word", "finish_reason": "length"}]}\n\ndata: [DONE]\n\n'
RESPONSE = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(BODY), BODY)
DELAY_MS = 200


@contextmanager
def server(requests, before_answer=lambda number: None, after_answer=lambda number: None):
    """Yield the URL of a server that answers this many requests on one connection."""

    def serve():
        with listener.accept()[0] as connection:
            for number in range(requests):
                connection.recv(65536)
                before_answer(number)
                connection.sendall(RESPONSE)
                after_answer(number)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


def order_for(url, requests, records):
    return LoadOrder([url], planned_load(window="whole", concurrency=1, requests=requests), DIALECT, 0, None, records)


def drive(order, traffic, write=lambda line: None):
    source = SyntheticPrompts(order.load, DIALECT, 0)
    return driver.Driver(order, source, traffic, [0] * len(driver.COUNTERS), write, io.BytesIO()).run()


def longest_lag_ms(url, write=lambda line: None):
    order = order_for(url, 2, os.devnull)
    return max(drive(order, WholeStreams(order.load, 0, 1, 0), write).lag)


def test_time_between_two_polls_counts_as_lag():
    is_busy, is_answered = threading.Event(), threading.Event()

    def write(line):
        """The first request is recorded after the second was sent, whose answer arrives meanwhile."""
        is_busy.set()
        assert is_answered.wait(30)
        let_the_fault_last(DELAY_MS / 1000)

    with server(2, lambda number: number and is_busy.wait(), lambda number: number and is_answered.set()) as url:
        assert longest_lag_ms(url, write) >= DELAY_MS


def test_waiting_for_the_server_is_not_lag():
    with server(2, lambda number: number and let_the_fault_last(3 * DELAY_MS / 1000)) as url:
        assert longest_lag_ms(url) < 2 * DELAY_MS


def test_a_load_is_sent_in_full_while_the_disk_does_not_answer(tmp_path):
    os.mkfifo(records := tmp_path / "requests.jsonl")  # Opening it blocks until it is read.
    command = [sys.executable, "-c", "from slurm_bench.node.client.service import main; main([])"]
    with server(500) as url, subprocess.Popen(command, stdin=-1, stdout=-1, text=True, cwd=ROOT) as client:
        client.stdin.write(json.dumps(wire.encode(order_for(url, 500, str(records)))))
        client.stdin.close()
        reports = (json.loads(line.removeprefix(CLIENT_MARK)) for line in islice(client.stdout, 120))
        was_sent = any(report.get("done") == 500 for report in reports)
        lines = records.read_text().splitlines()
        client.stdout.read()
    assert (was_sent, len(lines), client.returncode) == (True, 500, 0)


def test_prompts_are_not_read_from_the_disk_while_the_load_runs(tmp_path):
    (file := tmp_path / "prompts.jsonl").write_text('{"prompt": "Call me Ishmael."}\n')
    source = FilePrompts(planned_load(), DIALECT, str(file))
    file.write_text("")
    assert json.loads(source.request(Ticket(0)).body)["prompt"] == "Call me Ishmael."


def test_the_traffic_sees_the_tokens_of_a_request_that_was_sent_again(monkeypatch):
    monkeypatch.setattr(driver, "_RESEND_WITHIN_S", 60)

    def serve():
        for answers in ([RESPONSE, b""], [RESPONSE]):  # The first connection is closed as it is reused.
            with listener.accept()[0] as connection:
                for answer in answers:
                    connection.recv(65536)
                    connection.sendall(answer)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        order = order_for(f"http://127.0.0.1:{listener.getsockname()[1]}", 2, os.devnull)
        traffic, followed = WholeStreams(order.load, 0, 1, 0), []
        traffic.sent = lambda ticket, stream, *_: followed.append(stream)
        drive(order, traffic)
    assert [(len(stream.times), stream.error) for stream in followed] == [(1, None)] * 2
