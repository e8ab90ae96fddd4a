"""Deep merges and dotted paths, on the plain data of a recipe."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from slurm_bench.errors import InputError
from slurm_bench.spec import yamlio
from slurm_bench.spec.pasted import args_if_readable, flag_name

_REPLACED_BY_KIND = ("transfer", "router", "moe", "client")
_SHORT_FORMS = ("engine", "profile", *_REPLACED_BY_KIND)
_FREE_FORMS = ("args", "env", "extra_body", "options", "files")


def merge(base: Any, override: Any, key: str = "", free: bool = False, keeps_null: bool = False) -> Any:
    """`override` laid over `base`. Mappings merge, all else replaces, and null resets a field.

    `free` is true inside the user's own mappings, where keys mean nothing to us and null is a value.
    `keeps_null` is for overrides that are themselves laid over something later.
    """
    if not free and key == "args":
        base, override = args_if_readable(base), args_if_readable(override)
        if isinstance(base, str) and override is not None:  # Or its flags would vanish without a word.
            return base
    if not free and key in _SHORT_FORMS:
        base, override = ({"kind": side} if isinstance(side, str) else side for side in (base, override))
    if not isinstance(override, Mapping):
        return override
    result = dict(base) if isinstance(base, Mapping) else {}
    if not free and key in _REPLACED_BY_KIND and override.get("kind", result.get("kind")) != result.get("kind"):
        result = {}
    if not free and key == "deployment":
        if override.get("workers") is not None:
            result = {name: value for name, value in result.items() if name not in ("prefill", "decode", "transfer")}
        elif override.get("prefill") is not None and override.get("decode") is not None:
            result.pop("workers", None)
    inside = free or key in _FREE_FORMS
    for name, value in override.items():
        name = flag_name(name) if key == "args" and not free else name
        if value is None and not (inside or keeps_null):
            result.pop(name, None)
        else:
            result[name] = merge(result.get(name), value, name, inside, keeps_null)
    return result


def nest(path: str, value: Any) -> dict[str, Any]:
    """`a.b`, 1 becomes `{a: {b: 1}}`."""
    names = path.split(".")
    if not all(names):
        raise InputError(f'"{path}" is not a dotted path such as load.concurrency.')
    for name in reversed(names):
        value = {name: value}
    return dict(value)


def apply(data: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(data)
    for path, value in settings.items():
        result = merge(result, nest(path, value))
    return result


def flatten(data: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in data.items():
        flat.update(flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value})
    return flat


def parse_settings(assignments: Iterable[str]) -> dict[str, Any]:
    """`PATH=VALUE` strings, as `--set` takes them."""
    settings = {}
    for assignment in assignments:
        path, equals, value = assignment.partition("=")
        if not equals:
            raise InputError(f"--set {assignment}: write PATH=VALUE, such as load.concurrency=[8,16].")
        if "\n" in value or (" #" in value and not value.lstrip().startswith(("'", '"', "[", "{"))):
            settings[path.strip()] = value  # YAML would fold the lines, or drop the rest as a comment.
        else:
            settings[path.strip()] = yamlio.parse(value, f"--set {path}")[0]
    return settings
