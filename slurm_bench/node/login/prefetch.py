"""Fill the cluster's cache from the login node, and report what is left for a job to fetch."""

import shutil

from slurm_bench.common.faults import Fault
from slurm_bench.common.workdir import resolve_cache
from slurm_bench.contract import login
from slurm_bench.contract.environment import Variables
from slurm_bench.contract.results import CheckResult
from slurm_bench.node.prefetch import tools

# The other imports are inside the functions, because every poll of the queue loads this module, and urllib is slow.


def provide_tools(request: login.ProvideTools, env: Variables) -> list[login.ProvidedTool]:
    """Find or install each tool. A failure is not raised, but returned in that tool's entry."""
    provided = []
    for search in request.searches:
        try:
            provided.append(login.ProvidedTool(tools.find(search, str(resolve_cache(request.workdir, env)), env)))
        except tools.ToolError as error:
            provided.append(login.ProvidedTool(None, error.problem, error.fix, isinstance(error, tools.ForeignTool)))
    return provided


def find_missing(request: login.FindMissingNeeds, env: Variables) -> list[login.MissingNeeds]:
    from slurm_bench.node.prefetch.cache import Cache

    cache = Cache(resolve_cache(request.workdir, env), {**env, **request.secrets})
    return [cache.find_missing(needs, request.has_setup) for needs in request.needs]


def fetch_here(request: login.FetchHere, env: Variables) -> list[CheckResult]:
    """Prefetch on the login node, and return a finding for each item. The first fault ends the list."""
    from slurm_bench.node.prefetch.cache import Cache

    cache = Cache(resolve_cache(request.workdir, env), {**env, **request.secrets})
    findings: list[CheckResult] = []
    for needs in request.needs:
        try:
            findings += cache.fetch(needs, lambda name: None, has_store=request.has_store)
        except Fault as fault:
            return [*findings, fault.to_finding("prefetch")]
    return findings


def find_own_images(request: login.FindOwnImages, env: Variables) -> list[login.OwnImage]:
    """Return, for each image, where the user has built or loaded another under its tag: here, or on which nodes."""
    from slurm_bench.node.prefetch import own_images

    cache = resolve_cache(request.workdir, env)
    entries = []
    for image in request.images:
        try:
            image_id = own_images.find(image, cache) if shutil.which(image.store[-1]) else None
        except Fault as fault:
            raise login.Refusal(f"{fault.headline}\n  {fault.hint}") from None
        entries.append(login.OwnImage(image_id, own_images.list_holders(image, cache)))
    return entries
