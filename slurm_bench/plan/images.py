"""What a job is told of each of its images."""

from __future__ import annotations

from dataclasses import replace

from slurm_bench.contract.processes import Image
from slurm_bench.plan.site import Site
from slurm_bench.stack.runtimes.base import reference


def image_on(site: Site, name: str, nodes: list[int]) -> Image:
    """How these nodes get the image. One that the recipe names by its digest never gives way to another."""
    image = site.stack.prepare(name)
    tag = site.tags.get(name, "") if image.digest else name
    return replace(image, nodes=nodes, expected_id=site.identities.get(name), tag=reference(tag) if image.store else "")
