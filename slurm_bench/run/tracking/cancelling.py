"""Cancel a run or some of its points, and wait until the cluster confirms it."""

from __future__ import annotations

import contextlib
import logging
import os
import time
from collections.abc import Collection, Iterable, Sequence

from slurm_bench import markup
from slurm_bench.cluster.connection import connect
from slurm_bench.common import files
from slurm_bench.contract import login
from slurm_bench.contract.paths import relative_job_paths
from slurm_bench.contract.results import ACTIVE_STATES
from slurm_bench.errors import ClusterError, ConnectionLost
from slurm_bench.run.store.attempts import AttemptReader
from slurm_bench.run.store.directory import JobEntry, RunDirectory
from slurm_bench.run.tracking import access
from slurm_bench.run.tracking.tracker import Tracker, by_connection

log = logging.getLogger("slurm_bench")
PATIENCE_S = 30
"""How long a cancel waits for Slurm to end the jobs."""
_PAUSE_S = 0.5
"""The time between two checks of whether the jobs have ended."""


def cancel_run(tracker: Tracker) -> None:
    """End every job of the run, and withdraw every submission that has begun, in any copy of the run.

    A cancel mark, which is an empty file with a random name, withdraws each submission that began without knowing it.
    """
    mark = os.urandom(8).hex()
    with contextlib.suppress(OSError):  # The cluster gets the mark too.
        (files.make_folder(tracker.run.paths.cancels) / mark).touch(0o644)
    _cancel(tracker, None, mark)


def cancel_points(tracker: Tracker, patterns: Sequence[str]) -> list[str]:
    """Cancel the points that the patterns select, and return the ids of those that had not ended.

    A job that has nothing else to do is cancelled whole.
    """
    run = tracker.run
    tracker.look_for_reruns()
    tracker.refresh(always_fetch=True)
    named = {point for pattern in patterns for point in run.find_points(pattern)}
    active: dict[str, list[str]] = {}
    for point, attempts in AttemptReader(run).read(tracker.job_states).items():
        if attempts[-1].state in ACTIVE_STATES and attempts[-1].job:
            active.setdefault(attempts[-1].job.name, []).append(point)
    whole_jobs = {name for name, points in active.items() if named >= set(points)}
    for name in active.keys() - whole_jobs:
        if marked := [point for point in active[name] if point in named]:
            _mark_points(run, name, marked)
    if names := whole_jobs | _unneeded_prefetch_jobs(run, whole_jobs):
        _cancel(tracker, names, None)
    return [point for points in active.values() for point in points if point in named]


def _unneeded_prefetch_jobs(run: RunDirectory, cancelled: Collection[str]) -> set[str]:
    """Return the prefetch jobs that no job will wait for once the jobs `cancelled` are gone."""
    still_open = run.open_jobs()
    awaited = {job.waits_for for job in still_open if job.name not in cancelled}
    return {job.name for job in still_open if job.record.is_prefetch} - awaited


def _mark_points(run: RunDirectory, job: str, points: list[str]) -> None:
    """Write a cancel file for each of these points into the job's folder, on the cluster and here. The job goes on."""
    submission, marks = run.jobs[job].submission, [relative_job_paths(job).point_cancel_mark(point) for point in points]
    store = login.StoreFiles(submission.remote_dir, dict.fromkeys(map(str, marks), ""))
    connect(access.route_to(run, submission).cluster).call(store)
    for mark in marks:
        files.make_folder(run.path / mark.parent)
        (run.path / mark).touch(0o644)


def _send_cancel(run: RunDirectory, jobs: Sequence[JobEntry], mark: str | None) -> dict[str, login.JobState]:
    """Ask each cluster to cancel these jobs, and return the jobs that Slurm still has.

    If a cluster fails, the others are still asked before the `ClusterError` is raised.
    """
    remaining: dict[str, login.JobState] = {}
    errors: list[ClusterError] = []
    for connection, remote_dirs in by_connection(run, jobs, errors).items():
        request = login.Cancel(run.job_refs(remote_dirs), mark)
        try:
            try:
                remaining |= connection.call(request)
            except ConnectionLost:  # GPUs are at stake, and the connection may only have been stale.
                remaining |= connection.call(request)
        except ClusterError as error:
            errors.append(error)
    if errors:
        raise type(errors[0])(f"{errors[0]}\n  The cancellation is not confirmed. {_advice(run, jobs)}")
    return remaining


def _advice(run: RunDirectory, jobs: Iterable[JobEntry]) -> str:
    routes = (run.routes.get(job.submission.file) for job in jobs if not run.end(job.name))
    if any(route and not route.is_owner for route in routes):
        return "Slurm lets only the user who submitted a job cancel it."
    return "Run `slurm-bench cancel` again."


def _cancel(tracker: Tracker, names: Collection[str] | None, mark: str | None) -> None:
    """Cancel the jobs of these names, or all jobs for None, and repeat that until Slurm no longer has them.

    Jobs that this copy has recorded as ended are looked for in Slurm as well. Raises `ClusterError` if Slurm still has
    a job after `PATIENCE_S`.
    """
    run, deadline = tracker.run, time.monotonic() + PATIENCE_S
    confirmed: set[str] = set()
    remaining: dict[str, login.JobState] = {}

    def chosen() -> list[JobEntry]:
        return [job for job in run.jobs.values() if names is None or job.name in names]

    run.reload()
    while True:
        if jobs := [job for job in chosen() if job.name not in confirmed]:
            remaining = _send_cancel(run, jobs, mark)
            confirmed |= {job.name for job in jobs} - remaining.keys()
            if names is None:  # A rerun that is stored after this sees the mark, and submits nothing.
                tracker.look_for_reruns(strict=True)
        tracker.refresh()
        if any(job.name not in confirmed and job.name not in remaining for job in chosen()):
            continue
        still_open = [job.name for job in chosen() if not run.end(job.name)]
        if not (remaining or still_open) or time.monotonic() > deadline:
            break
        time.sleep(_PAUSE_S)
    if remaining:
        listed = markup.join_first([job.id or name for name, job in remaining.items()], 8)
        raise ClusterError(
            f"Slurm still has {markup.count(len(remaining), 'job')} of {run.name}: {listed}. {_advice(run, chosen())}"
        )
    if still_open:
        log.warning(
            "%s had not ended yet after %d s. `status` shows when.", markup.join_first(still_open, 8), PATIENCE_S
        )
