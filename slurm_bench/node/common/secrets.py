"""Keep the job's secrets out of what it writes. Any text that a server or a client made may quote one."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

from slurm_bench.contract.environment import SECRETS_VARIABLE, TOKEN_VARIABLES
from slurm_bench.node.common import files

MASK = "[secret]"
_SHORTEST = 6
"""A shorter value would be found all over a log."""
_SHORTEST_UNNAMED = 12


def matching(env: Mapping[str, str], patterns: Iterable[str]) -> dict[str, str]:
    wanted = list(patterns)
    return {name: value for name, value in env.items() if any(fnmatchcase(name, pattern) for pattern in wanted)}


class Mask:
    """Of the variables that `SECRETS_VARIABLE` names, and those that are tokens by their name."""

    def __init__(self, env: Mapping[str, str]) -> None:
        named = [env.get(name, "") for name in env.get(SECRETS_VARIABLE, "").split()]
        tokens = [value for value in matching(env, TOKEN_VARIABLES).values() if len(value) >= _SHORTEST_UNNAMED]
        values = [value for value in (*named, *tokens) if len(value) >= _SHORTEST]
        spellings = {spelled for value in values for spelled in (value, json.dumps(value)[1:-1])}
        self._texts = sorted(spellings, key=len, reverse=True)

    def text(self, text: str) -> str:
        for secret in self._texts:
            text = text.replace(secret, MASK)
        return text

    def data(self, data: bytes) -> bytes:
        for secret in self._texts:
            data = data.replace(os.fsencode(secret), MASK.encode())
        return data

    def values(self, value: Any) -> Any:
        """In every text of JSON's values."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, dict):
            return {key: self.values(item) for key, item in value.items()}
        return [self.values(item) for item in value] if isinstance(value, list) else value

    def folder(self, folder: Path) -> None:
        """In the files that someone else's program has left there."""
        for path in folder.rglob("*") if self._texts else ():
            if path.is_file() and not path.is_symlink() and self._is_in(path):
                files.write_bytes(path, self.data(path.read_bytes()))

    def _is_in(self, path: Path) -> bool:
        with path.open("rb") as file:
            return any(self.data(line) != line for line in file)


@cache
def of_this_job() -> Mask:
    return Mask(os.environ)


def quoted(text: str, most: int) -> str:
    """The start of what a server said. It is masked first, as the cut could leave half a secret."""
    return of_this_job().text(text)[:most]
