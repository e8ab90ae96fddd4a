"""Draw noisy latencies from a given curve of TTFT and TPOT against the number of requests in flight."""

from __future__ import annotations

import math
import random
from bisect import bisect_left

_DRIFTS_EVERY_S = 10
"""How often the drift, a factor on all latencies, is drawn anew."""
_TTFT_NOISE = 3
"""The noise of TTFT as a multiple of the noise of TPOT."""


class LatencyCurve:
    """A latency curve with noise. Its methods take and return seconds.

    `curve` is CONCURRENCY:TTFT_MS:TPOT_MS/..., from the lowest concurrency up. `noise` is the log-normal spread of each
    request's TPOT, and `drift` the spread of a factor that all latencies share.
    """

    def __init__(self, curve: str, noise: float = 0, drift: float = 0, seed: float = 0) -> None:
        knots = [[math.log(float(number)) for number in knot.split(":")] for knot in curve.split("/")]
        self._levels, self._ttfts, self._tpots = zip(*knots)
        if len(knots) < 2 or any(later <= earlier for earlier, later in zip(self._levels, self._levels[1:])):
            raise ValueError("a curve needs two concurrencies or more, in rising order")
        self._noise, self._drift = noise, drift
        self._rng = random.Random(seed)
        self._period, self._factor = -1, 1.0

    def _interpolate(self, values: tuple[float, ...], in_flight: int) -> float:
        """Interpolate linearly on log-log axes. The curve is flat below the first knot, and extended past the last."""
        levels = self._levels
        level = max(math.log(max(in_flight, 1)), levels[0])
        after = min(max(bisect_left(levels, level), 1), len(levels) - 1)
        share = (level - levels[after - 1]) / (levels[after] - levels[after - 1])
        return math.exp(values[after - 1] + share * (values[after] - values[after - 1])) / 1000

    def _drift_factor(self, now: float) -> float:
        if (period := int(now // _DRIFTS_EVERY_S)) != self._period:
            self._period, self._factor = period, self._rng.lognormvariate(0, self._drift)
        return self._factor

    def ttft(self, in_flight: int, now: float) -> float:
        noise = self._rng.lognormvariate(0, _TTFT_NOISE * self._noise)
        return self._interpolate(self._ttfts, in_flight) * self._drift_factor(now) * noise

    def tpot(self, in_flight: int, now: float) -> float:
        return self._interpolate(self._tpots, in_flight) * self._drift_factor(now)

    def slowness(self) -> float:
        """Draw the factor on one request's TPOT."""
        return self._rng.lognormvariate(0, self._noise)
