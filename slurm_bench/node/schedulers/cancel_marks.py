"""Cancel jobs, also while they are being submitted.

A cancel first writes its marks and then asks Slurm for the jobs. A submitter first locks the job and then looks for the
marks. So either the submitter sees a mark and leaves the job out, or the cancel waits for its sbatch and finds the job.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Collection, Iterable

from slurm_bench.common import files
from slurm_bench.common.run_files import ledger
from slurm_bench.common.workdir import job_paths, resolve
from slurm_bench.contract import login
from slurm_bench.contract.environment import Variables
from slurm_bench.contract.paths import JobPaths, RunPaths
from slurm_bench.node.schedulers import slurm_commands


def is_withdrawn(job: JobPaths, earlier_cancels: Collection[str]) -> bool:
    """Whether the job must not be submitted: it was cancelled, or the whole run was since its submission began."""
    return job.cancel.exists() or bool(RunPaths(job.folder.parent.parent).cancel_marks() - set(earlier_cancels))


def leave_marks(request: login.Cancel, env: Variables) -> None:
    """A mark that cannot be written, as on a full disk, must not keep Slurm's jobs from being cancelled."""
    ended, unsent = set(request.ended), set(request.unsent)
    for home in set(request.jobs.values()):
        run = RunPaths(resolve(home, env))
        names = [name for name, own in request.jobs.items() if own == home]
        with contextlib.suppress(OSError):
            if unsent.intersection(names):
                files.make_folder(run.root)
            if request.mark and run.root.exists():
                (files.make_folder(run.cancels) / request.mark).touch(0o644)
        for job in map(run.job, names):
            with contextlib.suppress(OSError):
                if not request.mark and job.name in unsent and not job.folder.exists():
                    ledger.add(run.root, [job.cancel])
                    files.make_folder(job.folder)
                if job.name not in ended or not job.submitted.exists():
                    job.cancel.touch(0o644)


def _end_queued(jobs: Iterable[JobPaths], env: Variables) -> dict[str, login.JobState]:
    """Cancel those that Slurm has. Returns the ones that it still shows as queued or running afterwards."""
    folders = {job.name: job.folder for job in jobs}

    def alive() -> list[tuple[str, login.JobState]]:
        return [
            (name, job) for name, job in slurm_commands.rows(folders, [], env) if job.state not in slurm_commands.OVER
        ]

    if not (found := alive()):
        return {}
    # The last first, or each cancelled job would let the one behind it start.
    complaint = slurm_commands.cancel(sorted((job.id for _, job in found if job.id), key=int, reverse=True), env)
    left = dict(alive())
    if left and complaint:
        ids = ", ".join(job.id or name for name, job in list(left.items())[:8])
        raise login.Refusal(f"scancel failed, and Slurm still has {len(left)} of the run's jobs ({ids}): {complaint}")
    return left


def cancel(request: login.Cancel, env: Variables) -> dict[str, login.JobState]:
    leave_marks(request, env)
    jobs = job_paths(request.jobs, env)
    in_flight = [job for job in jobs if slurm_commands.is_in_flight(job)]
    left = _end_queued(jobs, env)
    if not in_flight:
        return left
    deadline = time.monotonic() + slurm_commands.PATIENCE_S
    while any(map(slurm_commands.is_in_flight, in_flight)) and time.monotonic() < deadline:
        time.sleep(0.05)
    stuck = {job.name: login.JobState("UNSUBMITTED") for job in in_flight if slurm_commands.is_in_flight(job)}
    return {**stuck, **_end_queued(jobs, env)}
