"""Run the jobs of one submission to the `local` cluster, in a process that outlives the command that started it."""

import contextlib
import os
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from slurm_bench.common import files, locks
from slurm_bench.contract import wire
from slurm_bench.contract.environment import CACHE_VARIABLE
from slurm_bench.contract.paths import JobPaths, RunPaths


@dataclass(frozen=True)
class _JobNeeds:
    """The few fields of a job's plan that the queue needs. The plan may be from an earlier release."""

    simulated: bool
    time_s: float
    vendor: str = "unknown"


def main() -> None:
    """Fork into the background and run the jobs. The arguments are a file of job names, and `max_parallel`."""
    if child := os.fork():
        locks.mark_alive_without_flock(Path(sys.argv[1]), child)
        os._exit(0)
    from slurm_bench.submitit_adapter import start_local

    run = RunPaths(Path.cwd())
    max_parallel = int(sys.argv[2])
    names = Path(sys.argv[1]).read_text().splitlines()
    running: dict[int, JobPaths] = {}
    # submitit hides the GPUs from a job that did not ask it for any, so the job's command restores them.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    restore = ["env", "-u", "CUDA_VISIBLE_DEVICES"] if visible is None else ["env", f"CUDA_VISIBLE_DEVICES={visible}"]
    command = shlex.join([*restore, "sh", "-c", "exec bash job.sbatch >>slurm.log 2>&1"])
    plans = {name: wire.decode(_JobNeeds, files.read_json(run.job(name).plan)) for name in names}
    needs_gpus = any(not plan.simulated and plan.vendor != "none" for plan in plans.values())

    def wait_for_one() -> None:
        running.pop(os.wait()[0]).done.touch(0o644)

    # No scheduler allocates this machine's GPUs, so jobs that use them run one at a time, across runs too.
    gpu_lock = files.make_folder(Path(os.environ[CACHE_VARIABLE])) / "local-gpus.lock" if needs_gpus else None
    with locks.locked(gpu_lock) if gpu_lock else contextlib.nullcontext():
        for name, plan in plans.items():
            while len(running) >= (1 if gpu_lock else max_parallel):
                wait_for_one()
            job = run.job(name)
            os.chdir(job.folder)
            if not job.cancel.exists():
                running[start_local(Path(".submitit"), command, plan.time_s)] = job
        while running:
            wait_for_one()
