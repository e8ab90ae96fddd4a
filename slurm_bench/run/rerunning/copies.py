"""Plan the stored points of a run again, and make their changed copies if the rerun has `--set`."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from slurm_bench.plan.points import WorkItem, as_recipe
from slurm_bench.plan.resolve import current_digest
from slurm_bench.plan.site import Site
from slurm_bench.run.store.directory import RunDirectory
from slurm_bench.run.store.writing import write_inputs
from slurm_bench.run.submitting import planning
from slurm_bench.spec.cluster import ClusterSpec
from slurm_bench.spec.parsing import merge

log = logging.getLogger("slurm_bench")


def replan(run: RunDirectory, points: Sequence[str], site: Site, settings: Mapping[str, Any]) -> list[WorkItem]:
    """Return the points and searches to submit for these stored ones, each checked against the cluster.

    Settings that change what is measured give a changed copy: a new point whose `parent` is the stored one, and which
    may later supersede it (see `superseding.py`). Other settings, such as timeouts, keep the point's id, so the rerun
    is another attempt at it. If the run already has the changed copy, the rerun is another attempt at that copy.
    """
    replans_all_starts = any(path.startswith(("deployment", "load", "profile")) for path in settings)
    site = replace(site, is_unchanged_rerun=all(path.startswith("timeouts") for path in settings))
    work: dict[str, WorkItem] = {}
    warnings: dict[str, None] = {}
    for stored in map(run.planned, points):
        recipe = as_recipe(stored, run.manifest.benchmark, settings, all_starts=replans_all_starts)
        plan, inputs = planning.plan_for(recipe, site, settings=settings, run=run.paths)
        warnings |= dict.fromkeys(plan.warnings)
        write_inputs(run.path, inputs)
        existing = _ids_by_digest(run, stored, site.cluster) if settings else {}
        for new in plan.points:
            if settings and new.digest not in existing:
                item = _as_copy_of(stored, new, run, settings)
            else:
                same = run.planned(existing[new.digest]) if settings else stored
                item = replace(same, timeouts=new.timeouts, accuracy=new.accuracy, profile=new.profile)
            work[item.id] = item
    for warning in warnings:
        log.warning("%s", warning)
    return list(work.values())


def _ids_by_digest(run: RunDirectory, stored: WorkItem, cluster: ClusterSpec) -> dict[str, str]:
    """Return the run's points by digest. A migrated point is also listed under the digest that it would get now."""
    ids = {item.digest: item.id for item in run.work.values()}
    if current_digest(cluster, stored) != stored.digest:
        siblings = [item.id for item in run.work.values() if item.deployment_digest == stored.deployment_digest]
        ids |= {current_digest(cluster, run.planned(name)): name for name in siblings}
    return ids


def _as_copy_of(stored: WorkItem, new: WorkItem, run: RunDirectory, settings: Mapping[str, Any]) -> WorkItem:
    """Return the newly planned item `new` as a changed copy, with `stored` as its parent and the parent's label."""
    parent = stored.id
    if stored.load.start and new.load.start:  # With `load.starts`, each start of the copy descends from that start.
        wanted = (stored.deployment_digest, {**run.work[stored.id].load, "start": new.load.start})
        parent = next((item.id for item in run.work.values() if (item.deployment_digest, item.load) == wanted), parent)
    changed = {path: value for path, value in merge.without_marks(settings).items() if path.startswith("deployment")}
    swept, derived = stored.swept | changed | new.swept, stored.derived | new.derived
    new = replace(new, label=stored.label, full_label=stored.full_label, label_key=stored.label_key)
    return replace(new, variant=stored.variant, parent=parent, swept=swept, derived=derived)
