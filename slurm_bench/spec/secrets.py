"""Take the secrets out of a recipe, a cluster file or `--set`, and leave a reference in the place of each."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from itertools import count
from typing import Any

from slurm_bench.contract import secret_references, secret_rule
from slurm_bench.contract.secret_references import reference
from slurm_bench.spec.parsing.pasted import args_if_readable, is_flag

_ALIASES = ("models", "images", "programs")
"""Mappings of a cluster file whose keys are the names of things, and not of settings."""
_SOURCE_CODE = (".py", ".pyi", ".patch", ".diff", ".jinja", ".j2", ".c", ".cc", ".cpp", ".cu", ".h", ".hip", ".rs")
_DISTINCTIVE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])\S{10,}")
"""A secret of this form is not in another setting by chance, as a password such as `postgres` may be."""
_VARIABLE = re.compile(r"\$(?:([A-Za-z_]\w*)|\{([A-Za-z_]\w*)\})", re.ASCII)


class SecretCollector:
    """Replaces secrets with references, and keeps their values in `values`.

    A secret is named for the variable, flag or key that held it. A second value of the same name gets `_2`. With
    `reads_variables`, a secret that is written as `$NAME` refers to that variable.
    """

    def __init__(self, values: Mapping[str, str] | None = None, reads_variables: bool = True) -> None:
        self.values = dict(values or {})
        self._reads_variables = reads_variables

    def learn(self, data: Any) -> None:
        """Collect the secrets in `data`, so that each is also recognized where no name gives it away.

        Of two values with one name, the one that comes first keeps the plain name.
        """
        self.withdraw(data)

    def withdraw(self, data: Any, key: str = "") -> Any:
        """Return plain data without its secrets. `key` is the field, flag or dotted path that holds the data."""
        if key.rpartition(".")[2] == "args" and isinstance(data, str):
            flags = args_if_readable(data)
            cleaned = self.withdraw(flags)
            return data if cleaned == flags else cleaned
        if isinstance(data, Mapping):
            return {name: self._entry(str(name), value) for name, value in data.items()}
        if isinstance(data, list):
            pairs = zip([None, *data], data, strict=False)
            return [self.withdraw(item, _flag_name(before) or key) for before, item in pairs]
        if isinstance(data, bool) or not isinstance(data, str | int):
            return data
        cleaned = self._scalar(str(data), key)
        return data if cleaned == str(data) else cleaned

    def _entry(self, key: str, value: Any) -> Any:
        return value if key in _ALIASES and isinstance(value, Mapping) else self.withdraw(value, key)

    def _scalar(self, text: str, key: str) -> str:
        variable = _VARIABLE.fullmatch(text)
        if variable and self._reads_variables and secret_rule.names_a_secret(key):
            return reference(variable[1] or variable[2])
        if not is_flag(text) and secret_rule.is_secret(key, text):
            return self._keep(secret_rule.variable_for(key), text)
        text = self._in_text(text, key)
        for name, value in self.values.items():
            if value in text and _DISTINCTIVE.fullmatch(value):
                text = text.replace(value, reference(name))
        return text

    def _in_text(self, text: str, key: str = "") -> str:
        """Return a shell line, a URL or the content of the file `key` without its secrets."""
        syntax = _syntax_of(key)
        found = secret_rule.find_in_text(text, key, syntax)
        is_json = bool(found) and secret_references.is_json_object(text)
        parts, copied = [], 0
        for start, end, name in found:
            value = _unescaped(text[start:end]) if is_json else text[start:end]
            if syntax == "shell" and text[start - 1 : start] == '"':
                value = re.sub(r'\\(["$`\\])', r"\1", value)
            parts += [text[copied:start], self._keep(name, value)]
            copied = end
        return "".join([*parts, text[copied:]])

    def _keep(self, wanted: str, value: str) -> str:
        names = (wanted if number == 1 else f"{wanted}_{number}" for number in count(1))
        return reference(next(name for name in names if self.values.setdefault(name, value) == value))


def _syntax_of(key: str) -> secret_rule.Syntax:
    if key.rpartition(".")[2] == "setup":
        return "shell"
    return "code" if key.endswith(_SOURCE_CODE) else "text"


def _flag_name(word: Any) -> str | None:
    """In a command, the word after a flag is that flag's value."""
    return word if isinstance(word, str) and is_flag(word) and "=" not in word else None


def _unescaped(text: str) -> str:
    try:
        return str(json.loads(f'"{text}"'))
    except ValueError:
        return text


def hidden(data: Any, key: str = "") -> Any:
    """Return plain data or text as it may be shown, with a reference in the place of each secret."""
    return SecretCollector().withdraw(data, key)
