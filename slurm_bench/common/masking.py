"""Keep secrets out of what is written and shown. Any text that a server or a client made may quote one."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

from slurm_bench.common import files
from slurm_bench.contract import secret_rule
from slurm_bench.contract.environment import SECRETS_VARIABLE
from slurm_bench.contract.secret_references import CARRIER_PREFIX

MASK = "[secret]"
_SHORTEST = 6
"""A shorter value would be found all over a log."""
_SHORTEST_INHERITED = 12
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
"""A password may be a plain word, such as the benchmark's name. Masking it in these fields would damage the record."""


def matching(env: Mapping[str, str], patterns: Iterable[str]) -> dict[str, str]:
    wanted = list(patterns)
    return {name: value for name, value in env.items() if any(fnmatchcase(name, pattern) for pattern in wanted)}


def in_environment(env: Mapping[str, str]) -> Iterator[str]:
    """The secrets that a job was given, and those that it inherited from the login shell."""
    listed = env.get(SECRETS_VARIABLE, "").split()
    for name, value in env.items():
        is_given = name in listed or name.startswith(CARRIER_PREFIX)
        if is_given or (len(value) >= _SHORTEST_INHERITED and secret_rule.is_secret(name, value)):
            yield value
        elif "@" in value:
            yield from (value[found.start : found.end] for found in secret_rule.find_in_text(value))


class Mask:
    """Replaces these secrets, and any token that has a well-known shape, with `MASK`."""

    def __init__(self, values: Iterable[str]) -> None:
        spellings = {spelled for value in values for spelled in _spellings(value) if len(spelled) >= _SHORTEST}
        self._texts = sorted(spellings, key=len, reverse=True)

    def text(self, text: str) -> str:
        for secret in self._texts:
            text = text.replace(secret, MASK)
        return re.sub(secret_rule.BY_SHAPE, MASK, text)

    def data(self, data: bytes) -> bytes:
        return re.sub(secret_rule.BY_SHAPE.encode(), MASK.encode(), self._without_known(data))

    def _without_known(self, data: bytes) -> bytes:
        for secret in self._texts:
            data = data.replace(os.fsencode(secret), MASK.encode())
        return data

    def values(self, value: Any) -> Any:
        """Mask every text among JSON's values, but for the identifiers by which a run's records are read back."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, dict):
            return {key: item if _is_identifier(key, item) else self.values(item) for key, item in value.items()}
        return [self.values(item) for item in value] if isinstance(value, list) else value

    def folder(self, folder: Path) -> None:
        """Mask the known secrets in the files that someone else's program has left there."""
        for path in folder.rglob("*") if self._texts else ():
            if path.is_file() and not path.is_symlink() and self._is_in(path):
                with path.open("rb") as source, files.replacing(path) as sink:
                    sink.writelines(map(self._without_known, source))

    def _is_in(self, path: Path) -> bool:
        with path.open("rb") as file:
            return any(self._without_known(line) != line for line in file)


def _is_identifier(key: str, value: Any) -> bool:
    return key in _IDENTIFIERS and not isinstance(value, dict)


def _spellings(value: str) -> list[str]:
    """A program may print a secret inside JSON, as Python's `repr`, as one within the other, or a line at a time."""
    once = [value, json.dumps(value)[1:-1], repr(value)[1:-1]]
    return [*(quote(text)[1:-1] for text in once for quote in (json.dumps, repr)), value, *value.splitlines()]


@cache
def of_this_job() -> Mask:
    return Mask(in_environment(os.environ))


def quoted(text: str, most: int) -> str:
    """The start of what a server said. It is masked first, as the cut could leave half a secret."""
    return of_this_job().text(text)[:most]
