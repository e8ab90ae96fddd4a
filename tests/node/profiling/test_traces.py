"""Each profiler's files, reduced. The torch traces of real engines are in tests/engines."""

import contextlib
import gzip
import json
import sqlite3
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

from slurm_bench.contract.processes import Process
from slurm_bench.node.profiling import nsys_export, rocprof_csv, torch_trace
from slurm_bench.node.supervisor.profiling.recording import average_over_ranks
from tests.helpers.support import ROOT, eventually


def trace(*events):
    keys = ("cat", "name", "ts", "dur", "tid")
    written = [{"ph": "X", "pid": 1, "args": {"note": "]}"}, **dict(zip(keys, event, strict=True))} for event in events]
    text = json.dumps({"deviceProperties": [{"id": 0}], "traceEvents": [{"ph": "M"}, *written], "traceName": "t"})
    Path("t.json.gz").write_bytes(gzip.compress(text.encode(), 1))
    return Path("t.json.gz")


def figures(rank):
    return {kernel.name: (kernel.calls, pytest.approx(kernel.ms)) for kernel in rank.kernels}


def test_a_trace_with_kernels_counts_them_alone():
    events = [("cpu_op", "aten::mm", 0, 9000, 1), ("kernel", "gemm", 5, 1500, 7), ("kernel", "gemm", 9, 500, 7)]
    (rank,) = torch_trace.read(
        trace(*events, ("gpu_memcpy", "copy", 0, 250, 7), ("gpu_user_annotation", "step", 0, 9, 7))
    )
    assert rank.on_gpu and figures(rank) == {"gemm": (2, 2), "copy": (1, 0.25)}


@pytest.mark.parametrize("piece", [1, 3, 1000])
def test_without_kernels_each_operator_counts_less_those_that_it_calls(piece, monkeypatch):
    monkeypatch.setattr(torch_trace, "_PIECE", piece)
    inner = [("cpu_op", "mm", 0, 3000, 1), ("cpu_op", "view", 1000, 1000, 1), ("cpu_op", "mm", 3000, 2000, 1)]
    (rank,) = torch_trace.read(trace(*inner, ("cpu_op", "linear", 0, 6000, 1), ("cpu_op", "view", 10, 500, 2)))
    assert not rank.on_gpu and figures(rank) == {"linear": (1, 1), "mm": (2, 4), "view": (2, 1.5)}


@pytest.mark.slow
def test_a_trace_is_never_held_whole():
    path = trace(*[("kernel", "k" * 1000, 0, 1, 1)] * 40_000)
    tracemalloc.start()
    (rank,) = torch_trace.read(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rank.kernels[0].calls == 40_000 and peak < 10_000_000


def test_an_nsys_export_gives_a_rank_for_each_process_and_a_trace_for_perfetto():
    with contextlib.closing(sqlite3.connect("a b?.sqlite")) as export:
        export.executescript(f"""
            CREATE TABLE StringIds (id, value);
            INSERT INTO StringIds VALUES (1, 'gemm<8>'), (2, 'gemm'), (3, 'reduce');
            CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL (start, end, streamId, globalPid, demangledName, shortName);
            INSERT INTO CUPTI_ACTIVITY_KIND_KERNEL VALUES (0, 2000000, 7, {5 << 24}, 1, 2),
                (0, 4000000, 7, {6 << 24}, 1, 2), (5000000, 6000000, 7, {6 << 24}, 3, 3);
        """)
    ranks = nsys_export.read(Path("a b?.sqlite"))
    role = average_over_ranks(Process("decode-0", "decode", 0, [], [], {}), ranks)
    assert (role.ranks, role.total_ms, figures(role)) == (2, 3.5, {"gemm<8>": (1, 3), "reduce": (0.5, 0.5)})
    events = json.loads(gzip.decompress(Path("kernels.trace.json.gz").read_bytes()))["traceEvents"]
    assert [(event["pid"], event["ts"], event["dur"]) for event in events] == [
        (5, 0, 2000),
        (6, 0, 4000),
        (6, 5000, 1000),
    ]


def test_rocprofs_kernel_trace_is_read_by_its_columns_names():
    Path("t.csv").write_text(
        '"Kind","Agent_Id","Kernel_Name","Correlation_Id","Start_Timestamp","End_Timestamp"\n'
        '"KERNEL_DISPATCH","Agent 2","void gemm<1, 2>(float*)",1,8819330200067564,8819330201567564\n'
    )
    (rank,) = rocprof_csv.read(Path("t.csv"))
    assert figures(rank) == {"void gemm<1, 2>(float*)": (1, 1.5)}


KILLS_ITS_RANKS = """
import os, signal, sys, time
def write_slowly(*_):
    time.sleep(0.5 * rank)
    open(f"rank-{rank}", "w").close()
    os._exit(0)
ranks = []
for rank in (1, 2):
    if not (pid := os.fork()):
        signal.signal(signal.SIGTERM, write_slowly)
        open(f"up-{rank}", "w").close()
        time.sleep(60)
    ranks.append(pid)
os.wait()
for pid in ranks:
    os.kill(pid, signal.SIGKILL)
"""


def test_every_rank_gets_to_write_though_the_engine_would_kill_the_rest_once_one_has_ended():
    ender = [sys.executable, ROOT / "templates/end-for-profiler.py", Path(".end").absolute(), sys.executable, "-c"]
    assert subprocess.call([*ender, "raise SystemExit(3)"]) == 3
    running = subprocess.Popen([*ender, KILLS_ITS_RANKS])
    eventually(lambda: len(list(Path().glob("up-*"))) == 2)
    Path(".end").touch()
    assert running.wait(60) == 0 and len(list(Path().glob("rank-*"))) == 2
