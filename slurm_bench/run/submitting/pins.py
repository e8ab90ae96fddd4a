"""Pin images and weights: all jobs of a run, and its reruns, get what each name stood for at the first submission."""

from __future__ import annotations

import logging
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from slurm_bench import markup
from slurm_bench.cluster.connection import connect
from slurm_bench.contract import events, login
from slurm_bench.contract.prefetch import COMMIT, Needs, Weights
from slurm_bench.contract.processes import Image
from slurm_bench.errors import ClusterError, InputError
from slurm_bench.plan import weights
from slurm_bench.plan.jobs import Job
from slurm_bench.plan.site import Site
from slurm_bench.run.store.directory import JobEntry, RunDirectory
from slurm_bench.run.submitting import secrets
from slurm_bench.spec.cluster import ClusterSpec
from slurm_bench.stack.runtimes.base import at_digest

log = logging.getLogger("slurm_bench")
_MOVES_THE_HUB = re.compile("HF_(HOME|HUB_CACHE|HUB_OFFLINE|ENDPOINT)")


def at_submission(site: Site, jobs: Sequence[Job]) -> Site:
    """The site with a digest for each image tag and a commit for each model, where they can be found out."""
    return _from_the_hub(_with_own_images(_from_registries(site, jobs), jobs), jobs)


def _unpinned(site: Site, jobs: Sequence[Job]) -> dict[str, Weights]:
    found: dict[str, Weights] = {}
    for session in (session for job in jobs for session in job.sessions):
        for role, worker in session.workers():
            if any(_MOVES_THE_HUB.search(line) for line in (*site.cluster.setup, *role.setup)):
                continue  # The job has another cache or hub than the login node would look at.
            models = weights.hub_models(role, worker, site)
            found |= {model.weights.repository: model.weights for model in models if model.follows_main}
    return {name: one for name, one in found.items() if name not in site.revisions}


def _from_the_hub(site: Site, jobs: Sequence[Job]) -> Site:
    """The login node is asked, because it knows both whether the cluster is offline and what its cache holds."""
    cluster = site.cluster
    if not (wanted := _unpinned(site, jobs)):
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
        commits = submission.record.revisions | commits
    for job in run.jobs:
        for event in events.every(events.Revisions, run.events(job)):
            commits = event.commits | commits
    return commits


def _from_registries(site: Site, jobs: Sequence[Job]) -> Site:
    """With the digest of each tag that its registry tells. The local cluster's own store is taken as it is."""
    images = [image for job in jobs for image in job.images if image.fetch and not image.digest]
    if site.cluster.is_local:
        images = [image for image in images if not image.store]
    if not (tags := sorted({image.name for image in images if image.name not in site.identities})):
        return site
    from slurm_bench.cluster import registries  # requests is slow to import.

    with ThreadPoolExecutor(8) as pool:
        digests = dict(zip(tags, pool.map(registries.current_digest, tags), strict=True))
    pins, tag_of = dict(site.pins), dict(site.tags)
    taken = {image.name for job in jobs for image in job.images}
    for tag, digest in digests.items():
        if not digest:
            continue
        pins[tag] = at_digest(tag, digest)
        if site.stack.prepare(tag).store:
            if pins[tag] in taken:  # Two names of one image stay apart, as only one may be the user's own on a node.
                pins[tag] = f"{tag}@{digest}"
            taken.add(pins[tag])
            tag_of[pins[tag]] = tag
    return replace(site, pins=pins, tags=tag_of)


def _with_own_images(site: Site, jobs: Sequence[Job]) -> Site:
    """Without the pin of each tag that names an image of the user's own on the login node. All jobs run that image."""
    names = sorted({site.pins.get(image.name, image.name) for job in jobs for image in job.images} & {*site.tags})
    images = [image for name in names if (image := site.image_on(name, [0])).tag]
    if not images or site.cluster.is_local:
        return site
    answers = connect(site.cluster).call(login.FindOwnImages(site.cluster.workdir, images))
    for image, own in zip(images, answers, strict=True):
        tag = site.tags[image.name]
        if own.id:
            pins = {name: pin for name, pin in site.pins.items() if name != tag}
            site = replace(site, pins=pins, identities={**site.identities, tag: own.id})
            _share(site.cluster, site.image_on(tag, [0]), instead_of=image.name)
        elif own.nodes:
            site = replace(site, own_on_nodes=site.own_on_nodes | {image.name})
            log.warning(
                "An earlier job found an image that was built or loaded as %s on %s. Jobs there run that image.\n"
                "  To run it everywhere, load it on the login node. To run the registry's, name it as %s.",
                tag,
                markup.some(own.nodes, 5),
                image.name,
            )
    return site


def _share(cluster: ClusterSpec, image: Image, instead_of: str) -> None:
    """Copy an image from the login node's store to the cache, from which the nodes load it."""
    log.warning(
        "%s is an image that was built or loaded on the login node (%s), so it is copied to the nodes and runs.\n"
        "  To run the registry's, name it as %s.",
        image.name,
        image.expected_id,
        instead_of,
    )
    for finding in connect(cluster).call(login.FetchHere(cluster.workdir, [Needs(images=[image])], {}, True)):
        if not finding.ok:
            fix = f"Check that {cluster.workdir} has room for it, or push it to a registry under a name of its own."
            raise ClusterError(f"The image {image.name} could not be copied: {finding.detail}\n  {fix}")


def from_earlier(site: Site, run: RunDirectory, jobs: Sequence[JobEntry]) -> Site:
    """With the run's commits and the images that these jobs ran.

    An image is held only where it measured something, so that one that was broken can be replaced. The id of a
    registry's image or of a file means nothing on another cluster, but only its id tells the user's own image.
    """
    pins: dict[str, str] = {}
    identities: dict[str, str] = {}
    own: dict[str, str] = {}
    held: set[str] = set()
    for job in jobs:
        pinned = job.submission.record.pins
        pins |= pinned
        tag_of = {pin: tag for tag, pin in pinned.items()}
        happened, cluster = run.events(job.name), job.submission.cluster
        same_cluster = (cluster.name, cluster.runtime) == (site.cluster.name, site.cluster.runtime)
        measured = any(event.state == "succeeded" for event in events.every(events.PointEnded, happened))
        for event in events.every(events.Images, happened):
            for name, found in event.images.items():
                if found.digest:
                    pins[name] = found.digest
                if not (found.id and measured):
                    continue
                if found.own_tag:
                    own[tag_of.get(name, name)] = found.id
                    continue
                held.add(found.digest or name)
                if same_cluster:
                    identities[found.digest or name] = found.id
    if mixed := [tag for tag in own if pins.get(tag) in held]:
        raise InputError(
            f"Some of these points were measured with the registry's {mixed[0]}, and others with an image that was "
            "built or loaded under that tag. Rerun the points of each job separately."
        )
    pins = {name: pin for name, pin in pins.items() if name not in own}
    tags = {pin: name for name, pin in pins.items() if "@" not in name and pin not in held}
    return replace(site, pins=pins, tags=tags, identities=identities | own, revisions=_revisions_of(run))
