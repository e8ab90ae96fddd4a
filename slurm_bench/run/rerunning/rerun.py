"""Measure points again, from the frozen manifest: by hand, after a fault of the cluster's, or in another run."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from slurm_bench.common import locks
from slurm_bench.contract import login
from slurm_bench.contract.ids import slug
from slurm_bench.contract.paths import submission_file
from slurm_bench.errors import ClusterError, InputError
from slurm_bench.plan.jobs import Job, build_jobs
from slurm_bench.plan.points import Point, as_recipe
from slurm_bench.plan.resolve import digest_today
from slurm_bench.plan.site import Site
from slurm_bench.run import searches
from slurm_bench.run.rerunning import superseding
from slurm_bench.run.store import folders
from slurm_bench.run.store.attempts import ACTIVE, Attempt, AttemptReader, best
from slurm_bench.run.store.directory import RunDirectory
from slurm_bench.run.submitting import api_key, pins, planning, secrets, submit
from slurm_bench.run.submitting.launching import Launching
from slurm_bench.run.tracking import access
from slurm_bench.run.tracking.tracker import Tracker
from slurm_bench.spec.base import as_override
from slurm_bench.spec.benchmark import POINT_FIELDS
from slurm_bench.spec.cluster import ClusterSpec
from slurm_bench.spec.parsing import merge
from slurm_bench.spec.secrets import SecretCollector

log = logging.getLogger("slurm_bench")


def _by_digest(run: RunDirectory, point: Point, cluster: ClusterSpec) -> dict[str, str]:
    """The run's points, under the digests that `point` and its changed copies are planned with."""
    known = {about["digest"]: name for name, about in run.points.items()}
    if digest_today(point, cluster) == point.digest:
        return known
    siblings = [name for name, about in run.points.items() if about["servers"] == point.servers]
    return known | {digest_today(run.point(name), cluster): name for name in siblings}


def _same_start(run: RunDirectory, point: Point, copy: Point) -> str:
    """The parent of a changed copy. With `load.starts`, each of its starts descends from that start of the point."""
    if not (point.point_load.start and copy.point_load.start):
        return point.id
    wanted = (point.servers, {**run.points[point.id]["load"], "start": copy.point_load.start})
    return next((name for name, about in run.points.items() if (about["servers"], about["load"]) == wanted), point.id)


def _changed(run: RunDirectory, point: Point, site: Site, settings: Mapping[str, Any], warned: set[str]) -> list[Point]:
    """The point, checked against the cluster. If the settings change it, the new points that name it as parent."""
    is_copied = any(path.startswith(("deployment", "load", "profile")) for path in settings)
    recipe = as_recipe(point, run.manifest["benchmark"], settings, all_starts=is_copied)
    site = replace(site, repeating=all(path.startswith("timeouts") for path in settings))
    plan, inputs = planning.plan_for(recipe, site, settings=settings, run=run.paths)
    for warning in plan.warnings:
        if warning not in warned:
            warned.add(warning)
            log.warning("%s", warning)
    submit.write_inputs(run.path, inputs)
    known = _by_digest(run, point, site.cluster) if settings else {}
    changed = {path: value for path, value in merge.without_marks(settings).items() if path.startswith("deployment")}
    swept = {**point.swept, **changed}
    points = []
    for new in plan.points:
        if new.digest in known or not settings:  # The same point, perhaps with other timeouts.
            same = run.point(known[new.digest]) if settings else point
            points.append(replace(same, timeouts=new.timeouts, accuracy=new.accuracy, profile=new.profile))
        else:
            derived = point.derived | new.derived
            child = replace(new, variant=point.variant, label=point.label, parent=_same_start(run, point, new))
            points.append(replace(child, swept=swept | new.swept, derived=derived))
    return points


def rerun(
    tracker: Tracker,
    patterns: Sequence[str],
    settings: Mapping[str, Any],
    cluster: ClusterSpec | None,
    launching: Launching,
    retry: bool = False,
) -> list[str]:
    """Submit the points, or with no pattern all that did not succeed. Returns their ids."""
    run = tracker.run
    for path in settings:
        if path.split(".")[0] not in POINT_FIELDS:
            raise InputError(
                f"--set {path}: a rerun can change deployment, load, accuracy, timeouts, search and profile."
            )
    if not os.access(run.path, os.W_OK):
        raise InputError(f"You may not write to {run.path}. Copy the run directory, and rerun the copy.")
    # Any cancel that is not among these came after the rerun began, and withdraws it.
    earlier_cancels = run.paths.cancel_marks()
    tracker.look_for_reruns()
    earlier_cancels |= tracker.learned_cancels
    named = [point for pattern in patterns for point in run.find_points(pattern)]
    tracker.send_unsent()
    with run.locked():  # A second rerun waits here, and then finds these points pending.
        tracker.refresh()
        if run.problems:
            raise InputError(next(iter(run.problems.values())))
        made = AttemptReader(run).read(tracker.seen)
        wanted = named or owed(run, made)
        if not named and not settings:
            copies = superseding.being_mended(run, made)
            for point in [point for point in wanted if point in copies and not retry]:
                log.warning("%s is not submitted again while its changed copy %s has not ended.", point, copies[point])
            wanted = [point for point in wanted if point not in copies and not searches.is_unmet(made[point])]
        if retry:
            wanted = [point for point in wanted if deserves_retry(run, made[point])]
        groups: dict[int, tuple[ClusterSpec, list[str]]] = {}
        for point in dict.fromkeys(wanted):  # Each goes back to the cluster that it last ran on.
            job = made[point][-1].job
            last = cluster or access.route_to(run, job.submission if job else run.submissions[0]).cluster
            target = next((known for known, _ in groups.values() if known == last), last)
            groups.setdefault(id(target), (target, []))[1].append(point)
        how = _How(settings, retry, bool(named), launching, sorted(earlier_cancels), tracker.names_on_cluster)
        return [new for target, points in groups.values() for new in _submit(run, made, points, target, how)]


def owed(run: RunDirectory, made: Mapping[str, list[Attempt]]) -> list[str]:
    """The points without a result, but for those that a changed copy has mended."""
    settled = run.probes | superseding.mended(run, made)
    return [point for point, attempts in made.items() if best(attempts).state != "succeeded" and point not in settled]


class _How(NamedTuple):
    settings: Mapping[str, Any]
    retry: bool
    by_name: bool
    launching: Launching
    earlier_cancels: list[str]
    names_on_cluster: set[str]


def _home_on(run: RunDirectory, cluster: ClusterSpec) -> str:
    """The folder that the run already has on the cluster, so that every copy of the run finds the rerun there."""
    if not cluster.ssh and cluster.scheduler == "slurm" and access.is_home(run):
        return str(run.path)
    reached = [(one, route) for one in run.submissions if (route := run.routes.get(one.file))]
    for submission, route in reversed(reached):
        is_same = (route.cluster.ssh, route.cluster.workdir) == (cluster.ssh, cluster.workdir)
        if cluster.ssh and is_same and route.is_owner:
            return submission.home
    name = f"{slug(run.name)}-{run.manifest['uid']}"
    if not all(route.is_owner for _, route in reached):  # The workdir may be shared with the owner of the run.
        name += f"-{access.this_account()[:4]}"
    return folders.home_for(cluster, run.path, name)


def _suspects(earlier: Sequence[Attempt], cluster: ClusterSpec) -> list[str]:
    """The nodes of this cluster that an earlier attempt blamed."""
    if cluster.scheduler != "slurm":
        return []
    errors = [made.error for made in earlier if made.job and made.job.submission.cluster.name == cluster.name]
    return sorted({error.node for error in errors if error and error.blames_node and error.node})


def _submit(
    run: RunDirectory,
    made: Mapping[str, list[Attempt]],
    wanted: list[str],
    cluster: ClusterSpec,
    how: _How,
) -> list[str]:
    earlier = [attempt for point in wanted for attempt in made[point]]
    ran_in = {attempt.job.name: attempt.job for attempt in earlier if attempt.job}
    site = pins.from_earlier(planning.site_for(cluster, run.simulated), run, list(ran_in.values()))
    keys: set[str] = set()
    settings = api_key.without_keys(as_override(how.settings), keys)
    key = api_key.resolve(keys.pop()) if keys else None
    collector = SecretCollector()
    settings = collector.withdraw(settings)
    site = secrets.for_rerun(secrets.site_without_secrets(site, collector), run, how.retry)
    warned: set[str] = set()
    points = {new.id: new for point in wanted for new in _changed(run, run.point(point), site, settings, warned)}
    for point in [point for point in points if point in made and made[point][-1].state in ACTIVE]:
        log.warning("%s is still %s, so it is not submitted again.", point, made[point][-1].state)
        del points[point]
    if not points:
        return []
    points = {name: searches.started_from(new, run, made, yields=not how.by_name) for name, new in points.items()}
    suspects = _suspects(earlier, cluster)
    manifest = run.manifest
    taken = {*run.jobs, *how.names_on_cluster, *(path.name for path in run.paths.jobs.glob("*"))}
    body = planning.script_body(cluster)

    def jobs_on(site: Site) -> list[Job]:
        return build_jobs(list(points.values()), manifest["benchmark"], site, body, manifest["pack"], taken, suspects)

    secrets.require_again(jobs_on(site), site, run)
    site = pins.at_submission(site, jobs_on(site))
    jobs = jobs_on(site)
    jobs += how.launching.prepare(jobs, site, taken)
    about = {
        "max_parallel": manifest["max_parallel"],
        "retry": how.retry,
        "avoids": suspects,
        "settings": dict(settings),
        "earlier_cancels": how.earlier_cancels,
        **how.launching.to_record(),
    }
    numbers = {point: 1 + max((number for number, _ in run.attempts.get(point, ())), default=0) for point in points}
    number = run.submissions[-1].data["number"] + 1
    # In the run's folder on the cluster, a laptop may be storing a rerun of its own.
    with locks.locked(run.paths.submit_lock):
        if (run.path / submission_file(number)).exists():
            raise ClusterError(login.RERUN_RACE)
        home = _home_on(run, cluster)
        submit.write_submission(run.path, number, site, home, list(points.values()), jobs, numbers, about)
    # A fresh reader, so that a rerun which the cluster refuses leaves no trace in ours.
    fresh = RunDirectory(run.path)
    fresh.given_secrets = run.given_secrets = {**run.given_secrets, **site.secrets}
    (submission,) = [one for one in fresh.submissions if one.data["number"] == number]
    withdrawn = submit.send(fresh, submission, key)
    run.reload()
    dropped = {point.id for job in jobs if job.name in withdrawn for point in job.points}
    return [point for point in points if point not in dropped]


def deserves_retry(run: RunDirectory, made: list[Attempt]) -> bool:
    last = made[-1]
    if (
        last.point in run.probes
        or last.state != "failed"
        or not last.error
        or not last.job
        or not run.end(last.job.name)
        or run.is_cancelled(last.job.submission)
    ):
        return False
    used = sum(1 for attempt in made if attempt.job and attempt.job.submission.data.get("retry"))
    not_the_recipes = last.error.kind in ("node_failure", "preempted") or last.error.blames_node
    return bool(not_the_recipes and used < run.manifest["retries"])
