"""This scheduler submits each job to Slurm's queue with sbatch."""

from __future__ import annotations

import time

from slurm_bench.common import files
from slurm_bench.common.workdir import why_unusable
from slurm_bench.contract import events
from slurm_bench.contract.environment import Variables
from slurm_bench.contract.login import JobRef, JobState, Queued, QueueEntry, Refusal, Submit
from slurm_bench.contract.paths import JobPaths, RunPaths
from slurm_bench.contract.results import Submitted
from slurm_bench.node.schedulers import mail, slurm_commands
from slurm_bench.node.schedulers.base import Scheduler, never_submitted


class SlurmScheduler(Scheduler):
    def submit(self, request: Submit, jobs: list[QueueEntry], queued: Queued) -> None:
        """Queue the prefetch jobs first, and chain the others by dependencies so that `max_parallel` run at most."""
        run, env = self.run_paths(request.store.folder), self.job_env(request)
        if problem := why_unusable(run.root):
            raise Refusal(problem)
        slurm_commands.check_one_cluster(env)
        max_parallel = request.max_parallel or len(jobs)
        was_complete = all(run.job(job.name).submitted.exists() for job in jobs)
        benchmark_ids: list[str] = []
        for job in _refused_first(run, sorted(jobs, key=lambda job: not job.record.is_prefetch), env):
            conditions = [f"afterok:{queued.ids[job.waits_for]}"] if job.waits_for in queued.ids else []
            if len(benchmark_ids) >= max_parallel:
                conditions.append(f"afterany:{benchmark_ids[-max_parallel]}")
            if not (job_id := _submit_job(run.job(job.name), job, conditions, request, env)):
                queued.withdrawn.append(job.name)
                continue
            queued.ids[job.name] = job_id
            if not job.record.is_prefetch:
                benchmark_ids.append(job_id)
        if request.mail and benchmark_ids and not was_complete:
            ids = {name: job_id for name, job_id in queued.ids.items() if job_id in benchmark_ids}
            queued.warnings.extend(filter(None, [mail.arrange(request.mail, run, ids, env)]))

    def query(self, jobs: list[JobRef]) -> dict[str, JobState]:
        """Return each job's state from a single squeue call, or from accounting if the job has left the queue."""
        paths = {job.name: self.job_paths(job) for job in jobs}
        # Marks and locks are read before Slurm is asked, so that an sbatch which returns in between is not missed.
        fallback_states = {job.name: never_submitted(paths[job.name], job) for job in jobs}
        in_flight = {name for name in paths if slurm_commands.is_in_flight(paths[name])}
        ids = {name: record.id for name in paths if (record := files.read(Submitted, paths[name].submitted))}
        states: dict[str, JobState] = {}
        for env, group in slurm_commands.by_cluster(paths.values(), self.env):
            states |= _ask_cluster(group, {job.name: ids[job.name] for job in group if job.name in ids}, env)
        for name in paths.keys() - states.keys():
            states[name] = JobState("UNSUBMITTED") if name in in_flight else fallback_states[name]
        return states

    def cancel(self, jobs: list[JobRef]) -> dict[str, JobState]:
        """Cancel the queued jobs, wait for any sbatch that is still running, and then cancel what that one queued."""
        paths = list(map(self.job_paths, jobs))
        in_flight = list(filter(slurm_commands.is_in_flight, paths))
        survivors = self._scancel(paths)
        if not in_flight:
            return survivors
        deadline = time.monotonic() + slurm_commands.TIMEOUT_S
        while any(map(slurm_commands.is_in_flight, in_flight)) and time.monotonic() < deadline:
            time.sleep(0.05)
        stuck = {job.name: JobState("UNSUBMITTED") for job in in_flight if slurm_commands.is_in_flight(job)}
        return {**stuck, **self._scancel(paths)}

    def _scancel(self, jobs: list[JobPaths]) -> dict[str, JobState]:
        groups = slurm_commands.by_cluster(jobs, self.env)
        return {name: state for env, group in groups for name, state in _cancel_on_cluster(group, env).items()}


def _ask_cluster(jobs: list[JobPaths], ids: dict[str, str], env: Variables) -> dict[str, JobState]:
    """Return the state of each of one cluster's jobs that is in its queue, or has an entry in `ids`, by name."""
    states = slurm_commands.query_queue({job.name: job.folder for job in jobs}, list(ids.values()), env)
    if gone := {job_id: name for name, job_id in ids.items() if name not in states}:
        states |= slurm_commands.query_accounting(gone, env)
    for job in jobs:
        if job.name in ids and job.name not in states:
            states[job.name] = JobState("NODE_FAIL" if _lost_its_node(job, env) else "GONE", ids[job.name])
    return states


def _cancel_on_cluster(jobs: list[JobPaths], env: Variables) -> dict[str, JobState]:
    """Cancel the jobs that the cluster has, and return those that it still shows as queued or running afterwards."""

    def list_alive() -> list[tuple[str, JobState]]:
        rows = slurm_commands.list_jobs({job.name: job.folder for job in jobs}, [], env)
        return [(name, job) for name, job in rows if job.state not in slurm_commands.ENDED_STATES]

    if not (live_jobs := list_alive()):
        return {}
    # In any other order, each cancelled job would let the job that waits for it start.
    newest_first = sorted((job.id for _, job in live_jobs if job.id), key=int, reverse=True)
    error = slurm_commands.cancel(newest_first, env)
    survivors = dict(list_alive())
    if survivors and error:
        ids = ", ".join(job.id or name for name, job in list(survivors.items())[:8])
        raise Refusal(f"scancel failed, and Slurm still has {len(survivors)} of the run's jobs ({ids}): {error}")
    return survivors


def _submit_job(paths: JobPaths, job: QueueEntry, conditions: list[str], request: Submit, env: Variables) -> str | None:
    """Submit a job that depends on `conditions`, and return its id, or None if it was cancelled first.

    Slurm refuses a dependency on a job that it has forgotten. The job is then tried with each single condition, and at
    last with none.
    """
    if conditions:
        for condition in dict.fromkeys([",".join(conditions), *conditions]):
            try:
                options = [f"--dependency={condition}", "--kill-on-invalid-dep=yes"]
                return slurm_commands.submit_once(paths, job, request, options, env)
            except Refusal as refusal:
                if refusal.cause != "dependency":
                    raise
    return slurm_commands.submit_once(paths, job, request, [], env)


def _refused_first(run: RunPaths, jobs: list[QueueEntry], env: Variables) -> list[QueueEntry]:
    """Move a job whose resources Slurm will refuse to the front, so that it fails before any other job is queued."""
    by_resources = {job.record.resource_key: job for job in reversed(jobs) if not run.job(job.name).submitted.exists()}
    if len(by_resources) > 1:
        for job in by_resources.values():
            script = run.job(job.name).script.read_text(encoding="utf-8")
            if not slurm_commands.try_script(script, job.record.sbatch_options, env).accepted:
                return [job, *(other for other in jobs if other is not job)]
    return jobs


def _lost_its_node(job: JobPaths, env: Variables) -> bool:
    """Return whether a job that Slurm has forgotten stopped because its first node went down.

    Without accounting, the node's state is the only evidence of why such a job recorded no end.
    """
    job_events = events.since_last_start(files.read_events(job.events))
    nodes_event = events.last(events.Nodes, job_events)
    if not nodes_event or any(isinstance(event, (events.Ended, events.Terminated)) for event in job_events):
        return False
    return slurm_commands.went_down(nodes_event.nodes[0].name, nodes_event.time, env)
