"""List the entries of the workdir's cache, and delete those that nothing has used for a while."""

from __future__ import annotations

import contextlib
import math
import os
import re
import shutil
import stat
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from slurm_bench.common import cache_usage, files
from slurm_bench.common.workdir import resolve, resolve_cache
from slurm_bench.contract.environment import Variables
from slurm_bench.contract.ids import slug
from slurm_bench.contract.login.cache import CacheEntry, CacheKind, CacheListing, ListCache
from slurm_bench.contract.processes import FoundImage
from slurm_bench.node.login import jobs

_IMPORTED = r"(.+)-[0-9a-f]{8}\.(?:sqsh|sif)"
_LAYOUT: tuple[tuple[CacheKind, str, str], ...] = (
    ("weights", "huggingface/hub/*", r"models--(.+)"),
    ("data_set", "huggingface/hub/*", r"datasets--(.+)"),
    ("data_set", "inputs/*", r"([0-9a-f]{12})[0-9a-f]{52}\.jsonl"),
    ("image", "images/*", _IMPORTED),
    ("image", "images/*/*", _IMPORTED),
    ("image", "images/*", r"((?:sha256-)?[0-9a-f]{12})[0-9a-f]{52}\.tar"),
    ("kernels", "homes/*", r"(.+-[0-9a-f]{16})"),
    ("tool", "tools/*", r"([^.].*-\d[^-]*)-\w+"),
    ("tool", "packages/*", r"([^.].*)-[0-9a-f]{16}"),
)
"""Each kind of entry, with a glob below the cache and a pattern that finds a readable name in the file's name.

Anything else in the cache may be the user's own, and is neither listed nor deleted.
"""
_PREPARATION_S = 86400
"""How long before its jobs were queued a submission may have looked up what they need, as while it downloads."""
_TRASH = ".pruned"


def _find(cache: Path) -> Iterator[CacheEntry]:
    """Yield the cache's entries. Those behind a link belong to another cache, and are left out."""
    for kind, glob, pattern in _LAYOUT:
        for path in cache.glob(glob):
            match = re.fullmatch(pattern, path.name)
            if match and path.resolve().is_relative_to(cache.resolve()):
                name = match[1].replace("--", "/") if glob.startswith("huggingface") else match[1]
                yield CacheEntry(kind, name, str(path), *_size_and_last_use(path))


def _size_and_last_use(entry: Path) -> tuple[int, float]:
    """Return an entry's bytes, and the latest time at which it was marked as used, or a file was read or written."""
    paths = [entry, cache_usage.mark_of(entry)]
    paths += [Path(folder, name) for folder, _, names in os.walk(entry) for name in names]
    size, last_used = 0, 0.0
    for path in paths:
        with contextlib.suppress(OSError):
            status = path.lstat()
            last_used = max(last_used, status.st_mtime)
            if stat.S_ISREG(status.st_mode):  # A folder's access time changes with each listing, also this one.
                size, last_used = size + status.st_size, max(last_used, status.st_atime)
    return size, last_used


def _archived_images(cache: Path) -> dict[str, tuple[str, FoundImage]]:
    """Return the name and the identity of each image that Docker or podman has saved, by its archive's path."""
    images = {}
    for record in (*cache.glob("images/*.json"), *cache.glob("images/*/*.json")):
        if (found := files.read(FoundImage, record)) and found.id:
            name = found.own_tag or (found.digest or "").partition("@")[0] or record.name.rpartition("-")[0]
            archive = str(cache / "images" / f"{slug(found.id, 80)}.tar")
            if found.own_tag or archive not in images:
                images[archive] = name, found
    return images


def _why_kept(entry: CacheEntry, image: FoundImage | None, named_paths: list[Path], needed_since: float) -> str | None:
    """Return why an entry that is old enough must not be deleted, or None if it may be."""
    path = Path(entry.path)
    if entry.last_used >= needed_since:
        return "a job that is queued or running may need it"
    if path.with_name(f"{path.name}.lock.claim").exists():
        return "it is being fetched"
    if path.suffix == ".tar" and (not image or not image.digest):
        return "no registry is known to have this image"
    if any(named.resolve().is_relative_to(path.resolve()) for named in named_paths):
        return "the cluster file names it"
    if entry.kind == "data_set" and path.is_file() and path.stat().st_nlink > 1:
        return "a run holds it, so no space would be freed"
    return None


def _delete(entry: CacheEntry, cache: Path) -> CacheEntry:
    """Move the entry away and then delete it, so that no job takes a half-deleted entry for a whole one."""
    path, trash = Path(entry.path), cache / _TRASH
    try:
        if path.parent.name == "packages":  # These marks would tell the next submission that it is installed.
            shutil.rmtree(cache / "trials", ignore_errors=True)
        path.rename(files.make_folder(trash / os.urandom(8).hex()) / path.name)
        cache_usage.mark_of(path).unlink(missing_ok=True)
        shutil.rmtree(trash)
    except OSError as error:
        return replace(entry, kept_because=f"{error.filename} cannot be deleted ({error.strerror})")
    return replace(entry, removed=True)


def list_cache(request: ListCache, env: Variables) -> CacheListing:
    cache = resolve_cache(request.workdir, env)
    images, entries = _archived_images(cache), []
    named_paths = [resolve(path, env) for path in request.named_paths]
    unused_since, needed_since = -math.inf, math.inf
    if request.prune_s is not None:
        unused_since = time.time() - request.prune_s
        needed_since = jobs.oldest_unfinished_submission(cache, env) - _PREPARATION_S
    for entry in _find(cache):
        name, image = images.get(entry.path, (entry.name, None))
        entry = replace(entry, name=name)
        if entry.last_used < unused_since:
            reason = _why_kept(entry, image, named_paths, needed_since)
            entry = replace(entry, kept_because=reason) if reason else _delete(entry, cache)
        entries.append(entry)
    existing = next(folder for folder in (cache, *cache.parents) if folder.exists())
    return CacheListing(str(cache), sorted(entries, key=lambda entry: -entry.bytes), shutil.disk_usage(existing).free)
