"""What a job would download, and the job without GPUs that does so in its place."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from slurm_bench.contract import placeholders
from slurm_bench.contract.prefetch import Needs, Weights
from slurm_bench.contract.processes import Process, ToolSearch
from slurm_bench.plan.jobs import Job
from slurm_bench.plan.processes.wrappers import WITH_PACKAGE
from slurm_bench.plan.sbatch import job_script, without_gpus
from slurm_bench.plan.sessions import Stage
from slurm_bench.plan.site import Site
from slurm_bench.plan.weights import to_fetch
from slurm_bench.stack.hardware import find_hardware, machine_of

_OF_A_STAGE = re.compile(r"<<(host|port):[^<>]*>>")
_TRIAL = ["touch", f"{placeholders.CONTAINER_HOME}/.trial"]


def nodes_machine(job: Job) -> str | None:
    """A rehearsal runs on the cluster's nodes, whatever its recipe is for."""
    cluster = job.site.cluster
    name = cluster.hardware if job.site.rehearse else job.stages[0].target.deployment.hardware
    return machine_of(find_hardware(name, cluster)) if name and cluster.scheduler == "slurm" else None


def tools_of(job: Job, install: bool = True) -> list[ToolSearch]:
    wanted, rehearse, machine = {}, job.site.rehearse, nodes_machine(job)
    for process in job.every_process:
        if not process.tool or process.tool in wanted:
            continue
        # A rehearsal does without a client that would have to be installed.
        if rehearse and process.role == "client" and process.tool.version:
            continue
        env = {name: value for name, value in process.env.items() if not placeholders.needs_the_node(value)}
        wanted[process.tool] = ToolSearch(process.tool, process.program, env, install, rehearse, machine)
    return list(wanted.values())


def _weights(stage: Stage, site: Site) -> Iterator[Weights]:
    for role in stage.roles:
        worker = next(process for process in stage.servers if process.role == role.name)
        yield from to_fetch(role, worker, site)


def _trial(job: Job) -> Process | None:
    cluster = job.site.cluster
    image = next((process.image for process in job.every_process if process.is_worker and process.image), None)
    if not image or not (cluster.sudo or cluster.container_root):
        return None
    return job.site.finish(Process("trial", "worker", 0, [], list(_TRIAL), {}, image=image), {})


def _installs(job: Job) -> list[Process]:
    """A router that runs in the engine's Python has no GPUs, so it can lay the package there for all."""
    installs = {}
    for router in job.every_process:
        if router.role == "router" and WITH_PACKAGE in router.launcher:
            env = {name: value for name, value in router.env.items() if not _OF_A_STAGE.search(value)}
            files = {name: _OF_A_STAGE.sub("0", text) for name, text in router.files.items()}
            installs[repr(router.launcher)] = replace(router, argv=["true"], env=env, files=files, needs=[], ports={})
    return list(installs.values())


def needs_of(job: Job, tools: list[ToolSearch]) -> Needs:
    """`tools` are those of its own that the login node could not provide."""
    loads_weights = not job.site.rehearse and job.mode != "preflight"
    weights = [found for stage in job.stages if loads_weights for found in _weights(stage, job.site)]
    return Needs(
        images=[replace(image, nodes=[0]) for image in job.images],
        weights=list({repr(found): found for found in weights}.values()),
        tools=tools,
        trial=_trial(job),
        machine=nodes_machine(job),
        installs=_installs(job),
    )


def script_for(name: str, site: Site, body: str) -> str:
    cluster = without_gpus(site.cluster)
    cluster = cluster.model_copy(update={"options": {**cluster.options, **cluster.prefetch_options}})
    return job_script(name, 1, 0, None, replace(site, cluster=cluster), body)


def job_for(name: str, needs: Needs, waiting: Sequence[Job], body: str) -> Job:
    site = waiting[0].site
    if not site.cluster.prefetch_options:  # Then it runs on a node like theirs.
        needs = replace(needs, machine=None)
    # The stage is never started. It names the images that are run.
    stage = replace(waiting[0].stages[0], servers=needs.processes, points=[], accuracy=None)
    script = script_for(f"slurm-bench.{name}", site, body)
    prepares = tuple(job.name for job in waiting)
    return Job(name, 1, 0, script, [stage], None, site, "prefetch", needs=needs, prepares=prepares)
