"""Delete what a run has written, and nothing else. Its folders may also hold files of the user's."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from slurm_bench.common import files
from slurm_bench.common.run_files import inventory
from slurm_bench.common.run_files.ownership import FOLDERS, Ownership, is_claim
from slurm_bench.contract import wire
from slurm_bench.contract.manifest import RecordOutline
from slurm_bench.contract.paths import MANIFEST, RunPaths


def _delete(root: Path, names: Iterable[str]) -> None:
    """Delete the files, and the folders below `root` that this leaves empty.

    The deepest files go first and the manifest last. Each record thus outlasts the files that it accounts for, and a
    removal that fails can be repeated.
    """
    ordered = sorted(names, key=lambda name: (-name.count("/"), name == MANIFEST))
    for name in ordered:
        (root / name).unlink(missing_ok=True)
    folders = {folder for name in ordered for folder in Path(name).parents if folder.parts}
    for folder in sorted(folders, key=lambda folder: -len(folder.parts)):
        with contextlib.suppress(OSError):
            (root / folder).rmdir()


def _remove_empty_folders(root: Path, ownership: Ownership, folder: str) -> None:
    """A job makes some folders that it never writes to, such as that of a client which failed to start."""
    for path, _, _ in os.walk(root / folder, topdown=False):
        if ownership.made_folder(os.path.relpath(path, root)):
            with contextlib.suppress(OSError):
                os.rmdir(path)


def _real_folders(root: Path) -> list[str]:
    return [name for name in FOLDERS if not (root / name).is_symlink()]


def _bookkeeping(root: Path) -> set[str]:
    paths = RunPaths(root)
    return {paths.lock.name, paths.submit_lock.name, paths.ledger.name, *filter(is_claim, os.listdir(root))}


def empty_run(root: Path) -> None:
    """Delete the run's files but for its locks and its ledger, as the caller may hold a lock. No link is followed."""
    ownership = Ownership(root)
    own = [name for folder in _real_folders(root) for name in ownership.split(folder)[0]]
    own += filter(ownership.owns, set(os.listdir(root)) - _bookkeeping(root))
    for folder in {"jobs", "points"}.intersection(_real_folders(root)):
        _remove_empty_folders(root, ownership, folder)
    _delete(root, own)


def remove_emptied(root: Path) -> list[str]:
    """Finish what `empty_run` began, once no lock is held. Returns what is left in the folder."""
    if not root.exists() or (root / MANIFEST).exists():
        return []
    ownership = Ownership(root)
    for name in filter(ownership.owns, _bookkeeping(root)):
        if is_claim(name):
            shutil.rmtree(root / name, ignore_errors=True)
        else:
            (root / name).unlink(missing_ok=True)
    left = _what_is_left(root)
    if not left and not ownership.ledger.is_users_folder and not os.path.ismount(root):
        root.rmdir()
    return left


def remove_run(root: Path) -> list[str]:
    """Returns what is left in the folder."""
    empty_run(root)
    return remove_emptied(root)


def _what_is_left(root: Path) -> list[str]:
    """Each file in the run's own folders, and only the name of any other folder, which may be vast."""
    left = []
    for name in sorted(os.listdir(root)):
        inside = sorted(inventory.walk(root, name)) if name in _real_folders(root) else []
        left += inside or [name]
    return left


def take_back(root: Path, record: str) -> None:
    """Delete a submission of which no job was queued. If it is the first one, the run is emptied."""
    if record == MANIFEST:
        empty_run(root)
        return
    data, ownership = wire.decode(RecordOutline, files.read_json(root / record)), Ownership(root)
    own = [name for job in data.jobs for name in ownership.split(f"jobs/{job.name}")[0]]
    # The record goes first here, so that no reader finds a submission whose jobs have lost their files.
    _delete(root, [record, str(RunPaths(Path()).location(data.number))])
    _delete(root, own)
