"""This module provides locks that hold across nodes, even where `flock` is local to a node or fails.

The lock at PATH is a claim: a folder, PATH.claim, with one file that names the holder. A contender prepares such a
folder and renames it into place, which the file server refuses while another claim is there. A dead holder's file is
removed by its random name, so two contenders that both find the holder dead cannot remove each other's claim.

`flock` is taken first where it works, because it wakes a waiting process at once, and because earlier releases take
only `flock`.
"""

from __future__ import annotations

import atexit
import contextlib
import errno
import fcntl
import json
import os
import shutil
import threading
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from slurm_bench.common import slurm

_RENEW_EVERY_S = 5
_SUSPECT_AFTER_S = 15
"""Slurm is asked about a holder's job only once the claim has not been renewed for this long."""
_COMMAND_LEASE_S = 60
"""A holder outside any job counts as dead once it has not renewed its claim for this long."""
_JOB_LEASE_S = 900
"""The lease of a holder in a job. It exceeds the time that Slurm lets a node be silent, as the holder may return."""
_CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSYS, errno.EOPNOTSUPP)


def flock(descriptor: int, how: int) -> bool:
    """Call `flock`. Return False on any error but `BlockingIOError`, as the file system then has no `flock`."""
    try:
        fcntl.flock(descriptor, how)
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True


def _host_identity() -> str:
    """Return a string that is equal for two processes only if a process id means the same to both."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{os.uname().nodename} {boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return os.uname().nodename


def _start_time(pid: int) -> str | None:
    """Return when a process started, which distinguishes it from a later process with the same id.

    Return None if the process has ended, and an empty string if it exists but its start time cannot be read.
    """
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return None if fields[0] == b"Z" else fields[19].decode()
    except (OSError, IndexError):  # There is no /proc, or it hides other users' processes.
        try:
            os.kill(pid, 0)
        except OSError as error:
            return "" if isinstance(error, PermissionError) else None
        return ""


@dataclass(frozen=True)
class _Holder:
    """The process that holds a claim, and the Slurm job that the process runs in, if any."""

    host: str = ""
    pid: int = 0
    started: str | None = None
    cluster: str | None = None
    job: str | None = None
    restart: str | None = None

    @classmethod
    def for_process(cls, pid: int) -> _Holder:
        job = (os.environ.get(f"SLURM_{name}") for name in ("CLUSTER_NAME", "JOB_ID", "RESTART_COUNT"))
        return cls(_host_identity(), pid, _start_time(pid), *job)

    def is_dead(self, silent_s: float) -> bool:
        """Return whether the claim may be removed. `silent_s` is the time since the holder last renewed the claim."""
        current = _Holder.for_process(os.getpid())
        if self.host == current.host:
            return _start_time(self.pid) not in ("", self.started)
        if not self.job:
            return silent_s > _COMMAND_LEASE_S
        if silent_s > _JOB_LEASE_S:
            return True
        if (self.cluster, self.job) == (current.cluster, current.job):
            return self.restart != current.restart
        can_ask = current.cluster in (None, self.cluster)
        return can_ask and silent_s > _SUSPECT_AFTER_S and slurm.job_has_ended(self.job)


def _claim_folder(path: Path) -> Path:
    return path.with_name(f"{path.name}.claim")


def _clear_if_dead(folder: Path, now: float) -> None:
    """Remove the claim in `folder` if its holder is dead."""
    with contextlib.suppress(OSError):
        for file in list(folder.iterdir()):
            with file.open("rb") as opened:  # Opening makes NFS fetch the time of the last renewal.
                renewed, text = os.fstat(opened.fileno()).st_mtime, opened.read()
            try:
                holder = _Holder(**json.loads(text))
            except (ValueError, TypeError):
                holder = _Holder()
            if holder.is_dead(now - renewed):
                file.unlink()
        folder.rmdir()


class _Claim:
    def __init__(self, path: Path, pid: int) -> None:
        self._folder = _claim_folder(path)
        self._name = os.urandom(8).hex()
        self._holder = _Holder.for_process(pid)
        self._released = threading.Event()

    def _move_into_place(self, prepared: Path) -> bool:
        try:
            os.rename(prepared, self._folder)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT):
                raise
            return (self._folder / self._name).exists()  # NFS repeats a rename whose response was lost.
        return True

    def take(self) -> bool:
        """Try once to take the claim. Return False if a live process holds it."""
        prepared = self._folder.with_name(f"{self._folder.name}-{self._name}")
        try:
            prepared.mkdir()
            with contextlib.suppress(OSError):  # Other users of the parent folder must be able to clear a dead claim.
                prepared.chmod(prepared.parent.stat().st_mode & 0o2777)
            with open(os.open(prepared / self._name, os.O_WRONLY | os.O_CREAT, 0o644), "w") as file:
                json.dump(asdict(self._holder), file)
            now = (prepared / self._name).stat().st_mtime  # The file server's clock, which also dates renewals.
            if self._move_into_place(prepared):
                return True
            _clear_if_dead(self._folder, now)
            return self._move_into_place(prepared)
        except OSError as error:
            if error.errno not in _CANNOT_WRITE:
                raise
            return True  # On a full disk `cancel` and `rm` must still work, under `flock` alone.
        finally:
            shutil.rmtree(prepared, ignore_errors=True)

    def keep_renewing(self) -> None:
        def renew() -> None:
            while not self._released.wait(_RENEW_EVERY_S):
                with contextlib.suppress(OSError):
                    os.utime(self._folder / self._name)

        threading.Thread(target=renew, daemon=True).start()

    def release(self) -> None:
        self._released.set()
        with contextlib.suppress(OSError):
            (self._folder / self._name).unlink()
            self._folder.rmdir()


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Wait for the lock, and hold it within the `with` block."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o644)
    lock_claim = _Claim(path, os.getpid())
    try:
        flock(descriptor, fcntl.LOCK_EX)
        pause_s = 0.02
        while not lock_claim.take():
            time.sleep(pause_s)
            pause_s = min(1.5 * pause_s, 3)
        lock_claim.keep_renewing()
        yield
    finally:
        lock_claim.release()
        os.close(descriptor)


def claim(path: Path) -> bool:
    """Take the lock for as long as this process lives. Return False if another process holds it."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o644)
    lock_claim = _Claim(path, os.getpid())
    with contextlib.suppress(BlockingIOError):
        flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if lock_claim.take():
            lock_claim.keep_renewing()
            atexit.register(lock_claim.release)
            return True
    os.close(descriptor)
    return False


def mark_alive(path: Path, descriptor: int, pid: int) -> None:
    """Make `is_alive(path)` true on this machine for as long as the process `pid`, which has `path` open, lives."""
    if not flock(descriptor, fcntl.LOCK_EX):
        _Claim(path, pid).take()


def mark_alive_without_flock(path: Path, pid: int) -> None:
    """Do the same as `mark_alive` for a process that inherited the `flock`, in case the file system refused it."""
    with path.open("rb") as file, contextlib.suppress(BlockingIOError):
        if not flock(file.fileno(), fcntl.LOCK_SH | fcntl.LOCK_NB):
            _Claim(path, pid).take()


def is_alive(path: Path) -> bool:
    """Return whether a live process holds the lock at `path`."""
    try:
        with path.open("rb") as file:
            if flock(file.fileno(), fcntl.LOCK_SH | fcntl.LOCK_NB):
                return False
    except OSError as error:
        return isinstance(error, BlockingIOError)
    _clear_if_dead(_claim_folder(path), time.time())
    return _claim_folder(path).exists()
