"""Define the types of the specs' fields. Each type validates a value and accepts the forms in which people write it."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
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
from slurm_bench.spec.parsing import quantities
from slurm_bench.spec.parsing.expressions import is_expression
from slurm_bench.spec.parsing.pasted_flags import flag_name, parse_args, parsed_json
from slurm_bench.spec.parsing.yamlio import Typed

N = TypeVar("N")
_EXPRESSION, _LENGTH, _WITH_UNIT = r"\$\{\{.*\}\}", r"^[\d.]+ ?[kKmM]$", r"^[\d.]+ ?[A-Za-z/]"
"""The patterns by which a JSON Schema allows text in the place of a number."""


class FrozenDict(dict[str, Any]):
    """A dict that cannot be changed, for the mappings inside a frozen spec."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("a spec cannot be changed in place; use .with_(...) for a changed copy")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)


EMPTY = FrozenDict()


def _as_text(value: Any) -> Any:
    """Return a number, boolean or path as the text that the user typed, and check that a process can be given it.

    Values of other types are returned unchanged, for pydantic to refuse.
    """
    if not isinstance(value, str):
        value = quantities.from_python(value)
    if isinstance(value, bool):
        return "true" if value else "false"
    if not isinstance(value, str | int | float):
        return value
    result = str(value)
    if re.search("[\0\ud800-\udfff]", result):
        raise ValueError("holds a NUL or a broken character, which no process can be given.")
    if placeholder := placeholders.PATTERN.search(secret_references.PATTERN.sub("", result)):
        raise ValueError(f"holds {placeholder[0]}, a form that is reserved for values filled in on the node.")
    if len(result) > 120_000:
        raise ValueError("is longer than the 120,000 characters that one argument may have. Put it in a file.")
    return result


def _check_line(value: str) -> str:
    if not value.strip():
        raise ValueError("is empty.")
    if re.search(r"[\x00-\x1f\x7f]", value):
        raise ValueError("holds a newline or a control character. Write it on one line.")
    return value


def _validate_number(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
    """Validate a number with pydantic's `handler`. An expression passes unchecked, and a boolean is refused."""
    if is_expression(value):
        return value
    if type(value) not in (int, float):
        value = quantities.number(value)
    if isinstance(value, bool):
        raise ValueError(f"must be a number, not {_as_text(value)}.")
    return handler(value)


class TimeLimit(int):
    """A job's time limit, in seconds."""

    @property
    def text(self) -> str:
        """The limit with a unit, such as 4h. A bare number would be read back as minutes, as in Slurm."""
        unit_s, unit = next((unit_s, unit) for unit_s, unit in ((3600, "h"), (60, "m"), (1, "s")) if self % unit_s == 0)
        return f"{self // unit_s}{unit}"


def slurm_seconds(text: str) -> int | None:
    """Return the seconds of a time in one of Slurm's forms (M, M:S, H:M:S, D-H, D-H:M, D-H:M:S), or else None."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)
    if not match:
        return None
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return 86400 * int(match[1] or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))


def _parse_time_limit(value: Any) -> TimeLimit:
    if isinstance(value, TimeLimit):
        return value
    written = str(quantities.from_python(value)).strip()
    if re.fullmatch(r"\d+\.\d*", written):
        written += "m"
    try:
        seconds = slurm_seconds(written) or quantities.seconds(written)
    except ValueError:
        seconds = None
    if not isinstance(seconds, int | float) or seconds <= 0:
        raise ValueError(f'must be minutes, or a time such as 90m, 4h, 4:00:00 or 1-12, not "{value}".')
    return TimeLimit(math.ceil(seconds))


def parse_percent(value: Any) -> Any:
    """Convert text such as "5%" to a fraction. Any other value is returned unchanged."""
    if not isinstance(value, str) or not value.strip().endswith("%"):
        return value
    if not re.fullmatch(r"\d+\.?\d*|\.\d+", number := value.strip()[:-1].strip()):
        raise ValueError(f'must be a share such as 5% or 0.05, not "{value}".')
    return float(number) / 100


def _check_share(value: float) -> float:
    if not 0 < value < 1:
        raise ValueError(f"must be above 0% and below 100%, written as 5% or 0.05, not {value:g}.")
    return value


def json_value(value: Any) -> Any:
    """Return a value as JSON holds it, so that YAML's `0.60` is a number. Raises `ValueError` if JSON cannot."""
    if isinstance(value, Typed):
        return value.value
    if isinstance(value := quantities.from_python(value), Mapping):
        return {str(key): json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_value(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError("must be a finite number.")
    if value is None or isinstance(value, bool | int | float):
        return value
    if not isinstance(result := _as_text(value), str):
        raise ValueError(f"must be text, a number, true, false, a list or a mapping, not {type(value).__name__}.")
    return result


def _flag_value(value: Any) -> Any:
    """Return the value to store for a flag. A number keeps the user's spelling, and JSON text becomes a mapping."""
    if isinstance(value, Typed) and not isinstance(value.value, bool):
        return str(value)
    return [_flag_value(item) for item in value] if isinstance(value, list | tuple) else json_value(parsed_json(value))


def _refuse_replace_mark(given: Any) -> Any:
    """Refuse `replace: true` at any depth of a free-form mapping, such as `args`.

    The mark has a meaning only in a recipe's sections. Here it would reach the program as one more setting.
    """
    if not isinstance(given, Mapping):
        return given
    for key, value in given.items():
        if key == "replace" and value is True:
            raise ValueError("cannot hold `replace: true`. Set the keys that you do not want to null.")
        _refuse_replace_mark(value)
    return given


def _normalize_args(given: Any) -> Any:
    """Return `args` keyed by normalized flag names. They may be given as a mapping or as a pasted command line."""
    if isinstance(given, str):
        given = parse_args(given)
    if not isinstance(given, Mapping):
        return given
    args: dict[str, Any] = {}
    for key, value in _refuse_replace_mark(given).items():
        name = flag_name(key)
        if not re.fullmatch(r"-?[A-Za-z0-9][\w.+-]*", name):
            raise FieldError((key,), "is not the name of a flag. Write `name: value`, or `name: true` for a bare flag.")
        if name in args:
            raise FieldError((key,), f"is a duplicate: another spelling of {name} is already given. Keep one.")
        try:
            args[name] = _flag_value(value)
        except ValueError as error:
            raise FieldError((key,), str(error)) from None
    return args


def _parse_env(given: Any) -> Any:
    """Refuse variables in a shell's or Docker's form, with the mapping to write in their place."""
    first = given[0] if isinstance(given, list | tuple) and given else given
    if isinstance(first, str) and (match := re.match(r"(?:export )?(\w+)=", first)):
        raise ValueError(f"must be a mapping. Write {{{match[1]}: VALUE}}, with a comma before each further variable.")
    return _refuse_replace_mark(given)


def _check_variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError("is not the name of a variable: use letters, digits and _.")
    return name


def require_number(name: str, value: N) -> N:
    """Return the value of the field `name`, to compute with. Raises `FieldError` if it is still an expression."""
    if is_expression(value):
        raise FieldError(name, f"is {value}, which has a value only at a point. Ask one of cluster.plan(bench).points.")
    return value


def wrap_in_list(value: Any) -> Any:
    """Wrap a single value in a list, and convert an array or a range to a list. Other values are unchanged."""
    value = quantities.from_python(value)
    return [value] if isinstance(value, str | int | float) else value


def _number_schema(kind: str, *patterns: str, **bounds: float) -> WithJsonSchema:
    text = {"type": "string", "pattern": "|".join([_EXPRESSION, *patterns])}
    return WithJsonSchema({"anyOf": [{"type": kind, **bounds}, text]})


def _split_names(value: Any) -> Any:
    return value.replace(",", " ").split() if isinstance(value, str) else wrap_in_list(value)


def _check_fraction(value: float) -> float:
    if not 0 <= value <= 1:
        percent = f" For a percentage, write {value:g}%." if 1 < value <= 100 else ""
        raise ValueError(f"must be between 0 and 1, not {value:g}.{percent}")
    return value


@dataclass(frozen=True)
class Accepts:
    """Marks a field's type with what a caller may pass for it, where that differs from what the field then holds.

    `spec.introspection` reads the mark for `help()` and for the signatures that type checkers see.
    """

    annotation: str


LIST_OR_TEXT = WithJsonSchema({"type": ["array", "string"]})
"""The JSON Schema of a list that may also be written as one string."""
_NUMBER_OR_TEXT = WithJsonSchema({"type": ["number", "string"]})
_TIME = Accepts("float | str | timedelta")
# In a recipe any number may be an expression. The planner sees only points, whose expressions have been evaluated.
_Number = WrapValidator(_validate_number)
_Integer = Annotated[int, Accepts("int | str")]
_Real = Annotated[float, Accepts("float | str")]
Count = Annotated[_Integer, Field(ge=1, le=10**9), _Number, _number_schema("integer", minimum=1)]
NonNegative = Annotated[_Integer, Field(ge=0, le=2**53), _Number, _number_schema("integer", minimum=0)]
"""An integer that may be zero, unlike a `Count`."""
InTokens = BeforeValidator(quantities.tokens)
Tokens = Annotated[Count, InTokens, _number_schema("integer", _LENGTH, minimum=1)]
"""A length in tokens, which may be written as `8k`."""
TokensOrZero = Annotated[NonNegative, InTokens, _number_schema("integer", _LENGTH, minimum=0)]
Positive = Annotated[_Real, Field(gt=0, allow_inf_nan=False), _Number, _number_schema("number", exclusiveMinimum=0)]
Rate = Annotated[Positive, BeforeValidator(quantities.rate), _number_schema("number", _WITH_UNIT, exclusiveMinimum=0)]
Fraction = Annotated[
    _Real,
    AfterValidator(_check_fraction),
    _Number,
    BeforeValidator(quantities.fraction),
    _number_schema("number", "%$", minimum=0, maximum=1),
]
Share = Annotated[_Real, BeforeValidator(parse_percent), AfterValidator(_check_share), _NUMBER_OR_TEXT]
"""A fraction strictly between 0 and 1, which may be written as a percentage."""
Seconds = Annotated[Positive, BeforeValidator(quantities.seconds), _NUMBER_OR_TEXT, _TIME]
Milliseconds = Annotated[
    Positive, BeforeValidator(quantities.milliseconds), _number_schema("number", _WITH_UNIT, exclusiveMinimum=0), _TIME
]
SlurmTime = Annotated[float, PlainValidator(_parse_time_limit), _NUMBER_OR_TEXT, _TIME]
Text = Annotated[str, BeforeValidator(_as_text), WithJsonSchema({"type": ["string", "number", "boolean"]})]
Line = Annotated[Text, AfterValidator(_check_line)]
"""Text that is not empty and has no line break."""
Location = Annotated[Line, Accepts("str | Path")]
"""A `Line` that may be a path."""
Lines = Annotated[tuple[Line, ...], BeforeValidator(wrap_in_list), LIST_OR_TEXT]
SplitNames = BeforeValidator(_split_names)
"""Lets a list of names be written as one string, such as `prefill,decode`."""
Names = Annotated[tuple[Line, ...], SplitNames, LIST_OR_TEXT]
Variable = Annotated[str, AfterValidator(_check_variable_name)]
Frozen = AfterValidator(FrozenDict)
Env = Annotated[
    Mapping[Variable, Text | None],
    BeforeValidator(_parse_env),
    Frozen,
    Accepts("Mapping[str, object]"),
]
Args = Annotated[
    Mapping[str, Any],
    BeforeValidator(_normalize_args),
    Frozen,
    WithJsonSchema({"type": ["object", "string", "null"]}),
    Accepts("Mapping[str, Any] | str"),
]
Json = Annotated[Mapping[str, Any], BeforeValidator(json_value), BeforeValidator(_refuse_replace_mark), Frozen]


def seconds_of(name: str, value: float | str | timedelta) -> float:
    """Return the seconds of a function's argument that may be written as a time. Raises `FieldError` if it is none."""
    try:
        return float(quantities.seconds(value))
    except (TypeError, ValueError):
        raise FieldError(name, f'must be seconds, or a time such as 90s, 20m or 2h, not "{value}".') from None
