"""Fill the cluster's cache from the login node, and tell what only a job can put there."""

from __future__ import annotations

from typing import TYPE_CHECKING

from slurm_bench.contract import login
from slurm_bench.contract.results import Finding
from slurm_bench.node.common import tools
from slurm_bench.node.common.faults import Fault
from slurm_bench.node.login.places import cache_of
from slurm_bench.node.login.scheduler import Env

if TYPE_CHECKING:
    from slurm_bench.node.common.prefetch import Cache


def provide(request: login.Provide, env: Env) -> list[login.Provided]:
    answers = []
    for search in request.searches:
        try:
            answers.append(login.Provided(tools.find(search, str(cache_of(request.workdir, env)), env)))
        except tools.ToolError as error:
            answers.append(login.Provided(None, error.problem, error.fix, isinstance(error, tools.ForeignTool)))
    return answers


def _cache(request: login.FindLacks | login.FetchHere, env: Env) -> Cache:
    from slurm_bench.node.common.prefetch import Cache  # Every poll would pay for importing urllib.

    return Cache(cache_of(request.workdir, env), {**env, **request.secrets})


def find_lacks(request: login.FindLacks, env: Env) -> list[login.Lack]:
    cache = _cache(request, env)
    return [cache.lack(needs, request.has_setup) for needs in request.needs]


def fetch_here(request: login.FetchHere, env: Env) -> list[Finding]:
    cache = _cache(request, env)
    findings: list[Finding] = []
    for needs in request.needs:
        try:
            findings += cache.fetch(needs, lambda name: None, has_store=request.has_store)
        except Fault as fault:
            return [*findings, fault.to_finding("prefetch")]
    return findings
