"""Find and read a recipe, and merge it over the recipes that it `extends`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from slurm_bench import shipped
from slurm_bench.errors import FieldPath, InputError, suggest
from slurm_bench.spec.load import FILE_SETTINGS
from slurm_bench.spec.parsing import merge, overrides, yamlio
from slurm_bench.spec.values import wrap_in_list

MAX_FILES = 50
"""The maximum number of files that one recipe may extend, directly or indirectly."""
Reader = Callable[[Path], tuple[Any, yamlio.Source]]


def find_recipe(name: str | Path, beside: Path = Path()) -> Path:
    """Return the path of a recipe file, relative to the folder `beside`, or else of the shipped recipe of that name."""
    path, recipes = beside / Path(name).expanduser(), shipped.recipes()
    try:
        if path.exists() and not (path.is_dir() and str(name) in recipes):
            return path
    except OSError as error:
        raise InputError(f"{str(name)[:80]}: cannot be read: {error.strerror}.") from None
    if shipped_path := recipes.get(str(name).removesuffix(".yaml")):
        return shipped_path
    raise InputError(f"{name}: no such file, and no shipped recipe has that name. {suggest(name, recipes)}")


def read(path: Path) -> tuple[Any, yamlio.Source]:
    """Return a recipe merged over its bases, and a source that has the file and line of each field."""
    *bases, (data, own_source) = layers(path)
    if not bases:
        return data, own_source
    merged: dict[str, Any] = {}
    inherited: dict[FieldPath, str] = {}
    for base, source in bases:
        merged = _merge_recipes(merged, _with_absolute_files(base, source.folder))
        inherited |= {field: f"{source.file}:{line}" for field, line in source.lines.items()}
    return _merge_recipes(merged, data), replace(own_source, inherited=inherited)


def layers(path: Path, reader: Reader = yamlio.read) -> list[tuple[Any, yamlio.Source]]:
    """Return the data and source of a recipe and of all its bases, in merge order: the deepest base comes first.

    A base that two files extend appears once, before both.
    """
    return _layers(path, reader, (), set())


def _layers(path: Path, reader: Reader, children: Sequence[Path], seen: set[Path]) -> list[tuple[Any, yamlio.Source]]:
    """Read `path` and its bases. `children` is the chain of files that led here, and `seen` holds the bases read."""
    data, source = reader(path)
    if not isinstance(data, dict) and children:
        raise InputError(f"{path}:1: a recipe that is extended must be a mapping, with fields such as deployment.")
    names = wrap_in_list(data.pop("extends", None) or []) if isinstance(data, dict) else []
    location, chain = source.locate(("extends",)), [*children, path]
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise InputError(f"{location}extends must be a file, a shipped recipe's name, or a list of them.")
    bases = []
    for name in names:
        try:
            base = find_recipe(name, path.parent)
        except InputError as error:
            raise InputError(f"{location}extends {error}") from None
        if base.resolve() in map(Path.resolve, chain):
            raise InputError(f"{location}extends goes in a circle: {' -> '.join(map(str, [*chain, base]))}.")
        if len(seen) == MAX_FILES:
            raise InputError(f"{location}extends reaches more than {MAX_FILES} files.")
        if base.resolve() not in seen:
            seen.add(base.resolve())
            bases += _layers(base, reader, chain, seen)
    return [*bases, (data, source)]


def _with_absolute_files(data: Any, folder: Path, path: str = "") -> Any:
    """Return a base's data with its prompt and trace files resolved against the base's `folder`."""
    if isinstance(data, dict):
        return {key: _with_absolute_files(value, folder, f"{path}.{key}") for key, value in data.items()}
    if isinstance(data, list):
        return [_with_absolute_files(item, folder, path) for item in data]
    return str(folder / Path(data).expanduser()) if isinstance(data, str) and path.endswith(FILE_SETTINGS) else data


def _merge_recipes(base: dict[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    merged: dict[str, Any] = merge.merge(base, {key: value for key, value in over.items() if key != "variants"})
    if "variants" in over:
        merged["variants"] = overrides.merge_variants(base.get("variants"), over["variants"])
    return merged
