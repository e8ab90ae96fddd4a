"""Find the change points of a time series by binary segmentation. docs/topics/comparing.md describes the method."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from statistics import median
from typing import NamedTuple

from slurm_bench.results.comparison import noise

LASTING = 3
"""A change counts as lasting once it has held for this many runs in a row."""
_SMALLEST_CHANGE = 0.02
"""The smallest relative change that is reported."""
_FALSE_ALARMS = 0.03
"""The fraction of unchanged histories that may show a change, whatever their number of points and runs."""
_SPIKE = 3.5
"""A run that lies this many standard deviations from the median of the runs around it is an outlier."""
_FLOOR = 1e-3
"""A value of zero counts as this fraction of the largest value, so that it has a logarithm."""


class ChangePoint(NamedTuple):
    """A step in a time series: the index of its first value, and the medians before and after it."""

    at: int
    before: float
    after: float
    is_lasting: bool
    """False if the step is too near the end of the time series to know whether it lasts."""


def _without_spikes(logs: Sequence[float], deviation: float) -> list[int]:
    """Return the indices of the runs that are not outliers.

    Each run is compared with the median of the five around it, which finds one or two bad runs but keeps a real step.
    """
    kept = list(range(len(logs)))

    def is_spike(index: int) -> bool:
        reach = min(LASTING - 1, index, len(kept) - 1 - index)
        usual = median(logs[other] for other in kept[index - reach : index + reach + 1])
        return abs(logs[kept[index]] - usual) > _SPIKE * deviation

    while spikes := set(filter(is_spike, range(len(kept)))):
        kept = [position for index, position in enumerate(kept) if index not in spikes]
    return kept


def _splits(sums: Sequence[float], start: int, end: int, least_score: float) -> Iterator[int]:
    """Yield the index where the means before and after differ most, if they differ enough, and recurse on both parts.

    `sums` are the prefix sums of the values, and only the values from `start` to `end` are searched.
    """

    def score(at: int) -> float:
        before, after = at - start, end - at
        difference = (sums[end] - sums[at]) / after - (sums[at] - sums[start]) / before
        return abs(difference) / math.sqrt(1 / before + 1 / after)

    best = max(range(start + 1, end), key=score, default=None)
    if best is not None and score(best) > least_score:
        yield from _splits(sums, start, best, least_score)
        yield best
        yield from _splits(sums, best, end, least_score)


def find(
    values: Sequence[float], scatter: noise.StartNoise, series_count: int = 1, precision: float = 0
) -> list[ChangePoint]:
    """Return the steps in one time series.

    `series_count` is the number of time series in the history, for which the test is widened. A step must also exceed
    `precision`, which is that of the search if the values are a search's answers.
    """
    if len(values) < 2 or max(values) <= 0:
        return []
    floor = _FLOOR * max(values)
    logs = [math.log(max(value, floor)) for value in values]
    kept = _without_spikes(logs, scatter.deviation)
    chance = _FALSE_ALARMS / 2 / series_count / (len(kept) - 1)
    least_score = noise.critical_value(chance, scatter.freedom) * scatter.deviation
    sums = [0.0, *accumulate(logs[index] for index in kept)]
    edges = [0, *_splits(sums, 0, len(kept), least_score), len(kept)]
    medians = [median(values[index] for index in kept[start:end]) for start, end in pairwise(edges)]
    return [
        ChangePoint(kept[edge], before, after, len(values) - kept[edge] >= LASTING)
        for edge, (before, after) in zip(edges[1:], pairwise(medians), strict=False)
        if abs(after - before) > max(_SMALLEST_CHANGE, precision) * before
    ]
