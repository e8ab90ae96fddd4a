"""Fill the cluster's cache from the login node, and tell what only a job can put there."""

from __future__ import annotations

import shutil
from typing import TYPE_CHECKING

from slurm_bench.common.faults import Fault
from slurm_bench.common.workdir import cache_of
from slurm_bench.contract import login
from slurm_bench.contract.environment import Variables
from slurm_bench.contract.results import Finding
from slurm_bench.node.prefetch import tools

if TYPE_CHECKING:
    from slurm_bench.node.prefetch.cache import Cache


def provide(request: login.Provide, env: Variables) -> list[login.Provided]:
    answers = []
    for search in request.searches:
        try:
            answers.append(login.Provided(tools.find(search, str(cache_of(request.workdir, env)), env)))
        except tools.ToolError as error:
            answers.append(login.Provided(None, error.problem, error.fix, isinstance(error, tools.ForeignTool)))
    return answers


def _cache(request: login.FindLacks | login.FetchHere, env: Variables) -> Cache:
    from slurm_bench.node.prefetch.cache import Cache  # Every poll would pay for importing urllib.

    return Cache(cache_of(request.workdir, env), {**env, **request.secrets})


def find_lacks(request: login.FindLacks, env: Variables) -> list[login.Lack]:
    cache = _cache(request, env)
    return [cache.lack(needs, request.has_setup) for needs in request.needs]


def fetch_here(request: login.FetchHere, env: Variables) -> list[Finding]:
    cache = _cache(request, env)
    findings: list[Finding] = []
    for needs in request.needs:
        try:
            findings += cache.fetch(needs, lambda name: None, has_store=request.has_store)
        except Fault as fault:
            return [*findings, fault.to_finding("prefetch")]
    return findings


def find(request: login.FindOwnImages, env: Variables) -> list[login.OwnImage]:
    from slurm_bench.node.prefetch import own_images  # Every poll of the queue loads this module.

    cache = cache_of(request.workdir, env)
    found = []
    for image in request.images:
        try:
            here = own_images.find(image, cache) if shutil.which(image.store[-1]) else None
        except Fault as fault:
            raise login.Refusal(f"{fault.headline}\n  {fault.hint}") from None
        found.append(login.OwnImage(here, own_images.holders(image, cache)))
    return found
