"""The faults that the simulator can be told to have, in the words of the real engines."""

from __future__ import annotations

import os
import sys

from slurm_bench.node.simulator.settings import Settings, refuse

_LAST_WORDS = {
    "crash": "RuntimeError: CUDA error: an illegal memory access was encountered",
    "oom": "torch.OutOfMemoryError: HIP out of memory. Tried to allocate 3.50 GiB.",
    "bad_argument": "launch_server.py: error: unrecognized arguments: --enable-flashinfer-mla",
    "model": "huggingface_hub.errors.RepositoryNotFoundError: 404 Client Error.",
    "fabric": "NCCL WARN Call to ibv_modify_qp failed with error Connection timed out",
    "page_size": "RuntimeError: Page size mismatch: prefill server has page_size=1, decode server has page_size=64.",
    "runtime": "docker: Cannot connect to the Docker daemon at unix:///var/run/docker.sock.",
    "port": "OSError: [Errno 98] Address already in use",
}
_ECHO = "vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue. See stack trace (above)."


def strikes(settings: Settings, in_flight: int) -> bool:
    """Suffer the fault if its moment has come: `at` requests in flight, or start-up. True means stall for ever."""
    fault = settings.options.get("fault")
    if not fault or ("at" in settings.options) != bool(in_flight) or in_flight < settings.option("at"):
        return False
    if fault not in (*_LAST_WORDS, "stall"):
        refuse(f"argument SLURM_BENCH_SIMULATE: fault is not one of stall, {', '.join(_LAST_WORDS)}")
    if "once" in settings.options:
        try:  # The job's folder is two below the run's, where a rerun finds the mark.
            os.close(os.open(settings.options["once"] or "../../simulated-fault", os.O_CREAT | os.O_EXCL, 0o644))
        except FileExistsError:
            return False
    if fault != "stall":
        print(f"Traceback (most recent call last):\n{_LAST_WORDS[fault]}\n{_ECHO}", file=sys.stderr, flush=True)
        os._exit(1)
    return True
