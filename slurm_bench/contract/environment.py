"""The variables and exit codes by which a job and its submitter understand each other."""

CACHE_VARIABLE = "SLURM_BENCH_CACHE"
"""Tells a job where the workdir's cache is, which only the login node can work out."""
LOGIN_ENV_VARIABLE = "SLURM_BENCH_LOGIN_ENV"
"""Tells a job, as JSON, what PATH and the other lookup variables were before its setup lines ran."""
KEY_VARIABLE = "SLURM_BENCH_API_KEY"
"""The run's API key, where its servers ask for one."""
SECRETS_VARIABLE = "SLURM_BENCH_SECRETS"
"""The names of the variables that hold secrets, for each of our programs in a job."""
GPU_VARIABLES = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")

EXIT_DISK_FULL = 28
EXIT_DISK_FAILED = 74
"""The supervisor's exit code when the disk stayed broken, as it may then be unable to write why it ended."""
EXIT_SETUP = 78
EXIT_TERMINATED = 143
SETUP_MARK = "slurm-bench: a setup line of the cluster file failed"
"""What the job script prints before it exits with EXIT_SETUP. The log outlasts Slurm's memory of the code."""
WORKER_SETUP_MARK = "slurm-bench: a setup line of the recipe failed with exit code"

TOKEN_VARIABLES = ("*_TOKEN", "*_API_KEY")
"""The login shell's credentials that reach a pyxis container without being named."""
PACKAGE_MARK = "slurm-bench: could not install"
"""Begins the line of a server whose Python lacks a package, and could not be given it."""


Variables = dict[str, str]
"""The environment variables of a process."""
