"""`api-key` is a secret: it is taken out of a recipe before anything is planned, and travels as a variable."""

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
from slurm_bench.spec.parsing.pasted import args_if_readable, flag_name
from slurm_bench.stack.base import KEY_FLAGS


def _is_key(path: str) -> bool:
    *before, name = path.split(".")
    return before[-1:] == ["args"] and flag_name(name) in KEY_FLAGS


def without_keys(data: Any, found: set[str], path: str = "") -> Any:
    """`data` with `true` in place of each key. The keys are added to `found`."""
    if path.endswith(".args") and isinstance(data, str) and "api" in data:
        data = args_if_readable(data)
    if isinstance(data, Mapping):
        return {name: without_keys(value, found, f"{path}.{name}") for name, value in data.items()}
    if isinstance(data, list):
        values = [without_keys(value, found, path) for value in data]
        # vLLM takes a list of keys, and one is enough. Under `sweep`, a list stays a list.
        return values[0] if values and _is_key(path) and not path.startswith(".sweep.") else values
    if not _is_key(path) or data is None or isinstance(data, bool):
        return data
    if data != "":
        found.add(str(data))
    return data != ""


def withdraw(bench: Benchmark, settings: Mapping[str, Any]) -> tuple[Benchmark, dict[str, Any], str | None]:
    """The recipe and the settings without their key, and that key as it was written."""
    in_recipe: set[str] = set()
    in_settings: set[str] = set()
    data = without_keys(bench.to_dict(), in_recipe)
    settings = without_keys(as_override(settings), in_settings)
    if in_recipe:
        source, bench = bench.source, Benchmark.parse(data)
        bench._source = source
    given = in_settings or in_recipe
    if len(given) > 1:
        raise InputError(f"api-key has {len(given)} different values, and one run has one key. Keep one.")
    return bench, dict(settings), next(iter(given), None)


def resolve(given: str | None) -> str:
    """The key itself. Where none is given, any will do, as the clients that need it are ours."""
    key = given or os.environ.get(KEY_VARIABLE) or secrets.token_hex(16)
    if variable := re.fullmatch(r"\$\{?([A-Za-z_]\w*)\}?", key):
        key = os.environ.get(variable[1], "")
        if not key:
            raise InputError(f"api-key names {variable[1]}, which is not set here. Export it.")
    if not re.fullmatch(r"[!-~]+", key) or key.startswith("-"):
        raise InputError("api-key goes into an HTTP header: write it in ASCII, with no space and no dash in front.")
    return key
