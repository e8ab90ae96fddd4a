"""This module defines the environment variables, exit codes and log markers that a job and its submitter share."""

CACHE_VARIABLE = "SLURM_BENCH_CACHE"
"""The path of the workdir's cache. A job is given the path because only the login node can resolve it."""
LOGIN_ENV_VARIABLE = "SLURM_BENCH_LOGIN_ENV"
"""The values, as JSON, that PATH and the other lookup variables had before the job's setup lines ran."""
KEY_VARIABLE = "SLURM_BENCH_API_KEY"
"""The run's API key, if its servers require one."""
SECRETS_VARIABLE = "SLURM_BENCH_SECRETS"
"""The names of the variables that hold secrets. Each of our programs in a job reads this list."""
CLUSTER_VARIABLE = "SLURM_CLUSTERS"
"""The variable that sends Slurm's commands to another cluster of the site."""
GPU_VARIABLES = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")

EXIT_DISK_FULL = 28
EXIT_DISK_FAILED = 74
"""The supervisor's exit code if the disk stayed broken, because it may then be unable to record why it ended."""
EXIT_SETUP = 78
EXIT_TERMINATED = 143
SETUP_MARK = "slurm-bench: a setup line of the cluster file failed"
"""The job script prints this before it exits with EXIT_SETUP, because Slurm forgets exit codes and the log stays."""
WORKER_SETUP_MARK = "slurm-bench: a setup line of the recipe failed with exit code"

TOKEN_VARIABLES = ("*_TOKEN", "*_API_KEY")
"""Patterns of the login shell's credentials that are passed to a pyxis container without being listed."""
PACKAGE_MARK = "slurm-bench: could not install"
"""The start of the line that a server logs if a Python package is missing and could not be installed."""

Variables = dict[str, str]
"""The environment variables of a process."""
