"""Submit, query and cancel a run's jobs. The parts that depend on the scheduler are in `node/schedulers/`."""

import contextlib
import math
import os
from dataclasses import dataclass, replace
from pathlib import Path

from slurm_bench.common import files, locks
from slurm_bench.common.run_files import removal
from slurm_bench.common.workdir import cannot_write, resolve_cache
from slurm_bench.contract import events, login
from slurm_bench.contract.environment import Variables
from slurm_bench.contract.ids import digest_of
from slurm_bench.contract.paths import RunPaths
from slurm_bench.contract.plan import SchedulerKind
from slurm_bench.contract.results import Progress
from slurm_bench.node.login import storing
from slurm_bench.node.schedulers import slurm_commands
from slurm_bench.node.schedulers.allocation import AllocationScheduler
from slurm_bench.node.schedulers.base import Scheduler, is_withdrawn
from slurm_bench.node.schedulers.local import LocalScheduler
from slurm_bench.node.schedulers.slurm import SlurmScheduler

SCHEDULERS: dict[SchedulerKind, type[Scheduler]] = {
    "slurm": SlurmScheduler,
    "allocation": AllocationScheduler,
    "local": LocalScheduler,
}
_SUBMISSIONS = "submissions"


@dataclass(frozen=True)
class _Registration:
    jobs: list[login.JobRef]


def submit(request: login.Submit, env: Variables) -> login.Queued:
    """Store a submission's files and queue its jobs. If no job could be queued, the files are removed again."""
    scheduler = SCHEDULERS[request.scheduler](env)
    run = scheduler.run_paths(request.store.folder)
    is_new = not run.root.exists()
    try:
        with locks.locked(files.make_folder(run.root) / run.submit_lock.name):
            if request.store.conflicts_with(run.root):
                return login.Queued({}, login.RERUN_RACE, any_queued=False)
            queued = _store_and_queue(request, run, scheduler)
            if not queued.any_queued:
                with contextlib.suppress(OSError):
                    _roll_back(request.store, run, is_new)
        if is_new and not queued.any_queued:
            with contextlib.suppress(OSError):
                removal.remove_emptied(run.root)
    except OSError as error:
        return login.Queued({}, cannot_write(run.root, error), any_queued=False)
    return queued


def _store_and_queue(request: login.Submit, run: RunPaths, scheduler: Scheduler) -> login.Queued:
    """Return what was queued. A refusal or a disk error is not raised, but returned as the `problem`."""
    queued, paths = login.Queued({}), [run.job(job.name) for job in request.jobs]
    try:
        storing.store_in(run.root, request.store)
        if scheduler.has_shared_folder:
            queued = replace(queued, location=storing.record_location(run, request.number, scheduler.env))
        unsubmitted = [job for job in paths if not job.submitted.exists() and not job.submitting.exists()]
        queued.withdrawn.extend(job.name for job in unsubmitted if is_withdrawn(job, request.earlier_cancels))
        _register(request, run, scheduler.env)
        scheduler.submit(request, [job for job in request.jobs if job.name not in queued.withdrawn], queued)
    except login.Refusal as refusal:
        if refusal.cause == "limit":
            return replace(queued, problem=str(refusal), at_limit=True)
        problem, may_be_queued = str(refusal), refusal.cause == "passing"
    except OSError as error:
        problem, may_be_queued = cannot_write(run.root, error), False
    else:
        return queued
    was_tried = any(job.submitted.exists() or job.submitting.exists() for job in paths)
    return replace(queued, problem=problem, any_queued=may_be_queued or request.has_begun or was_tried)


def _register(request: login.Submit, run: RunPaths, env: Variables) -> None:
    """Note the submission's jobs in the cache, so that pruning keeps what they need until they have ended."""
    references = [login.JobRef(job.name, str(run.root), request.scheduler) for job in request.jobs]
    with contextlib.suppress(OSError):
        folder = files.make_folder(resolve_cache(request.workdir, env) / _SUBMISSIONS)
        record = request.store.contents.get(request.store.record or "")
        note = folder / f"{digest_of([str(run.root), record])[:16]}.json"
        if not note.exists():  # Under a limit on submitted jobs, `wait` sends the same submission at every poll.
            files.write(note, _Registration(references))


def oldest_unfinished_submission(cache: Path, env: Variables) -> float:
    """Return the Unix time of the oldest submission with a queued or running job, or infinity if there is none.

    The notes of older submissions are deleted.
    """
    for path in sorted((cache / _SUBMISSIONS).glob("[!.]*.json"), key=os.path.getmtime):
        jobs = (files.read(_Registration, path) or _Registration([])).jobs
        states = query(login.Query([job for job in jobs if not _has_recorded_its_end(job)]), env).values()
        if any(job.state not in (*slurm_commands.ENDED_STATES, "GONE", "UNSUBMITTED") for job in states):
            return path.stat().st_mtime
        path.unlink(missing_ok=True)
    return math.inf


def _has_recorded_its_end(job: login.JobRef) -> bool:
    log = files.read_events(RunPaths(Path(job.remote_dir)).job(job.name).events)
    return bool(events.last(events.Ended, events.since_last_start(log)))


def _roll_back(store: login.StoreFiles, run: RunPaths, is_new: bool) -> None:
    """Remove the files of a submission that queued no job. `is_new` is true if it created the run's folder."""
    if is_new:
        removal.empty_run(run.root)
    elif store.record and (run.root / store.record).exists():
        removal.roll_back(run.root, store.record)


def _group_by_scheduler(jobs: list[login.JobRef], env: Variables) -> list[tuple[Scheduler, list[login.JobRef]]]:
    kinds = dict.fromkeys(job.scheduler for job in jobs)
    return [(SCHEDULERS[kind](env), [job for job in jobs if job.scheduler == kind]) for kind in kinds]


def query(request: login.Query, env: Variables) -> dict[str, login.JobState]:
    """Return each job's state, together with the progress that its folder shows."""
    states: dict[str, login.JobState] = {}
    for scheduler, jobs in _group_by_scheduler(request.jobs, env):
        states |= scheduler.query(jobs)
        for job in map(scheduler.job_paths, jobs):
            state = states[job.name]
            state.remote_dir_is_gone = not job.folder.parent.parent.exists()
            state.is_stored = state.state == "UNSUBMITTED" and job.script.exists()
            if state.state not in ("UNSUBMITTED", "PENDING"):
                files.look_again(job.folder, [job.events, job.progress, job.slurm_log])
            with contextlib.suppress(OSError), job.events.open("rb") as log:  # Opening makes NFS fetch the size.
                state.events_bytes = log.seek(0, os.SEEK_END)
                state.progress = files.read(Progress, job.progress)
    return states


def cancel(request: login.Cancel, env: Variables) -> dict[str, login.JobState]:
    """Write the cancel marks of all jobs, then cancel the jobs, and return those that could not be cancelled."""
    groups = _group_by_scheduler(request.jobs, env)
    for scheduler, jobs in groups:
        scheduler.write_cancel_marks(jobs, request.mark)
    return {name: state for scheduler, jobs in groups for name, state in scheduler.cancel(jobs).items()}


def try_scripts(request: login.TryScripts, env: Variables) -> list[login.ScriptCheck]:
    """Return whether Slurm would accept each job script. Nothing is queued."""
    return [slurm_commands.try_script(script, request.script_options, env) for script in request.scripts]
