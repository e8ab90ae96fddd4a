"""Tell whether the servers kept up with a rate. If they did not, latency only says how long the load ran."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable
from typing import NamedTuple

_FEWEST_REQUESTS = 8
_LEAST_SLOPE, _CLEAR_SLOPE = 0.04, 0.25
"""Seconds of latency that are added in each second of the load."""
_LEAST_GROWTH = 0.15
_NOISE_ERRORS = 1.1


class Served(NamedTuple):
    """One request, in seconds."""

    due: float
    ttft_s: float
    decode_s: float
    tokens: float


def _latencies(requests: list[Served]) -> list[float]:
    """What each would have taken with an answer of the mean length, so that the mix of lengths is no trend."""
    mean = statistics.fmean(request.tokens for request in requests)
    return [one.ttft_s + one.decode_s * (mean - 1) / max(one.tokens - 1, 1) for one in requests]


class Growth(NamedTuple):
    slope: float = 0
    """The seconds that latency grew in each second. The servers managed the rate divided by one plus this."""
    is_overload: bool = False
    """Whether that is more than chance explains."""


def slope(served: Iterable[Served]) -> float:
    """That of an overload, or else 0."""
    found = growth(served)
    return found.slope if found.is_overload else 0


def growth(served: Iterable[Served]) -> Growth:
    """How a queue that never emptied grew during the load."""
    requests = sorted(served)
    if len(requests) < _FEWEST_REQUESTS:
        return Growth()
    dues, latencies = [request.due for request in requests], _latencies(requests)
    few, half = max(3, len(requests) // 20), len(requests) // 2
    span_s = statistics.median(dues[-few:]) - statistics.median(dues[:few])
    first, last = statistics.median(latencies[:few]), statistics.median(latencies[-few:])
    growth_s = last - first
    if span_s <= 0 or growth_s < max(_LEAST_SLOPE / 2 * span_s, _LEAST_GROWTH * first):
        return Growth()
    # Random arrivals bunch, and a queue that keeps up may by chance be this many seconds long at the end.
    gaps = [later - earlier for earlier, later in zip(dues, dues[1:])]
    noise_s = _NOISE_ERRORS * statistics.pstdev(gaps) * math.sqrt(len(gaps))
    last_third = sorted(latencies[-len(requests) // 3 :])
    never_emptied = last_third[len(last_third) // 10] > first + growth_s / 4
    middle = statistics.median(latencies[half - few // 2 : half + few // 2 + 1])
    kept_growing = growth_s > _CLEAR_SLOPE * span_s or last - middle > growth_s / 6
    is_clear = growth_s > max(noise_s, _LEAST_SLOPE * span_s) and kept_growing
    return Growth(growth_s / span_s, is_clear) if never_emptied else Growth()
