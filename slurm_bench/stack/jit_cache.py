"""Engines compile kernels as they start, so a worker's container gets a writable JIT cache that outlasts the job."""

from slurm_bench.contract.placeholders import CONTAINER_HOME, CONTAINER_SCRATCH, OUT

SCRIPT = "start-engine.sh"
"""The template that runs before the engine, and points each compiler at the cache."""
LAUNCHER = ("/bin/sh", f"{OUT}/{SCRIPT}", CONTAINER_HOME)
USER_HOME_VARIABLE = "SLURM_BENCH_OWN_HOME"
"""The variable that tells the script that the user has set HOME."""
AITER_TABLES = "/tmp/aiter_configs"
"""The folder in which AITER merges its tuning tables. In the images it belongs to root."""
AMD_MOUNT = f"{CONTAINER_SCRATCH}:{AITER_TABLES}"
RECORDED_VARIABLES = (
    *("PYTHONPATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "OMP_*", "MKL_*", "PYTORCH_*", "TORCH*", "TRITON_*"),
    *("NCCL_*", "RCCL_*", "GLOO_*", "UCX_*", "FI_*", "NVSHMEM_*", "MORI_*", "MC_*", "NIXL_*"),
    *("CUDA_*", "ROCM_*", "HIP_*", "HSA_*", "AITER_*", "FLASHINFER_*", "VLLM_*", "SGL*"),
    *("TLLM_*", "TRTLLM_*", "ATOM_*", "DYN_*", "OMPI_*", "LMCACHE_*"),
)
"""The variables that select an engine's code, kernels and network. A result records those that its servers inherit."""
