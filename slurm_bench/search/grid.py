"""The levels that a search may send: whole concurrencies, or rates of three digits, within its bounds."""

from __future__ import annotations

import math

from slurm_bench.contract.search import SearchParameters

_BARELY = 1e-6


class Grid:
    def __init__(self, plan: SearchParameters) -> None:
        self._plan = plan

    def _snapped(self, level: float, lean: float) -> float:
        plan = self._plan
        unit = 1 if plan.axis == "concurrency" else 10.0 ** (math.floor(math.log10(level)) - 2)
        bounded = min(max(round(round(level / unit + lean) * unit, 12), plan.min), plan.max)
        return int(bounded) if plan.axis == "concurrency" else float(bounded)

    def nearest(self, level: float) -> float:
        return self._snapped(level, 0)

    def ceil(self, level: float) -> float:
        return self._snapped(level, 0.5 - _BARELY)

    def after(self, level: float) -> float:
        return self._snapped(level, 0.5 + _BARELY)

    def before(self, level: float) -> float:
        return self._snapped(level, -0.5 - _BARELY)

    def above(self, level: float) -> float:
        """The highest that is within the precision of this one, or else the next."""
        return max(self._snapped(level * (1 + self._plan.precision), -0.5 + _BARELY), self.after(level))

    def below(self, level: float) -> float:
        """The lowest that is within the precision of this one, or else the one before."""
        return min(self.ceil(level / (1 + self._plan.precision)), self.before(level))
