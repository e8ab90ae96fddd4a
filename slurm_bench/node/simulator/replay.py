"""Timing that follows a given curve of latency against the requests in flight, with noise."""

from __future__ import annotations

import math
import random
from bisect import bisect_left

_DRIFTS_EVERY_S = 10
_TTFT_NOISE = 3


class Replay:
    """`curve` is CONCURRENCY:TTFT_MS:TPOT_MS/..., from the lowest concurrency up. Times are in seconds."""

    def __init__(self, curve: str, noise: float = 0, drift: float = 0, seed: float = 0) -> None:
        knots = [[math.log(float(number)) for number in knot.split(":")] for knot in curve.split("/")]
        self._levels, self._ttfts, self._tpots = zip(*knots)
        if len(knots) < 2 or any(later <= earlier for earlier, later in zip(self._levels, self._levels[1:])):
            raise ValueError("a curve needs two concurrencies or more, in rising order")
        self._noise, self._drift = noise, drift
        self._chance = random.Random(seed)
        self._period, self._factor = -1, 1.0

    def _at(self, values: tuple[float, ...], in_flight: int) -> float:
        """Straight on logarithmic axes, and flat below the first knot."""
        levels = self._levels
        level = max(math.log(max(in_flight, 1)), levels[0])
        after = min(max(bisect_left(levels, level), 1), len(levels) - 1)
        share = (level - levels[after - 1]) / (levels[after] - levels[after - 1])
        return math.exp(values[after - 1] + share * (values[after] - values[after - 1])) / 1000

    def _drifted(self, now: float) -> float:
        if (period := int(now // _DRIFTS_EVERY_S)) != self._period:
            self._period, self._factor = period, self._chance.lognormvariate(0, self._drift)
        return self._factor

    def ttft(self, in_flight: int, now: float) -> float:
        own = self._chance.lognormvariate(0, _TTFT_NOISE * self._noise)
        return self._at(self._ttfts, in_flight) * self._drifted(now) * own

    def tpot(self, in_flight: int, now: float) -> float:
        return self._at(self._tpots, in_flight) * self._drifted(now)

    def slowness(self) -> float:
        """One request's own factor on its TPOT."""
        return self._chance.lognormvariate(0, self._noise)
