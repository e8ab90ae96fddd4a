"""Take over the points that another run has measured, where nothing that they depend on has changed."""

from __future__ import annotations

import logging
from dataclasses import replace
from pathlib import Path

from slurm_bench import markup
from slurm_bench.cluster.connection import connect
from slurm_bench.contract.login import ReadCheckouts
from slurm_bench.contract.processes import Checkout
from slurm_bench.node.common import images
from slurm_bench.plan.jobs import build_jobs
from slurm_bench.plan.planner import Plan
from slurm_bench.runs import planning, searches, surroundings
from slurm_bench.runs.attempts import AttemptReader, best
from slurm_bench.runs.directory import RunDirectory

log = logging.getLogger("slurm_bench")


def _images_in_reach(plan: Plan) -> surroundings.SeenImages:
    """Those that this machine can look at: files that it shares with the nodes, or its own store's."""
    cluster = plan.site.cluster
    planned = {image.name: image for job in plan.jobs for image in job.images}
    return {
        name: {"id": images.present_id(image)}
        for name, image in planned.items()
        if cluster.scheduler == "local" or (image.file and not cluster.ssh)
    }


def _checkouts_now(plan: Plan) -> dict[str, Checkout | None]:
    paths = sorted({path for job in plan.jobs for process in job.every_process for path in process.mounted})
    return connect(plan.site.cluster).call(ReadCheckouts(paths)) if paths else {}


def reuse(plan: Plan, earlier: RunDirectory) -> tuple[Plan, dict[str, Path]]:
    """The plan without jobs for the points that `earlier` has measured, and the folders of those results."""
    if earlier.simulated != plan.site.rehearse:
        kinds = ("is a rehearsal", "a real run") if earlier.simulated else ("is a real run", "a rehearsal")
        log.warning("Nothing is reused: %s %s, and this is %s.", earlier.name, *kinds)
        return plan, {}
    made, in_reach = AttemptReader(earlier).read({}), _images_in_reach(plan)
    checkouts = _checkouts_now(plan)
    by_digest = {about["digest"]: point for point, about in earlier.points.items()}
    folders: dict[str, Path] = {}
    refused: dict[str, list[str]] = {}
    unchecked: set[str] = set()
    for point in plan.points:
        old = by_digest.get(point.digest)
        if not old or (attempt := best(made[old])).state != "succeeded":
            continue
        record = earlier.searches.get(old)
        if record and not all(standing.answer for standing in record.standings):  # Its rivals may be others now.
            continue
        load = point.point_load
        if earlier.manifest.get("format", 1) < 6 and (load.prompts or load.turns > 1):  # Its prompts were other ones.
            continue
        if point.accuracy is not None and earlier.point(old).accuracy != point.accuracy:
            continue
        wanted = surroundings.of_site(plan.site, in_reach, earlier, old)
        mounts = {path: checkouts[path] for path in surroundings.mounted_by(earlier, old) if path in checkouts}
        # What cannot be told from here counts as changed.
        wanted |= {path: state or "unknown" for path, state in surroundings.of_checkouts(mounts).items()}
        then, now = surroundings.comparable([surroundings.of_attempt(earlier, old, attempt.number), wanted])
        if changed := sorted(path for path in then | now if then.get(path) != now.get(path)):
            refused.setdefault(", ".join(changed), []).append(point.id)
            continue
        folders[point.id] = earlier.paths.attempt(old, attempt.number)
        trials = {trial.id: earlier.paths.attempt(trial.id, 1) for trial in (record.trials if record else ())}
        folders |= {name: folder for name, folder in trials.items() if folder.exists()}
        unchecked |= surroundings.images_in(wanted) - surroundings.images_in(now)
    for paths, points in refused.items():
        log.warning("Not reused, as %s changed since %s: %s.", paths, earlier.name, markup.some(points, 5))
    for name in sorted(unchecked):
        log.warning("Points are reused, though it cannot be told from here whether %s is still the same image.", name)
    rest = [searches.with_hints(point, earlier, made) for point in plan.points if point.id not in folders]
    body = planning.script_body(plan.site.cluster)
    return replace(plan, jobs=build_jobs(rest, plan.benchmark.name, plan.site, body, plan.benchmark.pack)), folders
