"""Fingerprint a file or a folder quickly, and alike on every machine that sees it.

A small file counts by its content. A large one counts by its size, its modification time in whole seconds and three
samples, so a folder of 700 GB costs some tens of MB of reading. Inodes are left out, as they differ by mount.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

from slurm_bench.common import files
from slurm_bench.contract.ids import digest_of
from slurm_bench.contract.paths import MANIFEST

_MOST_FILES = 50_000
_MOST_FILES_READ = 10_000
"""In a folder with more files, only sizes and modification times count."""
_SMALL_BYTES = 1 << 20
_SAMPLE_BYTES = 64 << 10
_BY_PRODUCTS = (".git", ".cache", ".mypy_cache", ".pytest_cache", ".ruff_cache", "__pycache__")
_BY_PRODUCT_ENDINGS = (".egg-info", ".log", ".lock", ".swp")


def short(data: object) -> str:
    return digest_of(data)[:16]


def _size_and_time(path: Path) -> str:
    about = path.stat()
    return f"{about.st_size} {int(about.st_mtime)}"


def _state(path: Path) -> str:
    size = path.stat().st_size
    if size <= _SMALL_BYTES:
        return files.sha256(path)
    samples = hashlib.sha256(_size_and_time(path).encode())
    with path.open("rb", buffering=0) as file:
        for start in (0, size // 2, size - _SAMPLE_BYTES):
            file.seek(start)
            samples.update(file.read(_SAMPLE_BYTES))
    return samples.hexdigest()


def _is_by_product(name: str) -> bool:
    return name in _BY_PRODUCTS or name.endswith(_BY_PRODUCT_ENDINGS) or name.startswith(".nfs")


def _files_in(folder: Path, above: tuple[str, ...] = ()) -> Iterator[Path]:
    """Links are followed. `above` holds the real paths of the enclosing folders, so that a loop of links ends."""
    real = os.path.realpath(folder)
    if real in above:
        return
    with os.scandir(folder) as listing:
        entries = {entry.name: entry for entry in listing if not _is_by_product(entry.name)}
    if MANIFEST in entries and ("jobs" in entries or "points" in entries):  # One of our own run directories.
        return
    if above and "pyvenv.cfg" in entries:  # A virtual environment inside a checkout counts by what is installed.
        yield from folder.glob("lib/python*/site-packages/*.dist-info/RECORD")
        return
    for name, entry in entries.items():
        if entry.is_dir():
            yield from _files_in(folder / name, (*above, real))
        elif entry.is_file():
            yield folder / name


def states_of(paths: Iterable[Path]) -> list[str]:
    """The state of each file. They are read side by side, because a network file system answers slowly."""
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(_state, paths))


def of_path(path: Path) -> str | None:
    """None if the path is missing, cannot be read, or holds too many files."""
    try:
        if not path.is_dir():
            return short(_state(path)) if path.is_file() else None
        found = sorted(islice(_files_in(path), _MOST_FILES + 1))
        if len(found) > _MOST_FILES:
            return None
        states = states_of(found) if len(found) <= _MOST_FILES_READ else map(_size_and_time, found)
        return short([[str(file.relative_to(path)), state] for file, state in zip(found, states)])
    except OSError:
        return None
