"""Parse flags that were pasted from a command line. The text is only split into words, and never expanded or run."""

import json
import re
import shlex
from collections.abc import Iterable, Iterator
from typing import Any

from slurm_bench.spec.parsing import yamlio

_EXPRESSION = re.compile(r"(\$\{\{.*?\}\})", re.DOTALL)
_EXPRESSION_MARK = "\U000f0000"
"""A private-use character that replaces each expression while the text is split."""
_LINE_CONTINUATION = re.compile(r"\\\n|(?<!\S)\\(?=\s|$)")
"""A backslash that continues a line. YAML may have folded the line break after it into a space."""
_FLAG = re.compile(r"--?[A-Za-z][\w.+-]*(=.*)?", re.DOTALL)


def flag_name(key: object) -> str:
    """Normalize a flag's name: `max_model_len` and `--max-model-len` give `max-model-len`. `-tp` keeps its dash."""
    head, dot, rest = str(key).strip().removeprefix("--").partition(".")
    return head.replace("_", "-") + dot + rest


def split_words(text: str) -> list[str]:
    """Split text into words as a shell does, without splitting `${{ ... }}` expressions. Comment lines are dropped."""
    expressions = iter(_EXPRESSION.findall(text))
    lines = _EXPRESSION.sub(_EXPRESSION_MARK, text).replace("\u00a0", " ").split("\n")
    without_comments = "\n".join(line for line in lines if not line.lstrip().startswith("#"))
    try:
        words = shlex.split(_LINE_CONTINUATION.sub("", without_comments))
    except ValueError as error:
        raise ValueError(f"cannot be split into words: {error}. Close the quote.") from None
    return [re.sub(_EXPRESSION_MARK, lambda _: next(expressions, ""), word) for word in words]


def is_flag(word: str) -> bool:
    return bool(_FLAG.fullmatch(word))


def parsed_json(value: Any) -> Any:
    """Parse text that holds a JSON object, so that it merges and hashes like a mapping. Other values pass through."""
    if not isinstance(value, str) or not value.lstrip().startswith("{"):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value


def _word_value(word: str) -> Any:
    """Read a word as a number by YAML's rules, or as a JSON object. `true` stays text, to be passed as a value."""
    number = yamlio.scalar(word)
    return number if type(number) in (int, float) else parsed_json(word)


def _flag_value(words: list[str]) -> Any:
    """Return a flag's value from the words after it: True for no word, a scalar for one, and a list for several."""
    values = [_word_value(word) for word in words]
    return values[0] if len(values) == 1 else values or True


def flags_in(words: Iterable[str]) -> Iterator[tuple[str, Any]]:
    """Yield each flag's name, and its value as `args` would hold it. Words before the first flag are skipped."""
    flags: list[tuple[str, list[str]]] = [("", [])]
    for word in words:
        if is_flag(word):
            name, equals, value = word.partition("=")
            flags.append((flag_name(name), [value] if equals else []))
        else:
            flags[-1][1].append(word)
    return ((name, _flag_value(values)) for name, values in flags[1:])


def parse_args(text: str) -> dict[str, Any]:
    """Return pasted flags as an `args` mapping. Raises `ValueError` if the text holds anything but flags."""
    words = split_words(text)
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
    """Parse pasted flags if possible. Invalid text is returned as is, for validation to report with its line."""
    try:
        return parse_args(given) if isinstance(given, str) else given
    except ValueError:
        return given
