"""This module plans the short job of `doctor --deep`, in which each engine only builds its configuration."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from slurm_bench.contract.placeholders import port_name
from slurm_bench.contract.plan import PARSED, REFUSED, PreflightPlan
from slurm_bench.contract.processes import Process
from slurm_bench.plan.jobs import Job, Task
from slurm_bench.plan.resources import Resources
from slurm_bench.plan.sessions import ServerSession
from slurm_bench.plan.site import Site
from slurm_bench.stack import steps
from slurm_bench.stack.base import AnyDeployment
from slurm_bench.stack.engines import all_diagnostics
from slurm_bench.stack.engines.base import EngineStack
from slurm_bench.stack.routers import engine_stack

_RUN_CHECK = f"""
import os, sys
parsed = parse(sys.argv[1:])
print({PARSED!r}, flush=True)
try:
    configure(parsed)
except (ValueError, AssertionError, TypeError, NotImplementedError) as error:
    import traceback
    traceback.print_exc()
    if not isinstance(error, OSError):
        print({REFUSED!r} + " ".join((str(error) or repr(error)).split()), flush=True)
    os._exit(1)
os._exit(0)
"""


def settings_check(engine: EngineStack) -> list[str]:
    """Return the command that tries the flags that follow it. `node/supervisor/preflight.py` reads its output."""
    return ["python3", "-c", f"{engine.settings_check}{_RUN_CHECK}"]


def _in_place_of(worker: Process, name: str, argv: list[str]) -> Process:
    """Return a process that runs `argv` on one node, in the worker's container and after its setup lines."""
    wrappers = [wrapper for wrapper in worker.wrappers if wrapper.kind != "profiler"]
    wrappers = [steps.srun(worker.name) if wrapper.kind == "step" else wrapper for wrapper in wrappers]
    return replace(worker, name=name, node=0, spans=[], argv=argv, wrappers=wrappers, capture=None)


def _distinct(processes: Iterable[Process]) -> list[Process]:
    by_content = {repr([process.argv, process.image, process.files, process.mounted]): process for process in processes}
    return list(by_content.values())


def _settings_checks(jobs: Sequence[Job]) -> list[Process]:
    """Return a process for each distinct worker, which tries the worker's flags without starting a server."""
    parsers = []
    for job in jobs:
        for session in job.sessions:
            engine = engine_stack(session.deployment)
            if not engine.settings_check:
                continue
            for role, process in session.workers():
                argv = [*settings_check(engine), *process.argv[engine.parser_skips :]]
                parsers.append(_in_place_of(process, f"{job.name}-{role.name}", argv))
    return _distinct(parsers)


def _profiler_checks(jobs: Sequence[Job]) -> list[Process]:
    """Return a process for each distinct profiled worker, which prints the profiler's version."""
    return _distinct(
        _in_place_of(process, f"{program}-in-{job.name}-{process.role}", [program, "--version"])
        for job in jobs
        for process in job.task.processes
        if process.url and process.capture and (program := process.capture.program)
    )


@dataclass(frozen=True)
class PreflightTask(Task):
    checks: PreflightPlan
    checked: Sequence[ServerSession]
    """The sessions whose settings are checked. None of them is started."""

    @property
    def processes(self) -> list[Process]:
        return [*self.checks.parsers, *self.checks.profilers]

    @property
    def deployments(self) -> Sequence[AnyDeployment]:
        return [session.deployment for session in self.checked]

    def for_node(self, attempts: Mapping[str, int]) -> PreflightPlan:
        return self.checks


def preflight_job(jobs: Sequence[Job], site: Site) -> Job:
    """Build the job that checks the cluster and these planned jobs. One node is enough for every check."""
    sessions = [session for job in jobs for session in job.sessions]
    if sessions:
        resources = max(sessions, key=lambda session: session.gpus_per_node).resources
    else:
        resources = Resources(site.cluster, site.cluster.hardware or "cpu")
        if resources.hardware and resources.hardware.gpus_per_node:
            resources = replace(resources, gpus_per_node=1)
    servers = [process for session in sessions for process in session.servers]
    checks = PreflightPlan(
        gpus=resources.gpus_per_node,
        nodes=max((session.nodes for session in sessions), default=1),
        needs_fabric=any(session.needs_fabric for session in sessions),
        ports=sorted({port_name(process.name, purpose) for process in servers for purpose in process.ports}),
        parsers=_settings_checks(jobs),
        diagnostics=all_diagnostics(),
        profilers=_profiler_checks(jobs),
    )
    return Job("doctor", "doctor", replace(resources, nodes=1, time_s=1800), PreflightTask(checks, sessions), site)
