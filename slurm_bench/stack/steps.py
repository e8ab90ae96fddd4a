"""A process as a Slurm step of its own: of one task, or of one PMIx task for each GPU of several nodes."""

from __future__ import annotations

from collections.abc import Sequence

from slurm_bench.contract.placeholders import NODE_NAME, node_name
from slurm_bench.contract.processes import Wrapper

TASKS_VARIABLE = "SLURM_BENCH_TASKS"
"""Tells the scripts before an engine that other tasks of the step run them too."""
OF_ONE_TASK = ("SLURM_CPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SRUN_CPUS_PER_TASK")
"""The job has one task a node. With these, each of a step's tasks would ask for all of the node's CPUs."""


def srun(process: str, nodes: Sequence[int] = (), tasks_per_node: int = 1) -> Wrapper:
    """Without `nodes`, one task on the process's own node."""
    if nodes:
        shape = [f"--nodes={len(nodes)}", f"--ntasks={len(nodes) * tasks_per_node}"]
        shape += [f"--ntasks-per-node={tasks_per_node}", "--distribution=block", "--kill-on-bad-exit=1"]
        shape += [f"--nodelist={','.join(map(node_name, nodes))}", "--cpu-bind=none", "--mpi=pmix"]
    else:
        shape = ["--nodes=1", "--ntasks=1", f"--nodelist={NODE_NAME}", "--cpu-bind=none", "--mpi=none"]
    name = f"slurm-bench-{process}"
    return Wrapper("step", ["srun", f"--job-name={name}", "--overlap", *shape, "--export=ALL"], name)
