"""Store a submission's files on the cluster, and put its jobs in Slurm's queue."""

from __future__ import annotations

import base64
import contextlib
import os
import shutil

from slurm_bench.contract import login
from slurm_bench.contract.environment import CACHE_VARIABLE
from slurm_bench.contract.login import Refusal
from slurm_bench.contract.paths import JobPaths, RunPaths
from slurm_bench.node.common import files, setup_env
from slurm_bench.node.login import allocations, scheduler, uploads
from slurm_bench.node.login.places import cache_of, cannot_write, resolve, unusable
from slurm_bench.node.login.scheduler import Env


def store(request: login.Store, env: Env) -> None:
    home = resolve(request.folder, env)
    for name, target in request.links.items():
        uploads.link(target, home / name)
    for name in sorted(request.contents, key=lambda name: name != request.record):
        path = home / name
        data = base64.b64decode(request.contents[name])
        if not path.exists() or (name.startswith("code/") and path.read_bytes() != data):
            files.make_folder(path.parent)
            files.write_bytes(path, data)
        elif name == request.record and path.read_bytes() != data:
            raise Refusal("Another copy of this run was rerun at the same moment. Run the command again.")


def job_env(request: login.Submit, env: Env) -> Env:
    return {**env, **request.secrets, **setup_env.for_job(env), CACHE_VARIABLE: str(cache_of(request.workdir, env))}


def submit(request: login.Submit, env: Env) -> login.Queued:
    run = RunPaths(resolve(request.store.folder, env))
    if problem := unusable(run.root):
        return login.Queued({}, problem, any_queued=False)
    fresh = not run.root.exists()
    ids: dict[str, str] = {}
    try:
        with files.locked(files.make_folder(run.root) / ".submit.lock"):
            store(request.store, env)
            files.write_bytes(run.root / ".home", os.fsencode(run.root.resolve()))
            _queue(request, run, ids, job_env(request, env))
    except Refusal as refusal:
        if refusal.cause == "limit":
            return login.Queued(ids, str(refusal), at_limit=True)
        problem, unsure = str(refusal), refusal.cause == "passing"
    except OSError as error:
        problem, unsure = cannot_write(run.root, error), False
    else:
        return login.Queued(ids)
    any_queued = unsure or any(run.job(job.name).submitted.exists() for job in request.jobs)
    if not any_queued:
        with contextlib.suppress(OSError):
            _take_back(request, run, fresh)
    return login.Queued(ids, problem, any_queued)


def _queue(request: login.Submit, run: RunPaths, ids: dict[str, str], env: Env) -> None:
    """`ids` gains each job's as Slurm takes it."""
    if request.here:
        if new := [job for job in request.jobs if not run.job(job.name).submitted.exists()]:
            allocations.start(run, new, request.here, env)
        return ids.update((job.name, request.here.allocation) for job in request.jobs)
    slots = request.max_parallel or len(request.jobs)
    earlier: list[str] = []
    for job in _doubtful_first(run, sorted(request.jobs, key=lambda job: not job.is_prefetch), env):
        conditions = [f"afterok:{ids[job.waits_for]}"] if job.waits_for in ids else []
        if len(earlier) >= slots:
            conditions.append(f"afterany:{earlier[-slots]}")
        ids[job.name] = _submit_after(conditions, run.job(job.name), job, env)
        if not job.is_prefetch:
            earlier.append(ids[job.name])


def _submit_after(conditions: list[str], paths: JobPaths, job: login.QueueEntry, env: Env) -> str:
    """Slurm refuses a condition on a job that has ended, and been forgotten, since an earlier try."""
    for condition in dict.fromkeys([",".join(conditions), *conditions] if conditions else ()):
        try:
            return scheduler.submit_once(paths, job, [f"--dependency={condition}", "--kill-on-invalid-dep=yes"], env)
        except Refusal as refusal:
            if refusal.cause != "dependency":
                raise
    return scheduler.submit_once(paths, job, [], env)


def _take_back(request: login.Submit, run: RunPaths, fresh: bool) -> None:
    record = request.store.record
    if fresh:
        shutil.rmtree(run.root)
    elif record and (run.root / record).read_bytes() == base64.b64decode(request.store.contents[record]):
        (run.root / record).unlink()
        for job in request.jobs:
            shutil.rmtree(run.job(job.name).folder, ignore_errors=True)


def _doubtful_first(run: RunPaths, jobs: list[login.QueueEntry], env: Env) -> list[login.QueueEntry]:
    """If Slurm is going to refuse one size of job, let it do so before any other is in the queue."""
    shapes = {job.shape: job for job in reversed(jobs) if not run.job(job.name).submitted.exists()}
    if len(shapes) <= 1:
        return jobs
    for job in shapes.values():
        if not _try_script(run.job(job.name).script.read_text(encoding="utf-8"), env).accepted:
            return [job, *(other for other in jobs if other is not job)]
    return jobs


def _try_script(script: str, env: Env) -> login.Verdict:
    done = scheduler.sbatch(["sbatch", "--test-only"], script, env, input=script)
    return login.Verdict(done.code == 0 or scheduler.is_at_limit(done), scheduler.complaint(done))


def try_scripts(request: login.TryScripts, env: Env) -> list[login.Verdict]:
    return [_try_script(script, env) for script in request.scripts]
