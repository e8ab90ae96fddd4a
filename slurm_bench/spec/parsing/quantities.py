"""Read numbers in the forms in which people type them: `8k`, `16,32`, `5min`, `2s` and `50%`.

A form with one meaning is converted. Any other raises `ValueError` with the form to type, so that nothing is misread.
Each message lacks its subject: the caller puts the field's name in front.
"""

from __future__ import annotations

import os
import re
from collections.abc import Set
from datetime import timedelta
from decimal import Decimal
from itertools import pairwise
from typing import Any

from slurm_bench.spec.parsing import yamlio
from slurm_bench.spec.parsing.expressions import is_expression

AMOUNT = r"(?:\d+(?:\.\d+)?|\.\d+)"
"""The pattern of a decimal number without a sign."""
_GROUPED = r"[1-9]\d{0,2}(?:,\d{3})+"
_TOKEN_UNITS = {"k": 1024, "m": 1024**2}
_SECONDS_IN = {
    **dict.fromkeys(("ms", "msec", "millisecond", "milliseconds"), 0.001),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
MAX_CONCURRENCY = 100_000
"""The highest concurrency that any load may have."""


class SeveralValues(ValueError):
    """A field that takes one value was given several."""

    def __init__(self, values: list[Any]) -> None:
        super().__init__("takes one value.")
        self.values = values


def from_python(value: Any) -> Any:
    """Return a numpy value, a path, a timedelta, a range or a set as YAML would hold it. Other values are unchanged."""
    if type(value) in (int, float, str):  # Nearly always, and a large sweep comes here for every field.
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, timedelta):
        return f"{value.total_seconds():f}".rstrip("0").rstrip(".") + "s"
    if isinstance(value, range):
        return list(value)
    if isinstance(value, Set):
        return sorted(value, key=lambda item: (0, item) if isinstance(item, int | float) else (1, str(item)))
    return value.tolist() if hasattr(value, "tolist") else value


def _text(value: Any) -> str:
    """Return text that may hold a unit, in lower case. For a number, an expression or any other value, return ""."""
    is_text = isinstance(value, str) and not isinstance(value, yamlio.Typed) and not is_expression(value)
    return value.strip().lower() if is_text and len(value) < 100 else ""


def _exact(amount: Decimal) -> int | float:
    """Return the number that the user would have typed, so that `91%` gives the same point id as `0.91`."""
    return int(amount) if amount == amount.to_integral_value() else float(amount)


def number(value: Any) -> Any:
    """Return the number that a value without a unit stands for. A value that is no number is returned unchanged."""
    if isinstance(value := from_python(value), list | tuple):
        raise SeveralValues(list(value))
    text = _text(value)
    if re.fullmatch(_GROUPED, text):
        fix = f"For one number, write {text.replace(',', '')}. For several, use a sweep."
        raise ValueError(f'cannot be "{value}": a comma may separate thousands or values. {fix}')
    if match := re.fullmatch(r"0,(\d+)", text):
        raise ValueError(f'cannot be "{value}". Write 0.{match[1]}.')
    if match := re.fullmatch(rf"({AMOUNT}) ?k", text):
        decimal, binary = (_exact(Decimal(match[1]) * unit) for unit in (1000, 1024))
        raise ValueError(f'cannot be "{value}": k is only for lengths in tokens. Write {decimal} or {binary}.')
    if re.fullmatch(rf"\[?{AMOUNT}k?([, ]+{AMOUNT}k?)+\]?", text):
        raise SeveralValues([yamlio.scalar(word) for word in re.findall(rf"{AMOUNT}k?", text)])
    if re.fullmatch(rf"\$ ?{AMOUNT}|{AMOUNT} ?(?!e[-+]?\d)[a-z%$/][a-z/ ]*", text):
        raise ValueError(f'must be a plain number without a unit, not "{value}".')
    if text and isinstance(typed := yamlio.scalar(text), yamlio.Typed):
        value = typed
    return value.value if isinstance(value, yamlio.Typed) else value


def tokens(value: Any) -> Any:
    """Convert a length such as `8k` (8,192) or `1M` (1,048,576) to tokens. Other values are returned unchanged."""
    match = isinstance(value, str) and re.fullmatch(rf"({AMOUNT}) ?([km])i?", _text(value))
    return _exact(Decimal(match[1]) * _TOKEN_UNITS[match[2]]) if match else value


def fraction(value: Any) -> Any:
    """Convert a percentage such as `50%` to a fraction. Other values are returned unchanged."""
    match = re.fullmatch(rf"({AMOUNT}) ?%", _text(value))
    return _exact(Decimal(match[1]) / 100) if match else value


def rate(value: Any) -> Any:
    """Convert a rate such as `20 qps` or `600/min` to requests per second. Other values are returned unchanged."""
    if _text(value) in ("inf", ".inf") or (isinstance(value, float) and value == float("inf")):
        raise ValueError("cannot be infinite. Leave it out, and set `concurrency` to the requests in flight.")
    match = re.fullmatch(rf"({AMOUNT}) ?(?:[qr]ps|(?:req|requests)?/([a-z]+))", _text(value))
    if not match:
        return value
    if (unit_s := _SECONDS_IN.get(match[2] or "s")) is None:
        raise ValueError(f'must be requests per second, or a rate such as 20/s or 600/min, not "{value}".')
    return _exact(Decimal(match[1]) / Decimal(str(unit_s)))


def _time_parts(text: str) -> list[tuple[str, float]] | None:
    """Return each amount of a time such as `1h 30min` with the seconds of its unit, or None if the text is no time."""
    if not re.fullmatch(rf"(?:{AMOUNT} ?[a-z]+ ?)+", text):
        return None
    parts = re.findall(rf"({AMOUNT}) ?([a-z]+)", text)
    is_time = all(unit in _SECONDS_IN for _, unit in parts)
    return [(amount, _SECONDS_IN[unit]) for amount, unit in parts] if is_time else None


def seconds(value: Any) -> Any:
    """Convert a time such as `90s`, `5 min`, `1h30m` or `1:30:00` to seconds. Numbers are returned unchanged."""
    text = _text(value := from_python(value))
    if not text or re.fullmatch(rf"{AMOUNT}(e\d+)?", text):
        return value
    if clock := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", text):
        return sum(int(part or 0) * unit for part, unit in zip(clock.groups(), (86400, 3600, 60, 1), strict=True))
    if short := re.fullmatch(r"(\d+):(\d\d)", text):
        fix = f"Write 0:{short[1]:0>2}:{short[2]} for minutes and seconds, or {text}:00 for hours and minutes."
        raise ValueError(f'cannot be "{value}", which has two meanings. {fix}')
    # The 30 of 1m30 can only be seconds, but that of 1h30 is more likely to be minutes.
    parts = _time_parts(re.sub(r"(\d(?:m|min) ?\d+)$", r"\1s", text))
    if not parts:
        raise ValueError(f'must be seconds, or a time such as 90s, 20m, 1h30m or 1:30:00, not "{value}".')
    return sum(float(amount) * unit for amount, unit in parts)


def milliseconds(value: Any) -> Any:
    """Convert a time with a unit, such as `2s` or `25ms`, to milliseconds. Other values are returned unchanged."""
    parts = _time_parts(_text(value := from_python(value)))
    return _exact(sum((Decimal(amount) * round(unit * 1000) for amount, unit in parts), Decimal())) if parts else value


def _is_one_number_too(text: str) -> bool:
    """Return whether numbers with commas between them could be meant as one concurrency, as `8,192` could.

    `64,128` is taken as two, because it consists of powers of two and nobody means 64128.
    """
    if not re.fullmatch(_GROUPED, text) or int(text.replace(",", "")) > MAX_CONCURRENCY:
        return False
    return any(part.startswith("0") or int(part).bit_count() != 1 for part in text.split(","))


def refuse_several(value: Any) -> None:
    """Raise `SeveralValues` for a list of several values, or numbers with commas or spaces between them.

    If a comma may belong to one number, as in `8,192` and `0,8`, a `ValueError` gives the forms to type.
    """
    if isinstance(value, list) and len(value) > 1:
        raise SeveralValues([_unquoted(item) for item in value])
    text = value.strip() if isinstance(value, str) else ""
    if re.fullmatch(r"0,\d+", text):
        raise ValueError(f'cannot be "{text}". Write {text.replace(",", ".")}.')
    if _is_one_number_too(text):
        several = "" if ",0" in text else f" To measure each, sweep it over [{text.replace(',', ', ')}]."
        raise ValueError(f'cannot be "{text}". For one number, write {text.replace(",", "")}.{several}')
    if re.fullmatch(rf"\[?{AMOUNT}[a-zA-Z]*([, ]+{AMOUNT}[a-zA-Z]*)+\]?", text):
        raise SeveralValues([_unquoted(word) for word in re.findall(r"[^][, ]+", text)])


def _unquoted(value: Any) -> Any:
    """Return the text of a decimal number as that number, so that a message shows it without quotes."""
    return _exact(Decimal(value)) if isinstance(value, str) and re.fullmatch(AMOUNT, value) else value


def refuse_list_without_brackets(value: Any) -> None:
    """Raise `ValueError` for words with commas between them, such as `auto,fp8`, where a list is expected."""
    if not isinstance(value, str) or not re.fullmatch(r"[\w.%/:@+-]+(, ?[\w.%/:@+-]+)+", value):
        return
    if re.fullmatch(_GROUPED, value) and ",0" in value:
        raise ValueError(f'cannot be "{value}". For one number, write {value.replace(",", "")}.')
    listed = ", ".join(re.split(", ?", value))
    raise ValueError(f'needs brackets. To measure each value, write [{listed}]. For one value, write ["{value}"].')


def refuse_split_thousands(values: list[Any]) -> list[Any]:
    """Return a list of numbers, unless one is the end of a number that a comma has split, as in `[512, 1,024]`."""
    for before, value in pairwise(values):
        if isinstance(value, str) and re.fullmatch(r"0\d\d", value) and str(before).isdigit():
            raise ValueError(f"holds {before},{value}, but a comma separates values. Write {before}{value}.")
    return values


def concurrencies(value: Any) -> Any:
    """Return one or more concurrencies as a list. They may be written as `16,32` or `16 32`."""
    value = from_python(value)
    if isinstance(value, list | tuple):
        return refuse_split_thousands(list(value))
    if not isinstance(value, str) or is_expression(value):
        return [value] if isinstance(value, str | int | float) else value
    if re.fullmatch(r"range\([\d, ]+\)", value):
        raise ValueError(f"cannot be {value}. Write it as an expression: ${{{{ {value} }}}}")
    if re.fullmatch(r"\d+ ?(-|\.\.+|:|to) ?\d+(:\d+)?", value):
        raise ValueError(f'cannot be "{value}". List the values, as in 16,32,64, or write ${{{{ range(16, 65, 16) }}}}')
    is_list = value.strip().startswith(("[", "("))
    for word in re.split(r",?\s+", value.strip()):
        if not is_list and _is_one_number_too(word):
            several = "" if ",0" in word else f" For two points, write [{word.replace(',', ', ')}]."
            raise ValueError(f'cannot hold "{word}". For one number, write {word.replace(",", "")}.{several}')
    return refuse_split_thousands([yamlio.scalar(word) or word for word in re.findall(r"[^][(),\s]+", value)])
