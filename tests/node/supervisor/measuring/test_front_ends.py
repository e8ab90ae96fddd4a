"""Whether a front end limits a result is judged from its CPU time."""

import socket
import subprocess
import sys

import pytest

from slurm_bench.node.supervisor.measuring.front_ends import CpuMeter, cpu_metrics, limit_caveats
from slurm_bench.node.supervisor.measuring.readings import Readings

WORKS_WHEN_ASKED = """
import socket, sys, time
listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
for _ in sys.stdin:
    until = time.process_time() + 0.05
    while time.process_time() < until:
        pass
    print(flush=True)
"""


def readings(*front_ends, in_engine=100, seconds=5, wait_ms=1):
    """Each front end is its cores, the cores for which it waited, and its busiest thread's share."""
    samples = [
        {"source": f"router-{index}", "cpu_share": cores, "cpu_wait_share": wait, "thread_cpu_share": thread}
        for index, (cores, wait, thread) in enumerate(front_ends)
    ]
    samples = [{**sample, "cpu_wait_ms": wait_ms} for sample in samples]
    if in_engine is not None:
        samples.append({"source": "worker-0", "running": in_engine - 1, "queued": 1})
    return Readings({"worker-0": "worker"}, {}, {}, samples * seconds, 0)


def warnings(found, in_flight=100):
    return [(caveat.code, caveat.message) for caveat in limit_caveats(found, {"concurrency_mean": in_flight})]


@pytest.mark.parametrize(
    ("found", "words"),
    [
        (readings((1.0, 0.0, 0.97)), "one thread of router-0 was busy for 97%"),
        (readings((0.3, 0.0, 0.3), (1.2, 0.0, 0.95)), "one thread of router-1"),
        (readings((2.0, 1.5, 0.3), (2.0, 1.5, 0.3)), "wanted 7.0 cores and got 4.0"),
        (readings((3.0, 0.1, 0.2), in_engine=40), "used 3.0 cores, and of 100 requests in flight only 40"),
    ],
)
def test_a_front_end_at_its_limit_is_named_with_the_evidence(found, words):
    ((code, message),) = warnings(found)
    assert code == "front_end" and words in message


@pytest.mark.parametrize(
    "found",
    [
        pytest.param(readings(), id="no router"),
        pytest.param(readings((6.0, 0.3, 0.4)), id="busy, but the engines have the requests"),
        pytest.param(readings((0.2, 0.0, 0.1), in_engine=40), id="idle, so the requests wait elsewhere"),
        pytest.param(readings((0.02, 0.05, 0.01)), id="nearly idle on a busy node"),
        pytest.param(readings((0.5, 0.4, 0.1), wait_ms=0.05), id="many short wake-ups on an idle node"),
        pytest.param(readings((3.0, 0.1, 0.2), in_engine=None), id="the engine reports no requests"),
        pytest.param(readings((1.0, 0.0, 1.0), seconds=2), id="too short"),
    ],
)
def test_without_evidence_there_is_no_warning(found):
    assert warnings(found) == []


def test_the_metric_is_the_busiest_front_ends_and_is_empty_without_one():
    assert cpu_metrics(readings((0.5, 0, 0.1), (2.0, 0, 0.1))) == {"router_cpu_share": 2.0}
    assert cpu_metrics(readings()) == {"router_cpu_share": None}


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_the_meter_finds_the_process_that_listens_on_a_port_and_reads_its_work():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen([sys.executable, "-c", WORKS_WHEN_ASKED], **pipes) as server:
        meter = CpuMeter(int(server.stdout.readline()))
        server.stdin.write("\n")
        server.stdout.readline()
        sample = meter.sample()
    assert sample["cpu_share"] == sample["thread_cpu_share"] > 0
    assert meter.sample() == {}


def test_a_port_without_a_listener_gives_no_sample():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert CpuMeter(unused.getsockname()[1]).sample() == {}
