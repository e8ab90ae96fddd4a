"""Refuse a benchmark that is too large to plan.

Each size is computed by arithmetic before the planning work that it would cause, so the refusal is quick. Every check
raises `FieldError`.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sized

from slurm_bench.contract.expressions import MAX_POINTS
from slurm_bench.errors import FieldError, FieldPath
from slurm_bench.spec.deployment import Aggregated, Disaggregated
from slurm_bench.spec.load import BuiltinClient, PointLoad
from slurm_bench.spec.parsing.quantities import MAX_CONCURRENCY

MAX_SERVER_STARTS = 10_000
"""Each server start is a job, and by default Slurm holds no more jobs than this."""
MAX_WORKERS = 50_000
"""The limit on workers over all server starts. A plan holds a command for each worker on each of its nodes."""
_LOAD_LIMITS = {"concurrency": MAX_CONCURRENCY, "repeats": 1000, "starts": 1000}
MAX_CLIENT_PROCESSES = 1024
MAX_SERVICES = 100
MAX_FRONT_ENDS = 64
MAX_PROCESSES_PER_ROLE = 2048
MAX_GPUS_PER_ROLE = 32_768
_GPUS_PER_NODE = 8
"""Towards `MAX_WORKERS`, a large worker counts once for every this many GPUs."""


def check_points(points: int) -> None:
    if points > MAX_POINTS:
        raise FieldError("sweep", f"and concurrency make {points:,} points or more; the limit is {MAX_POINTS:,}.")


def check_sweep(sweep: Mapping[str, Sized]) -> None:
    """Refuse a sweep whose deployment settings alone would need too many server starts."""
    _check_starts(math.prod(len(values) for path, values in sweep.items() if path.startswith("deployment")), "sweep")


def _check_starts(starts: int, field: str) -> None:
    if starts > MAX_SERVER_STARTS:
        problem = f"brings the benchmark to {starts:,} server starts or more; the limit is {MAX_SERVER_STARTS:,}."
        raise FieldError(field, f"{problem} Try fewer values, or divide them among several recipes.")


def check_load(load: PointLoad) -> None:
    given = [(name, getattr(load, name), limit) for name, limit in _LOAD_LIMITS.items()]
    if isinstance(load.client, BuiltinClient) and load.client.processes:
        given.append(("client.processes", load.client.processes, MAX_CLIENT_PROCESSES))
    for name, value, limit in given:
        if value > limit:
            raise FieldError(f"load.{name}", f"is {value:,}; the limit is {limit:,}. Give a smaller number.")


def check_role(field: FieldPath, processes: int, gpus: int) -> None:
    """Refuse a role that has too many processes or GPUs in total. `field` is the setting that the error names."""
    for size, limit, unit in ((processes, MAX_PROCESSES_PER_ROLE, "processes"), (gpus, MAX_GPUS_PER_ROLE, "GPUs")):
        if size > limit:
            raise FieldError(field, f"and the worker's size make {size:,} {unit}; the limit is {limit:,}. Use fewer.")


class ServerTally:
    """Counts a benchmark's server starts and workers as they are expanded, and raises once a limit is exceeded."""

    def __init__(self) -> None:
        self._starts = 0
        self._workers = 0

    def add(self, deployment: Aggregated | Disaggregated, counts: Mapping[str, int], starts: int, field: str) -> None:
        """Count `starts` more server starts of a deployment.

        `counts` overrides the deployment's worker counts, by dotted path. `field` is the setting that an error names.
        """
        if len(deployment.services) > MAX_SERVICES:
            problem = f"has {len(deployment.services):,} entries; the limit is {MAX_SERVICES}."
            raise FieldError("deployment.services", f"{problem} For a copy on each node, set `per_node`.")
        if deployment.router and deployment.router.count > MAX_FRONT_ENDS:
            problem = f"is {deployment.router.count:,}; the limit is {MAX_FRONT_ENDS}, as they share one node."
            raise FieldError("deployment.router.count", problem)
        self._starts += starts
        _check_starts(self._starts, field)
        for role, workers in deployment.roles.items():
            count = counts.get(f"deployment.{role}.count", workers.count)
            self._workers += starts * count * math.ceil(workers.gpus / _GPUS_PER_NODE)
        # One deployment that is too large by itself gets the planner's message, which names its role.
        if self._workers > MAX_WORKERS and self._starts > 1:
            problem = f"brings the benchmark to {self._workers:,} workers or more over all its server starts"
            fix = "Try fewer layouts, such as a few worker counts in `variants`, or larger workers."
            raise FieldError(field, f"{problem}; the limit is {MAX_WORKERS:,}. {fix}")
