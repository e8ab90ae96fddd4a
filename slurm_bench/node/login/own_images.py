"""Tell, before the queue, where on the cluster a tag names an image of the user's own."""

from __future__ import annotations

import shutil

from slurm_bench.contract import login
from slurm_bench.node.common.faults import Fault
from slurm_bench.node.login.places import cache_of
from slurm_bench.node.login.scheduler import Env


def find(request: login.FindOwnImages, env: Env) -> list[login.OwnImage]:
    from slurm_bench.node.common import own_images  # Every poll of the queue loads this module.

    cache = cache_of(request.workdir, env)
    found = []
    for image in request.images:
        try:
            here = own_images.find(image, cache) if shutil.which(image.store[-1]) else None
        except Fault as fault:
            raise login.Refusal(f"{fault.headline}\n  {fault.hint}") from None
        found.append(login.OwnImage(here, own_images.holders(image, cache)))
    return found
