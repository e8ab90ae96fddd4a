"""`${{ ... }}`: arithmetic over a point's load. It is parsed and walked, never given to `eval`."""

from __future__ import annotations

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from slurm_bench.errors import FieldError, FieldPath, suggest

NAMES = ("concurrency", "isl", "osl")
MAX_POINTS = 100_000
_EXPRESSION = re.compile(r"\$\{\{(.*?)\}\}", re.DOTALL)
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


def _range(*bounds: int) -> list[int]:
    numbers = range(*bounds)
    if len(numbers) > MAX_POINTS:
        raise ValueError(f"a range of {len(numbers):,} values is over the limit of {MAX_POINTS:,} points")
    return list(numbers)


_FUNCTIONS: dict[str, Callable[..., Any]] = {"min": min, "max": max, "range": _range}
_SYNTAX = (ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.And, ast.Or, ast.Compare, ast.IfExp, ast.List, ast.Load)


def is_expression(value: object) -> bool:
    return isinstance(value, str) and "${{" in value


@lru_cache(maxsize=1024)
def _parse(text: str) -> ast.expr:
    if len(text) > 1000:
        raise ValueError("it is over 1,000 characters long")
    try:
        tree = ast.parse(text.strip().replace("\n", " "), mode="eval").body
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError("it is not valid syntax") from None
    called = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) in _FUNCTIONS and not node.keywords:
            called.add(node.func)
        elif isinstance(node, ast.Name):
            if node not in called and node.id not in NAMES and node.id not in _CONSTANTS:
                raise ValueError(f'"{node.id}" is not a known name. {suggest(node.id, NAMES)}'.rstrip("."))
        elif isinstance(node, ast.Constant) and isinstance(node.value, int | float | str | None):
            continue
        elif not isinstance(node, _SYNTAX) and type(node) not in _OPERATORS:
            raise ValueError("only arithmetic, comparisons, x if c else y, min, max and range are allowed")
    return tree


def _arithmetic(op: ast.AST, left: Any, right: Any) -> Any:
    if isinstance(op, ast.Add) and isinstance(left, list) and isinstance(right, list):
        return left + right
    if not (isinstance(left, int | float) and isinstance(right, int | float)):
        raise ValueError("arithmetic takes numbers")
    result = _OPERATORS[type(op)](left, right)
    if abs(result) > 2**53:
        raise ValueError("the result is too large")
    return int(result) if isinstance(op, ast.Div | ast.Pow) and result.is_integer() else result


def _walk(node: ast.expr, names: Mapping[str, Any]) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            if name not in _CONSTANTS and names.get(name) is None:
                raise ValueError(f"{name} has no value here")
            return _CONSTANTS[name] if name in _CONSTANTS else names[name]
        case ast.BinOp(left, op, right):
            return _arithmetic(op, _walk(left, names), _walk(right, names))
        case ast.UnaryOp(op, operand):
            return _OPERATORS[type(op)](_walk(operand, names))
        case ast.BoolOp(op, values):
            for operand in values:
                result = _walk(operand, names)
                if bool(result) == isinstance(op, ast.Or):
                    break
            return result
        case ast.Compare(left, ops, rest):
            sides = [_walk(side, names) for side in (left, *rest)]
            return all(_OPERATORS[type(op)](sides[i], sides[i + 1]) for i, op in enumerate(ops))
        case ast.IfExp(test, body, orelse):
            return _walk(body if _walk(test, names) else orelse, names)
        case ast.List(items):
            return [_walk(item, names) for item in items]
        case ast.Call(ast.Name(name), arguments):
            return _FUNCTIONS[name](*(_walk(argument, names) for argument in arguments))
    raise ValueError("it is not supported")


def evaluate(data: Any, names: Mapping[str, Any] | None, path: FieldPath = ()) -> Any:
    """`data` with its expressions replaced by their values. With `names` None, only the syntax is checked."""
    if isinstance(data, dict):
        return {key: evaluate(value, names, (*path, key)) for key, value in data.items()}
    if isinstance(data, list):
        return [evaluate(item, names, path) for item in data]
    if not is_expression(data):
        return data
    try:
        parts: list[Any] = _EXPRESSION.split(data)
        if any("${{" in text for text in parts[::2]):
            raise ValueError("its closing }} is missing")
        trees = [_parse(text) for text in parts[1::2]]
        if names is None:
            return data
        parts[1::2] = [_walk(tree, names) for tree in trees]
    except (ValueError, TypeError, ArithmeticError, RecursionError) as error:
        problem = f"has an expression that cannot be used, {data[:80]}: {error}"
        raise FieldError(path, problem if problem.endswith("?") else problem + ".") from None
    return parts[1] if len(parts) == 3 and not (parts[0] + parts[2]).strip() else "".join(map(str, parts))
