"""How a submission's jobs are to be run, apart from what they measure."""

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
    hold_on_failure: Seconds | None = None


@dataclass(frozen=True)
class Launching:
    hold_s: float | None = None
    allocation: str | None = None
    """The user's own, in which they run without the queue."""

    @classmethod
    def of(cls, hold_on_failure: float | str | None, here: bool) -> Launching:
        try:
            hold_s = _Hold.parse({"hold_on_failure": hold_on_failure}).hold_on_failure
        except FieldError as error:
            raise InputError(f"--hold-on-failure {error.problem}") from None
        if here and not os.environ.get("SLURM_JOB_ID"):
            raise InputError("--here runs inside an allocation, and this shell is in none. Start one with salloc.")
        return cls(hold_s, os.environ["SLURM_JOB_ID"] if here else None)

    def prepare(self, jobs: Sequence[Job], site: Site, taken: Iterable[str] = ()) -> list[Job]:
        """Refuse what would only fail later. Returns the prefetch jobs that these must wait for."""
        if self.allocation:
            _check_allocation(self.allocation, jobs, site)
        _check_mounts(jobs, site)
        return prefetch.before_the_queue(jobs, site, taken, may_queue=not self.allocation)


def _check_allocation(number: str, jobs: Sequence[Job], site: Site) -> None:
    cluster = site.cluster
    if cluster.ssh or cluster.is_local:
        raise InputError(f"--here needs a Slurm cluster file without `ssh`, and {cluster.name} is not one.")
    held = connect(cluster).call(login.DescribeAllocation(number))
    if held.state != "RUNNING":
        raise ClusterError(f"The allocation {number} is {held.state.lower()}. Start another with salloc.")
    for job in jobs:
        has_gpus = job.resources.vendor != "none" and cluster.gpu_request != "none"
        gpus = job.resources.gpus_per_node if has_gpus else 0
        if job.nodes > held.nodes or gpus > held.gpus_per_node:
            raise InputError(
                f"The job {job.name} needs {markup.count(job.nodes, 'node')} with {markup.count(gpus, 'GPU')} each, "
                f"and the allocation {number} has {held.nodes} with {held.gpus_per_node}. "
                "Take a larger one, or choose variants with --only."
            )


def _check_mounts(jobs: Sequence[Job], site: Site) -> None:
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
    for path, found in connect(site.cluster).call(login.ReadCheckouts(paths)).items():
        if not found and path.startswith("~"):
            raise InputError(f"{path} is to be mounted, and {site.cluster.name} has no such path. Copy it there.")
        if not found:
            log.warning("%s is to be mounted, and is not on the login node. The nodes must have it.", path)
