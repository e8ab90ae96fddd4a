"""Turn a run's attempts into the rows of its results. The server starts of `load.starts` become one row."""

import contextlib
import json
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

from slurm_bench.contract.results import Caveat, PointResult
from slurm_bench.errors import InputError
from slurm_bench.metrics import bottleneck, compute
from slurm_bench.metrics.table import METRICS
from slurm_bench.results.result import Result, grouped, sorted_for_display
from slurm_bench.run.rerunning import superseding
from slurm_bench.run.store import index
from slurm_bench.run.store.attempts import Attempt, AttemptReader, best_attempt, failed_rerun
from slurm_bench.run.store.directory import RunDirectory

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
        bottleneck=bottleneck.majority([row.bottleneck for row in rows]),
    ).with_caveats(caveat for row in rows for caveat in row.caveats)
    failed_rerun = next(filter(None, (row.rerun_that_failed for row in rows)), None)
    return Result(first.directory, replace(first.stored_attempt, result=result), first.membership, failed_rerun, rows)


def merge_starts(rows: Sequence[Result]) -> list[Result]:
    """Return one row for each point of a run.

    The row has the mean of the point's starts if all of them have succeeded. Otherwise it has the worst state.
    """
    return [_merge(group) for group in grouped(rows, _point_key).values()]


_MOST_EARLIER_RUNS = 30
"""How many of a benchmark's earlier runs count towards the estimate of its noise."""


def earlier_runs(rows: Sequence[Result]) -> Iterator[list[Result]]:
    """Yield the rows of each run of the same benchmark that came before the run of `rows`, oldest first.

    Nothing is read until the first run is asked for, and no cluster is contacted. An unreadable run is left out.
    """
    if not rows:
        return
    run, earlier = rows[0].directory, {}
    for path in index.find_benchmark_runs(run.path):
        with contextlib.suppress(InputError):
            other = RunDirectory(path)
            if other.manifest.created < run.manifest.created and other.simulated == run.simulated:
                earlier[other.manifest.uid] = other
        if len(earlier) == _MOST_EARLIER_RUNS:
            break
    for other in reversed(earlier.values()):
        yield read_rows(other, AttemptReader(other).read({}))


def read_rows(
    run: RunDirectory, attempts_by_point: Mapping[str, list[Attempt]], attempts: bool = False, probes: bool = False
) -> list[Result]:
    """Return the rows that `Run.results` describes, from the files that are on this machine."""
    memberships = superseding.memberships(run, attempts_by_point)
    rows = []
    for name, tried in attempts_by_point.items():
        if memberships[name].superseded_by and not attempts:
            continue
        shown = tried if attempts else [best_attempt(tried)]
        if name in run.search_records:  # A search that has succeeded is represented by its answers.
            shown = [attempt for attempt in shown if attempt.state != "succeeded"]
        if probes or name not in run.probes:
            rows += [Result(run, a, memberships[name], None if attempts else failed_rerun(tried)) for a in shown]
    return sorted_for_display(rows if attempts else merge_starts(rows))
