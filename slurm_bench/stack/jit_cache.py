"""Engines compile kernels as they start. In a container they need a place for them, and it should last."""

from __future__ import annotations

from functools import cache

from slurm_bench import shipped
from slurm_bench.contract.placeholders import CONTAINER_HOME, CONTAINER_SCRATCH, OUT

SCRIPT = "start-engine.sh"
LAUNCHER = ("/bin/sh", f"{OUT}/{SCRIPT}", CONTAINER_HOME)
OWN_HOME = "SLURM_BENCH_OWN_HOME"
"""Tells the script that the user has named a HOME."""
AITER_TABLES = "/tmp/aiter_configs"
"""AITER merges its tuning tables there, and in the images that folder is root's."""
AMD_MOUNT = f"{CONTAINER_SCRATCH}:{AITER_TABLES}"
TELLING_VARIABLES = (
    *("PYTHONPATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "OMP_*", "MKL_*", "PYTORCH_*", "TORCH*", "TRITON_*"),
    *("NCCL_*", "RCCL_*", "GLOO_*", "UCX_*", "FI_*", "NVSHMEM_*", "MORI_*", "MC_*", "NIXL_*"),
    *("CUDA_*", "ROCM_*", "HIP_*", "HSA_*", "AITER_*", "FLASHINFER_*", "VLLM_*", "SGL*"),
    *("TLLM_*", "TRTLLM_*", "ATOM_*", "DYN_*", "OMPI_*", "LMCACHE_*"),
)
"""The variables that choose an engine's code, kernels and network."""


@cache
def script() -> str:
    return shipped.template(SCRIPT)
