"""`run-in-allocation MARK JOB...`: run jobs one after another, as a step of the user's own allocation."""

from __future__ import annotations

import os
import signal
import subprocess
import threading
import time
from pathlib import Path

from slurm_bench.common import files, locks, shell, slurm
from slurm_bench.contract.environment import CACHE_VARIABLE
from slurm_bench.contract.paths import RunPaths


def _see_whole_allocation() -> None:
    """A step that was started from outside its job is told of its own node alone."""
    asked = ["squeue", "--noheader", f"--jobs={os.environ['SLURM_JOB_ID']}", "--format=%N %D"]
    deadline = time.monotonic() + slurm.CONTROLLER_PATIENCE_S
    done = shell.run(asked, 60)
    while (done.code == 124 or slurm.is_unreachable(done.err)) and time.monotonic() < deadline:
        time.sleep(2)
        done = shell.run(asked, 60)
    names, count = done.out.split()
    os.environ.update(SLURM_JOB_NODELIST=names, SLURM_NODELIST=names, SLURM_JOB_NUM_NODES=count, SLURM_NNODES=count)


def main(argv: list[str]) -> int:
    mark, *names = argv
    run, told_to_end = RunPaths(Path.cwd()), threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: told_to_end.set())  # The job that runs needs time for its last words.
    _see_whole_allocation()
    print(mark, flush=True)
    lock_folder = files.make_folder(Path(os.environ[CACHE_VARIABLE]) / "allocations")
    # Steps overlap, so nothing else keeps two submissions off the same GPUs.
    with locks.locked(lock_folder / f"{os.environ['SLURM_JOB_ID']}.lock"):
        for job in map(run.job, names):
            if not job.cancel.exists() and not told_to_end.is_set():
                with job.slurm_log.open("ab") as log:
                    code = subprocess.call(["bash", job.script.name], cwd=job.folder, stdout=log, stderr=log)
                if not told_to_end.is_set():
                    files.write_json(job.done, code)
    return 0
