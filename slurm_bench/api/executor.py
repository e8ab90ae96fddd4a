"""Build the submitit executor of `Cluster.executor` from a cluster file."""

import os
import shutil

from submitit import Executor

from slurm_bench import submitit_adapter
from slurm_bench.contract import secret_references
from slurm_bench.errors import ClusterError, InputError
from slurm_bench.plan import sbatch
from slurm_bench.plan.planner import check_cluster
from slurm_bench.plan.resources import Resources, minutes
from slurm_bench.plan.site import Site
from slurm_bench.run.store.folders import workdir_here
from slurm_bench.run.submitting import secrets
from slurm_bench.spec.cluster import ClusterSpec
from slurm_bench.spec.secrets import SecretCollector


def for_cluster(cluster: ClusterSpec, gpus: int) -> Executor:
    """Return an executor whose jobs get one node and `gpus` GPUs. `Cluster.executor` describes the errors."""
    check_cluster(cluster)
    if type(gpus) is not int or gpus < 0:
        raise InputError(f"gpus must be a whole number, 0 or more, not {gpus!r}.")
    if cluster.ssh:
        raise InputError(
            f"{cluster.name} is reached over SSH, and submitit works only where the nodes share your files.\n"
            "  Run this on the login node, with cluster.with_(ssh=None).executor()."
        )
    folder = workdir_here(cluster) / "submitit" / "%j"
    site = secrets.site_without_secrets(Site(cluster, rehearse=False), SecretCollector())
    names = secret_references.names_in(str(site.cluster.to_dict()))
    secrets.require(names, site.secrets)
    # submitit stores its script, and starts each job with this process's environment.
    os.environ.update(secrets.variables(site.cluster, names, site.secrets))
    setup = sbatch.setup_lines(site.cluster)
    if cluster.is_local:
        return submitit_adapter.local_executor(folder, minutes(cluster.time), gpus, setup)
    if not shutil.which("srun"):
        raise ClusterError("srun is not on PATH. Run this on a login node.")
    options = Resources(cluster.model_copy(update={"segment": False}), gpus_per_node=gpus).options
    return submitit_adapter.slurm_executor(folder, options, setup)
