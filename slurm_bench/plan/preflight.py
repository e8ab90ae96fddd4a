"""The short job of `doctor --deep`: each engine reads its flags and builds its configuration, and stops there."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from slurm_bench.plan.jobs import Job, build_job
from slurm_bench.plan.planner import Plan
from slurm_bench.spec.benchmark import Benchmark, Timeouts
from slurm_bench.spec.cluster import ClusterSpec
from slurm_bench.stack.engines import ENGINES
from slurm_bench.stack.engines.base import EngineStack

_RUN_CHECK = """
import os, sys
parsed = parse(sys.argv[1:])
print("slurm-bench: parsed", flush=True)
try:
    configure(parsed)
except (ValueError, AssertionError, TypeError, NotImplementedError) as error:
    import traceback
    traceback.print_exc()
    if not isinstance(error, OSError):
        print("slurm-bench: refused: " + " ".join((str(error) or repr(error)).split()), flush=True)
    os._exit(1)
os._exit(0)
"""


def settings_check(engine: EngineStack) -> list[str]:
    """The command that stands before the engine's flags. `node/preflight.py` reads what it prints."""
    return ["python3", "-c", f"{engine.settings_check}{_RUN_CHECK}"]


def smallest(cluster: ClusterSpec) -> Benchmark:
    """What to size the job for when there is no recipe."""
    engine = {"kind": "custom", "command": "none {port}", "image": "none"}
    deployment = {"model": "none", "hardware": cluster.hardware or "cpu", "engine": engine}
    return Benchmark.parse({"name": "doctor", "deployment": deployment, "load": {"isl": 1, "osl": 1}})


def job_for(plan: Plan, body: str) -> tuple[Job, dict[str, Any]]:
    """One node is enough for every check. Returns the job, and what its supervisor needs beside the usual plan."""
    stages = [stage for job in plan.jobs for stage in job.stages]
    parsers, ports = {}, set()
    for job, stage in [(each, stage) for each in plan.jobs for stage in each.stages]:
        engine = ENGINES[stage.target.deployment.engine.kind]
        ports |= {f"{process.name}.{purpose}" for process in stage.servers for purpose in process.ports}
        for role in stage.roles if engine.settings_check else ():
            process = next(process for process in stage.servers if process.role == role.name)
            argv = [*settings_check(engine), *process.argv[engine.parser_skips :]]
            parsers[str(argv), process.image] = replace(process, name=f"{job.name}-{role.name}", node=0, argv=argv)
    widest = max(stages, key=lambda stage: stage.gpus_per_node)
    holder = replace(widest.servers[0], node=0, gpus=list(range(widest.gpus_per_node)), image=None)
    stage = replace(
        widest,
        servers=[holder, *(replace(p, gpus=[]) for p in parsers.values())],
        points=[],
        accuracy=None,
        timeouts=Timeouts(job=1800),
    )
    needs_fabric = any(stage.to_dict()["needs_fabric"] for stage in stages)
    wanted = {
        "gpus": widest.gpus_per_node,
        "needs_fabric": needs_fabric,
        "ports": sorted(ports),
        "nodes": max(s.nodes for s in stages),
        "parsers": [process.to_dict() for process in parsers.values()],
    }
    return build_job("doctor", "doctor", [stage], plan.site, body), {"preflight": wanted}
