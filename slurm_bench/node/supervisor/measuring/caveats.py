"""What a valid measurement must still tell its user. Each is the result of a choice that only the user can make."""

from __future__ import annotations

import math
import statistics

from slurm_bench.contract.plan import LoadPlan
from slurm_bench.contract.results import Caveat, Metrics
from slurm_bench.metrics import intervals
from slurm_bench.metrics.tally import Tally

_FEWEST_FOR_PERCENTILES = 10
_BURST_FACTOR, _BURST_MS = 1.5, 50
_HELD_BACK_MS = 20


def timing_caveats(tally: Tally) -> list[Caveat]:
    """Where the times of arrival are not those at which the tokens were made."""
    found = []
    if tally.arrived_whole:
        found.append(
            Caveat(
                "timing",
                "The answers arrived whole, as from a proxy that buffers them, so TTFT, TPOT and ITL cannot be known.",
            )
        )
    elif tally.bunched > tally.timed / 2:
        found.append(
            Caveat(
                "timing",
                "The chunks arrived in bunches, as from a proxy that buffers them. TPOT and ITL allow for that, "
                "and TTFT is the time to the first bunch.",
            )
        )
    if tally.doubtful > 0.1 * tally.completed:
        found.append(
            Caveat(
                "timing",
                f"TTFT may be too low: {tally.doubtful} of {tally.completed} answers began with an event without text, "
                "and the counts do not show whether it was a token.",
            )
        )
    return found


def warmup_caveats(tally: Tally, load: LoadPlan) -> list[Caveat]:
    """With `warmup: 0`, a steady load measures its own opening burst. It says so if that shows."""
    if not load.is_steady or load.warmup or load.is_open:
        return []
    ttfts = [ttft for _, ttft in sorted(zip(tally.dues, tally.ttft)) if not math.isnan(ttft)]
    first, later = ttfts[: load.concurrency], ttfts[load.concurrency :]
    if not later or max(first) < _BURST_FACTOR * statistics.median(later) + _BURST_MS:
        return []
    message = f"load.warmup is 0, so TTFT holds the first requests' wait of up to {max(first):,.0f} ms. Remove it."
    return [Caveat("load", message)]


def _arrival_caveats(figures: Metrics, load: LoadPlan, overloaded: bool) -> list[Caveat]:
    found = []
    if overloaded:
        found.append(
            Caveat(
                "overloaded",
                f"Overloaded: {figures['requests_per_s']:.3g} of the {load.rate:g} requests/s were served. Latency "
                "grew for as long as the load ran, so this point meets no limit on it.",
            )
        )
    if (figures["send_lag_max_ms"] or 0) > _HELD_BACK_MS and (figures["concurrency_peak"] or 0) >= load.concurrency:
        found.append(
            Caveat(
                "load",
                f"Requests waited in the client, as load.concurrency allows {load.concurrency} in flight. "
                "That time is in their latency.",
            )
        )
    return found


def precision_caveats(figures: Metrics, widths: dict[str, float], load: LoadPlan) -> list[Caveat]:
    reached = intervals.least_precise(figures, widths) if load.precision else 0
    if not load.precision or reached <= load.precision:
        return []
    known = f"to {reached:.1%}" if reached < math.inf else "to no stated precision"
    message = f"Throughput and TPOT are known {known}, and load.precision is {load.precision * 100:g}%."
    return [Caveat("load", message)]


def metric_caveats(figures: Metrics, load: LoadPlan, overloaded: bool = False) -> list[Caveat]:
    found = _arrival_caveats(figures, load, overloaded) if load.is_open else []
    requests, mean = figures["requests"] / load.repeats, figures["concurrency_mean"] or load.concurrency
    is_long = not load.is_open and load.sets_lengths and requests >= 8 * load.concurrency
    if is_long and not load.is_steady and mean < 0.8 * load.concurrency:
        found.append(
            Caveat(
                "load", f"Concurrency {load.concurrency} was not held: {mean:.1f} requests were in flight on average."
            )
        )
    if failures := figures.get("kv_transfer_failures"):
        found.append(Caveat("failures", f"{failures:.0f} KV transfers failed."))
    if failed := figures["requests_failed"]:
        found.append(Caveat("failures", f"{failed} requests failed, and are in no latency."))
    if requests < _FEWEST_FOR_PERCENTILES:
        found.append(Caveat("few_requests", f"Too few requests for p90 and p99: under {_FEWEST_FOR_PERCENTILES}."))
    return found
