"""The names that a condition may use, and the mistakes that are found before any figure is known."""

from __future__ import annotations

import ast
import re
from typing import Any

from slurm_bench.contract import expressions
from slurm_bench.contract.conditions import Condition
from slurm_bench.errors import InputError, suggest
from slurm_bench.metrics.table import KINDS, METRICS, RISE_WITH_LOAD, Metric
from slurm_bench.spec.base import Spec
from slurm_bench.spec.parsing.expressions import inside
from slurm_bench.spec.parsing.pasted import flag_name
from slurm_bench.spec.values import json_value

NUMBERS = ("concurrency", "rate", "isl", "osl", "gpus")
LABELS = (
    *("id", "label", "variant", "state", "model", "hardware", "engine", "image", "client"),
    *("run", "cluster", "started", "simulated", "probe", "accuracy", "window", "overloaded"),
)
_EXAMPLE = "such as ttft_p90_ms <= 2000"


def is_path(name: str) -> bool:
    return name.startswith(("deployment.", "load."))


def _check_name(name: str) -> None:
    if name in METRICS or name in NUMBERS or name in LABELS or is_path(name):
        return
    if "." in name:
        raise ValueError(f'names "{name}". A path to a setting starts with deployment. or load.')
    try:
        refuse_ambiguous(name)
    except InputError as error:
        raise ValueError(f"cannot be used: {error}") from None
    raise ValueError(f'names "{name}", which is no metric or setting. {suggest(name, [*METRICS, *NUMBERS, *LABELS])}')


def _asks(node: ast.expr) -> bool:
    """Whether it is true or false, and not a number."""
    if isinstance(node, ast.BoolOp):
        return all(map(_asks, node.values))
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        return _asks(node.operand)
    return isinstance(node, ast.Compare) or getattr(node, "id", None) in ("simulated", "probe", "overloaded")


def _syntax_hint(text: str) -> str:
    if re.search(r"\d ?(ms|s|%)(\W|$)", text):
        return "Write plain numbers: the unit is in the metric's name."
    if re.search(r"\d,\d", text):
        return "Write numbers without commas."
    return f"Join comparisons, {_EXAMPLE}, with and, or and not."


def read(text: str) -> Condition:
    """Raises `ValueError`, with the rest of a sentence that begins with where the text stood."""
    plain = inside(text).replace("≤", "<=").replace("≥", ">=")
    try:
        condition = Condition(plain)
    except ValueError as error:
        raise ValueError(f'cannot be "{text[:80]}": {error}. {_syntax_hint(text)}') from None
    for name in condition.names:
        _check_name(name)
    if not _asks(condition.tree):
        raise ValueError(f'is "{text[:80]}", which compares nothing. Write a condition, {_EXAMPLE}.')
    try:
        condition.holds({name: 1.0 for name in condition.names if name in METRICS or name in NUMBERS})
    except (TypeError, ValueError):
        raise ValueError(f'is "{text[:80]}", which takes a metric for something other than a number.') from None
    return condition


def _asks_for_more_load(clause: Condition) -> bool:
    """Whether it is met more easily when every throughput grows."""
    rising = [name for name in clause.names if name in RISE_WITH_LOAD or name in ("concurrency", "rate")]
    before = dict.fromkeys(clause.names, 1.0)
    after = {**before, **dict.fromkeys(rising, 2.0)}
    return clause.excess(after, after).most < clause.excess(before, before).most - 1e-6


def monotone_clauses(condition: Condition) -> str:
    """The clauses that bound the load from above, or nothing if there is none."""
    kept = [clause for clause in condition.clauses if not _asks_for_more_load(clause)]
    if not any(name in METRICS for clause in kept for name in clause.names):
        return ""
    return condition.text if len(kept) == len(condition.clauses) else " and ".join(f"({c.text})" for c in kept)


def thresholds(condition: Condition) -> dict[str, float]:
    """The figures that it compares with a number, and those numbers."""
    found = {}
    for node in ast.walk(condition.tree):
        sides = [node.left, *node.comparators] if isinstance(node, ast.Compare) else []
        figures = [side.id for side in sides if isinstance(side, ast.Name) and side.id in METRICS]
        numbers = [side for side in sides if not any(expressions.names_in(side))]
        if figures and numbers:
            found[figures[0]] = expressions.value_of(numbers[-1], {})
    return found


def setting(path: str, deployment: Spec, load: Spec) -> Any:
    """The value at a dotted path, with defaults. In `args`, an underscore stands for a hyphen."""
    root, *steps = path.split(".")
    value: Any = deployment if root == "deployment" else load
    for step in steps:
        if isinstance(value, Spec):
            value = getattr(value, step) if step in type(value).model_fields else None
        else:
            value = value.get(step, value.get(flag_name(step))) if isinstance(value, dict) else None
    if isinstance(value, Spec):
        return getattr(value, "kind", None)
    return float(value) if isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)?", value) else json_value(value)


def refuse_ambiguous(name: str) -> None:
    if re.search(r"tok|throughput|tps|tput", name, re.IGNORECASE) and not re.search(
        "|".join(KINDS) + r"|inter|\.", name, re.IGNORECASE
    ):
        kinds = ", ".join(f"{kind}_tokens_per_s" for kind in KINDS)
        raise InputError(
            f'"{name}" is ambiguous: it does not say which tokens count. Choose {kinds}, or one of them _per_gpu.'
        )


def find_metric(name: str) -> Metric:
    """Look up a metric that the user named. Raises `InputError`, with a suggestion, if there is none."""
    if name in METRICS:
        return METRICS[name]
    refuse_ambiguous(name)
    raise InputError(f'"{name}" is not a metric. {suggest(name, METRICS)}')
