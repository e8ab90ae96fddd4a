"""Read a recipe, laid over those that it `extends`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from slurm_bench import shipped
from slurm_bench.errors import FieldPath, InputError, suggest
from slurm_bench.spec.load import FILE_SETTINGS
from slurm_bench.spec.parsing import merge, overrides, yamlio
from slurm_bench.spec.values import listed

MAX_FILES = 50
Reader = Callable[[Path], tuple[Any, yamlio.Source]]


def find_recipe(name: str | Path, beside: Path = Path()) -> Path:
    path, recipes = beside / Path(name).expanduser(), shipped.recipes()
    try:
        if path.exists() and not (path.is_dir() and str(name) in recipes):
            return path
    except OSError as error:
        raise InputError(f"{str(name)[:80]}: cannot be read: {error.strerror}.") from None
    if found := recipes.get(str(name).removesuffix(".yaml")):
        return found
    raise InputError(f"{name}: no such file, and no shipped recipe has that name. {suggest(name, recipes)}")


def read(path: Path) -> tuple[Any, yamlio.Source]:
    """The source knows the file that gave each field."""
    *bases, (data, own) = layers(path)
    if not bases:
        return data, own
    merged: dict[str, Any] = {}
    inherited: dict[FieldPath, str] = {}
    for base, source in bases:
        merged = _laid_over(merged, _anchored(base, source.folder))
        inherited |= {field: f"{source.file}:{line}" for field, line in source.lines.items()}
    return _laid_over(merged, data), replace(own, inherited=inherited)


def layers(path: Path, read_one: Reader = yamlio.read) -> list[tuple[Any, yamlio.Source]]:
    """The deepest base first. One that two others extend stands once, under both."""
    return _layers(path, read_one, (), set())


def _layers(path: Path, read_one: Reader, children: Sequence[Path], seen: set[Path]) -> list[tuple[Any, yamlio.Source]]:
    data, source = read_one(path)
    if not isinstance(data, dict) and children:
        raise InputError(f"{path}:1: a recipe that is extended must be a mapping, with fields such as deployment.")
    names = listed(data.pop("extends", None) or []) if isinstance(data, dict) else []
    at, chain = source.locate(("extends",)), [*children, path]
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise InputError(f"{at}extends must be a file, a shipped recipe's name, or a list of them.")
    found = []
    for name in names:
        try:
            base = find_recipe(name, path.parent)
        except InputError as error:
            raise InputError(f"{at}extends {error}") from None
        if base.resolve() in map(Path.resolve, chain):
            raise InputError(f"{at}extends goes in a circle: {' -> '.join(map(str, [*chain, base]))}.")
        if len(seen) == MAX_FILES:
            raise InputError(f"{at}extends reaches more than {MAX_FILES} files.")
        if base.resolve() not in seen:
            seen.add(base.resolve())
            found += _layers(base, read_one, chain, seen)
    return [*found, (data, source)]


def _anchored(data: Any, folder: Path, path: str = "") -> Any:
    """A base's data sets lie beside the base."""
    if isinstance(data, dict):
        return {key: _anchored(value, folder, f"{path}.{key}") for key, value in data.items()}
    if isinstance(data, list):
        return [_anchored(item, folder, path) for item in data]
    return str(folder / Path(data).expanduser()) if isinstance(data, str) and path.endswith(FILE_SETTINGS) else data


def _laid_over(base: dict[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    merged: dict[str, Any] = merge.merge(base, {key: value for key, value in over.items() if key != "variants"})
    if "variants" in over:
        merged["variants"] = overrides.merge_variants(base.get("variants"), over["variants"])
    return merged
