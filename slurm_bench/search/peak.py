"""Throughput may fall past a peak, and then the best load lies below the limit."""

from __future__ import annotations

import math
from collections.abc import Iterator

from slurm_bench.contract.search import Trial, TrialKind
from slurm_bench.search.bracket import Bracket
from slurm_bench.search.curves import Knot, knots_of
from slurm_bench.search.grid import Grid

_FIRM_ERROR = 0.05
_SAME_LEVEL = math.log(1.08)
_LEVELLING = 0.15
_STEEPEST_RISE, _STEEPEST_FALL = 1.0, -1.0
_USUAL_RISE = 0.55
_CLIFF = math.log(1.25)
_LOOKS_BELOW, _LOW_ENOUGH = 6, 4


def _slope(first: Knot, second: Knot) -> float:
    return (second.value - first.value) / (second.level - first.level)


def _cliffs(knots: list[Knot]) -> list[tuple[Knot, Knot]]:
    """The neighbours between which throughput fell far behind its usual rise, so that a cliff may lie there."""
    most_precise = {knot.level: knot for knot in sorted(knots, key=lambda knot: -knot.error)}
    ordered = sorted(most_precise.values())
    return [
        (first, second)
        for first, second in zip(ordered, ordered[1:])
        if second.value < first.value + _USUAL_RISE * (second.level - first.level) - _CLIFF
    ]


def _thinned(knots: list[Knot]) -> list[Knot]:
    """Of knots at nearly one level the most precise, as a slope between them would be noise. A cliff keeps both."""
    narrow = [pair for pair in _cliffs(knots) if pair[1].level - pair[0].level <= 2 * _SAME_LEVEL]
    kept = list({knot for pair in narrow for knot in pair})
    for knot in sorted(knots, key=lambda knot: knot.error):
        if all(abs(knot.level - other.level) > _SAME_LEVEL for other in kept):
            kept.append(knot)
    return sorted(kept)


def _scouts_overstate(bracket: Bracket) -> bool:
    """Whether a scout's throughput was clearly more than a probe at the same or a little less load allows."""
    name = bracket.plan.maximize
    scouts = knots_of(name, [trial for trial in bracket.sent if trial.kind == TrialKind.COARSE])
    probes = knots_of(name, [trial for trial in bracket.sent if trial.kind != TrialKind.COARSE])
    return any(
        scout.value > probe.value + _STEEPEST_RISE * (scout.level - probe.level) + _CLIFF / 2
        for scout in scouts
        for probe in probes
        if 0 <= scout.level - probe.level <= _SAME_LEVEL
    )


def _telling(bracket: Bracket, trusts_scouts: bool) -> list[Trial]:
    """The trials up to the limit that give a throughput. At one level, a measured one replaces a rough one."""
    highest = bracket.evidence.level if bracket.evidence else math.inf
    served = [trial for trial in bracket.trials if trial.level <= highest and not trial.problem]
    if not trusts_scouts:
        served = [trial for trial in served if trial.kind != TrialKind.COARSE]
    if bracket.is_cliff:
        served = [trial for trial in served if trial.level < bracket.ceiling]
    estimates = [(trial, trial.estimates.metrics.get(bracket.plan.maximize)) for trial in served]
    known = [(trial, found) for trial, found in estimates if found and found.is_two_sided]
    measured_levels = {trial.level for trial, found in known if found.is_solid}
    return [trial for trial, found in known if found.is_solid or trial.level not in measured_levels]


class Peak:
    def __init__(self, bracket: Bracket) -> None:
        self._plan = plan = bracket.plan
        self._margin = math.log(1 + plan.precision)
        self._grid = Grid(plan)
        self._bracket = bracket
        self._sent = bracket.sent
        self.trusts_coarse_trials = not _scouts_overstate(bracket)
        self._trials = _telling(bracket, self.trusts_coarse_trials)
        self._all_knots = knots_of(plan.maximize, self._trials)
        self._knots = _thinned(self._all_knots)
        self._top = max(self._knots, key=lambda knot: knot.value, default=None)

    @property
    def is_passed(self) -> bool:
        return bool(self._top and self._knots[-1].value < self._top.value - self._margin)

    @property
    def level(self) -> float:
        assert self._top
        return math.exp(self._top.level)

    @property
    def beyond(self) -> Trial:
        """The nearest trial that is clearly past it."""
        assert self._top
        top = self._top
        past = next(knot for knot in self._knots if knot.level > top.level and knot.value < top.value - self._margin)
        return min(self._trials, key=lambda trial: abs(math.log(trial.level) - past.level))

    @property
    def is_confirmed(self) -> bool:
        """Whether more than a scout's guess shows the fall past the peak."""
        beyond = self.beyond
        was_probed = any(trial.level == beyond.level and trial.kind != TrialKind.COARSE for trial in self._sent)
        return was_probed or beyond.estimates.metrics[self._plan.maximize].is_solid

    def is_reached_by(self, answer: Trial) -> bool:
        """Whether the answer has so nearly the peak's throughput that a second answer is not worth its time."""
        assert self._top
        least = self._top.value - self._margin / 2
        return any(knot.value >= least for knot in knots_of(self._plan.maximize, [answer]))

    def cliff_level(self) -> float | None:
        """Where to scout for a cliff at whose edge throughput could be clearly higher than any that is known."""
        if not self._top or self._plan.axis != "concurrency":  # At a rate, throughput is what was offered.
            return None
        tried = {trial.level for trial in self._sent if self.trusts_coarse_trials or trial.kind != TrialKind.COARSE}
        levels = (self._grid.nearest(math.exp(level)) for level in self._around_cliffs(self._top))
        return next((level for level in levels if level not in tried), None)

    def _around_cliffs(self, top: Knot) -> Iterator[float]:
        """Logarithms of levels. Throughput grows at most as fast as the load, which bounds what a gap can hold."""

        def could_win(knot: Knot, level: float) -> bool:
            return knot.value + _STEEPEST_RISE * (level - knot.level) > top.value + self._margin

        for first, second in _cliffs(self._all_knots):
            if could_win(first, second.level):
                yield (first.level + second.level) / 2
        # Every load so far may lie past a cliff. Only one that is far lower can show that.
        lowest = min(trial.level for trial in self._sent)
        has_looked_below = lowest <= max(self.level / _LOW_ENOUGH, self._plan.min)
        if self._bracket.has_cheap_coarse_trials and not self.is_passed and not has_looked_below:
            yield top.level - math.log(_LOOKS_BELOW)
        # Past a cliff, throughput may rise again, and overtake the edge before the limit is reached.
        last, root = self._knots[-1], math.log(self._bracket.crossing)
        is_rising = any(knot.level > top.level and knot.value < last.value - self._margin for knot in self._knots)
        if self.is_passed and is_rising and root > last.level + _SAME_LEVEL and could_win(last, root):
            yield root

    def _promises(self) -> Iterator[tuple[float, float]]:
        """For each gap, the most that a curve which only bends down could reach in it, and where to look."""
        knots = self._knots
        for at, (first, second) in enumerate(zip(knots, knots[1:])):
            width, across = second.level - first.level, _slope(first, second)
            rise = min(_slope(knots[at - 1], first), _STEEPEST_RISE) if at else _STEEPEST_RISE
            fall = _slope(second, knots[at + 2]) if at + 2 < len(knots) else min(_STEEPEST_FALL, 2 * across)
            if width > 4 * self._margin and rise > across > fall and (self.is_passed or across < _LEVELLING):
                share = (across - fall) / (rise - fall)
                level = math.log(self._grid.nearest(math.exp(first.level + min(max(share, 0.3), 0.75) * width)))
                if first.level < level < second.level and not self._was_probed(level):
                    yield first.value + rise * share * width, level

    def next_level(self) -> float | None:
        """Where a clearly higher throughput may hide."""
        top: Knot | None = self._top
        if not top:
            return None
        if self.is_passed and top.error > _FIRM_ERROR and not self._was_probed(top.level):
            return self._grid.nearest(self.level)
        if self.is_passed and top == self._knots[0] and self.level > self._plan.min * (1 + self._plan.precision):
            lower = self._grid.nearest(self.level / 2)
            return None if self._was_probed(math.log(lower)) else lower
        promise, level = max(self._promises(), default=(-math.inf, 0))
        worth = self._margin * (1 if self.is_passed else 2.5)
        return self._grid.nearest(math.exp(level)) if promise > top.value + worth else None

    def _was_probed(self, level: float) -> bool:
        near = (trial for trial in self._sent if abs(math.log(trial.level) - level) < self._margin)
        return any(trial.kind != TrialKind.COARSE for trial in near)
