"""Evaluate the `${{ ... }}` expressions of a recipe, which do arithmetic on a point's load and layout."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from slurm_bench.contract import expressions
from slurm_bench.errors import FieldError, FieldPath, suggest

_ROLE_FIELDS = ("count", "tp", "dp", "pp", "ep", "gpus")
NAMES = (
    *("concurrency", "isl", "osl"),
    *(f"{role}.{field}" for role in ("workers", "prefill", "decode") for field in _ROLE_FIELDS),
)
"""The names that an expression may use."""
_EXPRESSION = re.compile(r"\$\{\{(.*?)\}\}", re.DOTALL)


def is_expression(value: object) -> bool:
    return isinstance(value, str) and "${{" in value


def strip_braces(text: str) -> str:
    """Return text without the `${{` and `}}` that enclose all of it, if there are any."""
    whole = _EXPRESSION.fullmatch(text.strip())
    return (whole[1] if whole else text).strip()


@lru_cache(maxsize=1024)
def _parse(text: str) -> ast.expr:
    tree = expressions.parse(text)
    for name in expressions.names_in(tree):
        if name not in NAMES:
            raise ValueError(f'"{name}" is not a known name. {suggest(name, NAMES)}'.rstrip("."))
    return tree


def substitute_layout(text: str, names: Mapping[str, Any]) -> str:
    """Replace names such as `decode.count` in an expression with their values. A job knows only the load's names."""
    return re.sub(r"\b(workers|prefill|decode)\.\w+", lambda name: str(names[name[0]]), text)


def evaluate(data: Any, names: Mapping[str, Any] | None, path: FieldPath = ()) -> Any:
    """Return `data` with its expressions replaced by their values. If `names` is None, only check their syntax.

    Text that is exactly one expression takes the type of its value. Raises `FieldError` with a path that starts with
    `path`.
    """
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
        parts[1::2] = [expressions.value_of(tree, names) for tree in trees]
    except FieldError:  # The mistake is in a field that the expression refers to.
        raise
    except (ValueError, TypeError, ArithmeticError, RecursionError) as error:
        problem = f"has an expression that cannot be used, {data[:80]}: {error}"
        raise FieldError(path, problem if problem.endswith("?") else problem + ".") from None
    is_one_expression = len(parts) == 3 and not (parts[0] + parts[2]).strip()
    return parts[1] if is_one_expression else "".join(map(str, parts))
