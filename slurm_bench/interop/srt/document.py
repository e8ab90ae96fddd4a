"""Read an srt-slurm file, and expand its overrides, zipped overrides and sweeps into single recipes."""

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

_MAX_COMBINATIONS = 2000


def _merge(base: Any, override: Any) -> Any:
    """Merge by srt-slurm's rules: mappings merge, all other values replace, and null deletes."""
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
    """Return the data of a file, merged over the files that it `extends`. Repeated keys are noted in the list."""
    documents = [data for data, _ in extends.layers(path, partial(yamlio.read, repeated_keys=repeated_keys))]
    return reduce(_merge, documents)


def _pick(data: Any, index: int) -> Any:
    """Return a zipped override with each list replaced by its item at `index`. A list of one item always gives that."""
    if isinstance(data, dict):
        return {key: _pick(value, index) for key, value in data.items()}
    if isinstance(data, list) and data:
        return data[index if len(data) > 1 else 0]
    return data


def _apply_overrides(document: dict[str, Any]) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Yield the selector, the label and the merged recipe of each override, or the base if there is no override."""
    if "base" not in document:
        yield "base", "", document
        return
    keys = [key for key in document if key.startswith(("override_", "zip_override_"))]
    for key in keys:
        label, override = key.partition("override_")[2], document[key] or {}
        if not key.startswith("zip_"):
            yield key, label, _merge(document["base"], override)
            continue
        lengths = {len(value) for value in flatten(override).values() if isinstance(value, list)} - {0, 1} or {1}
        if len(lengths) > 1:
            raise Unsupported(f"the lists of {key} have different lengths, {sorted(lengths)}")
        for index in range(lengths.pop()):
            yield f"{key}[{index}]", f"{label}-{index}", _merge(document["base"], _pick(override, index))
    if not keys:
        yield "base", "", document["base"]


def _substitute(data: Any, values: dict[str, Any]) -> Any:
    """Fill in a sweep's `{name}` variables. Text that is exactly one variable takes the type of its value."""
    if isinstance(data, dict):
        return {key: _substitute(value, values) for key, value in data.items()}
    if isinstance(data, list):
        return [_substitute(item, values) for item in data]
    if not isinstance(data, str):
        return data
    if data.startswith("{") and data.endswith("}") and data[1:-1] in values:
        return values[data[1:-1]]
    return fill([data], values)[0]


def expand(document: dict[str, Any]) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Yield each recipe in a file: the selector that names it, a name for its variant, and its settings."""
    for selector, label, config in _apply_overrides(document):
        sweep = config.get("sweep") or {}
        parameters = {key: value for key, value in sweep.get("parameters", sweep).items() if re.fullmatch(r"\w+", key)}
        lists = {key: value if isinstance(value, list) else [value] for key, value in parameters.items()}
        if math.prod(map(len, lists.values())) > _MAX_COMBINATIONS:
            raise Unsupported(f"its sweep has over {_MAX_COMBINATIONS} combinations")
        rest = {key: value for key, value in config.items() if key != "sweep"}
        zipped = "parameters" in sweep and sweep.get("mode", "list") == "list"
        for combination in zip(*lists.values(), strict=True) if zipped else itertools.product(*lists.values()):
            values = dict(zip(lists, combination, strict=True))
            name = "-".join(filter(None, (label, *map(str, combination))))
            yield selector, name or "base", _substitute(rest, values) if values else rest


def section(config: dict[str, Any], name: str) -> dict[str, Any]:
    """Return a top-level section of a recipe as a mapping. Text is short for `{type: text}`."""
    value = config.get(name) or {}
    return {"type": value} if isinstance(value, str) else dict(value)


def with_time_unit(limit: Any) -> Any:
    """Return a Slurm time limit for a recipe, where a bare number would be seconds and not minutes."""
    return f"{limit}m" if str(limit).isdigit() else limit
