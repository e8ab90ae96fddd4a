"""Evaluate a condition, such as `ttft_p90_ms <= 2000`: whether it holds, and by how much it is missed."""

import ast
import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from slurm_bench.contract import expressions

_FAR = 1.0
"""The size of the excess of a test that has no ratio, such as `==`."""
_BARELY = 1e-9
"""The least size of an excess. Equal sides still need a sign, to show whether the comparison holds."""
_MAX_UNCERTAIN = 6
"""A comparison is tried with each combination of low and high values, so only this many may be uncertain."""


class Excess(NamedTuple):
    """The least and the most by which a condition is missed, as the logarithm of a ratio. Below 0, the condition holds.

    For `ttft_p90_ms <= 2000` and a TTFT between 1,000 and 4,000 ms, the excess is from log(0.5) to log(2).
    """

    least: float
    most: float


_UNKNOWN = Excess(-math.inf, math.inf)


def _pair_excess(op: ast.cmpop, left: Any, right: Any) -> float:
    holds = expressions.compare(op, left, right)
    has_ratio = all(isinstance(side, (int, float)) and side > 0 for side in (left, right))
    is_ordering = not isinstance(op, (ast.Eq, ast.NotEq))
    distance = max(abs(math.log(left / right)), _BARELY) if has_ratio and is_ordering else _FAR
    return -distance if holds else distance


def _comparison_excess(node: ast.expr, values: Mapping[str, Any]) -> float:
    if not isinstance(node, ast.Compare):
        return -_FAR if expressions.value_of(node, values) else _FAR
    sides = [expressions.value_of(side, values) for side in (node.left, *node.comparators)]
    return max(map(_pair_excess, node.ops, sides, sides[1:]))


def _excess_range(node: ast.expr, low: Mapping[str, Any], high: Mapping[str, Any]) -> Excess:
    if isinstance(node, ast.BoolOp):
        parts = [_excess_range(operand, low, high) for operand in node.values]
        deciding = max if isinstance(node.op, ast.And) else min
        return Excess(deciding(part.least for part in parts), deciding(part.most for part in parts))
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        opposite = _excess_range(node.operand, low, high)
        return Excess(-opposite.most, -opposite.least)
    uncertain = sorted({name for name in expressions.names_in(node) if low.get(name) != high.get(name)})
    if len(uncertain) > _MAX_UNCERTAIN:
        return _UNKNOWN
    corners = itertools.product(*((low[name], high[name]) for name in uncertain))
    try:
        excesses = [_comparison_excess(node, {**low, **dict(zip(uncertain, corner))}) for corner in corners]
    except (expressions.NoValue, ArithmeticError):
        return _UNKNOWN
    return Excess(min(excesses), max(excesses))


class Condition:
    """A parsed condition.

    Bad syntax raises `ValueError`. Evaluating it with values of the wrong type raises `ValueError` or `TypeError`.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self.tree = expressions.parse(text)
        self.names = list(dict.fromkeys(expressions.names_in(self.tree)))

    def excess(self, low: Mapping[str, Any], high: Mapping[str, Any]) -> Excess:
        """Return the range of the excess, if the value of each name lies between its `low` and its `high`."""
        return _excess_range(self.tree, low, high)

    def holds(self, values: Mapping[str, Any]) -> bool:
        """Return whether the condition is true for these values.

        If a metric is missing, both `ttft_p90_ms < 100` and `not ttft_p90_ms < 100` are false.
        """
        return self.excess(values, values).most < 0

    @property
    def clauses(self) -> list["Condition"]:
        """The parts of the condition that a top-level `and` joins, or else the whole condition."""
        if isinstance(self.tree, ast.BoolOp) and isinstance(self.tree.op, ast.And):
            return [Condition(ast.unparse(operand)) for operand in self.tree.values]
        return [self]
