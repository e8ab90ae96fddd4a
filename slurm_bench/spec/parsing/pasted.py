"""Flags as a command line has them. They are only split into words: nothing is expanded or run."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Iterable, Iterator
from typing import Any

from slurm_bench.spec.parsing import yamlio

_EXPRESSION = re.compile(r"(\$\{\{.*?\}\})", re.DOTALL)
_HIDDEN = "\U000f0000"
_CONTINUED = re.compile(r"\\\n|(?<!\S)\\(?=\s|$)")
"""YAML may have folded the line break that followed the backslash."""
_FLAG = re.compile(r"--?[A-Za-z][\w.+-]*(=.*)?", re.DOTALL)


def flag_name(key: object) -> str:
    """`max_model_len` and `--max-model-len` are both `max-model-len`. A short option keeps its dash."""
    head, dot, rest = str(key).strip().removeprefix("--").partition(".")
    return head.replace("_", "-") + dot + rest


def words_of(text: str) -> list[str]:
    """An expression stays whole."""
    expressions = iter(_EXPRESSION.findall(text))
    lines = _EXPRESSION.sub(_HIDDEN, text).replace("\u00a0", " ").split("\n")
    try:
        words = shlex.split(_CONTINUED.sub("", "\n".join(line for line in lines if not line.lstrip().startswith("#"))))
    except ValueError as error:
        raise ValueError(f"cannot be split into words: {error}. Close the quote.") from None
    return [re.sub(_HIDDEN, lambda _: next(expressions, ""), word) for word in words]


def is_flag(word: str) -> bool:
    return bool(_FLAG.fullmatch(word))


def parsed_json(value: Any) -> Any:
    """Text that holds a JSON object, as that mapping, so that both spellings merge and hash alike."""
    if not isinstance(value, str) or not value.lstrip().startswith("{"):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value


def _word_value(word: str) -> Any:
    """A number is read as YAML reads it. `true` stays text, since the flag was given it as a value."""
    number = yamlio.scalar(word)
    return number if type(number) in (int, float) else parsed_json(word)


def _value(words: list[str]) -> Any:
    values = [_word_value(word) for word in words]
    return values[0] if len(values) == 1 else values or True


def flags_in(words: Iterable[str]) -> Iterator[tuple[str, Any]]:
    """Each flag's name, and its value as `args` would hold it. Words before the first flag are passed over."""
    flags: list[tuple[str, list[str]]] = [("", [])]
    for word in words:
        if is_flag(word):
            name, equals, value = word.partition("=")
            flags.append((flag_name(name), [value] if equals else []))
        else:
            flags[-1][1].append(word)
    return ((name, _value(values)) for name, values in flags[1:])


def as_args(text: str) -> dict[str, Any]:
    words = words_of(text)
    for word in words:
        if re.match("[\u2013\u2014][A-Za-z-]|[\u2018\u201c]", word):
            raise ValueError(f"holds {word}, with a dash or a quote that an editor has changed. Type it anew.")
        if word in ("&", "&&", "|", ";", ">", ">>", "2>&1", "#"):
            raise ValueError(f'holds "{word}", and no shell reads it. Keep only the flags.')
    if words and not is_flag(words[0]):
        raise ValueError(f'must begin with a flag, not "{words[0]}". `slurm-bench import` reads a whole command.')
    args: dict[str, Any] = {}
    for name, value in flags_in(words):
        if args.setdefault(name, value) != value:
            raise ValueError(f"gives {name} twice, with different values. Keep one.")
    return args


def args_if_readable(given: Any) -> Any:
    """Text that cannot be read is left for the field to refuse, which knows its line."""
    try:
        return as_args(given) if isinstance(given, str) else given
    except ValueError:
        return given
