"""Give results the costs that they would have had at another price per GPU-hour."""

from dataclasses import replace

from slurm_bench.errors import InputError
from slurm_bench.metrics import compute
from slurm_bench.metrics.table import METRICS
from slurm_bench.results.report.scope import Runs, all_rows
from slurm_bench.results.result import Result
from slurm_bench.results.table import Results
from slurm_bench.results.wording import why_none_is_trusted

_HIGHEST_PRICE = 1e6
_THROUGHPUT_BY_COST = {
    cost: f"{kind}_tokens_per_s"
    for kind in ("output", "total")
    for cost in (f"{kind}_tokens_per_dollar", f"dollars_per_million_{kind}_tokens")
}
"""Each cost metric, and the throughput that it is computed from."""


def reprice(runs: Runs, price: float) -> Runs:
    """Return the runs with their costs at `price` dollars per GPU-hour. Raise `InputError` if that gives no cost."""
    if isinstance(price, bool) or not isinstance(price, int | float) or not 0 < price <= _HIGHEST_PRICE:
        raise InputError(f"--price {price!r}: give the dollars per GPU-hour as a number above 0, such as 2.5.")
    trusted = [row for row in all_rows(runs) if row.is_trusted]
    if not trusted:
        raise InputError(f"--price can give no cost. {why_none_is_trusted(all_rows(runs))}")
    if not any(row.gpus_held or row.gpus for row in trusted):
        raise InputError("--price can give no cost: it is per GPU-hour, and these points ran on no GPU.")
    return [(run, Results(_repriced(row, price) for row in rows)) for run, rows in runs]


def _repriced(row: Result, price: float) -> Result:
    """Return the row with its costs at this price. All the GPUs that its job held are paid for, even unused ones."""
    result = row.stored_attempt.result
    if result is None:
        return row
    dollars_per_hour = price * (row.gpus_held or row.gpus)
    derived = compute.add_derived({name: row[name] for name in METRICS}, row.gpus, dollars_per_hour)
    costs = {cost: derived[cost] for cost in _THROUGHPUT_BY_COST}
    widths = {name: width for name, width in row.ci95.items() if name not in costs}
    for cost, throughput in _THROUGHPUT_BY_COST.items():
        if costs[cost] and throughput in widths:
            widths[cost] = costs[cost] * widths[throughput] / row[throughput]
    attempt = replace(row.stored_attempt, result=replace(result, metrics={**result.metrics, **costs}, ci95=widths))
    starts = [_repriced(start, price) for start in row.each_start] if row.starts > 1 else []
    return Result(row.directory, attempt, row.membership, row.rerun_that_failed, starts)
