"""Latency may dip as the load grows, so a load that breaks the limit does not rule out every higher one."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from slurm_bench.contract.search import TrialKind

_APART = 1.3
"""Loads that are closer than this may disagree about the limit by noise alone."""
_NEAR = 1.12
_STRIDE, _WIDEST_GAP, _NARROWEST_GAP = 2, 2.5, 1.25
# These are logarithms of a figure over its limit, as is `Sample.excess`.
_WORTH_A_PROBE, _CLEARLY_OVER, _CLEAR_CHANGE = 0.03, 0.12, 0.1
_HOPELESS_RISE = math.log(8)
_STEEPEST_SLOPE = 0.8


class Sample(NamedTuple):
    """What one trial says about one limit."""

    level: float
    excess: float
    """The logarithm of the figure over its limit, which is negative within the limit."""
    kind: TrialKind
    is_rough: bool
    throughput: float
    """The figure that the search maximizes, or 0 if the trial did not give it."""


def floor_level(samples: Sequence[Sample], lowest: float) -> float:
    """The level above which the search goes on, if a load met the limit although a clearly lower one broke it.

    It lies between those two loads. It is 0 if no dip has shown, or if the dip gives less throughput than a lower load.
    `lowest` is the search's lower bound. If that broke the limit, any higher load that met it counts, however near.
    """
    broken = [sample for sample in samples if sample.excess > 0]
    floor = previous = most_throughput = 0.0
    for passed in sorted(sample for sample in samples if sample.excess <= 0 and not _is_refuted(sample, broken)):
        between = [sample for sample in broken if previous < sample.level < passed.level]
        if passed.is_rough and any(sample.kind != TrialKind.COARSE for sample in between):
            continue  # A scout may only have begun well, so it does not outweigh a probe.
        if any(sample.level * _APART < passed.level or sample.level <= lowest for sample in between):
            if 0 < passed.throughput < most_throughput:
                continue
            hump = max(sample.level for sample in between)
            floor = max(hump, min(math.sqrt(hump * passed.level), passed.level / _NEAR))
        previous, most_throughput = passed.level, max(most_throughput, passed.throughput)
    return floor


def _is_refuted(passed: Sample, broken: Sequence[Sample]) -> bool:
    """Whether a measurement at the same level, or a whole point a little below it, broke the limit."""
    if passed.kind == TrialKind.FULL:
        return False
    near = [sample for sample in broken if passed.level / _APART <= sample.level <= passed.level]
    return any(sample.kind == TrialKind.FULL or sample.level == passed.level for sample in near)


class Survey:
    """Where to look for a load that meets the limit above `start`, which broke it. No level exceeds `most`."""

    def __init__(self, samples: Sequence[Sample], start: float, most: float) -> None:
        best_at = {sample.level: sample for sample in sorted(samples, key=lambda sample: not sample.is_rough)}
        self._samples = sorted(sample for sample in best_at.values() if start <= sample.level <= most)
        self._start, self._most = start, most

    def promising(self) -> float | None:
        """The level of a scout that seemed to meet the limit, and near which no probe has been sent."""
        probed = [sample.level for sample in self._samples if sample.kind != TrialKind.COARSE]
        unprobed = [
            sample
            for sample in self._samples
            if all(abs(math.log(sample.level / level)) > math.log(_NEAR) for level in probed)
            if sample.level > _APART * self._start and sample.excess < _WORTH_A_PROBE
        ]
        return min(unprobed, key=lambda sample: sample.excess).level if unprobed else None

    def levels(self, at_least: float) -> Iterator[float]:
        """The levels to scout, the most promising first.

        They reach `at_least` unless the figure grows eightfold before that, and go on until the figure rises.
        """
        if not self._samples:
            return
        valleys = sorted(self._valleys())
        yield from (level for least, level in valleys if least < _CLEARLY_OVER)
        for lower, upper in zip(self._samples, self._samples[1:]):
            if upper.level > _WIDEST_GAP * lower.level and _STRIDE * lower.level <= at_least:
                yield math.sqrt(lower.level * upper.level)
        top = self._samples[-1]
        is_far_enough = top.level >= at_least or top.excess > self._samples[0].excess + _HOPELESS_RISE
        if top.level * _NARROWEST_GAP < self._most and not (is_far_enough and self._rises_to(top)):
            yield min(_STRIDE * top.level, self._most)
        yield from (level for _, level in valleys)

    def _rises_to(self, top: Sample) -> bool:
        """Whether the figure is clearly over the limit at the highest load, and was not falling on the way there."""
        lower = [sample for sample in self._samples if sample.level * _APART < top.level]
        return top.excess > max(_CLEARLY_OVER, lower[-1].excess - _CLEAR_CHANGE if lower else 0)

    def _valleys(self) -> Iterator[tuple[float, float]]:
        """The gaps in which the figure could meet the limit, as it has fallen or is level just above the limit.

        Each is given as the lesser excess at its two ends, and the level in its middle.
        """
        crest = -math.inf
        for lower, upper in zip(self._samples, self._samples[1:]):
            crest = max(crest, lower.excess)
            least, ratio = min(lower.excess, upper.excess), upper.level / lower.level
            has_fallen = least < min(crest - _CLEAR_CHANGE, _STEEPEST_SLOPE * math.log(ratio))
            is_level = ratio > _APART**2 and max(lower.excess, upper.excess) < _CLEARLY_OVER
            if is_level or (has_fallen and ratio > _NARROWEST_GAP):
                yield least, math.sqrt(lower.level * upper.level)
