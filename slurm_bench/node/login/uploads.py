"""Take a data set into the cache, piece by piece."""

from __future__ import annotations

import base64
import os
from pathlib import Path

from slurm_bench.common import files, locks
from slurm_bench.common.workdir import cache_of, cannot_write
from slurm_bench.contract import login
from slurm_bench.contract.environment import Variables


def upload(request: login.Upload, env: Variables) -> login.Uploaded:
    path = cache_of(request.workdir, env) / "inputs" / request.name
    try:
        with locks.locked(files.make_folder(path.parent) / ".lock"):
            return login.Uploaded(str(path), path.stat().st_size if path.exists() else _add_piece(request, path))
    except OSError as error:
        raise login.Refusal(cannot_write(path.parent, error)) from None


def _add_piece(request: login.Upload, path: Path) -> int:
    partial = path.with_name(f".{path.name}.partial")
    with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644), "ab") as file:
        if file.tell() == request.offset:
            file.write(base64.b64decode(request.data))
        size = file.tell()
    if size < request.size:
        return size
    if files.sha256(partial) != path.stem:
        partial.unlink()
        raise login.Refusal(f"The data set {path.name} does not match its hash on arrival. Submit it anew.")
    os.replace(partial, path)
    return size


def link(target: str, path: Path) -> None:
    """A hard link, where the disk has them, outlasts the cache."""
    files.make_folder(path.parent)
    try:
        os.link(target, path)
    except FileExistsError:
        pass
    except OSError:
        path.symlink_to(target)
