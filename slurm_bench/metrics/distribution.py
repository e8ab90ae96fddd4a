"""Compute the mean, the standard deviation and the percentiles of a latency from its histogram."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

PERCENTILES = (50, 90, 99)
STATISTICS = ("mean", "std", *(f"p{percentile}" for percentile in PERCENTILES))


def histogram(values: Iterable[float]) -> Counter[float]:
    """Count how often each value occurs, leaving out NaN."""
    return Counter(value for value in values if not math.isnan(value))


class Distribution:
    """The distribution of a histogram. `counts` says how often each value occurred, and must not be empty."""

    def __init__(self, counts: Counter[Any]) -> None:
        self._values = sorted(counts)
        self._ranks = list(accumulate(counts[value] for value in self._values))
        self.size = self._ranks[-1]
        self.mean = math.fsum(value * n for value, n in counts.items()) / self.size
        self.std = math.sqrt(math.fsum((value - self.mean) ** 2 * n for value, n in counts.items()) / self.size)

    def quantile(self, share: float) -> float:
        """Return the quantile at `share`, which is clamped to 0..1. It is interpolated linearly, as numpy's is."""
        at = (self.size - 1) * min(max(share, 0), 1)
        low, high = (self._values[bisect_right(self._ranks, rank)] for rank in (math.floor(at), math.ceil(at)))
        return float(low + (high - low) * (at - math.floor(at)))

    def count_above(self, threshold: float) -> int:
        not_above = bisect_right(self._values, threshold)
        return int(self.size - (self._ranks[not_above - 1] if not_above else 0))


def summary(counts: Counter[Any], unit: float = 1) -> dict[str, float | None]:
    """Return each of the `STATISTICS` of a histogram, multiplied by `unit`. All are None if the histogram is empty."""
    if not counts:
        return dict.fromkeys(STATISTICS)
    overall = Distribution(counts)
    values = [overall.mean, overall.std, *(overall.quantile(percentile / 100) for percentile in PERCENTILES)]
    return {name: value * unit for name, value in zip(STATISTICS, values)}
