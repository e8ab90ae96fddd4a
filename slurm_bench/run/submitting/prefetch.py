"""Get the images, weights and tools of a submission into the cluster's cache without holding a GPU.

The downloads happen in prefetch jobs or on the login node. What cannot be fetched is refused before any job is queued.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from slurm_bench.cluster.connection import connect
from slurm_bench.contract import login, secret_references
from slurm_bench.contract.prefetch import Needs
from slurm_bench.contract.processes import Tool
from slurm_bench.contract.results import CheckResult
from slurm_bench.errors import ClusterError, InputError
from slurm_bench.plan import prefetch
from slurm_bench.plan.jobs import Job, JobNames
from slurm_bench.plan.resources import Resources
from slurm_bench.plan.sbatch import job_script
from slurm_bench.plan.site import Site
from slurm_bench.run.submitting import secrets
from slurm_bench.spec.cluster import ClusterSpec

log = logging.getLogger("slurm_bench")
NO_PREFETCH_JOB_ADVICE = "Set `prefetch_on: login`, or name a partition that allows one in `prefetch_options`."


class Arrangement(NamedTuple):
    """The outcome of `arrange`."""

    jobs: list[Job]
    """The prefetch jobs, not yet submitted, that will fetch what is missing."""
    findings: list[CheckResult]
    """The outcome for each tool, image and model that needs no prefetch job."""


def provide_tools(jobs: Sequence[Job], cluster: ClusterSpec, install: bool) -> dict[Tool, login.ProvidedTool]:
    """Find the routers and clients that the jobs need on the login node. With `install`, install the missing ones."""
    searches = {search.tool: search for job in jobs for search in prefetch.required_tools(job, install)}
    variables = secrets.variables_for(jobs, jobs[0].site) if jobs else {}
    filled = [
        replace(search, env=secret_references.fill_variables(search.env, variables)) for search in searches.values()
    ]
    responses = connect(cluster).call(login.ProvideTools(cluster.workdir, filled))
    return dict(zip(searches, responses, strict=True))


def try_resources(cluster: ClusterSpec, wanted: Sequence[Resources]) -> list[login.ScriptCheck]:
    """Ask Slurm, with `sbatch --test-only`, whether it would accept a job with each of these resources."""
    scripts = [job_script("doctor", resources, "true\n") for resources in wanted]
    return connect(cluster).call(login.TryScripts(scripts, wanted[0].option_names))


def prefetch_job_refusal(site: Site) -> str | None:
    """Return a message with Slurm's reason if it refuses a job without GPUs, or None if it accepts one."""
    (verdict,) = try_resources(site.cluster, [prefetch.prefetch_resources(site.cluster)])
    return None if verdict.accepted else f"Slurm refuses a job without GPUs ({verdict.text})"


def _tool_finding(tool: Tool, provided: login.ProvidedTool, cluster: ClusterSpec) -> CheckResult:
    if provided.found:
        return CheckResult(tool.name, True, provided.found.path, "")
    if cluster.setup:
        fix = f"{provided.fix} The job will look again, after its setup lines."
        return CheckResult(tool.name, None, provided.problem, fix)
    return CheckResult(
        tool.name, False, provided.problem, f"{provided.fix} If only the nodes have it, use a `setup` line."
    )


def _group_by_needs(pairs: Iterable[tuple[Needs, list[Job]]]) -> list[tuple[Needs, list[Job]]]:
    """Group the jobs that need the same downloads. Each group gets a prefetch job, so one failure affects no other."""
    groups: dict[str, tuple[Needs, list[Job]]] = {}
    for needs, jobs in pairs:
        if needs:
            groups.setdefault(repr(needs), (needs, []))[1].extend(jobs)
    return list(groups.values())


def arrange(jobs: Sequence[Job], site: Site, where: str, taken_names: Iterable[str] = ()) -> Arrangement:
    """Find what the cache lacks for these jobs, and fetch it on the login node or plan prefetch jobs for it.

    `where` is `job`, `login` or `none`, like the cluster file's `prefetch_on`. `taken_names` holds the job names that
    are in use. Even with `none` this connects to the cluster, so a connection fails before anything is written.
    """
    cluster = site.cluster
    secrets.require_for(jobs, site)
    variables = secrets.variables_for(jobs, site)
    provided = provide_tools(jobs, cluster, install=True)
    node_only = {tool for tool, status in provided.items() if status.elsewhere}
    findings = [_tool_finding(tool, status, cluster) for tool, status in provided.items() if tool not in node_only]
    if where == "none":
        return Arrangement([], findings)
    wanted = _group_by_needs(
        (
            prefetch.list_needs(job, [search for search in prefetch.required_tools(job) if search.tool in node_only]),
            [job],
        )
        for job in jobs
    )
    if not wanted:
        return Arrangement([], findings)
    request = login.FindMissingNeeds(cluster.workdir, [needs for needs, _ in wanted], variables, bool(cluster.setup))
    lacks = connect(cluster).call(request)
    findings = list(dict.fromkeys([*findings, *(finding for lack in lacks for finding in lack.findings)]))
    missing = _group_by_needs((lack.missing, waiting) for lack, (_, waiting) in zip(lacks, wanted, strict=True))
    if not missing or any(finding.ok is False for finding in findings):
        return Arrangement([], findings)
    if where == "job" and not (refusal := prefetch_job_refusal(site)):
        names = JobNames([*taken_names, *(job.name for job in jobs)])
        return Arrangement([prefetch.prefetch_job(names.new("prefetch"), *group) for group in missing], findings)
    if where == "job":
        log.warning("%s, so the login node fetches. %s", refusal, NO_PREFETCH_JOB_ADVICE)
    fetch = login.FetchHere(cluster.workdir, [needs for needs, _ in missing], variables, cluster.is_local)
    log.warning("Fetching what the cache lacks. Weights may take an hour, and go on from where they are stopped.")
    return Arrangement([], findings + connect(cluster).call(fetch))


def prepare_submission(jobs: Sequence[Job], site: Site, taken_names: Iterable[str], may_queue: bool) -> list[Job]:
    """Check that the jobs can run and get their downloads, and return the prefetch jobs that they must wait for.

    Without `may_queue`, as under `--here`, no prefetch job is made. Raises `ClusterError` if something cannot be
    fetched.
    """
    is_local, where = site.cluster.is_local, site.cluster.prefetch_on
    if is_local and not site.rehearse and (job := next((job for job in jobs if job.nodes > 1), None)):
        raise InputError(
            f"The job {job.name} needs {job.nodes} nodes, and local is one. Choose a cluster, or --rehearse."
        )
    jobs_fetch_for_themselves = is_local or (where == "job" and not may_queue)
    arranged = arrange(jobs, site, "none" if jobs_fetch_for_themselves else where, taken_names)
    for finding in arranged.findings:
        if finding.ok is False:
            raise ClusterError(f"{finding.detail}\n  {finding.fix}")
        if finding.ok is None:
            log.warning("%s: %s\n  %s", finding.name, finding.detail, finding.fix)
    return arranged.jobs
