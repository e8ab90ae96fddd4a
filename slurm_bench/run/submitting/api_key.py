"""Take the `api-key` flag's value out of a recipe before planning, because it is a secret.

The key reaches the jobs in an environment variable, and is never stored.
"""

from __future__ import annotations

import os
import re
import secrets
from collections.abc import Mapping
from typing import Any

from slurm_bench.contract.environment import KEY_VARIABLE
from slurm_bench.errors import InputError
from slurm_bench.spec.base import as_override
from slurm_bench.spec.benchmark import Benchmark
from slurm_bench.spec.parsing.pasted_flags import args_if_readable, flag_name
from slurm_bench.stack.base import KEY_FLAGS


def _is_key(path: str) -> bool:
    """Return whether a dotted path is an API key flag in some `args`."""
    *before, name = path.split(".")
    return before[-1:] == ["args"] and flag_name(name) in KEY_FLAGS


def without_keys(data: Any, keys: set[str], path: str = "") -> Any:
    """Return a copy of recipe data with `true` in place of each API key, and add the keys to `keys`.

    An empty key becomes `false`. `path` is the dotted path of `data`, for the recursion.
    """
    if path.endswith(".args") and isinstance(data, str) and "api" in data:
        data = args_if_readable(data)
    if isinstance(data, Mapping):
        return {name: without_keys(value, keys, f"{path}.{name}") for name, value in data.items()}
    if isinstance(data, list):
        values = [without_keys(value, keys, path) for value in data]
        # vLLM takes a list of keys, and one is enough. Under `sweep`, a list stays a list.
        return values[0] if values and _is_key(path) and not path.startswith(".sweep.") else values
    if not _is_key(path) or data is None or isinstance(data, bool):
        return data
    if data != "":
        keys.add(str(data))
    return data != ""


def withdraw(bench: Benchmark, settings: Mapping[str, Any]) -> tuple[Benchmark, dict[str, Any], str | None]:
    """Return the recipe and the settings without their API key, and the key as it was written.

    A key in `settings` overrides one in the recipe. Raises `InputError` if there are several different keys.
    """
    in_recipe: set[str] = set()
    in_settings: set[str] = set()
    data = without_keys(bench.to_dict(), in_recipe)
    settings = without_keys(as_override(settings), in_settings)
    if in_recipe:
        source, bench = bench.source, Benchmark.parse(data)
        bench._source = source
    return bench, dict(settings), only_key(in_settings or in_recipe)


def only_key(given: set[str]) -> str | None:
    if len(given) > 1:
        raise InputError(f"api-key has {len(given)} different values, and one run has one key. Keep one.")
    return next(iter(given), None)


def resolve(given: str | None) -> str:
    """Return the API key to use: the given one, the one in the environment, or a random one.

    A random key is enough, because the clients that need it are ours. A key written as `$NAME` is read from that
    variable. Raises `InputError` if the variable is not set, or if the key cannot go into an HTTP header.
    """
    key = given or os.environ.get(KEY_VARIABLE) or secrets.token_hex(16)
    if variable := re.fullmatch(r"\$\{?([A-Za-z_]\w*)\}?", key):
        key = os.environ.get(variable[1], "")
        if not key:
            raise InputError(f"api-key names {variable[1]}, which is not set here. Export it.")
    if not re.fullmatch(r"[!-~]+", key) or key.startswith("-"):
        raise InputError("api-key goes into an HTTP header: write it in ASCII, with no space and no dash in front.")
    return key
