"""Pin image tags to digests and models to commits, so that all jobs of a run, and its reruns, use the same ones.

The user's *own image* is one that was built or loaded into a Docker or podman store under a registry's tag. It takes
precedence over the registry's image, and is identified by its image id.
"""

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
_HUB_VARIABLES = re.compile("HF_(HOME|HUB_CACHE|HUB_OFFLINE|ENDPOINT)")
"""The variables that change which Hugging Face cache or hub a job uses."""


def pin_for_submission(site: Site, jobs: Sequence[Job]) -> Site:
    """Return the site with a digest for each image tag and a commit for each model, where these can be looked up."""
    return _pin_weights(_prefer_own_images(_pin_images(site, jobs), jobs), jobs)


def _unpinned_weights(site: Site, jobs: Sequence[Job]) -> dict[str, Weights]:
    """Return the Hugging Face models that the jobs would load from `main` and that have no pin yet, by repository."""
    by_repository: dict[str, Weights] = {}
    for session in (session for job in jobs for session in job.sessions):
        for role, worker in session.workers():
            if any(_HUB_VARIABLES.search(line) for line in (*site.cluster.setup, *role.setup)):
                continue  # The job has another cache or hub than the login node would look at.
            models = weights.hub_models(role, worker, site)
            by_repository |= {model.weights.repository: model.weights for model in models if model.follows_main}
    return {name: wanted for name, wanted in by_repository.items() if name not in site.revisions}


def _pin_weights(site: Site, jobs: Sequence[Job]) -> Site:
    """Return the site with a commit for each unpinned model.

    The login node does the lookup, because it knows both whether the cluster is offline and what its cache holds.
    """
    cluster = site.cluster
    if not (wanted := _unpinned_weights(site, jobs)):
        return site
    request = login.ResolveRevisions(cluster.workdir, list(wanted.values()), secrets.variables_for(jobs, site))
    commits = dict(site.revisions)
    for name, revision in zip(wanted, connect(cluster).call(request), strict=True):
        if (commit := revision.on_hub or revision.cached) and COMMIT.fullmatch(commit):
            commits[name] = commit
        if revision.cached and commit != revision.cached:
            log.warning(
                "%s has moved on Hugging Face, so this run loads %.10s and not the cached %.10s.\n"
                "  To keep the cached one, give its revision, or set HF_HUB_OFFLINE in the cluster file's `env`.",
                name,
                commit,
                revision.cached,
            )
    return replace(site, revisions=commits)


def _pinned_commits(run: RunDirectory) -> dict[str, str]:
    """Return the commit that the run pinned for each model or, where it could not, the first that its jobs loaded."""
    commits: dict[str, str] = {}
    for submission in run.submissions:
        commits = submission.record.revisions | commits
    for job in run.jobs:
        for event in events.every(events.Revisions, run.events(job)):
            commits = event.commits | commits
    return commits


def _pin_images(site: Site, jobs: Sequence[Job]) -> Site:
    """Return the site with each image tag pinned to the digest that its registry reports.

    On the local cluster, an image that goes through the container store is not pinned.
    """
    images = [image for job in jobs for image in job.images if image.fetch and not image.digest]
    if site.cluster.is_local:
        images = [image for image in images if not image.store]
    if not (tags := sorted({image.name for image in images if image.name not in site.image_ids})):
        return site
    from slurm_bench.cluster import registries  # requests is slow to import.

    with ThreadPoolExecutor(8) as pool:
        digests = dict(zip(tags, pool.map(registries.current_digest, tags), strict=True))
    pins, tag_by_pin = dict(site.image_pins), dict(site.tags)
    taken = {image.name for job in jobs for image in job.images}
    for tag, digest in digests.items():
        if not digest:
            continue
        pins[tag] = at_digest(tag, digest)
        if site.runtime_stack.prepare(tag).store:
            if pins[tag] in taken:  # Two names of one image stay apart, as only one may be the user's own on a node.
                pins[tag] = f"{tag}@{digest}"
            taken.add(pins[tag])
            tag_by_pin[pins[tag]] = tag
    return replace(site, image_pins=pins, tags=tag_by_pin)


def _prefer_own_images(site: Site, jobs: Sequence[Job]) -> Site:
    """Return the site without the pins of the tags that name the user's own images on the login node.

    Each such image is copied to the cache, so that all jobs run it. An own image that only some nodes have gives a
    warning.
    """
    names = sorted({site.image_pins.get(image.name, image.name) for job in jobs for image in job.images} & {*site.tags})
    images = [image for name in names if (image := site.image_on(name, [0])).tag]
    if not images or site.cluster.is_local:
        return site
    own_images = connect(site.cluster).call(login.FindOwnImages(site.cluster.workdir, images))
    for image, own_image in zip(images, own_images, strict=True):
        tag = site.tags[image.name]
        if own_image.id:
            pins = {name: pin for name, pin in site.image_pins.items() if name != tag}
            site = replace(site, image_pins=pins, image_ids={**site.image_ids, tag: own_image.id})
            _copy_to_cache(site.cluster, site.image_on(tag, [0]), instead_of=image.name)
        elif own_image.nodes:
            site = replace(site, own_on_nodes=site.own_on_nodes | {image.name})
            log.warning(
                "An earlier job found an image that was built or loaded as %s on %s. Jobs there run that image.\n"
                "  To run it everywhere, load it on the login node. To run the registry's, name it as %s.",
                tag,
                markup.join_first(own_image.nodes, 5),
                image.name,
            )
    return site


def _copy_to_cache(cluster: ClusterSpec, image: Image, instead_of: str) -> None:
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


def pin_for_rerun(site: Site, run: RunDirectory, jobs: Sequence[JobEntry]) -> Site:
    """Return the site with the run's model commits, and with the images that these earlier jobs ran.

    An image id is enforced only if its job measured something, so that a broken image can be replaced. The id of a
    registry's image or of a file means nothing on another cluster. The user's own image has nothing but its id, which
    therefore holds on every cluster.

    Raises `InputError` if the jobs measured both the registry's image and the user's own under one tag.
    """
    pins: dict[str, str] = {}
    identities: dict[str, str] = {}
    own_ids: dict[str, str] = {}
    measured_images: set[str] = set()
    for job in jobs:
        pinned = job.submission.record.pins
        pins |= pinned
        tag_by_pin = {pin: tag for tag, pin in pinned.items()}
        job_events, cluster = run.events(job.name), job.submission.cluster
        same_cluster = (cluster.name, cluster.runtime) == (site.cluster.name, site.cluster.runtime)
        measured = any(event.state == "succeeded" for event in events.every(events.PointEnded, job_events))
        for event in events.every(events.Images, job_events):
            for name, image in event.images.items():
                if image.digest:
                    pins[name] = image.digest
                if not (image.id and measured):
                    continue
                if image.own_tag:
                    own_ids[tag_by_pin.get(name, name)] = image.id
                    continue
                measured_images.add(image.digest or name)
                if same_cluster:
                    identities[image.digest or name] = image.id
    if mixed := [tag for tag in own_ids if pins.get(tag) in measured_images]:
        raise InputError(
            f"Some of these points were measured with the registry's {mixed[0]}, and others with an image that was "
            "built or loaded under that tag. Rerun the points of each job separately."
        )
    pins = {name: pin for name, pin in pins.items() if name not in own_ids}
    tags = {pin: name for name, pin in pins.items() if "@" not in name and pin not in measured_images}
    return replace(site, image_pins=pins, tags=tags, image_ids=identities | own_ids, revisions=_pinned_commits(run))
