"""Hold each image still: all jobs of a run, and its reruns, get the one that its name stood for at first."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from slurm_bench.contract import events
from slurm_bench.plan.jobs import Job
from slurm_bench.plan.site import Site
from slurm_bench.runs.directory import JobEntry, RunDirectory
from slurm_bench.stack.runtimes.base import at_digest


def from_registries(site: Site, jobs: Sequence[Job]) -> Site:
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
    """With the digests that these jobs ran. An id means nothing on another cluster, and is held only where it
    measured something, so that an image that was broken can be replaced.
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
    return replace(site, pins=pins, identities=identities)
