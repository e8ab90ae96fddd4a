"""Define the interface of a scheduler, and the cancel marks that stop jobs which are still being submitted.

A cancel mark is an empty file. A cancel first writes its marks and then asks the scheduler for the jobs. A submitter
first locks a job and then looks for marks. So either the submitter sees a mark and skips the job, or the cancel waits
for sbatch and finds the job.
"""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Collection

from slurm_bench.common import files
from slurm_bench.common.run_files import ledger
from slurm_bench.common.workdir import resolve, resolve_cache
from slurm_bench.contract.environment import CACHE_VARIABLE, Variables
from slurm_bench.contract.login import JobRef, JobState, Queued, QueueEntry, Submit
from slurm_bench.contract.paths import JobPaths, RunPaths
from slurm_bench.node.identity import setup_env


class Scheduler(ABC):
    """Queues jobs whose files are already in the run's folder, reports their states, and cancels them."""

    has_shared_folder = True
    """Whether other machines and accounts may open the run's folder, so that its location must be recorded."""

    def __init__(self, env: Variables) -> None:
        self.env = env

    def run_paths(self, remote_dir: str) -> RunPaths:
        return RunPaths(resolve(remote_dir, self.env))

    def job_paths(self, job: JobRef) -> JobPaths:
        return self.run_paths(job.remote_dir).job(job.name)

    @abstractmethod
    def submit(self, request: Submit, jobs: list[QueueEntry], queued: Queued) -> None:
        """Queue these jobs, and add each one to `queued` at once, so that a `Refusal` half-way loses no job's id.

        A job that was submitted before is not submitted again.
        """

    @abstractmethod
    def query(self, jobs: list[JobRef]) -> dict[str, JobState]:
        """Return the state of each job, by its name."""

    def cancel(self, jobs: list[JobRef]) -> dict[str, JobState]:
        """Cancel jobs whose cancel marks are already written, and return those that could not be cancelled.

        The default does nothing, because each job's supervisor watches for its mark.
        """
        return {}

    def job_env(self, request: Submit) -> Variables:
        """Return the variables that a job starts with."""
        cache = str(resolve_cache(request.workdir, self.env))
        return {**self.env, **request.secrets, **setup_env.for_job(self.env), CACHE_VARIABLE: cache}

    def write_cancel_marks(self, jobs: list[JobRef], run_mark: str | None) -> None:
        """Write a cancel mark for each job, and `run_mark` if the whole run is cancelled.

        Errors are ignored, because a full disk must not stop a cancel.
        """
        for job in jobs:
            run, paths = self.run_paths(job.remote_dir), self.job_paths(job)
            may_be_unsubmitted = job.earlier_cancels is not None and not job.has_ended
            with contextlib.suppress(OSError):
                if may_be_unsubmitted:
                    files.make_folder(run.root)
                if run_mark and run.root.exists():
                    (files.make_folder(run.cancels) / run_mark).touch(0o644)
            with contextlib.suppress(OSError):
                if may_be_unsubmitted and not run_mark and not paths.folder.exists():
                    ledger.add(run.root, [paths.cancel])
                    files.make_folder(paths.folder)
                if not job.has_ended or not paths.submitted.exists():
                    paths.cancel.touch(0o644)


def is_withdrawn(job: JobPaths, earlier_cancels: Collection[str]) -> bool:
    """Return whether the job must not be submitted, because it or the whole run has been cancelled.

    `earlier_cancels` are the run's cancel marks from before the submission began, which do not count.
    """
    return job.cancel.exists() or bool(RunPaths(job.folder.parent.parent).cancel_marks() - set(earlier_cancels))


def never_submitted(job: JobPaths, ref: JobRef) -> JobState:
    """Return the state of a job that the scheduler has no record of."""
    if ref.earlier_cancels is not None and is_withdrawn(job, ref.earlier_cancels):
        return JobState("CANCELLED")
    return JobState("UNSUBMITTED")
