"""Before the queue: refuse what would only fail later, and see to every download without holding a GPU."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from slurm_bench.cluster.connection import connect
from slurm_bench.contract import login, secret_references
from slurm_bench.contract.prefetch import Needs
from slurm_bench.contract.processes import Tool
from slurm_bench.contract.results import Finding
from slurm_bench.errors import ClusterError, InputError
from slurm_bench.plan import prefetch
from slurm_bench.plan.jobs import Job, JobNames
from slurm_bench.plan.resources import Resources
from slurm_bench.plan.sbatch import job_script
from slurm_bench.plan.site import Site
from slurm_bench.run.submitting import secrets
from slurm_bench.spec.cluster import ClusterSpec

log = logging.getLogger("slurm_bench")
INSTEAD_OF_A_JOB = "Set `prefetch_on: login`, or name a partition that allows one in `prefetch_options`."


@dataclass
class Arrangement:
    jobs: list[Job] = field(default_factory=list)
    """Those without GPUs, that are yet to fetch what is missing."""
    findings: list[Finding] = field(default_factory=list)
    """About all else."""


def provide_tools(jobs: Sequence[Job], cluster: ClusterSpec, install: bool) -> dict[Tool, login.Provided]:
    searches = {search.tool: search for job in jobs for search in prefetch.tools_of(job, install)}
    variables = secrets.variables_for(jobs, jobs[0].site) if jobs else {}
    filled = [replace(search, env=secret_references.filled(search.env, variables)) for search in searches.values()]
    answers = connect(cluster).call(login.Provide(cluster.workdir, filled))
    return dict(zip(searches, answers, strict=True))


def try_resources(cluster: ClusterSpec, wanted: Sequence[Resources]) -> list[login.Verdict]:
    """Ask Slurm, with `sbatch --test-only`, whether it would accept a job with each of these resources."""
    scripts = [job_script("doctor", resources, "true\n") for resources in wanted]
    return connect(cluster).call(login.TryScripts(scripts, wanted[0].option_names))


def refusal_of_a_job(site: Site) -> str | None:
    """Slurm's words, if it takes no job without GPUs."""
    (verdict,) = try_resources(site.cluster, [prefetch.prefetch_resources(site.cluster)])
    return None if verdict.accepted else f"Slurm refuses a job without GPUs ({verdict.text})"


def _tool_finding(tool: Tool, answer: login.Provided, cluster: ClusterSpec) -> Finding:
    if answer.found:
        return Finding(tool.name, True, answer.found.path, "")
    if cluster.setup:
        return Finding(tool.name, None, answer.problem, f"{answer.fix} The job will look again, after its setup lines.")
    return Finding(tool.name, False, answer.problem, f"{answer.fix} If only the nodes have it, use a `setup` line.")


def _by_needs(pairs: Iterable[tuple[Needs, list[Job]]]) -> list[tuple[Needs, list[Job]]]:
    """Jobs that need the same wait for the same prefetch, so one that fails costs no other job its turn."""
    groups: dict[str, tuple[Needs, list[Job]]] = {}
    for needs, jobs in pairs:
        if needs:
            groups.setdefault(repr(needs), (needs, []))[1].extend(jobs)
    return list(groups.values())


def arrange(jobs: Sequence[Job], site: Site, where: str, taken: Iterable[str] = ()) -> Arrangement:
    """`where` is as the cluster file's `prefetch_on`. It also makes the connection, before anything is written."""
    cluster = site.cluster
    secrets.require_for(jobs, site)
    variables = secrets.variables_for(jobs, site)
    provided = provide_tools(jobs, cluster, install=True)
    foreign = {tool for tool, answer in provided.items() if answer.elsewhere}
    findings = [_tool_finding(tool, answer, cluster) for tool, answer in provided.items() if tool not in foreign]
    if where == "none":
        return Arrangement([], findings)
    wanted = _by_needs(
        (prefetch.needs_of(job, [search for search in prefetch.tools_of(job) if search.tool in foreign]), [job])
        for job in jobs
    )
    if not wanted:
        return Arrangement([], findings)
    asked = login.FindLacks(cluster.workdir, [needs for needs, _ in wanted], variables, bool(cluster.setup))
    lacks = connect(cluster).call(asked)
    findings = list(dict.fromkeys([*findings, *(finding for lack in lacks for finding in lack.findings)]))
    missing = _by_needs((lack.missing, waiting) for lack, (_, waiting) in zip(lacks, wanted, strict=True))
    if not missing or any(finding.ok is False for finding in findings):
        return Arrangement([], findings)
    if where == "job" and not (refusal := refusal_of_a_job(site)):
        names = JobNames([*taken, *(job.name for job in jobs)])
        return Arrangement([prefetch.prefetch_job(names.new("prefetch"), *group) for group in missing], findings)
    if where == "job":
        log.warning("%s, so the login node fetches. %s", refusal, INSTEAD_OF_A_JOB)
    here = login.FetchHere(cluster.workdir, [needs for needs, _ in missing], variables, cluster.is_local)
    log.warning("Fetching what the cache lacks. Weights may take an hour, and go on from where they are stopped.")
    return Arrangement([], findings + connect(cluster).call(here))


def before_the_queue(jobs: Sequence[Job], site: Site, taken: Iterable[str], may_queue: bool) -> list[Job]:
    """The prefetch jobs that these must wait for."""
    local = site.cluster.is_local
    for job in jobs:
        if local and job.nodes > 1 and not site.rehearse:
            raise InputError(
                f"The job {job.name} needs {job.nodes} nodes, and local is one. Choose a cluster, or --rehearse."
            )
    where = site.cluster.prefetch_on
    arranged = arrange(jobs, site, "none" if local or (where == "job" and not may_queue) else where, taken)
    for finding in arranged.findings:
        if finding.ok is False:
            raise ClusterError(f"{finding.detail}\n  {finding.fix}")
        if finding.ok is None:
            log.warning("%s: %s\n  %s", finding.name, finding.detail, finding.fix)
    return arranged.jobs
