"""Identify the contents of a mounted folder or file, so that results from different code are never treated as equal."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path

from slurm_bench.common import files, shell
from slurm_bench.contract.ids import digest_of
from slurm_bench.contract.processes import Checkout

_MAX_FILES = 50_000
"""With this many files or more, no digest is computed."""
_MAX_HASHED_BYTES = 16 << 20
"""Only files below this size are hashed. Others are identified by their size and modification time."""
_PYTHON_ARTIFACTS = ("__pycache__", ".egg-info")


def _is_source(name: str) -> bool:
    return not any(part.endswith(_PYTHON_ARTIFACTS) for part in name.split("/"))


def _state(path: Path, by_content: bool) -> object:
    """Return the value whose `repr` identifies a file or a submodule in a digest, or None if it cannot be read."""
    with contextlib.suppress(OSError):
        if path.is_dir():  # A submodule that has changed.
            return read(str(path), os.environ)
        status = path.stat()
        if by_content and status.st_size < _MAX_HASHED_BYTES:
            return files.sha256(path)
        return [status.st_size, status.st_mtime]
    return None


def _digest(root: Path, names: Iterable[str], by_content: bool) -> str | None:
    """Return a digest of the named files below `root`, or None if there are too many."""
    listed = sorted(islice(filter(_is_source, names), _MAX_FILES))
    if len(listed) == _MAX_FILES:
        return None
    return digest_of([[name, repr(_state(root / name, by_content))] for name in listed])[:16]


def _list_files(root: Path) -> Iterator[str]:
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [name for name in subfolders if name != ".git"]
        yield from (str(Path(folder, name).relative_to(root)) for name in names)


def read(path: str, env: Mapping[str, str]) -> Checkout | None:
    """Return what `path` holds, or None if it does not exist.

    A git checkout is identified by its commit and the contents of its changed and untracked files. Any other folder is
    identified by the sizes and modification times of its files.
    """
    root = Path(path)
    if not root.is_dir():
        return Checkout(contents=digest_of(_state(root, by_content=True))[:16]) if root.exists() else None

    def git(*words: str) -> shell.Output:
        return shell.run(["git", "--no-optional-locks", "-C", path, *words], 120, env=env)

    head = git("rev-parse", "HEAD", "HEAD:./")  # "HEAD:./" fails in a folder that git ignores.
    if not head.code:
        changed = git("diff", "-z", "--name-only", "--relative", "--no-renames", "HEAD", "--", ".")
        if not changed.code and not (untracked := git("ls-files", "-z", "--others", "--exclude-standard")).code:
            names = [name for name in (changed.out + untracked.out).split("\0") if name and _is_source(name)]
            return Checkout(head.out.split()[0], bool(names), _digest(root, names, by_content=True) if names else None)
    return Checkout(contents=_digest(root, _list_files(root), by_content=False))
