"""Throughput may fall past a peak, and then the best load lies below the limit."""

from __future__ import annotations

import math
from collections.abc import Iterator

from slurm_bench.contract.search import Trial
from slurm_bench.node.supervisor.search.bracket import Bracket
from slurm_bench.node.supervisor.search.curves import Knot, knots_of
from slurm_bench.node.supervisor.search.grid import Grid

_FIRM_ERROR = 0.05
_SAME_LEVEL = math.log(1.08)
_LEVELLING = 0.15
_STEEPEST_RISE, _STEEPEST_FALL = 1.0, -1.0


def _slope(first: Knot, second: Knot) -> float:
    return (second.value - first.value) / (second.level - first.level)


def _thinned(knots: list[Knot]) -> list[Knot]:
    """Of those at nearly one level the most precise, as a slope between them would be noise."""
    kept: list[Knot] = []
    for knot in sorted(knots, key=lambda knot: knot.error):
        if all(abs(knot.level - other.level) > _SAME_LEVEL for other in kept):
            kept.append(knot)
    return sorted(kept)


def _telling(bracket: Bracket) -> list[Trial]:
    """The trials up to the limit that give a throughput. At one level, a measured one replaces a rough one."""
    served = [trial for trial in bracket.trials if trial.level <= bracket.ceiling and not trial.problem]
    if bracket.is_cliff:
        served = [trial for trial in served if trial.level < bracket.ceiling]
    estimates = [(trial, trial.reading.figures.get(bracket.plan.maximize)) for trial in served]
    known = [(trial, found) for trial, found in estimates if found and found.is_two_sided]
    measured_levels = {trial.level for trial, found in known if found.is_solid}
    return [trial for trial, found in known if found.is_solid or trial.level not in measured_levels]


class Peak:
    def __init__(self, bracket: Bracket) -> None:
        self._plan = plan = bracket.plan
        self._margin = math.log(1 + plan.precision)
        self._grid = Grid(plan)
        self._sent = bracket.sent
        self._trials = _telling(bracket)
        self._knots = _thinned(knots_of(plan.maximize, self._trials))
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
        return any(trial.purpose != "scout" for trial in near)
