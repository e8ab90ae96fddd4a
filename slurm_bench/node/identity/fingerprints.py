"""Fingerprint a file or a folder quickly, with the same result on every machine that sees it.

A small file is hashed whole. A large one is identified by its size, its modification time in whole seconds and three
samples, so a folder of 700 GB costs some tens of MB of reading. Inodes are left out, because they differ by mount.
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

_MAX_FILES = 50_000
"""A folder with more files than this has no fingerprint."""
_MAX_FILES_READ = 10_000
"""In a folder with more files than this, only sizes and modification times are used."""
_SMALL_BYTES = 1 << 20
"""Files up to this size are hashed whole."""
_SAMPLE_BYTES = 64 << 10
"""The size of the samples from the start, the middle and the end of a larger file."""
_BY_PRODUCTS = (".git", ".cache", ".mypy_cache", ".pytest_cache", ".ruff_cache", "__pycache__")
_BY_PRODUCT_SUFFIXES = (".egg-info", ".log", ".lock", ".swp")


def short_digest(data: object) -> str:
    return digest_of(data)[:16]


def _size_and_time(path: Path) -> str:
    status = path.stat()
    return f"{status.st_size} {int(status.st_mtime)}"


def _hash_file(path: Path) -> str:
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
    return name in _BY_PRODUCTS or name.endswith(_BY_PRODUCT_SUFFIXES) or name.startswith(".nfs")


def _files_in(folder: Path, ancestors: tuple[str, ...] = ()) -> Iterator[Path]:
    """Yield the files below `folder` that belong in its fingerprint. Links are followed.

    `ancestors` holds the real paths of the enclosing folders, so that a loop of links ends.
    """
    real = os.path.realpath(folder)
    if real in ancestors:
        return
    with os.scandir(folder) as listing:
        entries = {entry.name: entry for entry in listing if not _is_by_product(entry.name)}
    if MANIFEST in entries and ("jobs" in entries or "points" in entries):  # This is a run directory.
        return
    if ancestors and "pyvenv.cfg" in entries:  # A nested virtual environment is identified by its install records.
        yield from folder.glob("lib/python*/site-packages/*.dist-info/RECORD")
        return
    for name, entry in entries.items():
        if entry.is_dir():
            yield from _files_in(folder / name, (*ancestors, real))
        elif entry.is_file():
            yield folder / name


def hash_files(paths: Iterable[Path]) -> list[str]:
    """Return the hash of each file. Files are read in parallel, because a network file system has a high latency."""
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(_hash_file, paths))


def fingerprint_path(path: Path) -> str | None:
    """Return the fingerprint of a file or a folder, or None if it is missing, unreadable or holds too many files."""
    try:
        if not path.is_dir():
            return short_digest(_hash_file(path)) if path.is_file() else None
        paths = sorted(islice(_files_in(path), _MAX_FILES + 1))
        if len(paths) > _MAX_FILES:
            return None
        states = hash_files(paths) if len(paths) <= _MAX_FILES_READ else map(_size_and_time, paths)
        return short_digest([[str(file.relative_to(path)), state] for file, state in zip(paths, states)])
    except OSError:
        return None
