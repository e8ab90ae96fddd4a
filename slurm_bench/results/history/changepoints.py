"""Find the change points of a figure that is measured again and again. docs/comparing.md describes the method."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from statistics import median
from typing import NamedTuple

from slurm_bench.results.comparison import noise

LASTING = 3
"""How many runs in a row make a change last."""
_SMALLEST = 0.02
_FALSE_ALARMS = 0.03
"""The share of unchanged histories that may show a change, whatever their number of points and runs."""
_SPIKE = 3.5
"""A run that lies this many standard deviations from its neighbours on both sides is a bad night."""
_FLOOR = 1e-3
"""A figure of zero counts as this share of the largest, so that it has a logarithm."""


class Step(NamedTuple):
    at: int
    before: float
    after: float
    is_lasting: bool
    """If not, it is too near the end to tell."""


def _without_spikes(logs: Sequence[float], deviation: float) -> list[int]:
    """The positions of the runs that are not among one or two bad nights. The median of five keeps a real step."""
    kept = list(range(len(logs)))

    def is_spike(at: int) -> bool:
        reach = min(LASTING - 1, at, len(kept) - 1 - at)
        usual = median(logs[other] for other in kept[at - reach : at + reach + 1])
        return abs(logs[kept[at]] - usual) > _SPIKE * deviation

    while spikes := set(filter(is_spike, range(len(kept)))):
        kept = [position for at, position in enumerate(kept) if at not in spikes]
    return kept


def _splits(sums: Sequence[float], start: int, end: int, least_score: float) -> Iterator[int]:
    """Split where the means before and after differ most, if they differ enough, and go on within both parts."""

    def score(at: int) -> float:
        before, after = at - start, end - at
        difference = (sums[end] - sums[at]) / after - (sums[at] - sums[start]) / before
        return abs(difference) / math.sqrt(1 / before + 1 / after)

    best = max(range(start + 1, end), key=score, default=None)
    if best is not None and score(best) > least_score:
        yield from _splits(sums, start, best, least_score)
        yield best
        yield from _splits(sums, best, end, least_score)


def find(values: Sequence[float], scatter: noise.StartNoise, tracks: int = 1, precision: float = 0) -> list[Step]:
    """The change points of one of a history's `tracks`. A change must also exceed a search's `precision`."""
    if len(values) < 2 or max(values) <= 0:
        return []
    floor = _FLOOR * max(values)
    logs = [math.log(max(value, floor)) for value in values]
    kept = _without_spikes(logs, scatter.deviation)
    chance = _FALSE_ALARMS / 2 / tracks / (len(kept) - 1)
    least_score = noise.deviations(chance, scatter.freedom) * scatter.deviation
    sums = [0.0, *accumulate(logs[at] for at in kept)]
    edges = [0, *_splits(sums, 0, len(kept), least_score), len(kept)]
    levels = [median(values[at] for at in kept[start:end]) for start, end in pairwise(edges)]
    return [
        Step(kept[edge], before, after, len(values) - kept[edge] >= LASTING)
        for edge, (before, after) in zip(edges[1:], pairwise(levels), strict=False)
        if abs(after - before) > max(_SMALLEST, precision) * before
    ]
