"""Draw the arrival times of a load at a rate. Every shard draws the same times from the seed, and takes its share."""

import math
import random
from collections.abc import Iterator
from itertools import accumulate, count, islice

from slurm_bench.contract.plan import LoadPlan

_BLOCK = 4096
"""The number of gaps that are rescaled together, so that a long load's gaps are never all in memory."""


def _draw_gaps(load: LoadPlan, seed: str) -> Iterator[float]:
    assert load.rate
    rng = random.Random(seed)
    if load.arrival == "constant":
        return (1 / load.rate for _ in count())
    if load.burstiness == 1:
        return (rng.expovariate(load.rate) for _ in count())
    return (rng.gammavariate(load.burstiness, 1 / (load.rate * load.burstiness)) for _ in count())


def endless(load: LoadPlan, seed: str) -> Iterator[float]:
    """Return an endless series of arrival times, in seconds from the first arrival."""
    return accumulate(_draw_gaps(load, seed), initial=0.0)


def at_exact_rate(load: LoadPlan, seed: str, requests: int) -> Iterator[float]:
    """Return arrival times like `endless`, but rescaled so that the first `requests` arrive at exactly the load's rate.

    A hundred Poisson arrivals miss their rate by 10% on average, so the point would measure another rate than it names.
    """
    return accumulate(_rescale_gaps(load, _draw_gaps(load, seed), requests - 1), initial=0.0)


def _rescale_gaps(load: LoadPlan, gaps: Iterator[float], left: int) -> Iterator[float]:
    assert load.rate
    while left > 0:
        block = list(islice(gaps, left if left < 2 * _BLOCK else _BLOCK))
        scale = len(block) / load.rate / (math.fsum(block) or math.inf)
        yield from (gap * scale for gap in block)
        left -= len(block)
    yield from gaps
