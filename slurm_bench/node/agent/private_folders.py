"""Create and remove a job's private folders on a node: its temporary folder, and those for files with secrets."""

import contextlib
import os
import shutil
import stat
from collections.abc import Iterable


def _is_private(path: str) -> bool:
    """Return whether `path` is a real folder, not a link, that this user owns and no other user can access."""
    status = os.lstat(path)
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o077


def make(path: str) -> bool:
    """Create a private folder, and return whether it is usable.

    The folder may already exist, if the job's nodes share its parent folder.
    """
    try:
        with contextlib.suppress(FileExistsError):
            os.mkdir(path, 0o700)
        return _is_private(path)
    except OSError:
        return False


def remove(paths: Iterable[str]) -> None:
    """Delete each of these folders that is private to this user, as far as possible."""
    for path in paths:
        with contextlib.suppress(OSError):
            if _is_private(path):
                _unlock_subfolders(path)
                shutil.rmtree(path, ignore_errors=True)


def _unlock_subfolders(path: str) -> None:
    """Restore the user's access to the folders below `path`, so that their contents can be deleted."""
    for folder, names, _ in os.walk(path):
        for subfolder in (os.path.join(folder, name) for name in names):
            if not os.path.islink(subfolder) and not os.access(subfolder, os.R_OK | os.W_OK | os.X_OK):
                with contextlib.suppress(OSError):
                    os.chmod(subfolder, 0o700)
