"""NVIDIA Nsight Systems. The engine opens its range with cudaProfilerStart."""

from slurm_bench.stack.profilers.base import FOLDER, ProfilerStack


class NsysStack(ProfilerStack):
    vendor = "nvidia"
    files = "*.sqlite"
    command = (
        *("nsys", "profile", "--trace=cuda,nvtx", "--sample=none", "--cpuctxsw=none"),
        "--cuda-graph-trace=node",  # Or a decode step would be one graph, with no kernels.
        "--trace-fork-before-exec=true",
        *("--capture-range=cudaProfilerApi", "--capture-range-end=stop"),
        *("--export=sqlite", "--force-overwrite=true", f"--output={FOLDER}/trace-%h-%p"),
    )
