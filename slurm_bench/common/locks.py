"""Locks that hold across nodes, also where `flock` is local to a node or fails.

The lock at PATH is a folder, PATH.claim, with one file in it that names the holder. A contender prepares such a folder
and renames it into place, which the file server refuses while another is there. A dead holder's file is removed by its
own random name, so two contenders that both find it dead cannot remove each other's claim.

`flock` is taken first where it works, as it wakes a waiting process at once, and earlier releases take only that.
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
_JOB_LEASE_S = 900
"""Longer than Slurm lets a node be silent, as the holder may come back until then."""
_CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSYS, errno.EOPNOTSUPP)


def flock(descriptor: int, how: int) -> bool:
    """False on a file system without `flock`, whatever its error. Raises `BlockingIOError` as `flock` does."""
    try:
        fcntl.flock(descriptor, how)
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True


def _this_host() -> str:
    """Equal for two processes only if a process id means the same to both."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{os.uname().nodename} {boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return os.uname().nodename


def _start_of(pid: int) -> str | None:
    """When the process started, which tells it from a later one of the same id. None if it has ended."""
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
    host: str = ""
    pid: int = 0
    started: str | None = None
    cluster: str | None = None
    job: str | None = None
    restart: str | None = None

    @classmethod
    def of_process(cls, pid: int) -> _Holder:
        job = (os.environ.get(f"SLURM_{name}") for name in ("CLUSTER_NAME", "JOB_ID", "RESTART_COUNT"))
        return cls(_this_host(), pid, _start_of(pid), *job)

    def is_dead(self, silent_s: float) -> bool:
        """`silent_s` is how long ago the holder last renewed its claim."""
        own = _Holder.of_process(os.getpid())
        if self.host == own.host:
            return _start_of(self.pid) not in ("", self.started)
        if not self.job:
            return silent_s > _COMMAND_LEASE_S
        if silent_s > _JOB_LEASE_S:
            return True
        if (self.cluster, self.job) == (own.cluster, own.job):
            return self.restart != own.restart
        can_ask = own.cluster in (None, self.cluster)
        return can_ask and silent_s > _SUSPECT_AFTER_S and slurm.job_has_ended(self.job)


def _folder_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.claim")


def _clear_if_dead(folder: Path, now: float) -> None:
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
        self._folder = _folder_of(path)
        self._name = os.urandom(8).hex()
        self._holder = _Holder.of_process(pid)
        self._released = threading.Event()

    def _move_into_place(self, prepared: Path) -> bool:
        try:
            os.rename(prepared, self._folder)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT):
                raise
            return (self._folder / self._name).exists()  # NFS repeats a rename whose answer was lost.
        return True

    def take(self) -> bool:
        """False if a living process has the lock."""
        prepared = self._folder.with_name(f"{self._folder.name}-{self._name}")
        try:
            prepared.mkdir()
            with contextlib.suppress(OSError):  # Whoever shares the folder above must be able to clear a dead claim.
                prepared.chmod(prepared.parent.stat().st_mode & 0o2777)
            with open(os.open(prepared / self._name, os.O_WRONLY | os.O_CREAT, 0o644), "w") as file:
                json.dump(asdict(self._holder), file)
            now = (prepared / self._name).stat().st_mtime  # By the file server's clock, as renewals are.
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
    own = _Claim(path, os.getpid())
    try:
        flock(descriptor, fcntl.LOCK_EX)
        pause_s = 0.02
        while not own.take():
            time.sleep(pause_s)
            pause_s = min(1.5 * pause_s, 3)
        own.keep_renewing()
        yield
    finally:
        own.release()
        os.close(descriptor)


def claim(path: Path) -> bool:
    """Take the lock for as long as this process lives. False if another process has it."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o644)
    own = _Claim(path, os.getpid())
    with contextlib.suppress(BlockingIOError):
        flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if own.take():
            own.keep_renewing()
            atexit.register(own.release)
            return True
    os.close(descriptor)
    return False


def mark_alive(path: Path, descriptor: int, pid: int) -> None:
    """Make `is_alive(path)` true on this machine for as long as the process `pid`, which has `path` open, lives."""
    if not flock(descriptor, fcntl.LOCK_EX):
        _Claim(path, pid).take()


def mark_alive_without_flock(path: Path, pid: int) -> None:
    """For a process that has inherited the `flock` on `path`, should the file system have refused that lock."""
    with path.open("rb") as file, contextlib.suppress(BlockingIOError):
        if not flock(file.fileno(), fcntl.LOCK_SH | fcntl.LOCK_NB):
            _Claim(path, pid).take()


def is_alive(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            if flock(file.fileno(), fcntl.LOCK_SH | fcntl.LOCK_NB):
                return False
    except OSError as error:
        return isinstance(error, BlockingIOError)
    _clear_if_dead(_folder_of(path), time.time())
    return _folder_of(path).exists()
