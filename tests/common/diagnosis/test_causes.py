"""The cause that is read from a log, on the failures that people report."""

import os
import signal
from pathlib import Path

import pytest
import yaml

import slurm_bench as sb
from scripts.flags import signatures
from slurm_bench.common.diagnosis import causes
from slurm_bench.common.faults import Fault
from slurm_bench.stack.engines import ENGINES, all_diagnostics
from tests.helpers.support import bench, eventually, processes_in, simulate

FAILURES = yaml.safe_load(Path(__file__).with_name("failures.yaml").read_text())
CORE = "(EngineCore pid=2) ERROR 01-01 10:00:00 [core.py:900] "
TRACEBACK = ["Traceback (most recent call last):", '  File "worker.py", line 1, in start', "    start()"]
HEALTHY = """\
WARNING 01-01 10:00:00 [interface.py:9] Failed to import from vllm._C: ModuleNotFoundError("No module named 'vllm._C'")
sh: 1: lspci: not found
[2026-01-01 10:00:00] Ignore import error when loading sglang.srt.models.glm: No module named 'x'
/opt/torch/cuda/__init__.py:63: FutureWarning: The pynvml package is deprecated.
n1:1:1 [0] NCCL INFO NET/Plugin: Could not find: libnccl-net.so. Using internal network plugin.
ERROR 01-01 10:00:01 [repo.py:47] Error retrieving safetensors: Repo id must be in the form 'name', retrying 1 of 2
E0101 10:00:02 select_algorithm.py:1] OutOfMemoryError: out of resource: shared memory. Ignoring this choice.
WARNING 01-01 10:00:03 [autotuner.py:2] CUDA out of memory, trying a smaller tile
INFO 01-01 10:01:03 [shm_broadcast.py:4] No available shared memory broadcast block found in 60 seconds.
[2026-01-01 10:01:04 TP0] Scheduler watchdog timeout (self.watchdog_timeout=30, self.soft=True)
[2026-01-01 10:01:05 TP0] KV cache pool is full. Retract requests. #retracted_reqs: 1
\x1b[2m2026-01-01 10:01:05\x1b[0m \x1b[33m WARN\x1b[0m Failed to load tokenizer: request error: error sending request
[2026-01-01 10:01:06] INFO:     127.0.0.1:4 - "POST /v1/completions HTTP/1.1" 200 OK""".splitlines()

HARMLESS_AT_THE_END = [
    "n1:1:1 [0] ras/client_support.cc:9 NCCL WARN Call to bind failed: Address already in use",
    'n1:1:1 [0] src/init.cc:9 NCCL WARN Missing "iommu=pt" from kernel command line which can lead to a hang!',
    "n1:1:1 [0] src/misc/alt_rsmi.cc:9 NCCL WARN Could not read node # 2",
    "n1:1:1 [0] init.cc:9 NCCL WARN some new remark\nn1:1:1 [0] NCCL INFO comm 0x1 rank 0 - Init COMPLETE",
    "W0101 10:00:00.000001 7 topology.cpp:9] No RDMA devices found, check your device installation",
    "E0101 10:00:00.000001 7 transfer_metadata.cpp:9] Local segment descriptor not found",
    "[1.5] [n1:1:0] sock.c:9 UCX  DEBUG ioctl failed: Cannot assign requested address",
    "slurmstepd: error: pyxis:     [INFO] Authentication succeeded",
    "[2026-01-01 10:00:00 TP0] Starting the Mooncake transfer engine, timeout=30",
]


def framed(frame, lines):
    if frame == "vllm":
        return [
            *(CORE + line for line in ("EngineCore failed to start.", *TRACEBACK, *lines)),
            "(APIServer pid=1) INFO 01-01 10:00:01 [loggers.py:1] Avg prompt throughput: 0.0 tokens/s",
            "(APIServer pid=1) RuntimeError: Engine core initialization failed. See root cause above.",
        ]
    if frame == "sglang":
        return [
            f"[2026-01-01 10:00:00 TP0] Scheduler hit an exception: {TRACEBACK[0]}",
            *TRACEBACK[1:],
            *lines,
            f"[2026-01-01 10:00:00 TP1] Scheduler hit an exception: {TRACEBACK[0]}",
            "RuntimeError: [gloo/pair.cc:534] Connection closed by peer",
            "[2026-01-01 10:00:01] Received sigquit from a child process. It usually means the child failed.",
        ]
    if frame == "pydantic":
        return [
            *TRACEBACK,
            "pydantic_core.ValidationError: 1 validation error for VllmConfig",
            f"  Value error, {lines[0]}",
        ]
    if frame == "pyxis":
        said = ("container start failed with error code: 1", *lines, "couldn't start container")
        return [
            *(f"slurmstepd: error: pyxis: {line}" for line in said),
            "srun: error: n1: task 0: Exited with exit code 1",
        ]
    return lines


def cause_of(log, code, died=True):
    lines = [(at, "worker-0", line) for at, line in enumerate(log)]
    return causes.first_cause(lines, all_diagnostics().signatures, "worker-0", died, code)


@pytest.mark.parametrize("start", [[], HEALTHY], ids=["alone", "after warnings"])
@pytest.mark.parametrize("failure", FAILURES, ids=lambda failure: failure["says"])
def test_a_failure_is_named_by_the_error_that_ended_it(failure, start):
    log = [*start, *failure.get("before", "").splitlines(), *framed(failure.get("frame"), failure["log"].splitlines())]
    cause = cause_of(log, failure.get("code", -9 if failure.get("frame") == "sglang" else 1))
    assert failure["says"] in cause.line
    assert (cause.signature.kind if cause.is_known else "unknown") == failure["kind"]
    error = cause.explain(Fault(cause.signature.kind, "", node="n1")).to_error()
    assert error.blames_node == failure.get("blames_node", False)


@pytest.mark.parametrize("lines", range(1, len(HEALTHY) + 1))
def test_a_healthy_log_full_of_warnings_explains_neither_a_kill_nor_a_hang(lines):
    assert cause_of(HEALTHY[:lines], -9) is None
    assert cause_of(HEALTHY[:lines], None, died=False) is None


@pytest.mark.parametrize("failure", [each for each in FAILURES if "advice" in each], ids=lambda each: each["says"])
def test_the_advice_is_for_the_cause_that_the_line_shows(failure):
    cause = cause_of(framed(failure.get("frame"), failure["log"].splitlines()), failure.get("code", 1))
    assert failure["advice"] in cause.signature.hint


@pytest.mark.parametrize("line", HARMLESS_AT_THE_END)
def test_a_hang_is_not_blamed_on_a_harmless_last_line(line):
    assert cause_of(line.splitlines(), None, died=False) is None


def test_a_killed_process_is_not_said_to_have_lacked_memory():
    assert cause_of(["Killed"], 137) is None


def test_a_long_error_is_quoted_with_the_reason_at_its_end():
    cause = cause_of(["docker: Error response from daemon: " + "hook failed: " * 80 + "file exists"], 125)
    assert cause.line.startswith("docker: ") and cause.line.endswith("file exists") and len(cause.line) == 500


def test_an_error_that_points_to_an_earlier_one_is_an_echo_in_any_program():
    log = [*TRACEBACK, "torch.OutOfMemoryError: HIP out of memory.", "EngineDeadError: See stack trace (above)."]
    assert causes.explain_from_output(Fault("unknown", ""), log).line == log[-2]


def test_a_line_without_a_reason_leaves_the_callers_advice():
    fault = Fault("bad_argument", "", hint="Remove `container_root`.")
    assert causes.explain_from_output(fault, ["pyxis: couldn't start container"]).hint == fault.hint


def test_a_full_workdir_is_no_fault_of_the_node_that_noticed():
    assert not Fault("disk_full", "The disk is full.", node="n1").to_error().blames_node


def test_a_signature_that_is_only_left_in_a_comment_is_missed(tmp_path):
    kept = [phrase for phrase in signatures.phrases(ENGINES["sglang"].diagnostics) if "watchdog" not in phrase]
    (tmp_path / "messages.py").write_text(f"# watchdog timeout (\nMESSAGES = {kept!r}\n")
    assert list(signatures.problems("sglang==1.0.1", tmp_path)) == ["no message has the words 'watchdog timeout ('"]


@pytest.mark.parametrize(("command", "kind", "role"), [("router", "stall", "router"), (" load ", "client", "client")])
@pytest.mark.slow
def test_a_frozen_router_or_client_is_not_a_workers_stall(command, kind, role):
    load = {"load": {"osl": 40, "concurrency": [1], "requests": 100, "warmup": 0}, "deployment.workers.count": 2}
    run = sb.Cluster.load("local").submit(
        bench(load, simulate("ttft_ms=10,tpot_ms=10"), timeouts={"stall": 2}), rehearse=True
    )
    eventually(lambda: any(path.stat().st_size for path in run.path.glob("points/*/*/.requests.jsonl.partial")))
    frozen = max(pid for pid, line in processes_in(run.path) if command in line.replace(str(run.path), ""))
    os.kill(frozen, signal.SIGSTOP)
    run.wait(60, progress=False)
    (result,) = run.results()
    assert (result.error["kind"], result.error["role"]) == (kind, role)
    eventually(lambda: not processes_in(run.path), 20)
