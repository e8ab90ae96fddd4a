"""The scheduler that gives each job to Slurm's queue with sbatch."""

from __future__ import annotations

import time
from functools import partial

from slurm_bench.common import files
from slurm_bench.common.workdir import unusable
from slurm_bench.contract import events
from slurm_bench.contract.environment import Variables
from slurm_bench.contract.login import JobRef, JobState, Queued, QueueEntry, Refusal, Submit
from slurm_bench.contract.paths import JobPaths, RunPaths
from slurm_bench.contract.results import Submitted
from slurm_bench.node.schedulers import slurm_commands
from slurm_bench.node.schedulers.base import Scheduler, is_withdrawn, never_submitted


class SlurmScheduler(Scheduler):
    def submit(self, request: Submit, jobs: list[QueueEntry], queued: Queued) -> None:
        run, env = self.run_paths(request.store.folder), self.job_env(request)
        if problem := unusable(run.root):
            raise Refusal(problem)
        max_parallel = request.max_parallel or len(jobs)
        earlier: list[str] = []
        for job in _refused_first(run, sorted(jobs, key=lambda job: not job.record.is_prefetch), env):
            conditions = [f"afterok:{queued.ids[job.waits_for]}"] if job.waits_for in queued.ids else []
            if len(earlier) >= max_parallel:
                conditions.append(f"afterany:{earlier[-max_parallel]}")
            if not (job_id := _submit_after(conditions, run.job(job.name), job, request, env)):
                queued.withdrawn.append(job.name)
                continue
            queued.ids[job.name] = job_id
            if not job.record.is_prefetch:
                earlier.append(job_id)

    def query(self, jobs: list[JobRef]) -> dict[str, JobState]:
        """Ask Slurm once, however many jobs there are."""
        paths = {job.name: self.job_paths(job) for job in jobs}
        # The marks are read before Slurm is asked, so that an sbatch which returns in between is not missed.
        unsent = {job.name: never_submitted(paths[job.name], job) for job in jobs}
        in_flight = {name for name in paths if slurm_commands.is_in_flight(paths[name])}
        ids = {name: known.id for name in paths if (known := files.read(Submitted, paths[name].submitted))}
        found = slurm_commands.queue({name: paths[name].folder for name in paths}, list(ids.values()), self.env)
        if gone := {job_id: name for name, job_id in ids.items() if name not in found}:
            found |= slurm_commands.history(gone, self.env)
        for name in paths.keys() - found.keys():
            if name in ids:
                found[name] = JobState("NODE_FAIL" if _lost_its_node(paths[name], self.env) else "GONE", ids[name])
            else:
                found[name] = JobState("UNSUBMITTED") if name in in_flight else unsent[name]
        return found

    def cancel(self, jobs: list[JobRef]) -> dict[str, JobState]:
        paths = list(map(self.job_paths, jobs))
        in_flight = list(filter(slurm_commands.is_in_flight, paths))
        left = self._scancel(paths)
        if not in_flight:
            return left
        deadline = time.monotonic() + slurm_commands.PATIENCE_S
        while any(map(slurm_commands.is_in_flight, in_flight)) and time.monotonic() < deadline:
            time.sleep(0.05)
        stuck = {job.name: JobState("UNSUBMITTED") for job in in_flight if slurm_commands.is_in_flight(job)}
        return {**stuck, **self._scancel(paths)}

    def _scancel(self, jobs: list[JobPaths]) -> dict[str, JobState]:
        """Cancel the jobs that Slurm has, and return those that it still shows as queued or running afterwards."""

        def alive() -> list[tuple[str, JobState]]:
            rows = slurm_commands.rows({job.name: job.folder for job in jobs}, [], self.env)
            return [(name, job) for name, job in rows if job.state not in slurm_commands.OVER]

        if not (found := alive()):
            return {}
        # The last job goes first, or each cancelled job would let the one behind it start.
        complaint = slurm_commands.cancel(
            sorted((job.id for _, job in found if job.id), key=int, reverse=True), self.env
        )
        left = dict(alive())
        if left and complaint:
            ids = ", ".join(job.id or name for name, job in list(left.items())[:8])
            raise Refusal(f"scancel failed, and Slurm still has {len(left)} of the run's jobs ({ids}): {complaint}")
        return left


def _submit_after(
    conditions: list[str], paths: JobPaths, job: QueueEntry, request: Submit, env: Variables
) -> str | None:
    """Submit a job with dependencies. Slurm refuses one on a job that it has forgotten, so they are dropped in turn."""
    withdrawn = partial(is_withdrawn, paths, request.earlier_cancels)
    if conditions:
        for condition in dict.fromkeys([",".join(conditions), *conditions]):
            try:
                options = [f"--dependency={condition}", "--kill-on-invalid-dep=yes"]
                return slurm_commands.submit_once(paths, job, request.number, options, env, withdrawn)
            except Refusal as refusal:
                if refusal.cause != "dependency":
                    raise
    return slurm_commands.submit_once(paths, job, request.number, [], env, withdrawn)


def _refused_first(run: RunPaths, jobs: list[QueueEntry], env: Variables) -> list[QueueEntry]:
    """If Slurm will refuse one size of job, put such a job first, so that it is refused before any other is queued."""
    sizes = {job.record.resource_key: job for job in reversed(jobs) if not run.job(job.name).submitted.exists()}
    if len(sizes) > 1:
        for job in sizes.values():
            script = run.job(job.name).script.read_text(encoding="utf-8")
            if not slurm_commands.try_script(script, job.record.sbatch_options, env).accepted:
                return [job, *(other for other in jobs if other is not job)]
    return jobs


def _lost_its_node(job: JobPaths, env: Variables) -> bool:
    """Without accounting, only the node can tell why a job that Slurm has forgotten fell silent."""
    happened = events.since_last_start(files.read_events(job.events))
    met = events.last(events.Nodes, happened)
    if not met or any(isinstance(event, (events.Ended, events.Terminated)) for event in happened):
        return False
    return slurm_commands.went_down(met.nodes[0].name, met.time, env)
