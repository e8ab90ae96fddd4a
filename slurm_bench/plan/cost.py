"""This module bounds what a plan's jobs can cost, and warns if they ask Slurm for too little."""

from __future__ import annotations

import math
from collections.abc import Sequence

from slurm_bench import markup
from slurm_bench.contract.ids import MIN_REQUESTS_AT_A_RATE, WAVES
from slurm_bench.plan.jobs import Job
from slurm_bench.plan.points import Point
from slurm_bench.spec.base import canonical
from slurm_bench.spec.cluster import ClusterSpec
from slurm_bench.spec.load import PointLoad

_MEMORY_OPTIONS = ("mem", "mem-per-cpu", "mem-per-gpu")
_NVLINK_RACKS = ("gb200", "gb300")


def idle_gpus_note(jobs: Sequence[Job]) -> list[str]:
    """Return a sentence about the job that holds the most unused GPUs, or nothing if all GPUs are used."""
    job = max(jobs, key=lambda job: job.gpus_held - job.gpus)
    if job.gpus_held <= job.gpus:
        return []
    return [f"Costs count every GPU that a job holds: {job.name} holds {job.gpus_held} and uses {job.gpus}."]


def gpu_hours_max(jobs: Sequence[Job], retries: int) -> float | None:
    """Return the GPU-hours if every job and retry ran to its time limit, or None if a job has no limit."""
    requests = [job.resources for job in jobs if job.resources.gpus_held]
    hours = sum(request.gpus_held * request.time_limit_s / 3600 for request in requests) * (1 + retries)
    return round(float(hours), 3) if math.isfinite(hours) else None


def _minimum_duration_s(load: PointLoad) -> float:
    """Return how long a load would take on servers that respond instantly."""
    if load.precision or load.trace:
        return 0
    requests = load.request_limit or (
        math.inf if load.duration else min(MIN_REQUESTS_AT_A_RATE, WAVES * load.concurrency)
    )
    by_count = requests / load.rate if load.rate else 0
    if not load.rate and not load.request_limit:
        by_count = math.inf
    return min(by_count, load.duration or math.inf) * load.repeats


def warnings(jobs: Sequence[Job], cluster: ClusterSpec) -> list[str]:
    """Return warnings about time limits that are too short, and about missing requests for memory or a segment."""
    messages = []
    for job in jobs:
        minimum_s = sum(_minimum_duration_s(point.load) for point in job.points if isinstance(point, Point))
        limit_s = job.resources.time_limit_s
        if minimum_s >= limit_s:
            messages.append(
                f"The loads of the job {job.name} take at least {markup.duration(minimum_s)}, and its time limit is "
                f"{markup.duration(limit_s)}. Raise timeouts.job, or shorten them."
            )
        startup_s = max(session.timeouts.startup for session in job.sessions)
        if limit_s < startup_s and not job.site.rehearse:
            messages.append(
                f"A job's time limit is {markup.duration(limit_s)}, and its servers may take "
                f"{markup.duration(startup_s)} to start. Raise timeouts.job or the cluster's time, or lower "
                "timeouts.startup."
            )
    messages = list(dict.fromkeys(messages))
    if cluster.is_local or not canonical(cluster):  # With no cluster file there is nothing to correct.
        return messages
    on_gpus = [job for job in jobs if job.resources.gpus_held]
    if any(not any(map(job.resources.options.get, _MEMORY_OPTIONS)) for job in on_gpus):
        messages.append(
            "The jobs ask for no memory, and Slurm's default is often too little to load a model. "
            "Set memory_gb_per_gpu, or exclusive, in the cluster file."
        )
    across_nodes = [job for job in on_gpus if any(session.worker_nodes > 1 for session in job.sessions)]
    in_nvlink_racks = [job for job in across_nodes if job.resources.hardware_name in _NVLINK_RACKS]
    if any(not job.resources.options["segment"] for job in in_nvlink_racks):
        messages.append("A job's nodes may land in different NVLink domains. Set `segment: true` in the cluster file.")
    return messages
