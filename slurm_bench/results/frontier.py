"""Compute the Pareto frontier of two metrics, and choose the default metric by which points are ranked."""

from collections.abc import Sequence

from slurm_bench.metrics.table import THROUGHPUT
from slurm_bench.results.result import Result
from slurm_bench.results.workloads import by_workload
from slurm_bench.spec.conditions import find_metric


def default_throughput(rows: Sequence[Result]) -> str:
    """Return the default metric: total throughput per GPU, or total throughput if a deployment has no GPUs."""
    return THROUGHPUT if all(row.gpus for row in rows) else "total_tokens_per_s"


def gain_sign(name: str) -> int:
    """Return -1 if less of the metric is better, and otherwise 1. A change times this sign is positive for a gain."""
    return -1 if find_metric(name).higher_is_better is False else 1


def non_dominated(rows: Sequence[Result], x: str, y: str) -> list[Result]:
    """Return the rows that no other beats on both metrics, the best in `x` first. The rows must be of one workload."""
    sign_x, sign_y = gain_sign(x), gain_sign(y)
    kept: list[Result] = []
    measured = (row for row in rows if row.judged(x) is not None and row.judged(y) is not None)
    for row in sorted(measured, key=lambda row: (-sign_x * row[x], -sign_y * row[y])):
        if not kept or sign_y * row[y] > sign_y * kept[-1][y]:
            kept.append(row)
    return kept


def pareto_frontiers(rows: Sequence[Result], x: str, y: str) -> list[Result]:
    """Return the Pareto frontier of each workload, one after the other."""
    return [row for group in by_workload(rows, [x, y]) for row in non_dominated(group.rows, x, y)]
