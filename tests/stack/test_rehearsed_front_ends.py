"""Several front ends in a rehearsal on this machine. tests/sandbox/test_dynamo.py has them across nodes."""

import os
import signal

import pytest

import slurm_bench as sb
from tests.helpers.support import bench, commands_of, events, eventually, flag, processes_in, rehearse

pytestmark = pytest.mark.slow

TWO_FRONT_ENDS = {
    "deployment": {"engine": {"kind": "atom"}, "router": {"kind": "atomesh", "count": 2}, "head_node": True}
}


def test_one_frozen_front_end_ends_the_point_although_the_other_keeps_the_tokens_flowing():
    load = {"load": {"concurrency": 2, "requests": None, "duration": "10m"}, "timeouts.stall": 2}
    run = sb.Cluster.load("local").submit(bench(TWO_FRONT_ENDS, load), rehearse=True)
    eventually(lambda: events(run.path, "point_started"))
    port = flag(commands_of(run.path)["router-1"], "--port")
    (pid,) = [pid for pid, command in processes_in(run.path) if f"--port {port} " in command]
    os.kill(pid, signal.SIGSTOP)
    (point,) = run.wait(120, progress=False).points
    assert (point.error["kind"], point.error["process"]) == ("stall", "router-1")
    assert "stopped answering for 2 s" in point.error["message"]


def test_a_frozen_worker_is_not_blamed_on_a_router_that_forwards_unknown_paths():
    load = {"load": {"concurrency": 1, "requests": None, "duration": "10m"}, "timeouts.stall": 1}
    behind_router = {"deployment": {"engine": {"kind": "vllm"}, "router": "vllm-router"}}
    run = sb.Cluster.load("local").submit(bench(behind_router, load), rehearse=True)
    eventually(lambda: events(run.path, "point_started"))
    (pid,) = [pid for pid, command in processes_in(run.path) if "vllm serve" in command]
    os.kill(pid, signal.SIGSTOP)
    (point,) = run.wait(120, progress=False).points
    assert (point.error["kind"], point.error["process"]) == ("stall", "worker-0")


def test_a_head_node_is_paid_for_but_does_not_make_an_exported_result_multi_node():
    run = rehearse(bench({"deployment.head_node": True, "load.concurrency": 2}))
    (row,), (record,) = run.results(), run.to_inferencex()
    assert row.gpus_held == 2 * row.gpus
    assert not record["is_multinode"]
    assert record["tput_per_gpu"] == pytest.approx(row["total_tokens_per_s"] / row.gpus)
