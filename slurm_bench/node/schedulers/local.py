"""This scheduler serves the `local` cluster. A queue process, `cluster/local_queue.py`, runs each submission's jobs."""

import fcntl
import os
import subprocess
import sys
import time
from pathlib import Path

from slurm_bench.common import files, locks
from slurm_bench.contract.login import JobRef, JobState, Queued, QueueEntry, Submit
from slurm_bench.contract.paths import RunPaths
from slurm_bench.contract.results import Submitted
from slurm_bench.node.schedulers.base import Scheduler, never_submitted


class LocalScheduler(Scheduler):
    has_shared_folder = False

    def run_paths(self, remote_dir: str) -> RunPaths:
        return RunPaths(Path(remote_dir))

    def submit(self, request: Submit, jobs: list[QueueEntry], queued: Queued) -> None:
        run = self.run_paths(request.store.folder)
        records = {job.name: files.read(Submitted, run.job(job.name).submitted) for job in jobs}
        queued.ids.update({name: submitted.id for name, submitted in records.items() if submitted})
        new = [name for name, submitted in records.items() if not submitted]
        queue = f".queue-{os.urandom(4).hex()}"
        # The queue process inherits this lock, and holds it for as long as it lives.
        with open(os.open(run.root / queue, os.O_RDWR | os.O_CREAT, 0o644), "w") as lock:
            locks.flock(lock.fileno(), fcntl.LOCK_EX)
            lock.write("\n".join(new))
            lock.flush()
            for name in new:
                queued.ids[name] = f"local-{os.urandom(3).hex()}"
                files.write(run.job(name).submitted, Submitted(queued.ids[name], request.number, time.time(), queue))
            bootstrap = f"import sys; sys.path.append({str(Path(__file__).parents[3])!r})\n"
            bootstrap += "from slurm_bench.cluster.local_queue import main; main()"
            subprocess.run(
                [sys.executable, "-c", bootstrap, queue, str(request.max_parallel or 1)],
                cwd=run.root,
                pass_fds=[lock.fileno()],
                env=self.job_env(request),
                start_new_session=True,
                check=True,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )

    def query(self, jobs: list[JobRef]) -> dict[str, JobState]:
        return {job.name: self._state(job) for job in jobs}

    def _state(self, ref: JobRef) -> JobState:
        run, job = self.run_paths(ref.remote_dir), self.job_paths(ref)
        if not (submitted := files.read(Submitted, job.submitted)):
            return never_submitted(job, ref)
        is_cancelled = job.cancel.exists()
        is_queued = submitted.queue and locks.is_alive(run.root / submitted.queue) and not job.done.exists()
        if locks.is_alive(job.alive):
            return JobState("RUNNING", submitted.id)
        if is_queued and not job.events.exists() and (job.slurm_log.exists() or not is_cancelled):
            return JobState("PENDING", submitted.id, "local jobs take turns")
        return JobState("CANCELLED" if is_cancelled else "GONE", submitted.id)
