"""Store a submission's files on the cluster, and put its jobs in Slurm's queue."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from functools import partial

from slurm_bench.common import files, locks
from slurm_bench.common.run_files import removal
from slurm_bench.common.workdir import cache_of, cannot_write, resolve, unusable
from slurm_bench.contract import login
from slurm_bench.contract.environment import CACHE_VARIABLE, Variables
from slurm_bench.contract.login import Refusal
from slurm_bench.contract.paths import JobPaths, RunPaths
from slurm_bench.node.identity import setup_env
from slurm_bench.node.login import storing
from slurm_bench.node.schedulers import allocation, cancel_marks, slurm_commands


def job_env(request: login.Submit, env: Variables) -> Variables:
    return {**env, **request.secrets, **setup_env.for_job(env), CACHE_VARIABLE: str(cache_of(request.workdir, env))}


def submit(request: login.Submit, env: Variables) -> login.Queued:
    run = RunPaths(resolve(request.store.folder, env))
    if problem := unusable(run.root):
        return login.Queued({}, problem, any_queued=False)
    is_new = not run.root.exists()
    try:
        with locks.locked(files.make_folder(run.root) / run.submit_lock.name):
            if request.store.conflicts_with(run.root):
                return login.Queued({}, login.RERUN_RACE, any_queued=False)
            answer = _store_and_queue(request, run, env)
            if not answer.any_queued:
                with contextlib.suppress(OSError):
                    _take_back(request.store, run, is_new)
        if is_new and not answer.any_queued:
            with contextlib.suppress(OSError):
                removal.remove_emptied(run.root)
    except OSError as error:
        return login.Queued({}, cannot_write(run.root, error), any_queued=False)
    return answer


def _store_and_queue(request: login.Submit, run: RunPaths, env: Variables) -> login.Queued:
    answer = login.Queued({})
    try:
        storing.store(request.store, env)
        answer = replace(answer, location=storing.settle_in(run, request.number, env))
        _queue(request, run, answer, job_env(request, env))
    except Refusal as refusal:
        if refusal.cause == "limit":
            return replace(answer, problem=str(refusal), at_limit=True)
        problem, unsure = str(refusal), refusal.cause == "passing"
    except OSError as error:
        problem, unsure = cannot_write(run.root, error), False
    else:
        return answer
    jobs = [run.job(job.name) for job in request.jobs]
    any_queued = unsure or request.has_begun or any(job.submitted.exists() or job.submitting.exists() for job in jobs)
    return replace(answer, problem=problem, any_queued=any_queued)


def withdrawn_jobs(request: login.Submit, run: RunPaths) -> list[str]:
    """Those of the request's jobs that were cancelled before they were submitted."""
    jobs = [run.job(job.name) for job in request.jobs if not run.job(job.name).submitted.exists()]
    return [job.name for job in jobs if cancel_marks.is_withdrawn(job, request.earlier_cancels)]


def _queue(request: login.Submit, run: RunPaths, answer: login.Queued, env: Variables) -> None:
    """The answer gains each job as Slurm takes it, or as it turns out to be withdrawn."""
    ids = answer.ids
    if request.here:
        answer.withdrawn.extend(withdrawn_jobs(request, run))
        wanted = [job for job in request.jobs if job.name not in answer.withdrawn]
        if new := [job for job in wanted if not run.job(job.name).submitted.exists()]:
            allocation.start(run, new, request.here, env)
        return ids.update((job.name, request.here.allocation) for job in wanted)
    slots = request.max_parallel or len(request.jobs)
    earlier: list[str] = []
    for job in _doubtful_first(run, sorted(request.jobs, key=lambda job: not job.is_prefetch), env):
        conditions = [f"afterok:{ids[job.waits_for]}"] if job.waits_for in ids else []
        if len(earlier) >= slots:
            conditions.append(f"afterany:{earlier[-slots]}")
        if not (number := _submit_after(conditions, run.job(job.name), job, request.earlier_cancels, env)):
            answer.withdrawn.append(job.name)
            continue
        ids[job.name] = number
        if not job.is_prefetch:
            earlier.append(number)


def _submit_after(
    conditions: list[str], paths: JobPaths, job: login.QueueEntry, earlier_cancels: list[str], env: Variables
) -> str | None:
    """Slurm refuses a condition on a job that has ended, and been forgotten, since an earlier try."""
    is_withdrawn = partial(cancel_marks.is_withdrawn, paths, earlier_cancels)
    for condition in dict.fromkeys([",".join(conditions), *conditions] if conditions else ()):
        try:
            options = [f"--dependency={condition}", "--kill-on-invalid-dep=yes"]
            return slurm_commands.submit_once(paths, job, options, env, is_withdrawn)
        except Refusal as refusal:
            if refusal.cause != "dependency":
                raise
    return slurm_commands.submit_once(paths, job, [], env, is_withdrawn)


def _take_back(store: login.Store, run: RunPaths, is_new: bool) -> None:
    """A folder that was made for this submission goes whole."""
    if is_new:
        removal.empty_run(run.root)
    elif store.record and (run.root / store.record).exists():
        removal.take_back(run.root, store.record)


def _doubtful_first(run: RunPaths, jobs: list[login.QueueEntry], env: Variables) -> list[login.QueueEntry]:
    """If Slurm is going to refuse one size of job, let it do so before any other is in the queue."""
    shapes = {job.shape: job for job in reversed(jobs) if not run.job(job.name).submitted.exists()}
    if len(shapes) <= 1:
        return jobs
    for job in shapes.values():
        if not _try_script(run.job(job.name).script.read_text(encoding="utf-8"), env).accepted:
            return [job, *(other for other in jobs if other is not job)]
    return jobs


def _try_script(script: str, env: Variables) -> login.Verdict:
    done = slurm_commands.sbatch(["sbatch", "--test-only"], script, env, input=script)
    return login.Verdict(done.code == 0 or slurm_commands.is_at_limit(done), slurm_commands.complaint(done))


def try_scripts(request: login.TryScripts, env: Variables) -> list[login.Verdict]:
    return [_try_script(script, env) for script in request.scripts]
