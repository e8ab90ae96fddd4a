"""This module deletes what a run has written, and nothing else. The run's folders may also hold the user's files."""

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
    """Remove the folders that a job created but never wrote to, such as that of a client that failed to start."""
    for path, _, _ in os.walk(root / folder, topdown=False):
        if ownership.made_folder(os.path.relpath(path, root)):
            with contextlib.suppress(OSError):
                os.rmdir(path)


def _non_symlink_folders(root: Path) -> list[str]:
    return [name for name in FOLDERS if not (root / name).is_symlink()]


def _lock_and_ledger_names(root: Path) -> set[str]:
    paths = RunPaths(root)
    return {paths.lock.name, paths.submit_lock.name, paths.ledger.name, *filter(is_claim, os.listdir(root))}


def empty_run(root: Path) -> None:
    """Delete the run's files, except its locks and its ledger, as the caller may hold a lock. No link is followed."""
    ownership = Ownership(root)
    owned = [name for folder in _non_symlink_folders(root) for name in ownership.split(folder)[0]]
    owned += filter(ownership.owns, set(os.listdir(root)) - _lock_and_ledger_names(root))
    for folder in {"jobs", "points"}.intersection(_non_symlink_folders(root)):
        _remove_empty_folders(root, ownership, folder)
    _delete(root, owned)


def remove_emptied(root: Path) -> list[str]:
    """Finish what `empty_run` began, once no lock is held. Return the names of what remains in the folder."""
    if not root.exists() or (root / MANIFEST).exists():
        return []
    ownership = Ownership(root)
    for name in filter(ownership.owns, _lock_and_ledger_names(root)):
        if is_claim(name):
            shutil.rmtree(root / name, ignore_errors=True)
        else:
            (root / name).unlink(missing_ok=True)
    remaining = _list_remaining(root)
    if not remaining and not ownership.ledger.is_users_folder and not os.path.ismount(root):
        root.rmdir()
    return remaining


def remove_run(root: Path) -> list[str]:
    """Delete a run, and return the names of what remains in its folder."""
    empty_run(root)
    return remove_emptied(root)


def _list_remaining(root: Path) -> list[str]:
    """List each file in the run's folders, but only the name of any other folder, which may be huge."""
    remaining = []
    for name in sorted(os.listdir(root)):
        inside = sorted(inventory.walk(root, name)) if name in _non_symlink_folders(root) else []
        remaining += inside or [name]
    return remaining


def roll_back(root: Path, record: str) -> None:
    """Roll back a submission of which no job was queued, given the path of its record.

    Rolling back the first submission empties the run.
    """
    if record == MANIFEST:
        empty_run(root)
        return
    outline, ownership = wire.decode(RecordOutline, files.read_json(root / record)), Ownership(root)
    owned = [name for job in outline.jobs for name in ownership.split(f"jobs/{job.name}")[0]]
    # The record goes first here, so that no reader finds a submission whose jobs have lost their files.
    _delete(root, [record, str(RunPaths(Path()).location(outline.number))])
    _delete(root, owned)
