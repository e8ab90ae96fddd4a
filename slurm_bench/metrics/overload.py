"""Detect whether the servers fell behind a rate. Under such an overload, latency only shows how long the load ran."""

import math
import statistics
from collections.abc import Iterable
from typing import NamedTuple

_MIN_REQUESTS = 8
"""Fewer requests than this show no trend."""
_MIN_SLOPE = 0.04
"""An overload adds at least this many seconds of latency in each second. Under half of this counts as no growth."""
_CLEAR_SLOPE = 0.25
"""With a steeper slope than this, latency need not be shown to have kept growing in the second half of the load."""
_MIN_GROWTH = 0.15
"""Latency must have grown by at least this share of its first value."""
_NOISE_SIGMAS = 1.1
"""In an overload, the growth is more than this many standard deviations of what random arrivals explain."""


class Served(NamedTuple):
    """One request: its scheduled send, its TTFT, the time from its first token to its last, and its output tokens."""

    due: float
    ttft_s: float
    decode_s: float
    tokens: float


def _normalized_latencies(requests: list[Served]) -> list[float]:
    """Return each request's latency at the mean output length, so that a mix of lengths does not look like a trend."""
    mean = statistics.fmean(request.tokens for request in requests)
    return [request.ttft_s + request.decode_s * (mean - 1) / max(request.tokens - 1, 1) for request in requests]


class Growth(NamedTuple):
    """The growth of latency over a load."""

    slope: float = 0
    """The seconds by which latency grew in each second. The served rate is the offered rate over `1 + slope`."""
    is_overload: bool = False
    """Whether the growth is more than chance explains."""


def latency_growth(served: Iterable[Served]) -> Growth:
    """Return how latency grew during the load. The slope is 0 if the growth was slight, or if the queue emptied."""
    requests = sorted(served)
    if len(requests) < _MIN_REQUESTS:
        return Growth()
    dues, latencies = [request.due for request in requests], _normalized_latencies(requests)
    few, half = max(3, len(requests) // 20), len(requests) // 2
    span_s = statistics.median(dues[-few:]) - statistics.median(dues[:few])
    first, last = statistics.median(latencies[:few]), statistics.median(latencies[-few:])
    growth_s = last - first
    if span_s <= 0 or growth_s < max(_MIN_SLOPE / 2 * span_s, _MIN_GROWTH * first):
        return Growth()
    # Random arrivals bunch, and a queue that keeps up may by chance be this many seconds long at the end.
    gaps = [later - earlier for earlier, later in zip(dues, dues[1:])]
    noise_s = _NOISE_SIGMAS * statistics.pstdev(gaps) * math.sqrt(len(gaps))
    last_third = sorted(latencies[-len(requests) // 3 :])
    never_emptied = last_third[len(last_third) // 10] > first + growth_s / 4
    middle = statistics.median(latencies[half - few // 2 : half + few // 2 + 1])
    kept_growing = growth_s > _CLEAR_SLOPE * span_s or last - middle > growth_s / 6
    is_clear = growth_s > max(noise_s, _MIN_SLOPE * span_s) and kept_growing
    return Growth(growth_s / span_s, is_clear) if never_emptied else Growth()
