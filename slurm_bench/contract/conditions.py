"""Conditions, such as `ttft_p90_ms <= 2000`: whether one holds, and by how much it is missed."""

import ast
import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from slurm_bench.contract import expressions

_FAR = 1.0
_BARELY = 1e-9
_MOST_CORNERS = 6


class Excess(NamedTuple):
    """The least and the most that a condition is missed by, as the logarithm of a ratio. Below 0 it holds."""

    least: float
    most: float


UNKNOWN = Excess(-math.inf, math.inf)


def _of_pair(op: ast.cmpop, left: Any, right: Any) -> float:
    holds = expressions.compare(op, left, right)
    has_ratio = all(isinstance(side, (int, float)) and side > 0 for side in (left, right))
    is_ordering = not isinstance(op, (ast.Eq, ast.NotEq))
    distance = max(abs(math.log(left / right)), _BARELY) if has_ratio and is_ordering else _FAR
    return -distance if holds else distance


def _of_comparison(node: ast.expr, values: Mapping[str, Any]) -> float:
    if not isinstance(node, ast.Compare):
        return -_FAR if expressions.value_of(node, values) else _FAR
    sides = [expressions.value_of(side, values) for side in (node.left, *node.comparators)]
    return max(map(_of_pair, node.ops, sides, sides[1:]))


def _excess(node: ast.expr, low: Mapping[str, Any], high: Mapping[str, Any]) -> Excess:
    if isinstance(node, ast.BoolOp):
        parts = [_excess(operand, low, high) for operand in node.values]
        deciding = max if isinstance(node.op, ast.And) else min
        return Excess(deciding(part.least for part in parts), deciding(part.most for part in parts))
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        opposite = _excess(node.operand, low, high)
        return Excess(-opposite.most, -opposite.least)
    doubtful = sorted({name for name in expressions.names_in(node) if low.get(name) != high.get(name)})
    if len(doubtful) > _MOST_CORNERS:
        return UNKNOWN
    corners = itertools.product(*((low[name], high[name]) for name in doubtful))
    try:
        found = [_of_comparison(node, {**low, **dict(zip(doubtful, corner))}) for corner in corners]
    except (expressions.NoValue, ArithmeticError):
        return UNKNOWN
    return Excess(min(found), max(found))


class Condition:
    """Bad syntax raises `ValueError`. Values of the wrong type raise that or `TypeError`, once they are given."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.tree = expressions.parse(text)
        self.names = list(dict.fromkeys(expressions.names_in(self.tree)))

    def excess(self, low: Mapping[str, Any], high: Mapping[str, Any]) -> Excess:
        """For figures that lie between their `low` and their `high`."""
        return _excess(self.tree, low, high)

    def holds(self, values: Mapping[str, Any]) -> bool:
        """A figure that is empty meets no comparison, and nor does its opposite."""
        return self.excess(values, values).most < 0

    @property
    def clauses(self) -> list["Condition"]:
        """What `and` joins."""
        if isinstance(self.tree, ast.BoolOp) and isinstance(self.tree.op, ast.And):
            return [Condition(ast.unparse(operand)) for operand in self.tree.values]
        return [self]
