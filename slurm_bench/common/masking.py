"""This module masks secrets in what is written and shown. Any output of a server or a client may quote a secret."""

import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

from slurm_bench.common import files
from slurm_bench.contract import secret_rule
from slurm_bench.contract.environment import SECRETS_VARIABLE
from slurm_bench.contract.secret_references import CARRIER_PREFIX

MASK = "[secret]"
_MIN_LENGTH = 6
"""A shorter secret is not masked, because it would match all over a log."""
_MIN_INHERITED_LENGTH = 12
"""The minimum length of an inherited variable's value for it to be masked."""
_IDENTIFIERS = {
    "id",
    "point",
    "unfinished",
    "job",
    "state",
    "kind",
    "event",
    "name",
    "role",
    "process",
    "node",
    "log",
    "enter",
    "cluster.id",
    "cluster.name",
}
"""The JSON keys whose values are never masked.

A password may be a plain word, such as the benchmark's name, and masking the word here would damage the record.
"""


def matching(env: Mapping[str, str], patterns: Collection[str]) -> dict[str, str]:
    """Return the variables whose names match any of the glob patterns."""
    return {name: value for name, value in env.items() if any(fnmatchcase(name, pattern) for pattern in patterns)}


def _secrets_in_environment(env: Mapping[str, str]) -> Iterator[str]:
    """Yield the secrets that a job was given, and those that it inherited from the login shell."""
    listed = env.get(SECRETS_VARIABLE, "").split()
    for name, value in env.items():
        is_given = name in listed or name.startswith(CARRIER_PREFIX)
        if is_given or (len(value) >= _MIN_INHERITED_LENGTH and secret_rule.is_secret(name, value)):
            yield value
        elif "@" in value:
            yield from (value[secret.start : secret.end] for secret in secret_rule.find_in_text(value))


class Mask:
    """Replaces the given secrets, and any token that has a well-known format, with `MASK`."""

    def __init__(self, values: Iterable[str]) -> None:
        spellings = {spelled for value in values for spelled in _spellings(value) if len(spelled) >= _MIN_LENGTH}
        self._secrets = sorted(spellings, key=len, reverse=True)

    def text(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, MASK)
        return re.sub(secret_rule.BY_SHAPE, MASK, text)

    def data(self, data: bytes) -> bytes:
        return re.sub(secret_rule.BY_SHAPE.encode(), MASK.encode(), self._mask_known(data))

    def _mask_known(self, data: bytes) -> bytes:
        for secret in self._secrets:
            data = data.replace(os.fsencode(secret), MASK.encode())
        return data

    def values(self, value: Any) -> Any:
        """Mask every string in a JSON value, except the identifiers by which a run's records are read back."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, dict):
            return {key: item if _is_identifier(key, item) else self.values(item) for key, item in value.items()}
        return [self.values(item) for item in value] if isinstance(value, list) else value

    def folder(self, folder: Path) -> None:
        """Mask the known secrets in the files that a third-party program has written to a folder."""
        if not self._secrets:
            return
        for path in folder.rglob("*"):
            if path.is_file() and not path.is_symlink() and self._holds_a_secret(path):
                with path.open("rb") as source, files.replacing(path) as sink:
                    sink.writelines(map(self._mask_known, source))

    def _holds_a_secret(self, path: Path) -> bool:
        with path.open("rb") as file:
            return any(self._mask_known(line) != line for line in file)


def _is_identifier(key: str, value: Any) -> bool:
    return key in _IDENTIFIERS and not isinstance(value, dict)


def _spellings(value: str) -> list[str]:
    """Return the forms in which a program may print a secret: plain, JSON, `repr`, doubly quoted, or line by line."""
    once = [value, json.dumps(value)[1:-1], repr(value)[1:-1]]
    return [*(quote(text)[1:-1] for text in once for quote in (json.dumps, repr)), value, *value.splitlines()]


@cache
def job_mask() -> Mask:
    """Return the mask for the secrets in this process's environment."""
    return Mask(_secrets_in_environment(os.environ))


def masked_excerpt(text: str, max_chars: int) -> str:
    """Return the start of a server's text, for a message. Masking comes first, as the cut could leave half a secret."""
    return job_mask().text(text)[:max_chars]
