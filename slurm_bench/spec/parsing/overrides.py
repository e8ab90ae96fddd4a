"""Make a setting take precedence over a benchmark's variants and sweep, as `--set` and `with_` both promise."""

from collections.abc import Mapping, Sequence
from typing import Any

from slurm_bench.spec.parsing import merge


def merge_variants(base: Any, over: Any) -> Any:
    """Merge one recipe's variants over another's. A null removes an inherited variant."""
    if not (isinstance(base, dict) and isinstance(over, dict)):
        return over
    merged = dict(base)
    for name, variant in over.items():
        inherited = base.get(name) or {}
        if variant is None and name in base:
            del merged[name]
        elif name in base and isinstance(inherited, dict) and isinstance(variant, dict):
            merged[name] = merge.compose(inherited, variant)
        else:
            merged[name] = variant
    return merged


def _undoes(base: Mapping[str, Any], changes: Mapping[str, Any], settings: Mapping[str, Any]) -> bool:
    """Return whether `changes` alter anything that `settings` have set in `base`."""
    changed = merge.apply(base, changes)
    return merge.apply(changed, settings) != changed


def override_variants(
    variants: Mapping[str, Mapping[str, Any]], base: Mapping[str, Any], settings: Mapping[str, Any]
) -> dict[str, Mapping[str, Any]]:
    """Return the variants, with `settings` written into each one that would undo them. `base` has them applied."""
    return {
        name: merge.compose(variant, settings) if _undoes(base, variant, settings) else variant
        for name, variant in variants.items()
    }


def _is_inside(path: str, outer: str) -> bool:
    """Return whether a dotted path equals `outer` or lies below it. Underscores and hyphens are equivalent."""
    return f"{path}.".replace("_", "-").startswith(f"{outer}.".replace("_", "-"))


def _override_axis(axis: str, values: list[Any], base: Mapping[str, Any], path: str, setting: Any) -> list[Any]:
    """Return the values of one sweep axis after `path` is set. The list is empty if the setting fixes the axis."""
    if _is_inside(axis, path) and (_is_inside(path, axis) or not isinstance(setting, Mapping)):
        return []
    if not (_is_inside(axis, path) or _is_inside(path, axis)):
        return values
    if not any(_undoes(base, {axis: value}, {path: setting}) for value in values):
        return values
    distinct: list[Any] = []
    for value in values:
        changed = merge.value_at(merge.compose({axis: value}, {path: setting}), axis)
        if changed not in distinct:
            distinct.append(changed)
    is_decided = len(distinct) == 1 and not _is_inside(path, axis)
    return [] if is_decided else distinct


def override_sweep(
    sweep: Mapping[str, Sequence[Any]], base: Mapping[str, Any], settings: Mapping[str, Any]
) -> dict[str, list[Any]]:
    """Return the sweep without the axes that `settings` fix, and with `settings` written into the other axes."""
    axes = {axis: list(values) for axis, values in sweep.items()}
    for path, setting in settings.items():
        changed = {axis: _override_axis(axis, values, base, path, setting) for axis, values in axes.items()}
        axes = {axis: values for axis, values in changed.items() if values}
    return axes
