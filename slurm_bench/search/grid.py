"""Round a level to one that a search may send: a whole concurrency, or a rate with three significant digits."""

import math

from slurm_bench.contract.search import SearchParameters

_EPSILON = 1e-6
"""A small share of a grid step. It decides which way a level is rounded that already lies on the grid."""


class Grid:
    """The levels of one search. Every method clamps its result to the search's bounds."""

    def __init__(self, parameters: SearchParameters) -> None:
        self._parameters = parameters

    def _round(self, level: float, shift: float) -> float:
        """Return the level on the grid that is nearest to `level` plus `shift` grid steps."""
        parameters = self._parameters
        step = 1 if parameters.axis == "concurrency" else 10.0 ** (math.floor(math.log10(level)) - 2)
        bounded = min(max(round(round(level / step + shift) * step, 12), parameters.min), parameters.max)
        return int(bounded) if parameters.axis == "concurrency" else float(bounded)

    def nearest(self, level: float) -> float:
        return self._round(level, 0)

    def ceil(self, level: float) -> float:
        return self._round(level, 0.5 - _EPSILON)

    def after(self, level: float) -> float:
        """Return the lowest level that is strictly above `level`."""
        return self._round(level, 0.5 + _EPSILON)

    def before(self, level: float) -> float:
        """Return the highest level that is strictly below `level`."""
        return self._round(level, -0.5 - _EPSILON)

    def precision_above(self, level: float) -> float:
        """Return the highest level within the search's precision of `level`, but at least one grid step above it."""
        return max(self._round(level * (1 + self._parameters.precision), -0.5 + _EPSILON), self.after(level))

    def precision_below(self, level: float) -> float:
        """Return the lowest level within the search's precision of `level`, but at least one grid step below it."""
        return min(self.ceil(level / (1 + self._parameters.precision)), self.before(level))
