"""This module builds the processes of a deployment's services, such as a KV store or etcd."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from slurm_bench.contract.placeholders import OUT, SCRATCH, port
from slurm_bench.contract.processes import Process, Readiness, Tool
from slurm_bench.plan.processes import wrappers
from slurm_bench.plan.processes.template_variables import TemplateVariables, required_services, service_ports
from slurm_bench.plan.site import Site
from slurm_bench.spec.services import NO_CONTAINER
from slurm_bench.stack.base import Role, render
from slurm_bench.stack.routers.base import ServiceSettings


def service_processes(
    variables: TemplateVariables,
    settings: Mapping[str, ServiceSettings],
    first_role: Role,
    workers: Sequence[Process],
    site: Site,
) -> list[Process]:
    """Return the processes of the recipe's services, and of those that the router needs."""
    nodes = sorted({node for worker in workers for node in worker.nodes})
    held = [gpu for worker in workers for gpu in worker.held_gpus]
    processes = []
    for name, service in variables.services.items():
        for node in nodes if service.per_node else [0]:
            gpus = sorted(gpu for gpu_node, gpu in held if gpu_node == node and service.sees_gpus)
            process = _process(name, node, gpus, variables)
            if name in settings:
                _add_settings(process, settings[name], variables.fill("http://{host}:{port}", node, name))
            processes.append(_finalize(process, name, variables, first_role, site))
    return processes


def _process(name: str, node: int, gpus: list[int], variables: TemplateVariables) -> Process:
    service = variables.services[name]

    def url(page: str) -> str:
        return variables.fill(f"http://{{host}}:{{port}}{page}" if page.startswith("/") else page, node, name)

    argv = [variables.fill(word, node, name) for word in service.command]
    process = Process(variables.process_name(name, node), "service", node, gpus, argv, {}, graceful=True)
    process.mounted = [mount.partition(":")[0] for mount in service.mounts]
    process.ports = dict.fromkeys(service_ports(service), 1)
    process.needs = [variables.process_name(other, node) for other in required_services(name, service)]
    process.routes = {"flush": url(service.flush)} if service.flush else {}
    if service.health or service.ready_line:
        process.ready = Readiness(service.ready_line, http=[url(service.health)] if service.health else [])
    elif "port" in process.ports:
        process.ready = Readiness(tcp=f"{variables.host(node)}:{port(process.name, 'port')}")
    return process


def _add_settings(process: Process, settings: ServiceSettings, url: str) -> None:
    process.argv += render(settings.launch.args)
    process.env, process.files = dict(settings.launch.env), dict(settings.launch.files)
    process.ready = replace(process.ready, posts=[replace(post, url=url + post.url) for post in settings.posts])


def _finalize(process: Process, name: str, variables: TemplateVariables, first_role: Role, site: Site) -> Process:
    """Give a service's process its image, setup lines and variables. The image defaults to the first role's."""
    service, node = variables.services[name], process.node
    process.image = None if service.image == NO_CONTAINER else site.image(service.image or first_role.image)
    if not service.setup:  # Setup lines may install the program, so it cannot be looked for earlier.
        process.tool = site.tool(Tool(service.command[0], service.command[0]), process.image)
    wrappers.add_setup(process, [variables.fill(line, node, name) for line in service.setup])
    env = {variable: value and variables.fill(value, node, name) for variable, value in service.env.items()}
    paths = [OUT, SCRATCH] if SCRATCH in str([process.argv, process.files, env]) else [OUT]
    return site.finish(process, env, first_role.hardware.vendor, paths, service.mounts)
