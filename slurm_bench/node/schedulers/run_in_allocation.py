"""`run-in-allocation MARK JOB...` runs jobs one after another, as a step of the user's allocation.

It prints MARK to show the submitter that the step has started.
"""

import os
import signal
import subprocess
import threading
import time
from pathlib import Path

from slurm_bench.common import files, locks, shell, slurm
from slurm_bench.contract.environment import CACHE_VARIABLE
from slurm_bench.contract.paths import RunPaths


def _export_all_nodes() -> None:
    """Set Slurm's node variables to the whole allocation. A step started from outside its job sees only its node."""
    command = ["squeue", "--noheader", "--all", f"--jobs={os.environ['SLURM_JOB_ID']}", "--format=%N %D"]
    deadline = time.monotonic() + slurm.CONTROLLER_TIMEOUT_S
    done = shell.run(command, 60)
    while (done.code == 124 or slurm.is_unreachable(done.err)) and time.monotonic() < deadline:
        time.sleep(2)
        done = shell.run(command, 60)
    names, count = done.out.split()
    os.environ.update(SLURM_JOB_NODELIST=names, SLURM_NODELIST=names, SLURM_JOB_NUM_NODES=count, SLURM_NNODES=count)


def main(argv: list[str]) -> int:
    mark, *names = argv
    run, terminated = RunPaths(Path.cwd()), threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: terminated.set())  # The running job needs time to record its end.
    _export_all_nodes()
    print(mark, flush=True)
    lock_folder = files.make_folder(Path(os.environ[CACHE_VARIABLE]) / "allocations")
    # Steps may overlap, so only this lock keeps two submissions off the same GPUs.
    with locks.locked(lock_folder / f"{os.environ['SLURM_JOB_ID']}.lock"):
        for job in map(run.job, names):
            files.look_again(job.folder, [job.cancel])
            if not job.cancel.exists() and not terminated.is_set():
                with job.slurm_log.open("ab") as log:
                    code = subprocess.call(["bash", job.script.name], cwd=job.folder, stdout=log, stderr=log)
                if not terminated.is_set():
                    files.write_json(job.done, code)
    return 0
