"""Deep merges and dotted paths, on the plain data of a recipe."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from slurm_bench.errors import InputError
from slurm_bench.spec.parsing import yamlio
from slurm_bench.spec.parsing.pasted import args_if_readable, flag_name, parsed_json

REPLACE = "replace"
"""A mapping with `replace: true` takes the place of the one below it, and does not merge. Objects are written so."""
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
    if not free and key == "args":
        result = {flag_name(name): parsed_json(value) for name, value in result.items()}
    if not free and key not in _FREE_FORMS:
        result, override = _what_stays(result, override, key, keeps_null)
    inside = free or key in _FREE_FORMS
    given = set(map(flag_name, override)) if key == "args" else set()
    for name, value in override.items():
        if key == "args" and not free:
            name, value = flag_name(name), parsed_json(value)
            if (opposite := name.removeprefix("no-") if name.startswith("no-") else f"no-{name}") not in given:
                result.pop(opposite, None)
        if value is None and not (inside or keeps_null):
            result.pop(name, None)
            continue
        was_reset = keeps_null and not inside and name not in _FREE_FORMS and result.get(name, {}) is None
        below = {REPLACE: True} if was_reset and isinstance(value, Mapping) else result.get(name)
        result[name] = merge(below, value, name, inside, keeps_null)
    return result


def _what_stays(
    base: dict[str, Any], override: Mapping[str, Any], key: str, keeps_mark: bool
) -> tuple[dict[str, Any], Mapping[str, Any]]:
    """The fields of `base` that `override` is laid over, and `override` without its `replace` mark."""
    is_other_kind = key in _REPLACED_BY_KIND and override.get("kind", base.get("kind")) != base.get("kind")
    if override.get(REPLACE) is True:
        fields = {name: value for name, value in override.items() if name != REPLACE}
        return {REPLACE: True} if keeps_mark else {}, fields
    if is_other_kind:
        return {REPLACE: True} if keeps_mark and base else {}, override
    if key == "deployment" and override.get("workers") is not None:
        return {name: value for name, value in base.items() if name not in ("prefill", "decode", "transfer")}, override
    if key == "deployment" and override.get("prefill") is not None and override.get("decode") is not None:
        return {name: value for name, value in base.items() if name != "workers"}, override
    return base, override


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


def compose(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """One nested override with the effect of these overrides, in their order. Their keys may be dotted paths."""
    result: dict[str, Any] = {}
    for layer in layers:
        for path, value in layer.items():
            result = merge(result, nest(path, value), keeps_null=True)
    return result


def at(data: Any, path: str) -> Any:
    """The value at a dotted path, or None."""
    for name in path.split("."):
        data = data.get(name, data.get(flag_name(name))) if isinstance(data, Mapping) else None
    return data


def without_marks(value: Any, key: str = "") -> Any:
    """An override as it is shown to the user: without the `replace` marks."""
    if not isinstance(value, Mapping) or key in _FREE_FORMS:
        return value
    return {
        name: without_marks(item, name.rpartition(".")[2])
        for name, item in value.items()
        if (name, item) != (REPLACE, True)
    }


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
