"""What the node reads from its machine, and from logs."""

import json
import os
import socket
import subprocess
import sys

import pytest

from slurm_bench.common import web
from slurm_bench.common.diagnosis import causes
from slurm_bench.contract.agents import GpuReading
from slurm_bench.node.agent import gpus, network, ports
from slurm_bench.node.supervisor.measuring import engine_metrics
from slurm_bench.node.supervisor.servers import lifecycle
from slurm_bench.stack.engines import all_diagnostics
from tests.helpers.support import plan


def test_only_active_devices_are_used_with_the_no_drop_priority():
    devinfo = "".join(
        f"hca_id:\t{name}\n\t\tport:\t1\n\t\t\tstate:\t\t\t{state}\n"
        for name, state in (("ionic_0", "PORT_ACTIVE (4)"), ("ionic_1", "PORT_DOWN (1)"))
    )
    assert network.active_devices(devinfo) == ["ionic_0"]
    qos = (
        "DSCP bitmap : 0x0 ==> priority : 3\nDSCP : 0-23 ==> priority : 0\nDSCP : 24, 26 ==> priority : 3\n"
        "PFC no-drop priorities : 3,\n"
    )
    assert network.lossless_qos(qos) == (96, 3)
    assert network.lossless_qos("") == (None, None)


def test_jobs_on_one_node_never_get_the_same_port():
    first, second = ports.Ports(), ports.Ports()
    blocks = [
        range(start, start + 20) for holder in (first, second) for start in (holder.reserve(20) for _ in range(60))
    ]
    assert len({port for block in blocks for port in block}) == 120 * 20
    first.release()
    second.release()


def test_a_strangers_listener_is_told_from_ours():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        assert ports.has_foreign_listener(port, []) and not ports.has_foreign_listener(port, [os.getpid()])


@pytest.mark.parametrize(
    ("line", "kind"),
    [
        (
            "ERROR 01-01 [core.py:1] torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.",
            "out_of_memory",
        ),
        (
            "ValueError: No available memory for the cache blocks. Try increasing `gpu_memory_utilization`",
            "out_of_memory",
        ),
        ("slurmstepd: error: Detected 1 oom-kill event(s) in StepId=7.0", "out_of_memory"),
        ("vllm: error: unrecognized arguments: --disable-log-requests", "bad_argument"),
        ("Error response from daemon: manifest for org/x:1 not found: manifest unknown", "image"),
        ("exec /bin/sh: exec format error", "image"),
        ("OSError: org/x is not a local folder and is not a valid model identifier listed on", "model"),
        ("node:1:2 [0] misc/ibvwrap.cc:1 NCCL WARN Call to ibv_modify_qp failed with error No such device", "fabric"),
        ("docker: Cannot connect to the Docker daemon at unix:///var/run/docker.sock.", "node_failure"),
        ("OSError: [Errno 28] No space left on device", "disk_full"),
        ("Memory access fault by GPU node-2 (Agent handle: 0x5) on address 0x7f. Reason: Unknown.", "server_crash"),
        ("sglang serve: error: --enable-dp-attention was removed in SGLang 1.0; use --attn-dp-size", "bad_argument"),
    ],
)
def test_a_log_line_gives_its_kind(line, kind):
    assert causes.first_cause([(0, "worker-0", line)], all_diagnostics().signatures).signature.kind == kind


def test_the_first_cause_is_named_and_not_its_echo_or_a_warning():
    lines = [
        (0, "prefill-0", "WARNING autotuner: CUDA out of memory, trying a smaller tile"),
        (1, "prefill-0", "RuntimeError: Connection closed by peer"),
        (2, "decode-1", "torch.OutOfMemoryError: HIP out of memory."),
        (0, "decode-1", "Failed to import from vllm._C: ModuleNotFoundError(\"No module named 'vllm._C'\")"),
        (3, "prefill-0", "EngineDeadError: EngineCore encountered an issue."),
    ]
    assert causes.first_cause(lines, all_diagnostics().signatures, culprit="prefill-0")[1:] == lines[2][1:]


@pytest.mark.parametrize(
    ("echo", "kind"),
    [
        ("Prefill transfer failed for request rank=0 with exception KVTransferError(bootstrap_room=5)", "fabric"),
        ("ncclRemoteError: A call failed possibly due to a network error or a remote process exiting", "fabric"),
        ("Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7, OpType=ALLREDUCE)", "stall"),
    ],
)
def test_a_survivors_echo_is_not_why_a_worker_died(echo, kind):
    def cause(process, **known):
        return causes.first_cause([(0, process, echo)], all_diagnostics().signatures, culprit="decode-0", **known)

    assert cause("prefill-0", culprit_died=True) is None
    assert cause("prefill-0").signature.kind == kind
    assert cause("decode-0", culprit_died=True).signature.kind == kind


def test_a_request_that_was_given_up_is_no_fault_of_the_fabric():
    """As SGLang 1.0.1 logs it."""
    line = (
        "[2026-12-26 09:01:53 PID3340] Prefill bootstrap failed for request rank=0 req.bootstrap_room=5615 "
        "with exception KVTransferError(bootstrap_room=5615): Aborted by AbortReq."
    )
    assert causes.first_cause([(0, "prefill-0", line)], all_diagnostics().signatures, culprit="prefill-0") is None


def test_gpu_tools_are_read_and_a_missing_value_stays_empty():
    assert gpus.parse_nvidia("3, GPU-ab, [N/A], 1024, 97") == [
        GpuReading("3", power_w=None, memory_mib=1024, use_percent=97, uuid="GPU-ab")
    ]
    amd = {
        "gpu_data": [
            {
                "gpu": 1,
                "power": {"socket_power": {"value": 700, "unit": "W"}},
                "usage": "N/A",
                "mem_usage": {"used_vram": {"value": 9}},
            }
        ]
    }
    assert gpus.parse_amd_smi(json.dumps(amd)) == [GpuReading("1", power_w=700, memory_mib=9, use_percent=None)]
    rocm = {
        "card2": {
            "Current Socket Graphics Package Power (W)": "650.0",
            "GPU use (%)": "99",
            "VRAM Total Used Memory (B)": str(2**30),
        }
    }
    assert gpus.parse_rocm_smi(json.dumps(rocm)) == [GpuReading("2", power_w=650, memory_mib=1024, use_percent=99)]


def test_a_gauge_that_each_tp_rank_repeats_counts_once():
    page = "".join(
        f'sglang:max_total_num_tokens{{dp_rank="{dp}",tp_rank="{tp}"}} 1e3\n' for dp in (0, 1) for tp in (0, 1)
    )
    assert engine_metrics.parse(page, all_diagnostics().metric_names)["kv_capacity"] == 2000


@pytest.mark.parametrize(
    ("extra", "visible", "complaint"),
    [
        (["--no-such-flag"], "0,1", "unrecognized arguments: --no-such-flag"),
        ([], "0", "ranks do not add up"),
        ([], "0,1", "Address already in use"),
    ],
)
def test_the_simulator_rejects_what_an_engine_would(extra, visible, complaint):
    argv = plan({"deployment.workers.tp": 2}).jobs[0].processes[0]["argv"]
    about = json.dumps({"engine": "vllm", "role": "worker", "gpus": 2, "user_flags": []})
    with socket.create_server(("127.0.0.1", 0)) as taken:
        filled = {"<<port:worker-0.http>>": str(taken.getsockname()[1])}
        command = [
            sys.executable,
            "-m",
            "slurm_bench.node.main",
            "simulate",
            about,
            *(filled.get(word, word) for word in argv),
            *extra,
        ]
        env = {**os.environ, "ROCR_VISIBLE_DEVICES": visible, "SLURM_BENCH_API_KEY": "open-sesame"}
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=30)
    assert done.returncode and complaint.lower() in done.stderr.lower()


@pytest.mark.parametrize(
    ("answers", "flushed"),
    [
        ([(400, "busy"), (200, '{"success": false}'), (200, '{"success": true}')], True),
        ([(200, '{"success": false}')] * 100, False),
        ([(404, "")], False),
    ],
)
def test_a_cache_counts_as_flushed_only_once_the_engine_says_so(monkeypatch, answers, flushed):
    said = iter(answers)
    monkeypatch.setattr(web, "request", lambda *_, **__: web.Response(*next(said)))
    assert lifecycle.flush_cache("http://worker/flush", patience_s=1) is flushed
