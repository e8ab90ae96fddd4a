"""Write traces like those of the torch profiler, so that a profile can be rehearsed."""

import gzip
import json
import os
import time
from pathlib import Path

from slurm_bench.node.simulator.settings import Settings

_KERNELS_US = {"simulated_attention": 600, "simulated_gemm": 300, "simulated_all_reduce": 100}
"""The duration of each kernel in one step, in microseconds."""


def write_trace(settings: Settings, body: bytes) -> bool:
    """Write a trace for a /start_profile request. Return False if the engine was started without a trace folder."""
    config = settings.json_flag("profiler-config")
    named = config.get("torch_profiler_dir") or settings.flags.get("torch-profiler-dir")
    folder = named or os.environ.get("SGLANG_TORCH_PROFILER_DIR")
    if folder:
        _write(settings, Path(folder), config.get("max_iterations") or json.loads(body).get("num_steps", 1))
    return bool(folder)


def write_at_launch(settings: Settings) -> None:
    """Write a trace if TensorRT-LLM's environment variables ask for one. They take the place of /start_profile."""
    if path := os.environ.get("TLLM_TORCH_PROFILE_TRACE"):
        first, last = map(int, os.environ["TLLM_PROFILE_START_STOP"].split("-"))
        _write(settings, Path(path).parent, last - first)


def _write(settings: Settings, folder: Path, steps: int) -> None:
    slowed = {"simulated_attention": 1 / settings.option("speed", 1)}
    events, at = [], 0.0
    for name, microseconds in [*_KERNELS_US.items()] * steps:
        duration = microseconds * slowed.get(name, 1)
        events.append({"ph": "X", "cat": "kernel", "name": name, "pid": 0, "tid": 0, "ts": at, "dur": duration})
        at += duration
    trace = gzip.compress(json.dumps({"traceEvents": events}).encode())
    (folder / f"simulated.{time.time_ns()}.trace.json.gz").write_bytes(trace)
