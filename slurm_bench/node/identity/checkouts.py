"""Tell what a mounted folder or file holds, so that results of different code are never taken for the same."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path

from slurm_bench.common import files, shell
from slurm_bench.contract.ids import digest_of
from slurm_bench.contract.processes import Checkout

_MOST_FILES = 50_000
_HASHED_BYTES = 16 << 20
_MADE_BY_PYTHON = ("__pycache__", ".egg-info")


def _is_source(name: str) -> bool:
    return not any(part.endswith(_MADE_BY_PYTHON) for part in name.split("/"))


def _state(path: Path, by_content: bool) -> object:
    with contextlib.suppress(OSError):
        if path.is_dir():  # A submodule that has changed.
            return read(str(path), os.environ)
        about = path.stat()
        return files.sha256(path) if by_content and about.st_size < _HASHED_BYTES else [about.st_size, about.st_mtime]
    return None


def _digest(root: Path, names: Iterator[str], by_content: bool) -> str | None:
    listed = sorted(islice(filter(_is_source, names), _MOST_FILES))
    if len(listed) == _MOST_FILES:
        return None
    return digest_of([[name, repr(_state(root / name, by_content))] for name in listed])[:16]


def _names_in(root: Path) -> Iterator[str]:
    for folder, inner, names in os.walk(root):
        inner[:] = [name for name in inner if name != ".git"]
        yield from (str(Path(folder, name).relative_to(root)) for name in names)


def read(path: str, env: Mapping[str, str]) -> Checkout | None:
    """None if there is nothing at that path."""
    root = Path(path)
    if not root.is_dir():
        return Checkout(contents=digest_of(_state(root, by_content=True))[:16]) if root.exists() else None

    def git(*words: str) -> shell.Output:
        return shell.run(["git", "--no-optional-locks", "-C", path, *words], 120, env=env)

    head = git("rev-parse", "HEAD", "HEAD:./")  # The second fails in a folder that git ignores.
    changed = (
        git("diff", "-z", "--name-only", "--relative", "--no-renames", "HEAD", "--", ".") if not head.code else head
    )
    new = git("ls-files", "-z", "--others", "--exclude-standard") if not changed.code else changed
    if new.code:
        return Checkout(contents=_digest(root, _names_in(root), by_content=False))
    commit = head.out.split()[0]
    names = [name for name in (changed.out + new.out).split("\0") if name and _is_source(name)]
    return Checkout(commit, bool(names), _digest(root, iter(names), by_content=True) if names else None)
