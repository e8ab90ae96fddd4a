"""Work out how many GPU-hours a run's jobs have held, and what they cost."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from slurm_bench.common import files
from slurm_bench.contract import events
from slurm_bench.contract.login import JobState
from slurm_bench.errors import InputError
from slurm_bench.plan.resources import Resources
from slurm_bench.run.store.directory import JobEntry, RunDirectory
from slurm_bench.run.store.migration import gpus_per_node_in_plan

_HIGHEST_PRICE = 1e6


class Usage(NamedTuple):
    gpu_hours: float
    dollars: float | None
    """The cost at each submission's `price_per_gpu_hour`. None if GPUs were held on a cluster without a price."""


def check_price(price: float) -> None:
    """Raise `InputError` unless `price` can be a price in dollars per GPU-hour."""
    if isinstance(price, bool) or not isinstance(price, int | float) or not 0 < price <= _HIGHEST_PRICE:
        raise InputError(f"--price {price!r}: give the dollars per GPU-hour as a number above 0, such as 2.5.")


def held_seconds(logged: Sequence[events.Event], live: JobState | None) -> float:
    """Return how long a job has held its nodes, over all its starts.

    Slurm's own figure is used for the latest start, because it includes the time before the supervisor's first event
    and after its last. Slurm resets that figure on a requeue, so each earlier start counts from its first event to its
    last. So does a job about which Slurm says nothing.
    """
    starts: list[tuple[events.Started, float]] = []
    for event in logged:
        if isinstance(event, events.Started):
            starts.append((event, 0.0))
        elif starts:
            starts[-1] = starts[-1][0], max(0.0, event.time - starts[-1][0].time)
    spans = [span for _, span in starts]
    if live is None:
        return sum(spans)
    if not starts or (live.restarts or 0) > starts[-1][0].restart:  # The latest start has logged nothing yet.
        return sum(spans) + (live.elapsed_s or 0)
    latest = live.elapsed_s or 0
    if live.elapsed_s is None and live.state == "RUNNING":
        latest = time.time() - starts[-1][0].time
    return sum(spans[:-1]) + max(spans[-1], latest)


def gpus_held(run: RunDirectory, job: JobEntry) -> int:
    """Return the GPUs that a job asked for. For a run of an earlier release, they follow from the job's plan."""
    if job.record.gpus_held is not None:
        return job.record.gpus_held
    if job.submission.record.simulated or not job.record.gpus:
        return 0
    plan = files.read_json(run.paths.job(job.name).plan)
    per_node = gpus_per_node_in_plan(plan) if isinstance(plan, dict) else 0
    digests = [run.work[name].deployment_digest for name in job.attempts] or job.submission.record.deployments
    hardware = next((run.deployments[digest]["hardware"] for digest in digests), None)
    per_node = per_node or -(-job.record.gpus // job.record.nodes)
    return Resources(job.submission.cluster, hardware, job.record.nodes, per_node).gpus_held


def _seconds(run: RunDirectory, name: str, live: JobState | None) -> float:
    if end := run.end(name):
        return held_seconds(run.events(name), None) if end.held_s is None else end.held_s
    if live and live.restarts == 0 and live.elapsed_s is not None:
        return live.elapsed_s
    return held_seconds(run.events(name), live)


def of_run(run: RunDirectory, states: Mapping[str, JobState]) -> Usage:
    """Return what all the run's jobs have used so far, with its reruns. `states` are the last known ones."""
    hours, costs = 0.0, []
    for name, job in run.jobs.items():
        if gpus := gpus_held(run, job):
            used, price = gpus * _seconds(run, name, states.get(name)) / 3600, job.submission.cluster.price_per_gpu_hour
            hours += used
            costs.append(used * price if price else None)
    is_priced = costs and None not in costs
    return Usage(round(hours, 6), round(sum(filter(None, costs)), 4) if is_priced else None)
