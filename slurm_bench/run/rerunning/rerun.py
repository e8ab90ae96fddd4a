"""Submit points and searches of a run again, as its records have them or with changed settings.

A rerun is a new attempt at the same point, unless `--set` changes what is measured. Then `copies.py` makes a changed
copy, which is a new point, and `superseding.py` decides whether that copy takes the place of the original.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from slurm_bench.common import locks
from slurm_bench.contract import login
from slurm_bench.contract.ids import slug
from slurm_bench.contract.paths import submission_file
from slurm_bench.contract.results import ACTIVE_STATES
from slurm_bench.errors import ClusterError, InputError
from slurm_bench.plan.planner import Plan, build_jobs
from slurm_bench.plan.points import as_recipe
from slurm_bench.run import searches
from slurm_bench.run.rerunning import copies, superseding
from slurm_bench.run.store import folders
from slurm_bench.run.store.attempts import Attempt, AttemptReader, Attempts, best_attempt
from slurm_bench.run.store.directory import RunDirectory
from slurm_bench.run.store.writing import new_record, write_submission
from slurm_bench.run.submitting import api_key, fitting, pins, planning, secrets, submit
from slurm_bench.run.submitting.launching import LaunchOptions
from slurm_bench.run.tracking import access
from slurm_bench.run.tracking.tracker import Tracker
from slurm_bench.spec.base import as_override
from slurm_bench.spec.benchmark import POINT_FIELDS
from slurm_bench.spec.cluster import ClusterSpec
from slurm_bench.spec.secrets import SecretCollector

log = logging.getLogger("slurm_bench")


@dataclass(frozen=True)
class RerunRequest:
    """What to rerun, and how."""

    patterns: Sequence[str] = ()
    """The points to rerun. Without any, every unfinished point is rerun."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The settings of `--set`, keyed by dotted path."""
    cluster: ClusterSpec | None = None
    """The cluster to rerun on. By default each point goes back to the cluster on which it last ran."""
    launching: LaunchOptions = field(default_factory=LaunchOptions)
    check_fit: bool = True
    """Whether to refuse changed settings with which a model certainly does not fit its GPUs."""
    is_retry: bool = False
    """True for the automatic retry after a fault of the cluster."""


def rerun(tracker: Tracker, request: RerunRequest) -> list[str]:
    """Submit a rerun, and return the ids of the points and searches that it queued.

    Points that go to different clusters get one submission for each cluster. Raises `InputError` if a setting cannot be
    changed by a rerun, or if the run directory is read-only or has a damaged record.
    """
    run = tracker.run
    if fixed := [path for path in request.settings if path.split(".")[0] not in POINT_FIELDS]:
        raise InputError(
            f"--set {fixed[0]}: a rerun can change deployment, load, accuracy, timeouts, search and profile."
        )
    if not os.access(run.path, os.W_OK):
        raise InputError(f"You may not write to {run.path}. Copy the run directory, and rerun the copy.")
    # Any cancel that is not among these came after the rerun began, and withdraws it.
    earlier_cancels = run.paths.cancel_marks()
    tracker.look_for_reruns()
    earlier_cancels |= tracker.learned_cancels
    named = [point for pattern in request.patterns for point in run.find_points(pattern)]
    tracker.send_unsent()
    with run.locked():  # A second rerun waits here, and then finds these points pending.
        tracker.refresh()
        if run.problems:
            raise InputError(next(iter(run.problems.values())))
        attempts = AttemptReader(run).read(tracker.job_states)
        clusters: list[ClusterSpec] = []
        by_cluster: dict[int, list[str]] = {}
        for point in dict.fromkeys(named or _choose_points(run, attempts, request)):
            job = attempts[point][-1].job
            cluster = request.cluster or access.route_to(run, job.submission if job else run.submissions[0]).cluster
            if cluster not in clusters:
                clusters.append(cluster)
            by_cluster.setdefault(clusters.index(cluster), []).append(point)
        queued = []
        for position, points in by_cluster.items():
            queued += _submit(tracker, attempts, points, clusters[position], request, sorted(earlier_cancels))
        return queued


def unfinished_points(run: RunDirectory, attempts: Attempts) -> list[str]:
    """Return the points and searches that have not succeeded. Superseded points and a search's probes do not count."""
    exempt = run.probes | superseding.superseded_points(run, attempts).keys()
    return [
        point for point, tried in attempts.items() if best_attempt(tried).state != "succeeded" and point not in exempt
    ]


def _choose_points(run: RunDirectory, attempts: Attempts, request: RerunRequest) -> list[str]:
    """Return the points of a rerun that names none, which are the unfinished points.

    Without `--set`, two kinds are left out: a point whose replacement is still queued or running, and a search that
    found no load within its SLO. An automatic retry takes only the points that failed through the cluster's fault.
    """
    points = unfinished_points(run, attempts)
    if request.settings:
        return points
    replacements = superseding.pending_replacements(run, attempts)
    if request.is_retry:
        points = owed_retries(run, attempts)
    for point in filter(replacements.__contains__, points):
        log.warning("%s is not submitted again while its changed copy %s has not ended.", point, replacements[point])
    hopeless = {name for name in points if searches.is_unmet(attempts[name]) and not searches.is_unsettled(run, name)}
    return [point for point in points if point not in replacements and point not in hopeless]


def deserves_retry(run: RunDirectory, attempts: list[Attempt]) -> bool:
    """Return whether a point's last attempt failed through the cluster's fault, and the point has retries left."""
    last = attempts[-1]
    if last.point in run.probes or last.state != "failed" or not last.error or not last.job:
        return False
    if not run.end(last.job.name) or run.is_cancelled(last.job.submission):
        return False
    used = sum(1 for attempt in attempts if attempt.job and attempt.job.submission.record.is_retry)
    is_the_clusters_fault = last.error.kind in ("node_failure", "preempted") or last.error.blames_node
    return is_the_clusters_fault and used < run.manifest.retries


def owed_retries(run: RunDirectory, attempts: Attempts) -> list[str]:
    """Return the points that the next `wait` will retry. One whose changed copy is queued or running is left out."""
    if not run.manifest.retries:
        return []
    points = [point for point in unfinished_points(run, attempts) if deserves_retry(run, attempts[point])]
    replacements = superseding.pending_replacements(run, attempts) if points else {}
    return [point for point in points if point not in replacements]


def _submit(
    tracker: Tracker,
    attempts: Attempts,
    points: list[str],
    cluster: ClusterSpec,
    request: RerunRequest,
    earlier_cancels: list[str],
) -> list[str]:
    """Plan, record and send the rerun of these points on one cluster. Return the ids that were queued."""
    run = tracker.run
    earlier = [attempt for point in points for attempt in attempts[point]]
    earlier_jobs = {attempt.job.name: attempt.job for attempt in earlier if attempt.job}
    site = pins.pin_for_rerun(planning.site_for(cluster, run.simulated), run, list(earlier_jobs.values()))
    keys: set[str] = set()
    collector = SecretCollector()
    settings = collector.extract(api_key.without_keys(as_override(request.settings), keys))
    key = api_key.resolve(api_key.only_key(keys)) if keys else None
    site = secrets.for_rerun(secrets.site_without_secrets(site, collector), run, request.is_retry)

    work = []
    for item in copies.replan(run, points, site, settings):
        if item.id in attempts and (state := attempts[item.id][-1].state) in ACTIVE_STATES:
            log.warning("%s is still %s, so it is not submitted again.", item.id, state)
        else:  # A search that the user named runs to its end, even if another layout is better.
            work.append(searches.for_rerun(item, run, attempts, prunable=not request.patterns))
    if not work:
        return []

    avoided = _blamed_nodes(earlier, cluster)
    taken_names = {*run.jobs, *tracker.names_on_cluster, *(path.name for path in run.paths.jobs.glob("*"))}
    unpinned = build_jobs(work, run.manifest.benchmark, site, run.manifest.pack, taken_names, avoided)
    secrets.require_for_rerun(unpinned, site, run)
    site = pins.pin_for_submission(site, unpinned)
    jobs = build_jobs(work, run.manifest.benchmark, site, run.manifest.pack, taken_names, avoided)
    if request.check_fit and any(path.startswith(("deployment", "load")) for path in settings):
        fitting.check_submission(Plan(as_recipe(work[0], run.manifest.benchmark), site, work, jobs, []), settings)
    jobs += request.launching.prepare(jobs, site, taken_names)

    number = run.submissions[-1].record.number + 1
    record = replace(
        new_record(number, site, _remote_dir_on(run, cluster), work, jobs, run.next_attempts(work)),
        max_parallel=run.submissions[0].record.max_parallel,
        hold_s=request.launching.hold_s,
        allocation=request.launching.allocation,
        is_retry=request.is_retry,
        avoided_nodes=avoided,
        settings=dict(settings),
        earlier_cancels=earlier_cancels,
    )
    # If this directory is the run's folder on the cluster, another copy of the run may be storing a rerun in it.
    with locks.locked(run.paths.submit_lock):
        if (run.path / submission_file(number)).exists():
            raise ClusterError(login.RERUN_RACE)
        write_submission(run.path, record, jobs)
    # The rerun is sent from a new RunDirectory, so that a rerun which the cluster refuses leaves no trace in `run`.
    fresh = RunDirectory(run.path)
    fresh.given_secrets = run.given_secrets = {**run.given_secrets, **site.secrets}
    (submission,) = [stored for stored in fresh.submissions if stored.record.number == number]
    withdrawn = submit.send(fresh, submission, key)
    run.reload()
    dropped = {item.id for job in jobs if job.name in withdrawn for item in job.points}
    return [item.id for item in work if item.id not in dropped]


def _remote_dir_on(run: RunDirectory, cluster: ClusterSpec) -> str:
    """Return the run's folder on a cluster. An existing one is preferred, so that every copy finds the rerun there."""
    if not cluster.ssh and not cluster.is_local and access.is_remote_dir(run):
        return str(run.path)
    reached = [(earlier, route) for earlier in run.submissions if (route := run.routes.get(earlier.file))]
    for submission, route in reversed(reached):
        is_same = (route.cluster.ssh, route.cluster.workdir) == (cluster.ssh, cluster.workdir)
        if cluster.ssh and is_same and route.is_owner:
            return submission.remote_dir
    name = f"{slug(run.name)}-{run.manifest.uid}"
    if not all(route.is_owner for _, route in reached):  # The workdir may be shared with the owner of the run.
        name += f"-{access.this_account()[:4]}"
    return folders.remote_dir_for(cluster, run.path, name)


def _blamed_nodes(earlier: Sequence[Attempt], cluster: ClusterSpec) -> list[str]:
    """Return the nodes of this cluster that the errors of earlier attempts blame. The rerun avoids them."""
    if cluster.is_local:
        return []
    errors = [tried.error for tried in earlier if tried.job and tried.job.submission.cluster.name == cluster.name]
    blaming = [error for error in errors if error and error.blames_node]
    return sorted({node for error in blaming for node in (error.node, *error.other_bad_nodes) if node})
