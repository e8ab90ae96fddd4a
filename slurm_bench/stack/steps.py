"""This module runs a process as a Slurm step: either one task, or one PMIx task per GPU across several nodes."""

from collections.abc import Sequence

from slurm_bench.contract.placeholders import NODE_NAME, node_name
from slurm_bench.contract.processes import Wrapper

TASKS_VARIABLE = "SLURM_BENCH_TASKS"
"""The variable that tells the scripts that run before an engine that the step's other tasks run them too."""
PER_TASK_VARIABLES = ("SLURM_CPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SRUN_CPUS_PER_TASK")
"""The variables to unset for a step with several tasks per node.

The job has one task per node, so with these each of the step's tasks would ask for all of the node's CPUs.
"""


def srun(process: str, nodes: Sequence[int] = (), tasks_per_node: int = 1) -> Wrapper:
    """Return the wrapper that starts the named process as a step. Without `nodes`, it is one task on its own node."""
    if nodes:
        flags = [f"--nodes={len(nodes)}", f"--ntasks={len(nodes) * tasks_per_node}"]
        flags += [f"--ntasks-per-node={tasks_per_node}", "--distribution=block", "--kill-on-bad-exit=1"]
        flags += [f"--nodelist={','.join(map(node_name, nodes))}", "--cpu-bind=none", "--mpi=pmix"]
    else:
        flags = ["--nodes=1", "--ntasks=1", f"--nodelist={NODE_NAME}", "--cpu-bind=none", "--mpi=none"]
    name = f"slurm-bench-{process}"
    return Wrapper("step", ["srun", f"--job-name={name}", "--overlap", *flags, "--export=ALL"], name)
