"""The kinds of value that fields take, and the forms in which people type them."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, NoReturn, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    ValidatorFunctionWrapHandler,
    WithJsonSchema,
    WrapValidator,
)

from slurm_bench.contract import placeholders, secret_references
from slurm_bench.errors import FieldError
from slurm_bench.spec.parsing.expressions import is_expression
from slurm_bench.spec.parsing.pasted import as_args, flag_name, parsed_json
from slurm_bench.spec.parsing.yamlio import Typed

N = TypeVar("N")
_EXPRESSION_SCHEMA = {"type": "string", "pattern": r"\$\{\{.*\}\}"}


class FrozenDict(dict[str, Any]):
    """A mapping inside a frozen spec."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("a spec cannot be changed in place; use .with_(...) for a changed copy")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)


EMPTY = FrozenDict()


def text(value: Any) -> Any:
    """Numbers, booleans and paths as the text that was typed. Other types are left for pydantic to refuse."""
    if isinstance(value, bool):
        return "true" if value else "false"
    if not isinstance(value, str | int | float | os.PathLike):
        return value
    result = str(value)
    if re.search("[\0\ud800-\udfff]", result):
        raise ValueError("holds a NUL or a broken character, which no process can be given.")
    if found := placeholders.PATTERN.search(secret_references.PATTERN.sub("", result)):
        raise ValueError(f"holds {found[0]}, a form that is reserved for values filled in on the node.")
    if len(result) > 120_000:
        raise ValueError("is longer than the 120,000 characters that one argument may have. Put it in a file.")
    return result


def _line(value: str) -> str:
    if not value.strip():
        raise ValueError("is empty.")
    if re.search(r"[\x00-\x1f\x7f]", value):
        raise ValueError("holds a newline or a control character. Write it on one line.")
    return value


def _number(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
    if is_expression(value):
        return value
    value = value.value if isinstance(value, Typed) else value
    if isinstance(value, bool):
        raise ValueError(f"must be a number, not {text(value)}.")
    return handler(value)


def _seconds(value: Any) -> Any:
    if not isinstance(value, str) or isinstance(value, Typed) or is_expression(value):
        return value
    spelled = value.strip().lower().replace(" ", "")
    if clock := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", spelled):
        return sum(int(part or 0) * unit for part, unit in zip(clock.groups(), (86400, 3600, 60, 1), strict=True))
    part = r"(\d+(?:\.\d+)?)(ms|min|[smhd]|$)"
    if not re.fullmatch(f"(?:{part})+", spelled):
        raise ValueError(f'must be seconds, or a time such as 90s, 20m, 2h or 1:30:00, not "{value}".')
    units = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
    return sum(float(amount) * units[unit] for amount, unit in re.findall(part, spelled))


class TimeLimit(int):
    """A job's time limit in seconds. It is written with its unit, since Slurm reads a bare number as minutes."""

    @property
    def text(self) -> str:
        size, unit = next((size, unit) for size, unit in ((3600, "h"), (60, "m"), (1, "s")) if self % size == 0)
        return f"{self // size}{unit}"


def slurm_seconds(text: str) -> int | None:
    """Read a time in one of Slurm's forms: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S. None if it has none of them."""
    found = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)
    if not found:
        return None
    parts = [int(part) for part in found[2].split(":")]
    units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    return 86400 * int(found[1] or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))


def _time_limit(value: Any) -> TimeLimit:
    if isinstance(value, TimeLimit):
        return value
    spelled = str(value).strip()
    if re.fullmatch(r"\d+\.\d*", spelled):
        spelled += "m"
    try:
        seconds = slurm_seconds(spelled) or _seconds(spelled)
    except ValueError:
        seconds = None
    if not isinstance(seconds, int | float) or seconds <= 0:
        raise ValueError(f'must be minutes, or a time such as 90m, 4h, 4:00:00 or 1-12, not "{value}".')
    return TimeLimit(math.ceil(seconds))


def percent(value: Any) -> Any:
    if not isinstance(value, str) or not value.strip().endswith("%"):
        return value
    if not re.fullmatch(r"\d+\.?\d*|\.\d+", number := value.strip()[:-1].strip()):
        raise ValueError(f'must be a share such as 5% or 0.05, not "{value}".')
    return float(number) / 100


def _share(value: float) -> float:
    if not 0 < value < 1:
        raise ValueError(f"must be above 0% and below 100%, written as 5% or 0.05, not {value:g}.")
    return value


def json_value(value: Any) -> Any:
    """A value on its way into JSON, where `0.60` is a number."""
    if isinstance(value, Typed):
        return value.value
    if isinstance(value, Mapping):
        return {str(key): json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_value(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError("must be a finite number.")
    if value is None or isinstance(value, bool | int | float):
        return value
    if not isinstance(result := text(value), str):
        raise ValueError(f"must be text, a number, true, false, a list or a mapping, not {type(value).__name__}.")
    return result


def _argument(value: Any) -> Any:
    if isinstance(value, Typed) and not isinstance(value.value, bool):
        return str(value)
    return [_argument(item) for item in value] if isinstance(value, list | tuple) else json_value(parsed_json(value))


def _unmarked(given: Any) -> Any:
    """`replace: true` belongs to the recipe's own sections, and would reach the program as one more setting."""
    for key, value in given.items() if isinstance(given, Mapping) else ():
        if key == "replace" and value is True:
            raise ValueError("cannot hold `replace: true`. Set the keys that you do not want to null.")
        _unmarked(value)
    return given


def _args(given: Any) -> Any:
    if isinstance(given, str):
        given = as_args(given)
    if not isinstance(given, Mapping):
        return given
    args: dict[str, Any] = {}
    for key, value in _unmarked(given).items():
        name = flag_name(key)
        if not re.fullmatch(r"-?[A-Za-z0-9][\w.+-]*", name):
            raise FieldError((key,), "is not the name of a flag. Write `name: value`, or `name: true` for a bare flag.")
        if name in args:
            raise FieldError((key,), f"is a duplicate: another spelling of {name} is already given. Keep one.")
        try:
            args[name] = _argument(value)
        except ValueError as error:
            raise FieldError((key,), str(error)) from None
    return args


def _variable(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError("is not the name of a variable: use letters, digits and _.")
    return name


def known(name: str, value: N) -> N:
    """A number to compute with. In a recipe it may still be an expression."""
    if is_expression(value):
        raise FieldError(name, f"is {value}, which has a value only at a point. Ask one of cluster.plan(bench).points.")
    return value


def listed(value: Any) -> Any:
    """One value where a list is expected is a list of one."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    return [value] if isinstance(value, str | int | float | os.PathLike) else value


def _schema(kind: str, **bounds: float) -> WithJsonSchema:
    return WithJsonSchema({"anyOf": [{"type": kind, **bounds}, _EXPRESSION_SCHEMA]})


# In a recipe any number may be an expression. The planner sees only points, where none is left.
_Number = WrapValidator(_number)
Count = Annotated[int, Field(ge=1, le=10**9), _Number, _schema("integer", minimum=1)]
Whole = Annotated[int, Field(ge=0, le=2**53), _Number, _schema("integer", minimum=0)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), _Number, _schema("number", exclusiveMinimum=0)]
Fraction = Annotated[float, Field(ge=0, le=1), _Number, _schema("number", minimum=0, maximum=1)]
Share = Annotated[
    float, BeforeValidator(percent), AfterValidator(_share), WithJsonSchema({"type": ["number", "string"]})
]
Seconds = Annotated[Positive, BeforeValidator(_seconds), WithJsonSchema({"type": ["number", "string"]})]
SlurmTime = Annotated[float, PlainValidator(_time_limit), WithJsonSchema({"type": ["number", "string"]})]
Text = Annotated[str, BeforeValidator(text), WithJsonSchema({"type": ["string", "number", "boolean"]})]
Line = Annotated[Text, AfterValidator(_line)]
Lines = Annotated[tuple[Line, ...], BeforeValidator(listed), WithJsonSchema({"type": ["array", "string"]})]
Variable = Annotated[str, AfterValidator(_variable)]
Frozen = AfterValidator(FrozenDict)
Env = Annotated[Mapping[Variable, Text | None], BeforeValidator(_unmarked), Frozen]
Args = Annotated[
    Mapping[str, Any], BeforeValidator(_args), Frozen, WithJsonSchema({"type": ["object", "string", "null"]})
]
Json = Annotated[Mapping[str, Any], BeforeValidator(json_value), BeforeValidator(_unmarked), Frozen]
