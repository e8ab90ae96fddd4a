"""Give results the costs that they would have had at another price per GPU-hour."""

from collections.abc import Sequence
from dataclasses import replace

from slurm_bench.errors import InputError
from slurm_bench.metrics import compute
from slurm_bench.metrics.table import METRICS
from slurm_bench.results.result import Result
from slurm_bench.results.wording import why_none_is_trusted
from slurm_bench.run.tracking.usage import check_price

COSTS = ("dollars_per_million_total_tokens", "dollars_per_million_output_tokens")
"""The columns that a table gains when a price is given."""
_THROUGHPUT_BY_COST = {
    cost: f"{kind}_tokens_per_s"
    for kind in ("output", "total")
    for cost in (f"{kind}_tokens_per_dollar", f"dollars_per_million_{kind}_tokens")
}
"""Each cost metric, and the throughput that it is computed from."""


def check(rows: Sequence[Result], price: float) -> None:
    """Raise `InputError` if `price`, in dollars per GPU-hour, is not a price or gives none of these rows a cost."""
    check_price(price)
    trusted = [row for row in rows if row.is_trusted]
    if not trusted:
        raise InputError(f"--price can give no cost. {why_none_is_trusted(rows)}")
    if not any(row.gpus_held or row.gpus for row in trusted):
        raise InputError("--price can give no cost: it is per GPU-hour, and these points ran on no GPU.")


def repriced(row: Result, price: float) -> Result:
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
    starts = [repriced(start, price) for start in row.each_start] if row.starts > 1 else []
    return Result(row.directory, attempt, row.membership, row.rerun_that_failed, starts)
