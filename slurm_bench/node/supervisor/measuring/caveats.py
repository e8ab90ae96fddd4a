"""Work out the warnings that a valid result must carry. Each follows from a choice that only the user can make."""

import math
import statistics
from collections.abc import Iterator

from slurm_bench.contract.plan import LoadPlan
from slurm_bench.contract.results import Caveat, Metrics
from slurm_bench.metrics import intervals
from slurm_bench.metrics.tally import Tally

_FEWEST_FOR_PERCENTILES = 10
"""With fewer requests than this in a repeat, p90 and p99 get a warning."""
_FEWEST_WAVES = 2
"""A confidence interval comes from the spread between waves of requests, so it needs this many."""
_BURST_FACTOR, _BURST_MS = 1.5, 50
"""The opening burst shows if its highest TTFT reaches this multiple of the later median, plus this margin."""
_HELD_BACK_MS = 20
"""A request that was sent later than this after its arrival time counts as held back by the client."""


def timing_caveats(tally: Tally) -> list[Caveat]:
    """Return warnings for signs that tokens did not reach the client when they were generated."""
    messages = []
    if tally.was_not_streamed:
        messages.append(
            "The answers arrived whole, as from a proxy that buffers them, so TTFT, TPOT and ITL cannot be known."
        )
    elif tally.bunched > tally.timed / 2:
        messages.append(
            "The chunks arrived in bunches, as from a proxy that buffers them. TPOT and ITL allow for that, "
            "and TTFT is the time to the first bunch."
        )
    if tally.doubtful > 0.1 * tally.completed:
        messages.append(
            f"TTFT may be too low: {tally.doubtful} of {tally.completed} answers began with an event without text, "
            "and the counts do not show whether it was a token."
        )
    return [Caveat("timing", message) for message in messages]


def warmup_caveats(tally: Tally, load: LoadPlan) -> list[Caveat]:
    """Return a warning if a steady load with `warmup: 0` shows its opening burst in TTFT."""
    if not load.is_steady or load.warmup or load.is_open:
        return []
    ttfts = [ttft for _, ttft in sorted(zip(tally.dues, tally.ttft)) if not math.isnan(ttft)]
    first, later = ttfts[: load.concurrency], ttfts[load.concurrency :]
    if not later or max(first) < _BURST_FACTOR * statistics.median(later) + _BURST_MS:
        return []
    message = f"load.warmup is 0, so TTFT holds the first requests' wait of up to {max(first):,.0f} ms. Remove it."
    return [Caveat("load", message)]


def _arrival_caveats(metrics: Metrics, load: LoadPlan, overloaded: bool) -> Iterator[Caveat]:
    """Yield the warnings for an open-loop load whose arrivals the servers or the client did not keep up with."""
    if overloaded:
        cause = f"Overloaded: {metrics['requests_per_s']:.3g} of the {load.rate:g} requests/s were served."
        effect = "Latency grew for as long as the load ran, so this point meets no limit on it."
        yield Caveat("overloaded", f"{cause} {effect}")
    if (metrics["send_lag_max_ms"] or 0) > _HELD_BACK_MS and (metrics["concurrency_peak"] or 0) >= load.concurrency:
        cause = f"Requests waited in the client, as load.concurrency allows {load.concurrency} in flight."
        yield Caveat("load", f"{cause} That time is in their latency.")


def precision_caveats(metrics: Metrics, ci95: dict[str, float], load: LoadPlan) -> list[Caveat]:
    """Return a warning if the confidence intervals are wider than `load.precision` asks for."""
    reached = intervals.worst_relative_width(metrics, ci95) if load.precision else 0
    if not load.precision or reached <= load.precision:
        return []
    known = f"to {reached:.1%}" if reached < math.inf else "to no stated precision"
    message = f"Throughput and TPOT are known {known}, and load.precision is {load.precision * 100:g}%."
    return [Caveat("load", message)]


def metric_caveats(metrics: Metrics, load: LoadPlan, overloaded: bool = False) -> list[Caveat]:
    """Return warnings about overload, a concurrency that was not held, failures and too few requests."""
    caveats = list(_arrival_caveats(metrics, load, overloaded)) if load.is_open else []
    requests = metrics["requests"] / load.repeats
    in_flight = metrics["concurrency_mean"] or load.concurrency
    has_waves = not load.is_open and load.sets_lengths
    if has_waves and not load.is_steady and in_flight < 0.8 * load.concurrency:
        message = f"Concurrency {load.concurrency} was not held: {in_flight:.1f} requests were in flight on average."
        caveats.append(Caveat("load", message))
    if failures := metrics.get("kv_transfer_failures"):
        caveats.append(Caveat("failures", f"{failures:.0f} KV transfers failed."))
    if failed := metrics["requests_failed"]:
        caveats.append(Caveat("failures", f"{failed} requests failed, and are in no latency."))
    if has_waves and metrics["requests"] < _FEWEST_WAVES * load.concurrency:
        cause = f"{metrics['requests']:.0f} requests are less than two waves of {load.concurrency}"
        caveats.append(Caveat("few_requests", f"{cause}, so no metric has a confidence interval."))
    if requests < _FEWEST_FOR_PERCENTILES:
        caveats.append(Caveat("few_requests", f"Too few requests for p90 and p99: under {_FEWEST_FOR_PERCENTILES}."))
    return caveats
