"""The srt-slurm recipes that a master file names."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from slurm_bench.interop import draft as shared, srt
from slurm_bench.interop.draft import Draft
from slurm_bench.interop.srt import expand as srt_expand
from slurm_bench.interop.srt.load import concurrencies as srt_concurrencies

_RECIPE_FOLDERS = ("", "benchmarks/multi_node/srt-slurm-recipes", "benchmarks/single_node/srt-slurm-recipes")


def _find(name: str, roots: list[Path]) -> Path | None:
    """Only under a root."""
    for root in roots:
        homes = (base / folder for base in (root, root / "inferencex-e2e") for folder in _RECIPE_FOLDERS)
        for path in (home / part for home in homes for part in (name, name.removeprefix("recipes/"))):
            if path.is_file() and path.resolve().is_relative_to(root.resolve()):
                return path
    return None


def _selected(path: Path, selector: str) -> list[dict[str, Any]]:
    document = srt_expand.read(path, [])
    document = document.get("base", document) if selector == "base" else document
    return [config for key, _, config in srt_expand.expand(document) if selector in ("", key, key.partition("[")[0])]


def from_recipes(
    reference: str, roots: list[Path], levels: list[int], gpus: int, draft: Draft
) -> list[tuple[dict[str, Any], list[int]]]:
    name, _, selector = reference.partition(":")
    path = _find(name, roots)
    configs = _selected(path, selector) if path else []
    if not (path and configs):
        draft.note(f"{reference} was not found under --root.")
        return []
    found = []
    for config in configs:
        made = srt.servers(config, srt.checkouts_of(path, roots), draft)
        own = [level for level in srt_concurrencies(config.get("benchmark") or {}) if level in levels]
        used = shared.gpus_of(made["deployment"])
        if len(configs) == 1:
            if used != gpus:
                draft.note(f"{reference} uses {used} GPUs where the master file says {gpus}. The recipe is followed.")
            return [(made, levels)]
        if own and used == gpus:  # One file with a variant for each concurrency.
            found.append((made, own))
    if {level for _, own in found for level in own} != set(levels):
        draft.note(
            f"{reference} does not have one variant for each concurrency of {levels} on {gpus} GPUs, so it is not used."
        )
        return []
    return found
