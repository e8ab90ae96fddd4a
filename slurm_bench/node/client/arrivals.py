"""When the requests of a load at a rate are due. Every process of the client draws the same times from the seed."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator
from itertools import accumulate, count, islice

from slurm_bench.contract.plan import LoadPlan

_BLOCK = 4096


def _gaps(load: LoadPlan, seed: str) -> Iterator[float]:
    assert load.rate
    chance = random.Random(seed)
    if load.arrival == "constant":
        return (1 / load.rate for _ in count())
    if load.burstiness == 1:
        return (chance.expovariate(load.rate) for _ in count())
    return (chance.gammavariate(load.burstiness, 1 / (load.rate * load.burstiness)) for _ in count())


def endless(load: LoadPlan, seed: str) -> Iterator[float]:
    """Seconds from the first arrival."""
    return accumulate(_gaps(load, seed), initial=0.0)


def at_exact_rate(load: LoadPlan, seed: str, requests: int) -> Iterator[float]:
    """Like `endless`, but stretched so that the first `requests` arrive at exactly the load's rate.

    A hundred Poisson arrivals miss their rate by 10% on average, and the point would be of another load than it says.
    """
    return accumulate(_stretched(load, _gaps(load, seed), requests - 1), initial=0.0)


def _stretched(load: LoadPlan, gaps: Iterator[float], left: int) -> Iterator[float]:
    assert load.rate
    while left > 0:
        block = list(islice(gaps, left if left < 2 * _BLOCK else _BLOCK))
        scale = len(block) / load.rate / (math.fsum(block) or math.inf)
        yield from (gap * scale for gap in block)
        left -= len(block)
    yield from gaps
