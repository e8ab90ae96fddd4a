"""Extract the secrets from a recipe, a cluster file or `--set`, and replace each with a `<<secret:NAME>>` reference."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from itertools import count, pairwise
from typing import Any

from slurm_bench.contract import secret_references, secret_rule
from slurm_bench.contract.secret_references import reference
from slurm_bench.spec.parsing.pasted_flags import args_if_readable, is_flag

_ALIAS_FIELDS = ("models", "images", "programs")
"""The mappings of a cluster file whose keys are aliases. Such a key never marks its value as a secret."""
_CODE_SUFFIXES = (".py", ".pyi", ".patch", ".diff", ".jinja", ".j2", ".c", ".cc", ".cpp", ".cu", ".h", ".hip", ".rs")
_DISTINCTIVE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])\S{10,}")
"""A secret of this form cannot occur in another setting by chance, unlike a password such as `postgres`."""
_VARIABLE = re.compile(r"\$(?:([A-Za-z_]\w*)|\{([A-Za-z_]\w*)\})", re.ASCII)


class SecretCollector:
    """Replaces secrets with references, and keeps their values in `values`.

    A secret is named after the variable, flag or key that held it. A second value with the same name gets the suffix
    `_2`. With `reads_variables`, a secret that is written as `$NAME` becomes a reference to that environment variable.
    """

    def __init__(self, values: Mapping[str, str] | None = None, reads_variables: bool = True) -> None:
        self.values = dict(values or {})
        self._reads_variables = reads_variables

    def learn(self, data: Any) -> None:
        """Collect the secrets in `data`, so that they are later recognized under any key.

        If two values have the same name, the first one gets the name without a suffix.
        """
        self.extract(data)

    def extract(self, data: Any, key: str = "") -> Any:
        """Return plain data without its secrets. `key` is the field, flag or dotted path that holds the data."""
        if key.rpartition(".")[2] == "args" and isinstance(data, str):
            flags = args_if_readable(data)
            cleaned = self.extract(flags)
            return data if cleaned == flags else cleaned
        if isinstance(data, Mapping):
            return {name: self._clean_entry(str(name), value) for name, value in data.items()}
        if isinstance(data, list):
            return [self.extract(item, _as_value_flag(before) or key) for before, item in pairwise([None, *data])]
        if isinstance(data, bool) or not isinstance(data, str | int):
            return data
        cleaned = self._clean_scalar(str(data), key)
        return data if cleaned == str(data) else cleaned

    def _clean_entry(self, key: str, value: Any) -> Any:
        return value if key in _ALIAS_FIELDS and isinstance(value, Mapping) else self.extract(value, key)

    def _clean_scalar(self, text: str, key: str) -> str:
        variable = _VARIABLE.fullmatch(text)
        if variable and self._reads_variables and secret_rule.names_a_secret(key):
            return reference(variable[1] or variable[2])
        if not is_flag(text) and secret_rule.is_secret(key, text):
            return self._store(secret_rule.variable_for(key), text)
        text = self._clean_text(text, key)
        for name, value in self.values.items():
            if value in text and _DISTINCTIVE.fullmatch(value):
                text = text.replace(value, reference(name))
        return text

    def _clean_text(self, text: str, key: str) -> str:
        """Return a shell line, a URL or the content of the file `key` without its secrets."""
        syntax = _syntax_for(key)
        spans = secret_rule.find_in_text(text, key, syntax)
        is_json = bool(spans) and secret_references.is_json_object(text)
        parts, copied = [], 0
        for start, end, name in spans:
            value = _unescaped(text[start:end]) if is_json else text[start:end]
            if syntax == "shell" and text[start - 1 : start] == '"':
                value = re.sub(r'\\(["$`\\])', r"\1", value)
            parts += [text[copied:start], self._store(name, value)]
            copied = end
        return "".join([*parts, text[copied:]])

    def _store(self, base_name: str, value: str) -> str:
        """Store a secret under the first name that is free or already has this value, and return its reference."""
        names = (base_name if number == 1 else f"{base_name}_{number}" for number in count(1))
        return reference(next(name for name in names if self.values.setdefault(name, value) == value))


def _syntax_for(key: str) -> secret_rule.Syntax:
    if key.rpartition(".")[2] == "setup":
        return "shell"
    return "code" if key.endswith(_CODE_SUFFIXES) else "text"


def _as_value_flag(word: Any) -> str | None:
    """Return a word of a command if it is a flag whose value is the next word, and otherwise None."""
    return word if isinstance(word, str) and is_flag(word) and "=" not in word else None


def _unescaped(text: str) -> str:
    try:
        return str(json.loads(f'"{text}"'))
    except ValueError:
        return text


def redact_secrets(data: Any, key: str = "") -> Any:
    """Return plain data or text that is safe to show, with each secret replaced by a reference."""
    return SecretCollector().extract(data, key)
