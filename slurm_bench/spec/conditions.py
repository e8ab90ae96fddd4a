"""Validate the conditions that users write, such as an SLO, and look up the metrics and settings that they name.

The checks here need no measurement. `contract.conditions` evaluates a condition once the metrics are known.
"""

import ast
import re
from typing import Any

from slurm_bench.contract import expressions
from slurm_bench.contract.conditions import Condition
from slurm_bench.errors import InputError, suggest
from slurm_bench.metrics.table import COSTS, KINDS, METRICS, RISE_WITH_LOAD, Metric
from slurm_bench.spec.base import Spec
from slurm_bench.spec.load import LENGTH_SETTINGS
from slurm_bench.spec.parsing import quantities
from slurm_bench.spec.parsing.expressions import strip_braces
from slurm_bench.spec.parsing.pasted_flags import flag_name
from slurm_bench.spec.values import json_value

NUMBERS = ("concurrency", "rate", "isl", "osl", "gpus")
"""The numeric properties of a point that a condition may name, besides metrics and dotted paths."""
LABELS = (
    *("id", "label", "variant", "state", "model", "hardware", "engine", "image", "client"),
    *("run", "cluster", "started", "simulated", "probe", "accuracy", "window", "overloaded", "bottleneck"),
)
"""The descriptive properties of a point that a condition may name. An SLO may not use them."""
_EXAMPLE = "such as ttft_p90_ms <= 2000"
_QUANTITY = rf"{quantities.AMOUNT}(?: ?(?:[A-Za-z]+|%))?"


def is_path(name: str) -> bool:
    """Return whether a name in a condition is a dotted path to a setting, such as `deployment.workers.tp`."""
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


def _is_boolean(node: ast.expr) -> bool:
    """Return whether an expression evaluates to true or false, and not to a number."""
    if isinstance(node, ast.BoolOp):
        return all(map(_is_boolean, node.values))
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        return _is_boolean(node.operand)
    return isinstance(node, ast.Compare) or getattr(node, "id", None) in ("simulated", "probe", "overloaded")


def _syntax_hint(text: str) -> str:
    if re.search(r"\d ?(ms|s|min|%|[kK])(\W|$)", text):
        return "Write plain numbers here: the unit is in the metric's name."
    if re.search(r"\d,\d", text):
        return "Write numbers without commas."
    return f"Join comparisons, {_EXAMPLE}, with and, or and not."


def in_unit_of(name: str, text: str) -> Any:
    """Return a quantity such as `2s`, `8k` or `90%` as a number in the unit of a metric or setting.

    Text whose unit does not suit `name` is returned unchanged.
    """
    unit = METRICS[name].unit if name in METRICS else ""
    if unit in ("ms", "s") or name == "load.duration":
        in_ms = quantities.milliseconds(text)
        return in_ms if unit == "ms" or isinstance(in_ms, str) else in_ms / 1000
    if name in ("isl", "osl", *LENGTH_SETTINGS):
        return quantities.tokens(text)
    if unit == "%" and re.fullmatch(rf"{quantities.AMOUNT} ?%", text):
        return float(text[:-1])
    return quantities.fraction(text) if unit == "fraction" or name in ("accuracy", "load.range_ratio") else text


def _without_units(text: str) -> str:
    """Return a condition in which `ttft_p90_ms <= 2s` has become `ttft_p90_ms <= 2000`.

    Only a direct comparison of one name with numbers is converted. Next to arithmetic a unit could be misread.
    """
    pieces = re.split(r"""("[^"]*"|'[^']*')""", text)

    def convert(comparison: str) -> str:
        sides = [side.strip() for side in re.split(r"[<>=!]=|[<>]", comparison)]
        names = [side for side in sides if not re.fullmatch(_QUANTITY, side)]
        if len(names) != 1:
            return comparison
        return re.sub(rf"(?<![\w.]){_QUANTITY}", lambda match: str(in_unit_of(names[0], match[0])), comparison)

    for at in range(0, len(pieces), 2):
        pieces[at] = "".join(map(convert, re.split(r"(\b(?:and|or|not)\b|[()])", pieces[at])))
    return "".join(pieces)


def parse_condition(text: str) -> Condition:
    """Parse and validate a condition.

    Raises `ValueError` with a message that lacks its subject. The caller puts the field or flag in front.
    """
    normalized = _without_units(strip_braces(text).replace("≤", "<=").replace("≥", ">="))
    try:
        condition = Condition(normalized)
    except ValueError as error:
        raise ValueError(f'cannot be "{text[:80]}": {error}. {_syntax_hint(text)}') from None
    for name in condition.names:
        _check_name(name)
    if not _is_boolean(condition.tree):
        raise ValueError(f'is "{text[:80]}", which compares nothing. Write a condition, {_EXAMPLE}.')
    try:
        condition.holds({name: 1.0 for name in condition.names if name in METRICS or name in NUMBERS})
    except (TypeError, ValueError):
        raise ValueError(f'is "{text[:80]}", which takes a metric for something other than a number.') from None
    return condition


def _favors_more_load(clause: Condition) -> bool:
    """Return whether a clause becomes easier to meet when the load and every throughput double."""
    rising = [name for name in clause.names if name in RISE_WITH_LOAD or name in ("concurrency", "rate")]
    before = dict.fromkeys(clause.names, 1.0)
    after = {**before, **dict.fromkeys(rising, 2.0)}
    return clause.excess(after, after).most < clause.excess(before, before).most - 1e-6


def _caps_cost(clause: Condition) -> bool:
    """Return whether a clause only caps the cost of a token, which falls as the load and the throughput rise."""
    before, after = (dict.fromkeys(clause.names, value) for value in (1.0, 0.5))
    is_cost = all(name in COSTS for name in clause.names)
    return is_cost and clause.excess(after, after).most < clause.excess(before, before).most


def monotone_clauses(condition: Condition) -> str:
    """Return the clauses that bound the load from above, as one condition, or "" if none of them names a metric."""
    kept = [clause for clause in condition.clauses if not _favors_more_load(clause)]
    if not any(name in METRICS for clause in kept for name in clause.names):
        return ""
    without_costs = [clause for clause in kept if not _caps_cost(clause)]
    if any(name in METRICS for clause in without_costs for name in clause.names):
        kept = without_costs
    return condition.text if len(kept) == len(condition.clauses) else " and ".join(f"({c.text})" for c in kept)


def thresholds(condition: Condition) -> dict[str, float]:
    """Return each metric that a condition compares with a constant, and that constant."""
    by_metric = {}
    for node in ast.walk(condition.tree):
        sides = [node.left, *node.comparators] if isinstance(node, ast.Compare) else []
        metrics = [side.id for side in sides if isinstance(side, ast.Name) and side.id in METRICS]
        numbers = [side for side in sides if not any(expressions.names_in(side))]
        if metrics and numbers:
            by_metric[metrics[0]] = expressions.value_of(numbers[-1], {})
    return by_metric


def setting_at(path: str, deployment: Spec, load: Spec) -> Any:
    """Return the value at a dotted path, which may be a default, or None if there is no such setting.

    In `args`, an underscore in the path also matches a hyphen. A path to a whole spec gives the spec's `kind`.
    """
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
    """Raise `InputError` if a name is a throughput that does not say whether input, output or all tokens count."""
    counts_tokens = re.search(r"tok|throughput|tps|tput", name, re.IGNORECASE)
    if counts_tokens and not re.search("|".join(KINDS) + r"|inter|\.", name, re.IGNORECASE):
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
