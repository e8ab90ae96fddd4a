"""The short job of `doctor --deep`: each engine reads its flags and builds its configuration, and stops there."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from slurm_bench.contract.placeholders import port_name
from slurm_bench.contract.plan import PARSED, REFUSED, PreflightPlan
from slurm_bench.contract.processes import Process
from slurm_bench.plan.jobs import Job, build_job
from slurm_bench.plan.planner import Plan
from slurm_bench.plan.processes import wrappers
from slurm_bench.spec.benchmark import Benchmark, Timeouts
from slurm_bench.spec.cluster import ClusterSpec
from slurm_bench.stack import steps
from slurm_bench.stack.engines import every_sign
from slurm_bench.stack.engines.base import EngineStack
from slurm_bench.stack.routers import engine_of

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
    """The command that stands before the engine's flags. `node/supervisor/preflight.py` reads what it prints."""
    return ["python3", "-c", f"{engine.settings_check}{_RUN_CHECK}"]


def smallest(cluster: ClusterSpec) -> Benchmark:
    """What to size the job for when there is no recipe."""
    engine = {"kind": "custom", "command": "none {port}", "image": "none"}
    deployment = {"model": "none", "hardware": cluster.hardware or "cpu", "engine": engine}
    return Benchmark.parse({"name": "doctor", "deployment": deployment, "load": {"isl": 1, "osl": 1}})


def _in_place_of(worker: Process, name: str, argv: list[str]) -> Process:
    """In its container, after its setup lines."""
    launcher = wrappers.without_profiler(worker)
    if worker.spans:
        launcher = [*steps.srun(worker.name), *launcher[len(steps.srun(worker.name, worker.nodes)) :]]
    return replace(worker, name=name, node=0, spans=[], argv=argv, launcher=launcher, capture=None)


def _distinct(processes: Iterable[Process]) -> list[Process]:
    return list({repr([one.argv, one.image, one.files, one.mounted]): one for one in processes}.values())


def _parsers(plan: Plan) -> list[Process]:
    parsers = []
    for job in plan.jobs:
        for stage in job.stages:
            engine = engine_of(stage.target.deployment)
            for role in stage.roles if engine.settings_check else ():
                process = next(process for process in stage.servers if process.role == role.name)
                argv = [*settings_check(engine), *process.argv[engine.parser_skips :]]
                parsers.append(_in_place_of(process, f"{job.name}-{role.name}", argv))
    return _distinct(parsers)


def _profilers(plan: Plan) -> list[Process]:
    return _distinct(
        _in_place_of(process, f"{program}-in-{job.name}-{process.role}", [program, "--version"])
        for job in plan.jobs
        for process in job.every_process
        if process.url and process.capture and (program := process.capture.program)
    )


def job_for(plan: Plan, body: str) -> Job:
    """One node is enough for every check."""
    stages = [stage for job in plan.jobs for stage in job.stages]
    servers = [process for stage in stages for process in stage.servers]
    widest = max(stages, key=lambda stage: stage.gpus_per_node)
    wanted = PreflightPlan(
        gpus=widest.gpus_per_node,
        nodes=max(stage.nodes for stage in stages),
        needs_fabric=any(stage.needs_fabric for stage in stages),
        ports=sorted({port_name(process.name, purpose) for process in servers for purpose in process.ports}),
        parsers=_parsers(plan),
        signs=every_sign(),
        profilers=_profilers(plan),
    )
    # The stage is never started. It sizes the job, and names the images to fetch.
    holder = replace(widest.servers[0], node=0, spans=[], gpus=list(range(widest.gpus_per_node)), image=None)
    sizing = [holder, *(replace(parser, gpus=[]) for parser in (*wanted.parsers, *wanted.profilers))]
    stage = replace(widest, servers=sizing, points=[], accuracy=None, timeouts=Timeouts(job=1800))
    return replace(build_job("doctor", "doctor", [stage], plan.site, body), mode="preflight", preflight=wanted)
