"""What a plan's jobs can cost, and whether they ask Slurm for enough."""

from __future__ import annotations

import math
from collections.abc import Sequence

from slurm_bench import markup
from slurm_bench.contract.ids import LEAST_AT_A_RATE, WAVES
from slurm_bench.plan.jobs import Job
from slurm_bench.plan.points import Point
from slurm_bench.spec.base import canonical
from slurm_bench.spec.cluster import ClusterSpec
from slurm_bench.spec.load import PointLoad

_MEMORY_OPTIONS = ("mem", "mem-per-cpu", "mem-per-gpu")
_NVLINK_RACKS = ("gb200", "gb300")


def idle_gpus(jobs: Sequence[Job]) -> list[str]:
    """Say which job holds the most GPUs that no worker uses, if any job holds such."""
    job = max(jobs, key=lambda job: job.gpus_held - job.gpus)
    if job.gpus_held <= job.gpus:
        return []
    return [f"Costs count every GPU that a job holds: {job.name} holds {job.gpus_held} and uses {job.gpus}."]


def gpu_hours_max(jobs: Sequence[Job], retries: int) -> float | None:
    """If every job ran to its time limit, as often as it may be retried. None if one has no limit."""
    hours = sum(gpus * job.resources.time_limit_s / 3600 for job in jobs if (gpus := job.resources.gpus_held)) * (
        1 + retries
    )
    return round(float(hours), 3) if math.isfinite(hours) else None


def _least_s(load: PointLoad) -> float:
    """How long it takes on servers that answer at once."""
    if load.precision or load.trace:
        return 0
    requests = load.request_limit or (math.inf if load.duration else min(LEAST_AT_A_RATE, WAVES * load.concurrency))
    by_count = requests / load.rate if load.rate else 0
    if not load.rate and not load.request_limit:
        by_count = math.inf
    return min(by_count, load.duration or math.inf) * load.repeats


def warnings(jobs: Sequence[Job], cluster: ClusterSpec) -> list[str]:
    found = []
    for job in jobs:
        least_s = sum(_least_s(point.load) for point in job.points if isinstance(point, Point))
        limit_s = job.resources.time_limit_s
        if least_s >= limit_s:
            found.append(
                f"The loads of the job {job.name} take at least {markup.duration(least_s)}, and its time limit is "
                f"{markup.duration(limit_s)}. Raise timeouts.job, or shorten them."
            )
        startup_s = max(session.timeouts.startup for session in job.sessions)
        if limit_s < startup_s and not job.site.rehearse:
            found.append(
                f"A job's time limit is {markup.duration(limit_s)}, and its servers may take "
                f"{markup.duration(startup_s)} to start. Raise timeouts.job or the cluster's time, or lower "
                "timeouts.startup."
            )
    found = list(dict.fromkeys(found))
    if cluster.is_local or not canonical(cluster):  # With no cluster file there is nothing to correct.
        return found
    on_gpus = [job for job in jobs if job.resources.gpus_held]
    if any(not any(map(job.resources.options.get, _MEMORY_OPTIONS)) for job in on_gpus):
        found.append(
            "The jobs ask for no memory, and Slurm's default is often too little to load a model. "
            "Set memory_gb_per_gpu, or exclusive, in the cluster file."
        )
    racked = [job for job in on_gpus if job.nodes > 1 and job.resources.hardware_name in _NVLINK_RACKS]
    if any(not job.resources.options["segment"] for job in racked):
        found.append("A job's nodes may land in different NVLink domains. Set `segment: true` in the cluster file.")
    return found
