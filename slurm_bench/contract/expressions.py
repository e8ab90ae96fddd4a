"""Parse and evaluate the language of `${{ ... }}` and of conditions. This Python subset is never given to `eval`."""

import ast
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any, Optional

MAX_POINTS = 100_000
"""The most points that a recipe may expand to, and so the most values that `range` may give."""
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Not: operator.not_,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
_CONSTANTS = {"true": True, "false": False, "null": None}
_SYNTAX = (ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.And, ast.Or, ast.Compare, ast.IfExp, ast.List, ast.Load)


class NoValue(ValueError):
    """An expression uses a name that is missing, or whose value is None."""


def _range(*bounds: int) -> list[int]:
    numbers = range(*bounds)
    if len(numbers) > MAX_POINTS:
        raise ValueError(f"a range of {len(numbers):,} values is over the limit of {MAX_POINTS:,} points")
    return list(numbers)


_FUNCTIONS: dict[str, Callable[..., Any]] = {"min": min, "max": max, "range": _range}


def _dotted_name(node: ast.AST) -> Optional[str]:
    """Return the name or the dotted path that a node spells, or None if it is any other node."""
    if isinstance(node, ast.Attribute):
        owner = _dotted_name(node.value)
        return owner and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def _is_allowed(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return _dotted_name(node.func) in _FUNCTIONS and not node.keywords
    if isinstance(node, ast.Constant):
        return node.value is None or isinstance(node.value, (int, float, str))
    return bool(_dotted_name(node)) or isinstance(node, _SYNTAX) or type(node) in _OPERATORS


@lru_cache(maxsize=1024)
def parse(text: str) -> ast.expr:
    """Return the syntax tree of an expression. Raise `ValueError`, with a clause that says why, if it is not valid."""
    if len(text) > 1000:
        raise ValueError("it is over 1,000 characters long")
    try:
        tree = ast.parse(" ".join(text.strip().splitlines()), mode="eval").body
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError("it is not valid syntax") from None
    if not all(map(_is_allowed, ast.walk(tree))):
        raise ValueError("only arithmetic, comparisons, x if c else y, min, max and range are allowed")
    return tree


def names_in(node: ast.AST) -> Iterator[str]:
    """Yield each name and dotted path that an expression reads, without the constants and the functions."""
    if name := _dotted_name(node):
        if name not in _CONSTANTS:
            yield name
        return
    for child in node.args if isinstance(node, ast.Call) else ast.iter_child_nodes(node):
        yield from names_in(child)


def _arithmetic(op: ast.AST, left: Any, right: Any) -> Any:
    if isinstance(op, ast.Add) and isinstance(left, list) and isinstance(right, list):
        return left + right
    if not (isinstance(left, (int, float)) and isinstance(right, (int, float))):
        raise ValueError("arithmetic takes numbers")
    result = _OPERATORS[type(op)](left, right)
    if abs(result) > 2**53:
        raise ValueError("the result is too large")
    return int(result) if isinstance(op, (ast.Div, ast.Pow)) and result.is_integer() else result


def compare(op: ast.cmpop, left: Any, right: Any) -> bool:
    return bool(_OPERATORS[type(op)](left, right))


def value_of(node: ast.expr, names: Mapping[str, Any]) -> Any:
    """Evaluate a tree from `parse` with these values of its names. Raise `NoValue` if a name that it needs has none."""
    if isinstance(node, ast.Constant):
        return node.value
    if name := _dotted_name(node):
        if name not in _CONSTANTS and names.get(name) is None:
            raise NoValue(f"{name} has no value here")
        return _CONSTANTS[name] if name in _CONSTANTS else names[name]
    if isinstance(node, ast.BinOp):
        return _arithmetic(node.op, value_of(node.left, names), value_of(node.right, names))
    if isinstance(node, ast.UnaryOp):
        return _OPERATORS[type(node.op)](value_of(node.operand, names))
    if isinstance(node, ast.BoolOp):
        for operand in node.values:
            result = value_of(operand, names)
            if bool(result) == isinstance(node.op, ast.Or):
                break
        return result
    if isinstance(node, ast.Compare):
        sides = [value_of(side, names) for side in (node.left, *node.comparators)]
        return all(map(compare, node.ops, sides, sides[1:]))
    if isinstance(node, ast.IfExp):
        return value_of(node.body if value_of(node.test, names) else node.orelse, names)
    if isinstance(node, ast.List):
        return [value_of(item, names) for item in node.elts]
    assert isinstance(node, ast.Call)
    return _FUNCTIONS[_dotted_name(node.func) or ""](*(value_of(argument, names) for argument in node.args))
