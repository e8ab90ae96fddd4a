"""Hold the options that say how a submission's jobs are run, and check the jobs before they are queued."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from slurm_bench import markup
from slurm_bench.cluster.connection import connect
from slurm_bench.contract import login
from slurm_bench.errors import ClusterError, FieldError, InputError
from slurm_bench.plan.jobs import Job
from slurm_bench.plan.site import Site
from slurm_bench.run.submitting import prefetch
from slurm_bench.spec.base import Spec
from slurm_bench.spec.values import Seconds

log = logging.getLogger("slurm_bench")


class _Hold(Spec):
    """Parses `--hold-on-failure` in the same way as a duration in a recipe."""

    hold_on_failure: Seconds | None = None


@dataclass(frozen=True)
class LaunchOptions:
    """The options `--hold-on-failure` and `--here`, which do not affect what the jobs measure."""

    hold_s: float | None = None
    """How long a job keeps its nodes after its first fault, so that the user can attach to them."""
    allocation: str | None = None
    """With `--here`: the id of the user's Slurm allocation, in which the jobs run without queueing."""

    @classmethod
    def parse(cls, hold_on_failure: float | str | None, here: bool) -> LaunchOptions:
        """Return the options for these arguments.

        Raise `InputError` for a bad duration, or `here` outside an allocation.
        """
        try:
            hold_s = _Hold.parse({"hold_on_failure": hold_on_failure}).hold_on_failure
        except FieldError as error:
            raise InputError(f"--hold-on-failure {error.problem}") from None
        if here and not os.environ.get("SLURM_JOB_ID"):
            raise InputError("--here runs inside an allocation, and this shell is in none. Start one with salloc.")
        return cls(hold_s, os.environ["SLURM_JOB_ID"] if here else None)

    def prepare(self, jobs: Sequence[Job], site: Site, taken_names: Iterable[str] = ()) -> list[Job]:
        """Refuse jobs that would only fail later, and return the prefetch jobs that the others must wait for.

        `taken_names` holds the job names that a prefetch job must not get.
        """
        if self.allocation:
            _check_allocation(self.allocation, jobs, site)
        _check_mounts(jobs, site)
        return prefetch.prepare_submission(jobs, site, taken_names, may_queue=not self.allocation)


def _check_allocation(job_id: str, jobs: Sequence[Job], site: Site) -> None:
    """Raise an error unless the user's allocation is running and is large enough for each job."""
    cluster = site.cluster
    if cluster.ssh or cluster.is_local:
        raise InputError(f"--here needs a Slurm cluster file without `ssh`, and {cluster.name} is not one.")
    held = connect(cluster).call(login.DescribeAllocation(job_id))
    if held.state != "RUNNING":
        raise ClusterError(f"The allocation {job_id} is {held.state.lower()}. Start another with salloc.")
    for job in jobs:
        has_gpus = job.resources.vendor != "none" and cluster.gpu_request != "none"
        gpus = job.resources.gpus_per_node if has_gpus else 0
        if job.nodes > held.nodes or gpus > held.gpus_per_node:
            each = f" with {markup.count(gpus, 'GPU')} each" if gpus else ""
            raise InputError(
                f"The job {job.name} needs {markup.count(job.nodes, 'node')}{each}, "
                f"and the allocation {job_id} has {held.nodes}{f' with {held.gpus_per_node}' if gpus else ''}. "
                "Take a larger one, or choose variants with --only."
            )


def _check_mounts(jobs: Sequence[Job], site: Site) -> None:
    """Raise `InputError` for a recipe's mount that cannot work, and warn of one that is not on the login node."""
    mounts = {mount for job in jobs for session in job.sessions for role in session.roles for mount in role.mounts}
    if not mounts or site.rehearse:
        return
    for outside, inside, *_ in (mount.split(":") for mount in sorted(mounts)):
        if site.runtime == "none" and outside != inside:
            raise InputError(
                f"{site.cluster.name} runs no containers, so {outside} cannot be mounted at {inside}, and the stock "
                "engine would be measured. Name a `runtime` in the cluster file, or mount the path where it is."
            )
    paths = sorted({mount.partition(":")[0] for mount in mounts})
    for path, checkout in connect(site.cluster).call(login.ReadCheckouts(paths)).items():
        if not checkout and path.startswith("~"):
            raise InputError(f"{path} is to be mounted, and {site.cluster.name} has no such path. Copy it there.")
        if not checkout:
            log.warning("%s is to be mounted, and is not on the login node. The nodes must have it.", path)
