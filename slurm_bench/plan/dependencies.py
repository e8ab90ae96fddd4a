"""This module lists what a session's servers load from the cluster's disks, so that a result can identify each part."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from slurm_bench.contract import placeholders
from slurm_bench.contract.identity import LOOKUP_VARIABLES, Dependencies, FingerprintedPath, HostProgram
from slurm_bench.contract.processes import RECIPE_FILES, ROUTER, SETUP_SCRIPT, Process, ToolSearch
from slurm_bench.plan import weights
from slurm_bench.plan.site import Site, expand_home
from slurm_bench.stack.base import Role
from slurm_bench.stack.routers import engine_stack

_PATH = re.compile(r"(> *)?(?<![\w/.:}>~-])((?:~|\$HOME|\$\{HOME\}|<<path:home>>)?/[^\s\"',:;&|()<>]+)")
"""An absolute path in a command line. The first group marks one that output is redirected to."""
_HOME = re.compile(r"^(\$HOME|\$\{HOME\})")


def _paths_in(texts: Iterable[str]) -> list[str]:
    """Return the absolute paths that these command lines mention, except those that output is redirected to."""
    paths = (path for text in texts for is_written, path in _PATH.findall(text) if not is_written)
    return list(dict.fromkeys(expand_home(_HOME.sub("~", path)) for path in paths))


def _is_known_before_the_job(text: str) -> bool:
    """Return whether a text has no placeholders other than the home and cache folders."""
    return not placeholders.PATTERN.search(text.replace(placeholders.HOME, "").replace(placeholders.CACHE, ""))


def _program(
    name: str, process: Process, wrapper: Sequence[str] = (), packages: Sequence[str] = ()
) -> HostProgram | None:
    """Describe the program of a server that runs outside a container.

    Return None if it has an image or is simulated.
    """
    if process.image or process.wrapper("simulator"):
        return None
    tool = None
    if process.tool:
        env = {variable: value for variable, value in process.env.items() if not placeholders.PATTERN.search(value)}
        tool = ToolSearch(process.tool, process.program, env, install=False)
    words = [*wrapper, *process.argv]
    command = list(filter(_is_known_before_the_job, words))
    # A script among the recipe's own files is in the point's id, but the programs that it starts are not.
    scripts = [text for file, text in process.files.items() if file.startswith(RECIPE_FILES) and file in str(words)]
    command += [text for text in scripts if text.startswith("#!") or command[:1] in (["sh"], ["bash"])]
    if not _is_known_before_the_job(words[0]):
        command.insert(0, "sh")
    return HostProgram(name, command, list(packages), tool, has_setup=SETUP_SCRIPT in process.files)


def _process_dependencies(
    processes: Sequence[Process],
    program: HostProgram | None,
    mounts: Sequence[str],
    preamble: Sequence[str],
    site: Site,
) -> Dependencies:
    """Return what a group of like processes loads.

    `mounts` are the recipe's mounts, and `preamble` has the setup lines and the wrapper that precede the command.
    """
    first, cluster = processes[0], site.cluster
    locations = [FingerprintedPath(f"mounts.{path}", path) for path in first.mounted]
    if first.image:
        shared = (mount.partition(":")[0] for mount in cluster.mounts)
        locations += [FingerprintedPath(f"mounts.{path}", path, only_if_code=True) for path in shared]
    # A program's own scripts are part of its identity already.
    words = [word for word in first.argv[1:] if not word.endswith((".py", ".sh"))] if program else first.argv
    seen_by_process = _paths_in([*preamble, *words, first.env.get("LD_PRELOAD", "")])
    every_mount = [*cluster.mounts, *mounts]
    named_paths = [path for path in (weights.host_path(path, first, every_mount) for path in seen_by_process) if path]
    for entry in first.env.get("PYTHONPATH", "").split(":"):
        if first.image and (path := weights.host_path(entry, first, list(cluster.mounts))):
            locations.append(FingerprintedPath(f"files.{path}", path, required=False))
    env = {name: value for name, value in first.env.items() if name in LOOKUP_VARIABLES}
    for name in ("PATH", "PYTHONPATH"):  # An entry in the job's own folder holds the recipe's files.
        if name in env:
            env[name] = ":".join(filter(_is_known_before_the_job, env[name].split(":")))
    return Dependencies(
        process=first.name,
        nodes=sorted({node for process in processes for node in process.nodes}),
        env=env,
        locations=locations,
        named_paths=[*named_paths, *_paths_in(cluster.setup)],
        program=program,
    )


def _role_dependencies(role: Role, servers: Sequence[Process], site: Site) -> Dependencies:
    workers = [process for process in servers if process.role == role.name]
    first = workers[0]
    program = _program("engine", first, role.wrapper, engine_stack(role.deployment).packages)
    dependencies = _process_dependencies(workers, program, role.mounts, [*role.setup, *role.wrapper], site)
    folders = list(weights.folders(role, first, site))
    counted = {expand_home(folder.path) for folder in folders}
    return replace(
        dependencies,
        locations=[*folders, *dependencies.locations],
        named_paths=[path for path in dependencies.named_paths if expand_home(path) not in counted],
        models=list(weights.hub_models(role, first, site)),
    )


def list_dependencies(roles: Sequence[Role], servers: Sequence[Process], site: Site) -> list[Dependencies]:
    """Return one entry for each role, for each service and for the router."""
    dependencies = [_role_dependencies(role, servers, site) for role in roles]
    services: dict[str, list[Process]] = {}
    for process in servers:
        if process.name == ROUTER:  # Any other front ends run the same program on the same node.
            dependencies.append(_process_dependencies([process], _program("router", process), (), (), site))
        elif process.role == "service":
            services.setdefault(process.name.rpartition("-")[0], []).append(process)
    for name, processes in services.items():
        service = roles[0].deployment.services.get(name)
        mounts, setup = (service.mounts, service.setup) if service else ((), ())
        program = _program(f"services.{name}", processes[0])
        dependencies.append(_process_dependencies(processes, program, mounts, setup, site))
    return dependencies
