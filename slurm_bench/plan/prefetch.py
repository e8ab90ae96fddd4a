"""This module lists what a job would download, and plans the job without GPUs that downloads it beforehand."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from slurm_bench.contract import placeholders
from slurm_bench.contract.plan import PrefetchPlan
from slurm_bench.contract.prefetch import TRIAL_FILE, Needs
from slurm_bench.contract.processes import ROUTER, Process, ToolSearch
from slurm_bench.plan.jobs import Job, Task
from slurm_bench.plan.resources import Resources
from slurm_bench.plan.weights import to_fetch
from slurm_bench.spec.cluster import ClusterSpec
from slurm_bench.stack.base import AnyDeployment
from slurm_bench.stack.hardware import cpu_architecture, find_hardware

_ADDRESS = re.compile(r"<<(host|port):[^<>]*>>")
_TRIAL_SCRIPT = f'touch "$0/{TRIAL_FILE}" || exit; touch "$1/{TRIAL_FILE}" || true'
_WITHOUT_GPUS = {"NVIDIA_VISIBLE_DEVICES": "void"}
"""CUDA images ask for all GPUs, and NVIDIA's container hook then fails on a node without the driver."""


@dataclass(frozen=True)
class PrefetchTask(Task):
    """Fill the cluster's cache with what other jobs need, before those jobs hold a GPU."""

    needs: Needs
    waiting: Sequence[Job]

    @property
    def processes(self) -> list[Process]:
        return self.needs.processes

    @property
    def deployments(self) -> Sequence[AnyDeployment]:
        return [deployment for job in self.waiting for deployment in job.task.deployments]

    def for_node(self, attempts: Mapping[str, int]) -> PrefetchPlan:
        return PrefetchPlan(self.needs)


def prefetch_resources(cluster: ClusterSpec, hardware_name: str | None = None) -> Resources:
    """Return what a prefetch job asks for: a part of one node, without a GPU."""
    resources = Resources(cluster, hardware_name).without_gpus()
    options = {**resources.cluster.options, **cluster.prefetch_options}
    return replace(resources, cluster=resources.cluster.model_copy(update={"options": options}))


def prefetch_job(name: str, needs: Needs, waiting: Sequence[Job]) -> Job:
    """Build the job that fetches `needs` for the `waiting` jobs."""
    site = waiting[0].site
    if not site.cluster.prefetch_options:  # The job then runs on the same kind of node as the waiting jobs.
        needs = replace(needs, machine=None)
    resources = prefetch_resources(site.cluster, waiting[0].resources.hardware_name)
    return Job(name, "slurm-bench", resources, PrefetchTask(needs, waiting), site)


def nodes_machine(job: Job) -> str | None:
    """Return the CPU architecture of the job's nodes. A rehearsal runs on the cluster's, whatever its recipe is for."""
    cluster = job.site.cluster
    name = cluster.hardware if job.site.rehearse else job.resources.hardware_name
    return cpu_architecture(find_hardware(name, cluster)) if name and not cluster.is_local else None


def required_tools(job: Job, install: bool = True) -> list[ToolSearch]:
    """Return the programs that the job runs outside a container, each with how to look for it."""
    searches, machine = {}, nodes_machine(job)
    for process in job.task.processes:
        if not process.tool or process.tool in searches:
            continue
        if process.tool.optional and process.tool.version:
            continue
        env = {name: value for name, value in process.env.items() if not placeholders.needs_the_node(value)}
        searches[process.tool] = ToolSearch(process.tool, process.program, env, install, machine)
    return list(searches.values())


def _container_check(job: Job) -> Process | None:
    """Return a container that tests what root may do at the site, if root starts the containers or runs in them."""
    cluster = job.site.cluster
    image = next((process.image for process in job.task.processes if process.is_worker and process.image), None)
    if not image or not (job.site.runtime_stack.has_daemon or cluster.sudo or cluster.container_root):
        return None
    argv = ["sh", "-c", _TRIAL_SCRIPT, placeholders.CONTAINER_HOME, placeholders.SCRATCH]
    return job.site.finish(Process("trial", "worker", 0, [], argv, {}, image=image), _WITHOUT_GPUS)


def _package_installers(job: Job) -> list[Process]:
    """Return the processes that install a router's package into the cache, and then exit.

    Each is a copy of a router that runs in the engine's Python. It needs no GPU, and the workers use what it installs.
    """
    installs = {}
    for router in job.task.processes:
        if router.name == ROUTER and router.wrapper("package"):
            env = {name: value for name, value in router.env.items() if not _ADDRESS.search(value)} | _WITHOUT_GPUS
            files = {name: _ADDRESS.sub("0", text) for name, text in router.files.items()}
            installs[repr(router.launcher)] = replace(router, argv=["true"], env=env, files=files, needs=[], ports={})
    return list(installs.values())


def list_needs(job: Job, tools: list[ToolSearch]) -> Needs:
    """Return what must be in the cache before the job starts.

    `tools` are those that the login node could not provide.
    """
    workers = [pair for session in job.sessions for pair in session.workers()]
    weights = {repr(model): model for role, worker in workers for model in to_fetch(role, worker, job.site)}
    return Needs(
        images=[replace(image, nodes=[0]) for image in job.images],
        weights=list(weights.values()),
        tools=tools,
        container_check=_container_check(job),
        machine=nodes_machine(job),
        installs=_package_installers(job),
    )
