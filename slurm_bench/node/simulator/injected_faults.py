"""Inject the fault that SLURM_BENCH_SIMULATE asks for, with the error message of a real engine."""

import os
import sys

from slurm_bench.node.simulator.settings import Settings, refuse

_MESSAGES = {
    "crash": "RuntimeError: CUDA error: an illegal memory access was encountered",
    "oom": "torch.OutOfMemoryError: HIP out of memory. Tried to allocate 3.50 GiB.",
    "bad_argument": "launch_server.py: error: unrecognized arguments: --enable-flashinfer-mla",
    "model": "huggingface_hub.errors.RepositoryNotFoundError: 404 Client Error.",
    "fabric": "NCCL WARN Call to ibv_modify_qp failed with error Connection timed out",
    "page_size": "RuntimeError: Page size mismatch: prefill server has page_size=1, decode server has page_size=64.",
    "runtime": "docker: Cannot connect to the Docker daemon at unix:///var/run/docker.sock.",
    "port": "OSError: [Errno 98] Address already in use",
}
_VLLM_FOLLOW_UP = "vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue. See stack trace (above)."
"""The generic error that vLLM logs after the real cause."""
_SGLANG_FOLLOW_UP = "Received sigquit from a child process. It usually means the child failed."


def inject_if_due(settings: Settings, in_flight: int) -> bool:
    """Inject the fault if it is due: with `at` requests in flight, or else at start-up, when `in_flight` is 0.

    With `above`, only a worker that is given a larger share of its GPU's memory has the fault.

    Return True if the worker is to stall for ever. Every other fault ends the process.
    """
    fault, is_startup = settings.options.get("fault"), in_flight == 0
    if not fault or is_startup == ("at" in settings.options) or in_flight < settings.option("at"):
        return False
    if fault not in (*_MESSAGES, "stall"):
        refuse(f"argument SLURM_BENCH_SIMULATE: fault is not one of stall, {', '.join(_MESSAGES)}")
    memory_share = settings.flags.get("gpu-memory-utilization") or settings.flags.get("mem-fraction-static") or 0.9
    if "above" in settings.options and float(memory_share) <= settings.option("above"):
        return False
    if "once" in settings.options:
        try:  # The marker file goes in the run's folder, two levels above the job's, so that a rerun finds it.
            os.close(os.open(settings.options["once"] or "../../simulated-fault", os.O_CREAT | os.O_EXCL, 0o644))
        except FileExistsError:
            return False
    if fault != "stall":
        follow_up = _SGLANG_FOLLOW_UP if settings.engine == "sglang" else _VLLM_FOLLOW_UP
        print(f"Traceback (most recent call last):\n{_MESSAGES[fault]}\n{follow_up}", file=sys.stderr, flush=True)
        os._exit(1)
    return True
