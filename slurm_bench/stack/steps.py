"""A process as a Slurm step of its own: of one task, or of one PMIx task for each GPU of several nodes."""

from __future__ import annotations

from collections.abc import Sequence

from slurm_bench.contract.placeholders import JOB_ID, NODE_NAME, node_name
from slurm_bench.contract.processes import Ending

TASKS_VARIABLE = "SLURM_BENCH_TASKS"
"""Tells the scripts before an engine that other tasks of the step run them too."""
OF_ONE_TASK = ("SLURM_CPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SRUN_CPUS_PER_TASK")
"""The job has one task a node. With these, each of a step's tasks would ask for all of the node's CPUs."""
_STEPS = """steps=$(squeue --noheader --steps --jobs="$1" --format="%i %j") || [ $? = 127 ] || steps="unknown $2"
echo "$steps" | awk -v name="$2" '$2 == name {print $1}'"""
"""The job's steps of one name. A step outlives an srun that is killed."""


def _name(process: str) -> str:
    return f"slurm-bench-{process}"


def srun(process: str, nodes: Sequence[int] = (), tasks_per_node: int = 1) -> list[str]:
    """Without `nodes`, one task on the process's own node."""
    if nodes:
        shape = [f"--nodes={len(nodes)}", f"--ntasks={len(nodes) * tasks_per_node}"]
        shape += [f"--ntasks-per-node={tasks_per_node}", "--distribution=block", "--kill-on-bad-exit=1"]
        shape += [f"--nodelist={','.join(map(node_name, nodes))}", "--cpu-bind=none", "--mpi=pmix"]
    else:
        shape = ["--nodes=1", "--ntasks=1", f"--nodelist={NODE_NAME}", "--cpu-bind=none", "--mpi=none"]
    return ["srun", f"--job-name={_name(process)}", "--overlap", *shape, "--export=ALL"]


def ending(process: str) -> Ending:
    cleanup = ["sh", "-c", f"{_STEPS} | xargs -r scancel --quiet --signal=KILL", "sh", JOB_ID, _name(process)]
    return Ending(cleanup, ["sh", "-c", _STEPS, "sh", JOB_ID, _name(process)], [])
