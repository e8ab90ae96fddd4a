"""Merge overrides into the plain data of a recipe, and convert between nested mappings and dotted paths."""

from collections.abc import Iterable, Mapping
from typing import Any

from slurm_bench.errors import InputError
from slurm_bench.spec.parsing import yamlio
from slurm_bench.spec.parsing.pasted_flags import args_if_readable, flag_name, parsed_json

REPLACE = "replace"
"""A mapping with the mark `replace: true` replaces the base value instead of merging. Specs get this mark."""
_ALL_BUT_COUNT = "all-but-count"
"""The value of `replace` after one override has changed the kind that another gave. It keeps a router's `count`."""
_REPLACED_BY_KIND = ("transfer", "router", "moe", "client")
"""The fields in which an override with a different `kind` discards the settings of the base."""
_SHORT_FORM_FIELDS = ("engine", "profile", *_REPLACED_BY_KIND)
"""The fields in which `mori` is short for `{kind: mori}`."""
_FREE_FORM_FIELDS = ("args", "env", "extra_body", "options", "files")
"""The mappings whose keys the user chooses."""


def merge(base: Any, override: Any, key: str = "", free: bool = False, keeps_null: bool = False) -> Any:
    """Return `override` merged over `base`. Mappings merge, all other values replace, and null resets a field.

    `key` is the name of the field that holds both values. `free` is true inside a free-form mapping, where keys have no
    special meaning and null is a value. `keeps_null` preserves nulls and `replace` marks, for a result that will itself
    be used as an override.
    """
    is_args = key == "args" and not free
    if is_args:
        base, override = args_if_readable(base), args_if_readable(override)
        if isinstance(base, str) and override is not None:  # Keep unparsable text, so that validation reports it.
            return base
    if not free and key in _SHORT_FORM_FIELDS:
        base, override = ({"kind": side} if isinstance(side, str) else side for side in (base, override))
    if not isinstance(override, Mapping):
        return override
    result = dict(base) if isinstance(base, Mapping) else {}
    if is_args:
        result = {flag_name(name): parsed_json(value) for name, value in result.items()}
    is_free_form = free or key in _FREE_FORM_FIELDS
    if not is_free_form:
        result, override = _drop_replaced(result, override, key, keeps_null)
    given = set(map(flag_name, override)) if is_args else set()
    for name, value in override.items():
        if is_args:
            name, value = flag_name(name), parsed_json(value)
            opposite = name.removeprefix("no-") if name.startswith("no-") else f"no-{name}"
            if opposite not in given:
                result.pop(opposite, None)
        if value is None and not (is_free_form or keeps_null):
            result.pop(name, None)
            continue
        was_reset = keeps_null and not is_free_form and name not in _FREE_FORM_FIELDS and result.get(name, {}) is None
        is_section = isinstance(value, Mapping) or name in _SHORT_FORM_FIELDS
        below = {REPLACE: True} if was_reset and is_section else result.get(name)
        result[name] = merge(below, value, name, is_free_form, keeps_null)
    return result


def _drop_replaced(
    base: dict[str, Any], override: Mapping[str, Any], key: str, keeps_mark: bool
) -> tuple[dict[str, Any], Mapping[str, Any]]:
    """Return the fields of `base` that survive `override`, and `override` without its `replace` mark."""
    is_other_kind = key in _REPLACED_BY_KIND and override.get("kind", base.get("kind")) != base.get("kind")
    mark = override.get(REPLACE)
    if mark is True or mark == _ALL_BUT_COUNT:
        override = {name: value for name, value in override.items() if name != REPLACE}
    if mark is True:
        return {REPLACE: True} if keeps_mark else {}, override
    if is_other_kind or mark == _ALL_BUT_COUNT:
        # The number of front ends is part of the layout, and a comparison of routers must not change it.
        kept = {"count": base["count"]} if key == "router" and "count" in base else {}
        if keeps_mark and (base or mark):
            kept[REPLACE] = base.get(REPLACE, _ALL_BUT_COUNT if key == "router" else True)
        return kept, override
    if key == "deployment" and override.get("workers") is not None:
        return {name: value for name, value in base.items() if name not in ("prefill", "decode", "transfer")}, override
    if key == "deployment" and override.get("prefill") is not None and override.get("decode") is not None:
        return {name: value for name, value in base.items() if name != "workers"}, override
    return base, override


def nest(path: str, value: Any) -> dict[str, Any]:
    """Return a value nested under a dotted path: `nest("a.b", 1)` is `{"a": {"b": 1}}`."""
    names = path.split(".")
    if not all(names):
        raise InputError(f'"{path}" is not a dotted path such as load.concurrency.')
    for name in reversed(names):
        value = {name: value}
    return dict(value)


def apply(data: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `data` with each setting merged in at its dotted path, in order."""
    result = dict(data)
    for path, value in settings.items():
        result = merge(result, nest(path, value))
    return result


def compose(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Return one nested override with the effect of applying `layers` in order. Their keys may be dotted paths."""
    result: dict[str, Any] = {}
    for layer in layers:
        for path, value in layer.items():
            result = merge(result, nest(path, value), keeps_null=True)
    return result


def value_at(data: Any, path: str) -> Any:
    """Return the value at a dotted path, or None."""
    for name in path.split("."):
        data = data.get(name, data.get(flag_name(name))) if isinstance(data, Mapping) else None
    return data


def without_marks(value: Any, key: str = "") -> Any:
    """Return an override without its `replace` marks, for showing to the user."""
    if not isinstance(value, Mapping) or key in _FREE_FORM_FIELDS:
        return value
    return {
        name: without_marks(item, name.rpartition(".")[2])
        for name, item in value.items()
        if name != REPLACE or item not in (True, _ALL_BUT_COUNT)
    }


def flatten(data: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the leaves of nested mappings, keyed by their dotted paths."""
    flat: dict[str, Any] = {}
    for key, value in data.items():
        flat.update(flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value})
    return flat


def parse_settings(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse the `PATH=VALUE` arguments of `--set`. Each value is read as YAML."""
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
