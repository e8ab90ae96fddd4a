"""Pin images and weights: all jobs of a run, and its reruns, get what each name stood for at the first submission."""

from __future__ import annotations

import logging
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from slurm_bench.cluster.connection import connect
from slurm_bench.contract import events, login
from slurm_bench.contract.needs import COMMIT, Weights
from slurm_bench.plan import weights
from slurm_bench.plan.jobs import Job
from slurm_bench.plan.site import Site
from slurm_bench.runs import secrets
from slurm_bench.runs.directory import JobEntry, RunDirectory
from slurm_bench.stack.runtimes.base import at_digest

log = logging.getLogger("slurm_bench")
_MOVES_THE_HUB = re.compile("HF_(HOME|HUB_CACHE|HUB_OFFLINE|ENDPOINT)")


def at_submission(site: Site, jobs: Sequence[Job]) -> Site:
    """The site with a digest for each image tag and a commit for each model, where they can be found out."""
    return _from_the_hub(_from_registries(site, jobs), jobs)


def _unpinned(site: Site, jobs: Sequence[Job]) -> dict[str, Weights]:
    found: dict[str, Weights] = {}
    for stage in (stage for job in jobs for stage in job.stages):
        for role in stage.roles:
            if any(_MOVES_THE_HUB.search(line) for line in (*site.cluster.setup, *role.setup)):
                continue  # The job has another cache or hub than the login node would look at.
            worker = next(process for process in stage.servers if process.role == role.name)
            models = weights.hub_models(role, worker, site)
            found |= {model.weights.repository: model.weights for model in models if model.follows_main}
    return {name: one for name, one in found.items() if name not in site.revisions}


def _from_the_hub(site: Site, jobs: Sequence[Job]) -> Site:
    """The login node is asked, because it knows both whether the cluster is offline and what its cache holds."""
    cluster = site.cluster
    if site.rehearse or not (wanted := _unpinned(site, jobs)):
        return site
    request = login.ResolveRevisions(cluster.workdir, list(wanted.values()), secrets.variables_for(jobs, site))
    commits = dict(site.revisions)
    for name, found in zip(wanted, connect(cluster).call(request), strict=True):
        if (commit := found.on_hub or found.cached) and COMMIT.fullmatch(commit):
            commits[name] = commit
        if found.cached and commit != found.cached:
            log.warning(
                "%s has moved on Hugging Face, so this run loads %.10s and not the cached %.10s.\n"
                "  To keep the cached one, give its revision, or set HF_HUB_OFFLINE in the cluster file's `env`.",
                name,
                commit,
                found.cached,
            )
    return replace(site, revisions=commits)


def _revisions_of(run: RunDirectory) -> dict[str, str]:
    """The commits that the run pinned or, where it could not, the first that its jobs loaded."""
    commits: dict[str, str] = {}
    for submission in run.submissions:
        commits = submission.data.get("revisions", {}) | commits
    for job in run.jobs:
        for event in events.every(events.Revisions, run.events(job)):
            commits = event.commits | commits
    return commits


def _from_registries(site: Site, jobs: Sequence[Job]) -> Site:
    """With the digest of each tag that its registry tells. The local cluster's own store is taken as it is."""
    images = [image for job in jobs for image in job.images if image.fetch and not image.digest]
    if site.cluster.scheduler == "local":
        images = [image for image in images if not image.store]
    if not (tags := sorted({image.name for image in images if image.name not in site.identities})):
        return site
    from slurm_bench.cluster import registries  # requests is slow to import.

    with ThreadPoolExecutor(8) as pool:
        digests = dict(zip(tags, pool.map(registries.current_digest, tags), strict=True))
    found = {tag: at_digest(tag, digest) for tag, digest in digests.items() if digest}
    return replace(site, pins={**site.pins, **found})


def from_earlier(site: Site, run: RunDirectory, jobs: Sequence[JobEntry]) -> Site:
    """With the run's commits and the digests that these jobs ran.

    An image's id means nothing on another cluster, and is held only where it measured something, so that an image
    that was broken can be replaced.
    """
    pins: dict[str, str] = {}
    identities: dict[str, str] = {}
    for job in jobs:
        pins |= job.submission.data.get("pins", {})
        happened, cluster = run.events(job.name), job.submission.cluster
        same_cluster = (cluster.name, cluster.runtime) == (site.cluster.name, site.cluster.runtime)
        measured = any(event.state == "succeeded" for event in events.every(events.PointEnded, happened))
        for event in events.every(events.Images, happened):
            for name, found in event.images.items():
                if found.digest:
                    pins[name] = found.digest
                if found.id and same_cluster and measured:
                    identities[found.digest or name] = found.id
    return replace(site, pins=pins, identities=identities, revisions=_revisions_of(run))
