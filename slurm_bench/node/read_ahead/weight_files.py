"""List the files of a checkpoint that an engine will read, in the order in which engines read them."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path

from slurm_bench.contract import placeholders
from slurm_bench.contract.memory.facts import ModelSource

_FORMATS = (
    ("model.safetensors.index.json", r".*\.safetensors"),
    ("pytorch_model.bin.index.json", r"pytorch_model.*\.bin"),
)
"""The index and the file names of each format, in the engines' order of preference."""
_MISTRAL = re.compile(r"consolidated.*\.safetensors")


def _natural_order(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name)


def in_folder(folder: Path) -> list[Path]:
    """Return the files of one copy of the weights, or none if it is uncertain which copy the engine takes."""
    names = os.listdir(folder) if folder.is_dir() else []
    for index, pattern in _FORMATS:
        shards = list(filter(re.compile(pattern).fullmatch, names))
        if 0 < len(list(filter(_MISTRAL.fullmatch, shards))) < len(shards):
            return []  # Engines, and their releases, differ in whether they prefer Mistral's format.
        if shards and index in names:
            indexed = set(json.loads((folder / index).read_bytes())["weight_map"].values())
            shards = [name for name in shards if name in indexed]
        if shards:
            return [folder / name for name in sorted(shards, key=_natural_order)]
    return []


def _folder_of(model: ModelSource, cache: Path) -> Path | None:
    if not model.repository:
        folder = Path(placeholders.with_folders(model.folder or "", cache)).expanduser()
        return folder if folder.is_absolute() else None
    from slurm_bench.node.prefetch import hub  # Weights in a folder need not wait for urllib to be imported.

    repository = hub.Repository(model.repository.in_cache(cache), os.environ)
    commit = repository.known_commit
    return repository.folder / "snapshots" / commit if commit else None


def of_models(models: Iterable[ModelSource], cache: Path) -> list[Path]:
    """Return the real path of each weight file of the models, once. A model that is not on this node has none."""
    folders = filter(None, (_folder_of(model, cache) for model in models))
    return list(dict.fromkeys(path.resolve() for folder in folders for path in in_folder(folder)))
