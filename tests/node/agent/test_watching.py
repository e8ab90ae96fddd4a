"""How an agent finds a server's processes, reads their stacks, tests the network, and keeps a log's pipe empty."""

import os
import queue
import socket
import subprocess
import sys
import threading
from dataclasses import replace

import pytest

from slurm_bench.common.background_file import BackgroundLog
from slurm_bench.common.masking import job_mask
from slurm_bench.contract import agents
from slurm_bench.contract.processes import Teardown
from slurm_bench.contract.startup import Launch, Peer, Reach
from slurm_bench.node.agent import reaching, stacks
from slurm_bench.node.agent.activity import is_disk_wait
from slurm_bench.node.agent.children import Child
from slurm_bench.node.agent.locating import Locator
from slurm_bench.node.agent.process_table import ProcessTable, Stat


@pytest.mark.parametrize(
    ("state", "function", "expected"),
    [
        ("D", "rpc_wait_bit_killable", True),
        ("D", "0", True),
        ("S", "request_wait_answer", True),
        ("S", "ptlrpc_set_wait", True),
        ("S", "locks_lock_inode_wait", True),
        ("D", "dma_fence_default_wait", False),
        ("S", "futex_wait_queue", False),
        ("S", "do_poll.constprop.0", False),
    ],
)
def test_a_wait_for_a_network_file_system_is_told_from_other_waits(state, function, expected):
    assert is_disk_wait(state, function) is expected


def start_child(tmp_path, code):
    notices = queue.SimpleQueue()
    unused = dict.fromkeys(("inherits", "teardown", "cwd", "graceful", "is_builtin_client", "fatal", "ready_line"))
    order = agents.Start(1, "worker-0", [sys.executable, "-c", code], {}, [], "", log=str(tmp_path / "log"), **unused)
    child = Child(order, {}, job_mask(), notices.put)
    child.popen.stdin.close()
    return child, notices


@pytest.mark.parametrize(("program", "is_seen"), [("python3", True), ("docker", False), ("ssh", False)])
def test_a_command_that_starts_its_work_elsewhere_counts_as_out_of_sight(tmp_path, program, is_seen):
    child, _ = start_child(tmp_path, "")
    pid = child.popen.pid
    table = ProcessTable({pid: Stat("sh", ["S", "0"]), -1: Stat(program, ["S", str(pid)])})
    assert Locator({1: child}).find(Launch(1, "mark", is_step=False), table) == ([-1, pid] if is_seen else [])


def test_a_containers_processes_are_those_below_the_monitor_that_has_its_id(tmp_path):
    child, _ = start_child(tmp_path, "")
    child.order = replace(child.order, teardown=Teardown([], ["printf", "e20c5e6db8ac\\nSl\\n"], []))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["sh", "-c", "echo; read -r _", "e20c5e6db8ac0123"], **pipes) as monitor:
        monitor.stdout.readline()
        table = ProcessTable({monitor.pid: Stat("conmon", ["S", "1"]), -1: Stat("python3", ["S", str(monitor.pid)])})
        assert Locator({1: child}).find(Launch(1, "mark", is_step=False), table) == [-1]


def test_a_disk_that_stalls_neither_blocks_a_server_that_logs_nor_loses_its_lines(tmp_path, monkeypatch):
    disk_answers, write = threading.Event(), BackgroundLog._write_some
    monkeypatch.setattr(BackgroundLog, "_write_some", lambda log, data: disk_answers.wait() and write(log, data))
    child, notices = start_child(tmp_path, "for _ in range(2000): print('x' * 999)")
    assert notices.get(timeout=60) == agents.ChildEnded(1, 0)
    disk_answers.set()
    child.output_reader.join()
    assert os.path.getsize(tmp_path / "log") == 2_000_000


def test_the_main_threads_stack_is_taken_from_faulthandlers_dump():
    dump = """Fatal Python error: Aborted

Thread 0x00007f01 (most recent call first):
  File "/usr/lib/python3.14/threading.py", line 369 in wait

Current thread 0x00007f02 [python3] (most recent call first):
  File "/opt/torch/distributed/distributed_c10d.py", line 4000 in barrier
  File "<string>", line 1 in <module>

Current thread's C stack trace (most recent call first):
  Binary file "python3", at _Py_DumpStack+0x30 [0x5f]
"""
    frames = ["barrier (distributed/distributed_c10d.py:4000)", "<module> (<string>:1)"]
    assert stacks.parse_faulthandler(dump.splitlines()) == frames


def test_the_main_threads_stack_is_taken_from_py_spys_dump():
    dump = """Process 7: python3 serve.py
Python v3.12.3 (/usr/bin/python3.12)

Thread 8 (idle): "Thread-1 (watch)"
    wait (threading.py:355)
Thread 7 (active): "MainThread"
    barrier (torch/distributed/distributed_c10d.py:4000)
    <module> (serve.py:9)
"""
    assert stacks.parse_py_spy(dump) == [
        "barrier (torch/distributed/distributed_c10d.py:4000)",
        "<module> (serve.py:9)",
    ]


def test_a_peer_is_reached_only_if_it_answers_with_its_own_name():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        listener = reaching.Listener("n1", "127.0.0.1", 0)
        port, closed_port = listener._socket.getsockname()[1], closed.getsockname()[1]
        peers = [Peer("n1", "127.0.0.1", port), Peer("n2", "127.0.0.1", port), Peer("n3", "127.0.0.1", closed_port)]
        errors = reaching.reach(Reach(peers, "lo")).errors
        listener.close()
    assert errors == {"n2": "another host answers at that address", "n3": "Connection refused"}
