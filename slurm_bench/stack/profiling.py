"""This module says how each profiler that a recipe can name is started, and which files it writes."""

from __future__ import annotations

from slurm_bench.contract.placeholders import OUT
from slurm_bench.contract.profiling import TRACES

FOLDER = f"{OUT}/{TRACES}"
"""The folder to which a worker writes its traces."""


class ProfilerStack:
    vendor: str | None = None
    files = "**/*.trace*.json*"
    """The glob pattern of the traces that the job summarizes."""
    command: tuple[str, ...] = ()
    """The words that precede the engine's command. PyTorch's profiler, which is the default, needs none."""


class NsysStack(ProfilerStack):
    """NVIDIA Nsight Systems. The engine opens the capture range with cudaProfilerStart."""

    vendor = "nvidia"
    files = "*.sqlite"
    command = (
        *("nsys", "profile", "--trace=cuda,nvtx", "--sample=none", "--cpuctxsw=none"),
        "--cuda-graph-trace=node",  # Otherwise a decode step would be one graph, with no kernels.
        "--trace-fork-before-exec=true",
        *("--capture-range=cudaProfilerApi", "--capture-range-end=stop"),
        *("--export=sqlite", "--force-overwrite=true", f"--output={FOLDER}/trace-%h-%p"),
    )


class RocprofStack(ProfilerStack):
    """AMD's rocprofv3. The engine opens the region with roctxProfilerResume."""

    vendor = "amd"
    files = "*_kernel_trace.csv"
    command = (
        *("rocprofv3", "--kernel-trace", "--marker-trace", "--selected-regions"),
        *("--output-format", "csv", "pftrace", "--output-directory", FOLDER, "--output-file", "%pid%", "--"),
    )


PROFILERS = {"torch": ProfilerStack(), "nsys": NsysStack(), "rocprof": RocprofStack()}
