"""The job's private folders on a node: its temporary folder, and those of files with secrets."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
from collections.abc import Iterable


def _is_ours(path: str) -> bool:
    about = os.lstat(path)
    return stat.S_ISDIR(about.st_mode) and about.st_uid == os.getuid() and not about.st_mode & 0o077


def make(path: str) -> bool:
    """False if it cannot be had. It may be there already, where the job's nodes share the folder above it."""
    try:
        with contextlib.suppress(FileExistsError):
            os.mkdir(path, 0o700)
        return _is_ours(path)
    except OSError:
        return False


def remove(paths: Iterable[str]) -> None:
    for path in paths:
        _remove(path)


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        if not _is_ours(path):
            return
        for folder, below, _ in os.walk(path):
            for inner in (os.path.join(folder, name) for name in below):
                if not os.path.islink(inner) and not os.access(inner, os.R_OK | os.W_OK | os.X_OK):
                    with contextlib.suppress(OSError):
                        os.chmod(inner, 0o700)
        shutil.rmtree(path, ignore_errors=True)
