"""Merge the results of a point that `load.starts` measured on several server starts into one row."""

from __future__ import annotations

import json
from collections.abc import Hashable, Sequence
from dataclasses import replace

from slurm_bench.contract.results import Caveat, PointResult
from slurm_bench.metrics import compute
from slurm_bench.metrics.table import METRICS
from slurm_bench.results.result import Result, grouped

_WORST_FIRST = ("failed", "invalid", "running", "pending", "cancelled")
"""The order in which the state of a start that has not succeeded becomes the state of the merged row."""


def _point_key(row: Result) -> Hashable:
    """Return a key that is equal for the rows of points that differ only in their server start."""
    load = row.point.load
    if "start" not in load:
        return id(row)
    return row.point.deployment_digest, json.dumps({**load, "start": None}, sort_keys=True)


def _merge(rows: list[Result]) -> Result:
    if len(rows) == 1:
        return rows[0]
    rows.sort(key=lambda row: row.point.load["start"])
    if unsuccessful := [row for row in rows if row.state != "succeeded"]:
        worst = min(unsuccessful, key=lambda row: _WORST_FIRST.index(row.state))
        if len(unsuccessful) == len(rows):
            return worst
        progress = f"{len(rows) - len(unsuccessful)} of its {len(rows)} server starts succeeded."
        attempt = worst.stored_attempt
        result = attempt.result or PointResult(attempt.point, attempt.number, attempt.state, worst.simulated)
        result = result.with_caveats([Caveat("failures", f"{progress} `results --attempts` has their metrics.")])
        return Result(worst.directory, replace(attempt, result=result), worst.membership)
    first = rows[0]
    assert first.stored_attempt.result
    means, widths = compute.combine_repeats([{name: row[name] for name in METRICS} for row in rows])
    for name in widths.keys() & first.ci95.keys():  # A few starts can be alike by luck.
        widths[name] = max(widths[name], first.ci95[name] / len(rows) ** 0.5)
    result = replace(
        first.stored_attempt.result,
        metrics=means,
        ci95=widths,
        disturbances=[disturbance for row in rows for disturbance in row.disturbances],
        overloaded=any(row.overloaded for row in rows),
    ).with_caveats(caveat for row in rows for caveat in row.caveats)
    failed_rerun = next(filter(None, (row.rerun_that_failed for row in rows)), None)
    return Result(first.directory, replace(first.stored_attempt, result=result), first.membership, failed_rerun, rows)


def merge_starts(rows: Sequence[Result]) -> list[Result]:
    """Return one row for each point of a run.

    The row has the mean of the point's starts if all of them have succeeded. Otherwise it has the worst state.
    """
    return [_merge(group) for group in grouped(rows, _point_key).values()]
