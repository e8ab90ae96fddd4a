"""srt-slurm's ways of holding many recipes in a file (overrides, zipped overrides and sweeps), and its `extends`."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator
from functools import partial, reduce
from pathlib import Path
from typing import Any

from slurm_bench.interop.draft import Unsupported
from slurm_bench.spec.parsing import extends, yamlio
from slurm_bench.spec.parsing.merge import flatten
from slurm_bench.stack.base import fill

_MOST = 2000


def _merge(base: Any, override: Any) -> Any:
    """As srt-slurm does it: mappings merge, all else replaces, and null deletes."""
    if not isinstance(override, dict):
        return override
    result = dict(base) if isinstance(base, dict) else {}
    for key, value in override.items():
        if value is None:
            result.pop(key, None)
        else:
            result[key] = _merge(result.get(key), value)
    return result


def read(path: Path, repeated_keys: list[str]) -> Any:
    """The file, laid over those that it extends."""
    documents = [data for data, _ in extends.layers(path, partial(yamlio.read, repeated_keys=repeated_keys))]
    return reduce(_merge, documents)


def _pick(data: Any, at: int) -> Any:
    if isinstance(data, dict):
        return {key: _pick(value, at) for key, value in data.items()}
    if isinstance(data, list) and data:
        return data[at if len(data) > 1 else 0]
    return data


def _overrides(document: dict[str, Any]) -> Iterator[tuple[str, str, dict[str, Any]]]:
    if "base" not in document:
        yield "base", "", document
        return
    found = [(key, value or {}) for key, value in document.items() if key.startswith(("override_", "zip_override_"))]
    for key, override in found:
        label = key.partition("override_")[2]
        if not key.startswith("zip_"):
            yield key, label, _merge(document["base"], override)
            continue
        lengths = {len(value) for value in flatten(override).values() if isinstance(value, list)} - {0, 1} or {1}
        if len(lengths) > 1:
            raise Unsupported(f"the lists of {key} have different lengths, {sorted(lengths)}")
        for at in range(lengths.pop()):
            yield f"{key}[{at}]", f"{label}-{at}", _merge(document["base"], _pick(override, at))
    if not found:
        yield "base", "", document["base"]


def _substitute(data: Any, values: dict[str, Any]) -> Any:
    if isinstance(data, dict):
        return {key: _substitute(value, values) for key, value in data.items()}
    if isinstance(data, list):
        return [_substitute(item, values) for item in data]
    if not isinstance(data, str):
        return data
    return values[data[1:-1]] if data[:1] + data[-1:] == "{}" and data[1:-1] in values else fill([data], values)[0]


def expand(document: dict[str, Any]) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Each recipe in the file: the selector that names it, a name for its variant, and its settings."""
    for selector, label, config in _overrides(document):
        sweep = config.get("sweep") or {}
        lists = {
            key: v if isinstance(v, list) else [v]
            for key, v in sweep.get("parameters", sweep).items()
            if re.fullmatch(r"\w+", key)
        }
        if math.prod(map(len, lists.values())) > _MOST:
            raise Unsupported(f"its sweep has over {_MOST} combinations")
        rest = {key: value for key, value in config.items() if key != "sweep"}
        zipped = "parameters" in sweep and sweep.get("mode", "list") == "list"
        for combination in zip(*lists.values(), strict=True) if zipped else itertools.product(*lists.values()):
            values = dict(zip(lists, combination, strict=True))
            name = "-".join(filter(None, (label, *map(str, combination))))
            yield selector, name or "base", _substitute(rest, values) if values else rest
