"""The Pareto frontier of two metrics, and the default metric by which points are ranked."""

from __future__ import annotations

from collections.abc import Sequence

from slurm_bench.metrics.table import THROUGHPUT
from slurm_bench.results.result import Result
from slurm_bench.results.workloads import by_workload
from slurm_bench.spec.conditions import find_metric


def throughput_for(rows: Sequence[Result]) -> str:
    """The default metric. It is per GPU, unless a deployment had none."""
    return THROUGHPUT if all(row.gpus for row in rows) else "total_tokens_per_s"


def sign_of(name: str) -> int:
    """1 if more is better, or neither is; -1 if less is."""
    return -1 if find_metric(name).higher_is_better is False else 1


def unbeaten(rows: Sequence[Result], x: str, y: str) -> list[Result]:
    """The rows that no other beats on both metrics, the best in `x` first. They must be of one workload."""
    sign_x, sign_y = sign_of(x), sign_of(y)
    kept: list[Result] = []
    measured = (row for row in rows if row.judged(x) is not None and row.judged(y) is not None)
    for row in sorted(measured, key=lambda row: (-sign_x * row[x], -sign_y * row[y])):
        if not kept or sign_y * row[y] > sign_y * kept[-1][y]:
            kept.append(row)
    return kept


def pareto(rows: Sequence[Result], x: str, y: str) -> list[Result]:
    """The Pareto frontier of each workload, one after the other."""
    return [row for group in by_workload(rows, [x, y]) for row in unbeaten(group.rows, x, y)]
