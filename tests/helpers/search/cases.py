"""Searches whose true answer is known, on measured curves that are split into a tuning part and a held-out part.

Change the strategy by what the tuning part shows. The held-out part is only for the figures in docs/performance.md.
"""

import csv
import hashlib
import math
import random
import statistics
from pathlib import Path
from typing import NamedTuple

from slurm_bench.node.simulator.batching import LatencyCurve
from tests.helpers.search import curves, virtual

MOST = 1024
"""The search's default upper bound."""
TTFT, TPOT = "ttft_p90_ms", "tpot_p90_ms"
AS_MEASURED = ON_TTFT, ON_TPOT = "Measured, p90 TTFT", "Measured, p90 TPOT"
MADE_UP = DIP, CLIFF = "A dip", "A cliff in throughput"
_SPREAD = {TTFT: 0.09, TPOT: 0.03}
"""The standard deviation of a request's latency in `virtual.Replayed`, as a logarithm."""
_P90 = statistics.NormalDist().inv_cdf(0.9)
_LEAST_SLOPE_PAST_THE_END = 0.5


class Measured(NamedTuple):
    name: str
    isl: int
    osl: int
    curve: str

    @property
    def is_held_out(self):
        """A hash of the name picks about half. The curves that the tests use are never held out."""
        return hashlib.sha256(self.name.encode()).digest()[0] % 2 == 0 and self.curve not in curves.MEASURED.values()

    @property
    def levels(self):
        return [int(level) for level, _, _ in _knots(self.curve)]


class Case(NamedTuple):
    """One limit on one curve."""

    kind: str
    measured: Measured
    curve: str
    figure: str
    limit: float
    seed: int

    @property
    def where(self):
        return f"{self.figure} <= {self.limit:.4g}"

    @property
    def point(self):
        return virtual.planned({"where": self.where}, isl=self.measured.isl, osl=self.measured.osl)

    def server(self):
        return virtual.Replayed(self.curve, seed=self.seed)

    def excess(self, level):
        """The share by which the true figure at this concurrency is over the limit."""
        return p90_ms(LatencyCurve(self.curve), self.figure, level) / self.limit - 1

    def requests_per_s(self, level):
        replay = LatencyCurve(self.curve)
        return level / (replay.ttft(level, 0) + (self.measured.osl - 1) * replay.tpot(level, 0))

    def best(self):
        """The concurrency with the most throughput, of all that are truly within the limit."""
        return max((level for level in range(1, MOST + 1) if self.excess(level) <= 0), key=self.requests_per_s)


def p90_ms(replay, figure, level):
    median_s = replay.ttft(level, 0) if figure == TTFT else replay.tpot(level, 0)
    return 1000 * median_s * math.exp(_P90 * _SPREAD[figure])


def measured_curves():
    lines = Path(__file__).with_name("measured_curves.csv").read_text().splitlines()
    rows = csv.DictReader(line for line in lines if not line.startswith("#"))
    return [Measured(row["name"], int(row["isl"]), int(row["osl"]), row["curve"]) for row in rows]


def _knots(curve):
    return [tuple(map(float, knot.split(":"))) for knot in curve.split("/")]


def _text(knots):
    return "/".join(":".join(f"{number:.6g}" for number in knot) for knot in knots)


def _extended(curve):
    """Past its last measured point, a latency keeps its slope, but grows at least as the square root of the load."""
    knots = _knots(curve)
    (before, *earlier), (last, *latest) = knots[-2:]
    slopes = [math.log(late / early, last / before) for early, late in zip(earlier, latest, strict=True)]
    doubled = [late * 2 ** max(slope, _LEAST_SLOPE_PAST_THE_END) for late, slope in zip(latest, slopes, strict=True)]
    return _text([*knots, (2 * last, *doubled)])


def _stepped(curve, after, until, below=(1, 1), above=(1, 1)):
    """The curve with its TTFT and TPOT multiplied by `below` up to one concurrency, and by `above` from another."""
    replay = LatencyCurve(curve)
    levels = {after, until, 4 * MOST, *(level for level, _, _ in _knots(curve) if not after < level < until)}
    factors = {level: below if level <= after else above for level in sorted(levels)}
    return _text(
        (level, 1000 * replay.ttft(level, 0) * ttft, 1000 * replay.tpot(level, 0) * tpot)
        for level, (ttft, tpot) in factors.items()
    )


def _between(chance, low, high):
    return math.exp(chance.uniform(math.log(low), math.log(high)))


def cases_of(measured, draws):
    """For each draw, the curve as it was measured under a limit on each latency, and two made-up changes to it."""
    curve, last = _extended(measured.curve), measured.levels[-1]
    for draw in range(draws):
        chance = random.Random(f"{measured.name}/{draw}")

        def case(kind, changed, figure, level, chance=chance):
            limit = float(f"{p90_ms(LatencyCurve(changed), figure, level):.4g}")
            return Case(kind, measured, changed, figure, limit, chance.randrange(2**32))

        # The limit is the curve's own figure at a random concurrency of its measured range.
        yield case(ON_TTFT, curve, TTFT, _between(chance, 16, last))
        yield case(ON_TPOT, curve, TPOT, _between(chance, 16, last))

        # Low loads are slower, so the limit holds only from some concurrency up.
        level = _between(chance, 48, last)
        until = round(level / _between(chance, 1.5, 3))
        slower = (
            _between(chance, 1.2, 3) * p90_ms(LatencyCurve(curve), TTFT, level) / p90_ms(LatencyCurve(curve), TTFT, 1)
        )
        yield case(DIP, _stepped(curve, until // 2, until, below=(slower, 1)), TTFT, level)

        # TPOT jumps before TTFT reaches its limit, so throughput rises until a cliff.
        level = round(_between(chance, 24, last / 2))
        cliff = _stepped(curve, level, level + 1, above=(1, _between(chance, 2, 4)))
        yield case(CLIFF, cliff, TTFT, level * _between(chance, 1.5, 3))
