"""Read the rows of an InferenceX master file, and the models, runners and srt-slurm recipes that the rows refer to."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slurm_bench.errors import InputError
from slurm_bench.interop import srt, translate
from slurm_bench.interop.draft import Draft, Unsupported
from slurm_bench.interop.srt import document as srt_document, load as srt_load
from slurm_bench.spec.parsing import yamlio

_RECIPE_FOLDERS = ("", "benchmarks/multi_node/srt-slurm-recipes", "benchmarks/single_node/srt-slurm-recipes")


@dataclass(frozen=True)
class Sources:
    """The inputs of an import besides the master file."""

    models: dict[str, Any]
    """The per-model flags from `--models`, keyed by the model's name. `atom_models` has those for ATOM."""
    atom_models: dict[str, Any]
    runners: dict[str, Any]
    """The description of each runner, from runners.yaml."""
    roots: list[Path]
    """The checkouts that `--root` names."""

    @classmethod
    def read(cls, master: Path, models: Path | None, roots: list[Path], notes: list[str]) -> Sources:
        """Read the models file, the models_atom.yaml next to it, and the runners.yaml next to the master file."""

        def read_mapping(path: Path | None, needed: bool = False) -> dict[str, Any]:
            data = yamlio.read(path, repeated_keys=notes)[0] if path and (needed or path.is_file()) else {}
            if needed and not isinstance(data, dict):
                raise InputError(f"{path}: expected a mapping from each model's name to its flags.")
            return data if isinstance(data, dict) else {}

        flags = read_mapping(models, needed=bool(models))
        atom_flags = read_mapping(models and models.with_name("models_atom.yaml")) or flags
        return cls(flags, atom_flags, read_mapping(master.with_name("runners.yaml")).get("hardware") or {}, roots)


def is_master(data: Any) -> bool:
    entries = data.values() if isinstance(data, dict) else ()
    return any(isinstance(entry, dict) and entry.keys() & {"scenarios", "seq-len-configs"} for entry in entries)


def rows(entry: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any], dict[str, Any]]]:
    """Yield the scenario's kind, the scenario, and the row, for each row in an entry's search spaces."""
    scenarios = entry.get("scenarios") or {"fixed-seq-len": entry.get("seq-len-configs") or []}
    for kind, of_this_kind in scenarios.items():
        for scenario in of_this_kind or ():
            for row in scenario["search-space"]:
                yield kind, scenario, row


def concurrencies(row: dict[str, Any]) -> list[int]:
    """Return a row's `conc-list`, or else the values that double from `conc-start` up to `conc-end`."""
    if row.get("conc-list"):
        return [int(level) for level in row["conc-list"]]
    levels, end = [int(row["conc-start"])], int(row["conc-end"])
    if not 0 < levels[0] <= end:
        raise Unsupported(f"conc-start {levels[0]} and conc-end {end} are not a range")
    while levels[-1] < end:
        levels.append(min(2 * levels[-1], end))
    return levels


def additional_settings(row: dict[str, Any]) -> dict[str, str]:
    """Return the NAME=VALUE pairs in the `additional-settings` of a row and of its roles."""
    parts = filter(None, (row, row.get("prefill"), row.get("decode")))
    pairs = (pair for part in parts for pair in part.get("additional-settings") or ())
    return dict(str(pair).partition("=")[::2] for pair in pairs)


def _find_srt_recipe(name: str, roots: list[Path]) -> Path | None:
    """Return the path of the named recipe, or None. A path that leads outside the roots is never returned."""
    for root in roots:
        folders = (base / folder for base in (root, root / "inferencex-e2e") for folder in _RECIPE_FOLDERS)
        for path in (parent / part for parent in folders for part in (name, name.removeprefix("recipes/"))):
            if path.is_file() and path.resolve().is_relative_to(root.resolve()):
                return path
    return None


def _select_srt_recipes(path: Path, selector: str) -> list[dict[str, Any]]:
    """Return the recipes in a file that a selector such as `zip_override_x[0]` names, or all for an empty one."""
    document = srt_document.read(path, [])
    document = document.get("base", document) if selector == "base" else document
    return [config for key, _, config in srt_document.expand(document) if selector in ("", key, key.partition("[")[0])]


def variants_from_srt(
    reference: str, roots: list[Path], levels: list[int], gpus: int, draft: Draft
) -> list[tuple[dict[str, Any], list[int]]]:
    """Return each variant that a `file:selector` reference gives, with the concurrencies to measure on it.

    `levels` and `gpus` are the row's concurrencies and GPU count. The list is empty, with a note, if the file is
    missing or does not match the row.
    """
    name, _, selector = reference.partition(":")
    path = _find_srt_recipe(name, roots)
    configs = _select_srt_recipes(path, selector) if path else []
    if not (path and configs):
        draft.note(f"{reference} was not found under --root.")
        return []
    variants = []
    for config in configs:
        variant = srt.server_sections(config, srt.candidate_checkouts(path, roots), draft)
        config_levels = [level for level in srt_load.concurrencies(config.get("benchmark") or {}) if level in levels]
        used = translate.count_gpus(variant["deployment"])
        if len(configs) == 1:
            if used != gpus:
                draft.note(f"{reference} uses {used} GPUs where the master file says {gpus}. The recipe is followed.")
            return [(variant, levels)]
        if config_levels and used == gpus:  # One file with a variant for each concurrency.
            variants.append((variant, config_levels))
    if {level for _, config_levels in variants for level in config_levels} != set(levels):
        draft.note(
            f"{reference} does not have one variant for each concurrency of {levels} on {gpus} GPUs, so it is not used."
        )
        return []
    return variants
