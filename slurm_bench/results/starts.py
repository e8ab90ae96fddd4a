"""Join the results of a point that `load.starts` had measured on several server starts into one row."""

from __future__ import annotations

import json
from collections.abc import Hashable, Sequence
from dataclasses import replace

from slurm_bench.contract.results import Caveat, PointResult
from slurm_bench.metrics import compute
from slurm_bench.metrics.table import METRICS
from slurm_bench.results.result import Result, grouped

_WORST_FIRST = ("failed", "invalid", "running", "pending", "cancelled")


def _same_but_for_the_start(row: Result) -> Hashable:
    load = row.point.load
    if "start" not in load:
        return id(row)
    return row.point.deployment_digest, json.dumps({**load, "start": None}, sort_keys=True)


def _joined(rows: list[Result]) -> Result:
    if len(rows) == 1:
        return rows[0]
    rows.sort(key=lambda row: row.point.load["start"])
    if unfinished := [row for row in rows if row.state != "succeeded"]:
        worst = min(unfinished, key=lambda row: _WORST_FIRST.index(row.state))
        if len(unfinished) == len(rows):
            return worst
        done = f"{len(rows) - len(unfinished)} of its {len(rows)} server starts succeeded."
        attempt = worst.stored_attempt
        result = attempt.result or PointResult(attempt.point, attempt.number, attempt.state, worst.simulated)
        result = result.with_caveats([Caveat("failures", f"{done} `results --attempts` has their metrics.")])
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
        disturbances=[one for row in rows for one in row.disturbances],
        overloaded=any(row.overloaded for row in rows),
    ).with_caveats(caveat for row in rows for caveat in row.caveats)
    failed_rerun = next(filter(None, (row.rerun_that_failed for row in rows)), None)
    return Result(first.directory, replace(first.stored_attempt, result=result), first.membership, failed_rerun, rows)


def joined(rows: Sequence[Result]) -> list[Result]:
    """One row for each point of a run. It has the starts' mean if all have succeeded, or else the worst state."""
    return [_joined(own) for own in grouped(rows, _same_but_for_the_start).values()]
