"""Read a model's config.json and the size of its weights, from a folder, the Hugging Face cache or the Hub."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from slurm_bench.common.faults import Fault
from slurm_bench.contract.memory.facts import Checkpoint
from slurm_bench.node.prefetch import hub

_CONFIG = "config.json"
_QUANTIZATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
_INDEXES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")
_SINGLE_FILE = "model.safetensors"
_MOST_BYTES = 64 << 20
_INDEX_HEAD_BYTES = 1 << 14
"""An index lists every tensor and may have many megabytes, but it begins with its `total_size`."""
_SHARD = re.compile(r"(?<!-of-)(?<!\d)\d+")
"""The number of a shard, as in model-00001-of-00004.safetensors or model_1.safetensors."""


def _parse(content: bytes) -> dict[str, Any]:
    """Return a file's JSON object. Raise `ValueError` if the file holds anything else."""
    try:
        data = json.loads(content)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(data, dict):
        raise ValueError("it does not hold an object")
    return data


def _read_configs(where: str, read: Callable[[str], bytes], quantization_files: list[str]) -> Checkpoint:
    name = _CONFIG
    try:
        checkpoint = Checkpoint(_parse(read(name)))
        for name in quantization_files[:1]:
            checkpoint = replace(checkpoint, quantization=_parse(read(name)))
    except ValueError as error:
        return Checkpoint(problem=f"The {name} of {where} is malformed: {error}.")
    return checkpoint


def _size_of_one_copy(sizes: Mapping[str, int]) -> int | None:
    """Return the size of the weights among these files, or None if there are none or a shard is missing.

    A repository may hold the same weights twice, such as model-*.safetensors and consolidated.safetensors.
    """
    for pattern in (r"model[^/]*\.safetensors", r"[^/]*\.safetensors", r"pytorch_model[^/]*\.bin"):
        copies: dict[str, list[int]] = {}
        for name in filter(re.compile(pattern).fullmatch, sizes):
            copies.setdefault(_SHARD.sub("N", name), []).append(sizes[name])
        if copies:
            name, shards = max(copies.items(), key=lambda copy: sum(copy[1]))
            expected = re.search(r"-N-of-(\d+)", name)
            return None if expected and len(shards) < int(expected[1]) else sum(shards)
    return None


def _total_size(index: bytes) -> int | None:
    match = re.search(rb'"total_size"\s*:\s*"?(\d+)', index)
    return int(match[1]) if match else None


def _size_in_folder(sizes: Mapping[str, int], read: Callable[[str], bytes]) -> int | None:
    """Prefer the sizes of the files that the index names, because some indexes have a wrong `total_size`."""
    for name in filter(sizes.__contains__, _INDEXES):
        index = read(name)
        with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
            shards = set(_parse(index)["weight_map"].values())
            # A clone without Git LFS has a pointer of about 130 bytes in the place of each shard.
            if shards and all(sizes[shard] > 1024 for shard in shards):
                return sum(sizes[shard] for shard in shards)
        if total := _total_size(index):
            return total
    return _size_of_one_copy(sizes)


def read_folder(folder: Path, where: str) -> Checkpoint:
    """Read the model in a folder. `where` is the model's name in a message."""

    def read(name: str) -> bytes:
        with (folder / name).open("rb") as file:
            return file.read(_MOST_BYTES)

    try:
        sizes = {path.name: path.stat().st_size for path in folder.iterdir() if path.is_file()}
        if _CONFIG not in sizes:
            return Checkpoint(problem=f"{where} has no {_CONFIG}.")
        checkpoint = _read_configs(where, read, [name for name in _QUANTIZATION_FILES if name in sizes])
        return replace(checkpoint, size=_size_in_folder(sizes, read))
    except OSError as error:
        return Checkpoint(problem=f"The {_CONFIG} of {where} cannot be read: {error.strerror}.")


def read_cached(repository: hub.Repository, name: str) -> Checkpoint:
    """Read a repository's model from the Hugging Face cache."""
    snapshot = repository.folder / "snapshots" / (repository.known_commit or "")
    if not (snapshot / _CONFIG).is_file():
        return Checkpoint(problem=f"The {_CONFIG} of {name} is not in the Hugging Face cache.")
    return read_folder(snapshot, name)


def read_hub(repository: hub.Repository, name: str) -> Checkpoint:
    """Read a repository's model from Hugging Face. Nothing is written to the cache."""
    try:
        listed = repository.file_sizes()
        quantization_files = [file for file in _QUANTIZATION_FILES if file in listed]
        if _CONFIG not in listed:
            return Checkpoint(problem=f"{name} has no {_CONFIG} on Hugging Face.")
        checkpoint = _read_configs(name, lambda file: repository.read(file, _MOST_BYTES), quantization_files)
        size = _size_of_one_copy({file: size for file, size in listed.items() if size})
        for index in filter(listed.__contains__, _INDEXES):
            size = size or _total_size(repository.read(index, _INDEX_HEAD_BYTES))
        if not size and _SINGLE_FILE in listed:  # A mirror may list the files without their sizes.
            size = repository.size_of(_SINGLE_FILE)
        return replace(checkpoint, size=size)
    except hub.Unreachable as error:
        return Checkpoint(problem=f"The {_CONFIG} of {name} cannot be read: {error}.")
    except Fault as fault:
        return Checkpoint(problem=f"The {_CONFIG} of {name} cannot be read. {fault.headline}")
