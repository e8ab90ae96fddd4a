"""Find the peak of throughput. If throughput falls before the SLO breaks, the best load lies below the crossing.

As in `curves.py`, levels and throughputs are compared as logarithms, and a slope is one on logarithmic axes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from slurm_bench.contract.search import Trial
from slurm_bench.search.bracket import Bracket
from slurm_bench.search.curves import THROUGHPUT_SLOPE, Knot, knots_for
from slurm_bench.search.grid import Grid

_MAX_PEAK_ERROR = 0.05
"""A peak whose throughput has a larger standard error than this gets a verdict trial."""
_SAME_LEVEL = math.log(1.08)
"""Knots that are closer than this count as one level, as a slope between them would be noise."""
_FLAT_SLOPE = 0.15
"""Throughput that rises less steeply than this has levelled off, and may hide a peak."""
_STEEPEST_RISE = 1.0
"""Throughput grows at most as fast as the load."""
_FALL_PAST_THE_END = -1.0
"""Beyond the last knot, throughput is allowed to fall at least this steeply."""
_CLIFF_SHORTFALL = math.log(1.25)
"""Where throughput falls this far behind its usual rise between two knots, a cliff may lie between them."""
_LOW_ENOUGH = 4
"""Until a trial lies this factor below the best level, all trials may lie past a cliff."""
_LOOK_BELOW = 6
"""In that case, one trial is sent this factor below the best level."""
_MIN_GAP = 4
"""A hidden peak is sought only in a gap that is wider than this many times the search's precision."""
_MIN_GAIN_WITHOUT_FALL = 2.5
"""Until throughput has fallen, a hidden peak is sought only for a gain of this many times the search's precision."""


def _slope(lower: Knot, upper: Knot) -> float:
    return (upper.log_value - lower.log_value) / (upper.log_level - lower.log_level)


def _extrapolate(knot: Knot, slope: float, log_level: float) -> float:
    """Return the logarithm of the throughput at `log_level`, on a line with this slope through the knot."""
    return knot.log_value + slope * (log_level - knot.log_level)


def _cliffs(knots: list[Knot]) -> list[tuple[Knot, Knot]]:
    """Return the pairs of neighbours between which throughput fell far behind its usual rise."""
    most_precise = {knot.log_level: knot for knot in sorted(knots, key=lambda knot: -knot.error)}
    ordered = sorted(most_precise.values())
    return [
        (lower, upper)
        for lower, upper in zip(ordered, ordered[1:])
        if upper.log_value < _extrapolate(lower, THROUGHPUT_SLOPE["concurrency"], upper.log_level) - _CLIFF_SHORTFALL
    ]


def _one_knot_per_level(knots: list[Knot]) -> list[Knot]:
    """Keep only the most precise of the knots at nearly one level, but always both sides of a narrow cliff."""
    narrow = [(lower, upper) for lower, upper in _cliffs(knots) if upper.log_level - lower.log_level <= 2 * _SAME_LEVEL]
    kept = list({knot for pair in narrow for knot in pair})
    for knot in sorted(knots, key=lambda knot: knot.error):
        if all(abs(knot.log_level - other.log_level) > _SAME_LEVEL for other in kept):
            kept.append(knot)
    return sorted(kept)


def _coarse_trials_overstate(bracket: Bracket) -> bool:
    """Return whether a coarse trial gave clearly more throughput than a longer trial at nearly its level allows."""
    name = bracket.parameters.maximize
    longer_knots = knots_for(name, [trial for trial in bracket.sent if not trial.is_coarse])
    return any(
        coarse.log_value > _extrapolate(longer, _STEEPEST_RISE, coarse.log_level) + _CLIFF_SHORTFALL / 2
        for coarse in knots_for(name, [trial for trial in bracket.sent if trial.is_coarse])
        for longer in longer_knots
        if 0 <= coarse.log_level - longer.log_level <= _SAME_LEVEL
    )


def _trials_with_throughput(bracket: Bracket, trusts_coarse_trials: bool) -> list[Trial]:
    """Return the trials up to the evidence that give a throughput. At one level, a reliable one replaces the rough."""
    highest = bracket.evidence.level if bracket.evidence else math.inf
    served = [trial for trial in bracket.trials if trial.level <= highest and not trial.problem]
    if not trusts_coarse_trials:
        served = [trial for trial in served if not trial.is_coarse]
    if bracket.is_cliff:
        served = [trial for trial in served if trial.level < bracket.ceiling]
    estimates = [(trial, trial.estimate(bracket.parameters.maximize)) for trial in served]
    known = [(trial, estimate) for trial, estimate in estimates if estimate and estimate.is_two_sided]
    reliable_levels = {trial.level for trial, estimate in known if estimate.is_reliable}
    return [trial for trial, estimate in known if estimate.is_reliable or trial.level not in reliable_levels]


class Peak:
    """The highest throughput among a bracket's trials, and the levels at which a higher one may be hidden."""

    def __init__(self, bracket: Bracket) -> None:
        self._bracket = bracket
        self._parameters = parameters = bracket.parameters
        self._margin = math.log(1 + parameters.precision)
        """The search's precision as a logarithm. A throughput that differs by more is clearly higher or lower."""
        self._grid = Grid(parameters)
        self.trusts_coarse_trials = not _coarse_trials_overstate(bracket)
        """False once a coarse trial has overstated the throughput. Coarse trials are then left out here."""
        self._trials = _trials_with_throughput(bracket, self.trusts_coarse_trials)
        self._all_knots = knots_for(parameters.maximize, self._trials)
        self._knots = _one_knot_per_level(self._all_knots)

    @property
    def _top(self) -> Knot:
        """The knot with the most throughput. There must be at least one knot."""
        return max(self._knots, key=lambda knot: knot.log_value)

    def _is_clearly_below(self, knot: Knot, other: Knot) -> bool:
        return knot.log_value < other.log_value - self._margin

    @property
    def is_passed(self) -> bool:
        """Whether the highest level gives clearly less throughput than a lower one."""
        return bool(self._knots) and self._is_clearly_below(self._knots[-1], self._top)

    @property
    def level(self) -> float:
        """The level with the most throughput so far."""
        return math.exp(self._top.log_level)

    @property
    def evidence(self) -> Trial:
        """The nearest trial above the peak that gives clearly less throughput. It exists only if `is_passed`."""
        top = self._top
        past = next(k for k in self._knots if k.log_level > top.log_level and self._is_clearly_below(k, top))
        return min(self._trials, key=lambda trial: abs(math.log(trial.level) - past.log_level))

    @property
    def is_confirmed(self) -> bool:
        """Whether the fall past the peak rests on more than a coarse trial's rough estimate."""
        evidence = self.evidence
        has_longer_trial = any(trial.level == evidence.level and not trial.is_coarse for trial in self._bracket.sent)
        return has_longer_trial or evidence.estimates.metrics[self._parameters.maximize].is_reliable

    def is_reached_by(self, answer: Trial) -> bool:
        """Return whether the answer has so nearly the peak's throughput that a second answer is not worth its time."""
        enough = self._top.log_value - self._margin / 2
        return any(knot.log_value >= enough for knot in knots_for(self._parameters.maximize, [answer]))

    def level_near_cliff(self) -> float | None:
        """Return an untried level at which to look for a cliff, at whose edge throughput could be clearly higher."""
        if not self._knots or self._parameters.axis != "concurrency":  # At a rate, throughput is what was offered.
            return None
        tried = {trial.level for trial in self._bracket.sent if self.trusts_coarse_trials or not trial.is_coarse}
        levels = (self._grid.nearest(math.exp(log_level)) for log_level in self._log_levels_near_cliffs())
        return next((level for level in levels if level not in tried), None)

    def _log_levels_near_cliffs(self) -> Iterator[float]:
        top = self._top

        def could_beat_top(knot: Knot, log_level: float) -> bool:
            return _extrapolate(knot, _STEEPEST_RISE, log_level) > top.log_value + self._margin

        # Bisect each cliff, for as long as its gap could hold more throughput than is known.
        for lower, upper in _cliffs(self._all_knots):
            if could_beat_top(lower, upper.log_level):
                yield (lower.log_level + upper.log_level) / 2
        # Every load so far may lie past a cliff. Only one that is far lower can show that.
        lowest = min(trial.level for trial in self._bracket.sent)
        has_looked_below = lowest <= max(self.level / _LOW_ENOUGH, self._parameters.min)
        if self._bracket.has_cheap_coarse_trials and not self.is_passed and not has_looked_below:
            yield top.log_level - math.log(_LOOK_BELOW)
        # Past a cliff, throughput may rise again, and overtake the edge before the SLO breaks.
        last, crossing = self._knots[-1], math.log(self._bracket.crossing)
        is_rising = any(k.log_level > top.log_level and self._is_clearly_below(k, last) for k in self._knots)
        if self.is_passed and is_rising and crossing > last.log_level + _SAME_LEVEL and could_beat_top(last, crossing):
            yield crossing

    def level_near_peak(self) -> float | None:
        """Return a level at which to check the peak, or at which a smooth curve could hide a clearly higher one."""
        if not self._knots:
            return None
        top, parameters = self._top, self._parameters
        if self.is_passed and top.error > _MAX_PEAK_ERROR and not self._has_longer_trial_near(top.log_level):
            return self._grid.nearest(self.level)
        if self.is_passed and top == self._knots[0] and self.level > parameters.min * (1 + parameters.precision):
            lower = self._grid.nearest(self.level / 2)  # The lowest level so far is the best, so the peak may be lower.
            return None if self._has_longer_trial_near(math.log(lower)) else lower
        log_value, log_level = max(self._possible_peaks(), default=(-math.inf, 0))
        min_gain = self._margin if self.is_passed else self._margin * _MIN_GAIN_WITHOUT_FALL
        return self._grid.nearest(math.exp(log_level)) if log_value > top.log_value + min_gain else None

    def _possible_peaks(self) -> Iterator[tuple[float, float]]:
        """Yield the most throughput that each gap between two knots could hold, and where to look, as logarithms.

        A concave curve stays below the line that rises into the gap, and below the line that falls out of it. So it is
        at most as high as the point where the two lines meet.
        """
        knots = self._knots
        for at, (lower, upper) in enumerate(zip(knots, knots[1:])):
            width, across = upper.log_level - lower.log_level, _slope(lower, upper)
            rise = min(_slope(knots[at - 1], lower), _STEEPEST_RISE) if at else _STEEPEST_RISE
            fall = _slope(upper, knots[at + 2]) if at + 2 < len(knots) else min(_FALL_PAST_THE_END, 2 * across)
            if width > _MIN_GAP * self._margin and rise > across > fall and (self.is_passed or across < _FLAT_SLOPE):
                meet_at = (across - fall) / (rise - fall)  # As a share of the gap. The trial keeps away from its ends.
                level = self._grid.nearest(math.exp(lower.log_level + min(max(meet_at, 0.3), 0.75) * width))
                log_level = math.log(level)
                if lower.log_level < log_level < upper.log_level and not self._has_longer_trial_near(log_level):
                    yield lower.log_value + rise * meet_at * width, log_level

    def _has_longer_trial_near(self, log_level: float) -> bool:
        """Return whether a verdict trial or a full trial was sent within the search's precision of a level."""
        return any(abs(math.log(t.level) - log_level) < self._margin and not t.is_coarse for t in self._bracket.sent)
