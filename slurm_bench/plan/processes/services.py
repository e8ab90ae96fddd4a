"""The processes of a deployment's services."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from slurm_bench.contract.placeholders import OUT, SCRATCH, port
from slurm_bench.contract.processes import Process, Readiness, Tool
from slurm_bench.plan.processes import wrappers
from slurm_bench.plan.processes.template_variables import TemplateVariables, needs_of, ports_of
from slurm_bench.plan.site import Site
from slurm_bench.spec.services import ON_THE_NODE
from slurm_bench.stack.base import Role, render
from slurm_bench.stack.routers.base import Credentials


def service_processes(
    variables: TemplateVariables,
    credentials: Mapping[str, Credentials],
    first: Role,
    workers: Sequence[Process],
    site: Site,
) -> list[Process]:
    """Return the processes of the recipe's services, and of those that the router needs."""
    nodes = sorted({node for worker in workers for node in worker.nodes})
    held = [gpu for worker in workers for gpu in worker.held_gpus]
    processes = []
    for name, service in variables.services.items():
        for node in nodes if service.per_node else [0]:
            gpus = sorted(gpu for holder, gpu in held if holder == node and service.sees_gpus)
            process = _process(name, node, gpus, variables)
            if name in credentials:
                _add_credentials(process, credentials[name], variables.fill("http://{host}:{port}", node, name))
            processes.append(_finished(process, name, variables, first, site))
    return processes


def _process(name: str, node: int, gpus: list[int], variables: TemplateVariables) -> Process:
    service = variables.services[name]

    def url(page: str) -> str:
        return variables.fill(f"http://{{host}}:{{port}}{page}" if page.startswith("/") else page, node, name)

    argv = [variables.fill(word, node, name) for word in service.command]
    process = Process(variables.process_of(name, node), "service", node, gpus, argv, {}, graceful=True)
    process.mounted = [mount.partition(":")[0] for mount in service.mounts]
    process.ports = dict.fromkeys(ports_of(service), 1)
    process.needs = [variables.process_of(other, node) for other in needs_of(name, service)]
    process.routes = {"flush": url(service.flush)} if service.flush else {}
    if service.health or service.ready_line:
        process.ready = Readiness(service.ready_line, http=[url(service.health)] if service.health else [])
    elif "port" in process.ports:
        process.ready = Readiness(tcp=f"{variables.host(node)}:{port(process.name, 'port')}")
    return process


def _add_credentials(process: Process, credentials: Credentials, url: str) -> None:
    process.argv += render(credentials.launch.args)
    process.env, process.files = dict(credentials.launch.env), dict(credentials.launch.files)
    process.ready = replace(process.ready, posts=[replace(post, url=url + post.url) for post in credentials.posts])


def _finished(process: Process, name: str, variables: TemplateVariables, first: Role, site: Site) -> Process:
    service, node = variables.services[name], process.node
    process.image = None if service.image == ON_THE_NODE else site.image(service.image or first.image)
    if not service.setup:  # Which may install it.
        process.tool = site.tool(Tool(service.command[0], service.command[0]), process.image)
    wrappers.add_setup(process, [variables.fill(line, node, name) for line in service.setup])
    env = {variable: value and variables.fill(value, node, name) for variable, value in service.env.items()}
    uses_scratch = SCRATCH in str([process.argv, process.files, env])
    return site.finish(process, env, first.hardware.vendor, [OUT, SCRATCH] if uses_scratch else [OUT], service.mounts)
