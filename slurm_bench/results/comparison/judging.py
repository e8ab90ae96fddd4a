"""Choose the metrics by which a point is judged: the ones that its load leaves for the servers to determine."""

from slurm_bench.metrics.table import E2E, LATENCY_METRICS, METRICS, TPOT, TTFT
from slurm_bench.results.result import Result
from slurm_bench.spec.workload import is_open_loop


def is_paced(row: Result) -> bool:
    """Return whether the point's throughput is only the load that it was offered.

    That is so at a rate and under a trace, unless the servers fell behind or a search chose the rate.
    """
    return is_open_loop(row.point.load) and not row.overloaded and not (row.search or row.answered_slos)


def follows_the_offered_load(metric: str) -> bool:
    """Return whether a paced point has the same value of this metric however fast its servers are."""
    return metric not in LATENCY_METRICS and METRICS[metric].higher_is_better is not None


def latency_metrics(row: Result) -> list[str]:
    """Return TTFT and TPOT, as far as the point has them. Without streaming, it has only its end-to-end latency."""
    if not row["requests"]:
        return [TTFT]
    return [name for name in (TTFT, TPOT) if row[name] is not None] or [E2E]
