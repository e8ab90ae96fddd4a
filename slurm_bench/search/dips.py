"""Find a dip in latency: a range of levels that meet the SLO, above a level that breaks it.

An engine may be slow at small batches, so a load that breaks the SLO does not rule out every higher one. `DipSurvey`
proposes levels at which to look for a dip. Once a trial has hit one, `floor_level` moves the search up into it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from slurm_bench.contract.search import TrialKind

# Ratios between two levels:
_CLEARLY_APART = 1.3
"""Levels that are closer than this may disagree about the SLO by noise alone."""
_NEAR = 1.12
"""A trial also speaks for the levels that are this close to it."""
_STRIDE = 2
"""The survey climbs by this factor."""
_WIDEST_GAP = 2.5
"""A wider gap between two samples gets a trial in its middle, whatever the samples show."""
_NARROWEST_GAP = 1.25
"""A narrower gap is not explored."""
# Excesses, which are logarithms of a metric over its threshold:
_PROMISING = 0.03
"""A coarse trial with less excess than this is worth a verdict trial."""
_CLEARLY_OVER = 0.12
"""With more excess than this, a level is clearly over the SLO."""
_CLEAR_FALL = 0.1
"""An excess that drops by this much from one level to a higher one has clearly fallen."""
_HOPELESS_RISE = math.log(8)
"""The survey stops climbing once the excess has grown by this much since its first sample."""
_STEEPEST_FALL = 0.8
"""Within a gap, the excess is assumed to fall by at most this much times the logarithm of the gap's ratio."""


class Sample(NamedTuple):
    """What one trial says about one SLO."""

    level: float
    excess: float
    """The logarithm of the metric over its threshold, which is negative within the SLO."""
    kind: TrialKind
    is_rough: bool
    throughput: float
    """The metric that the search maximizes, or 0 if the trial did not give it."""


def floor_level(samples: Sequence[Sample], lower_bound: float) -> float:
    """Return the level above which the search goes on, if a load met the SLO although a clearly lower one broke it.

    The floor lies between those two loads. It is 0 if no dip has shown, or if the dip gives less throughput than a
    lower load. If the search's `lower_bound` broke the SLO, any higher load that met it counts, however near.
    """
    broken = [sample for sample in samples if sample.excess > 0]
    floor = previous_pass = best_throughput = 0.0
    for passed in sorted(sample for sample in samples if sample.excess <= 0 and not _is_refuted(sample, broken)):
        hump = [sample for sample in broken if previous_pass < sample.level < passed.level]
        if passed.is_rough and any(sample.kind != TrialKind.COARSE for sample in hump):
            continue  # A rough pass may only have begun well, so it does not outweigh a verdict or a full trial.
        if any(sample.level * _CLEARLY_APART < passed.level or sample.level <= lower_bound for sample in hump):
            if 0 < passed.throughput < best_throughput:
                continue
            hump_end = max(sample.level for sample in hump)
            floor = max(hump_end, min(math.sqrt(hump_end * passed.level), passed.level / _NEAR))
        previous_pass, best_throughput = passed.level, max(best_throughput, passed.throughput)
    return floor


def _is_refuted(passed: Sample, broken: Sequence[Sample]) -> bool:
    """Return whether a trial at the same level as `passed`, or a full trial a little below it, broke the SLO."""
    if passed.kind == TrialKind.FULL:
        return False
    near = [sample for sample in broken if passed.level / _CLEARLY_APART <= sample.level <= passed.level]
    return any(sample.kind == TrialKind.FULL or sample.level == passed.level for sample in near)


class DipSurvey:
    """Proposes levels that may meet the SLO, above the level `start` that broke it and up to `highest`."""

    def __init__(self, samples: Sequence[Sample], start: float, highest: float) -> None:
        # Rough samples come first, so that a measured one at the same level replaces them.
        best_at = {sample.level: sample for sample in sorted(samples, key=lambda sample: not sample.is_rough)}
        self._samples = sorted(sample for sample in best_at.values() if start <= sample.level <= highest)
        self._start, self._highest = start, highest

    def level_to_confirm(self) -> float | None:
        """Return the level of a coarse trial that seemed to meet the SLO, and has no verdict or full trial near it."""
        confirmed = [sample.level for sample in self._samples if sample.kind != TrialKind.COARSE]
        promising = [
            sample
            for sample in self._samples
            if all(abs(math.log(sample.level / level)) > math.log(_NEAR) for level in confirmed)
            if sample.level > _CLEARLY_APART * self._start and sample.excess < _PROMISING
        ]
        return min(promising, key=lambda sample: sample.excess).level if promising else None

    def levels_to_explore(self, at_least: float) -> Iterator[float]:
        """Yield the levels for coarse trials, the most promising first.

        They are: the valleys that come close to the SLO, the middle of each wide gap, one stride above the highest
        sample, and the other valleys. The strides reach `at_least` unless the metric grows eightfold before that, and
        go on until the metric rises.
        """
        if not self._samples:
            return
        valleys = sorted(self._valleys())
        yield from (level for excess, level in valleys if excess < _CLEARLY_OVER)
        for lower, upper in zip(self._samples, self._samples[1:]):
            if upper.level > _WIDEST_GAP * lower.level and _STRIDE * lower.level <= at_least:
                yield math.sqrt(lower.level * upper.level)
        top = self._samples[-1]
        is_far_enough = top.level >= at_least or top.excess > self._samples[0].excess + _HOPELESS_RISE
        if top.level * _NARROWEST_GAP < self._highest and not (is_far_enough and self._rises_to(top)):
            yield min(_STRIDE * top.level, self._highest)
        yield from (level for _, level in valleys)

    def _rises_to(self, top: Sample) -> bool:
        """Return whether the highest sample is clearly over the SLO, and the metric was not falling on the way."""
        lower = [sample for sample in self._samples if sample.level * _CLEARLY_APART < top.level]
        return top.excess > _CLEARLY_OVER and (not lower or top.excess > lower[-1].excess - _CLEAR_FALL)

    def _valleys(self) -> Iterator[tuple[float, float]]:
        """Yield the gaps in which the SLO could be met, because the metric has fallen or is flat just above the SLO.

        Each is given as the lesser excess at its two ends, and the level in its middle.
        """
        crest = -math.inf
        for lower, upper in zip(self._samples, self._samples[1:]):
            crest = max(crest, lower.excess)
            least, ratio = min(lower.excess, upper.excess), upper.level / lower.level
            has_fallen = least < min(crest - _CLEAR_FALL, _STEEPEST_FALL * math.log(ratio))
            is_flat = ratio > _CLEARLY_APART**2 and max(lower.excess, upper.excess) < _CLEARLY_OVER
            if is_flat or (has_fallen and ratio > _NARROWEST_GAP):
                yield least, math.sqrt(lower.level * upper.level)
