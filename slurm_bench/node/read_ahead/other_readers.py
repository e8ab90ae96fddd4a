"""Notice when another process of the node opens one of the weight files, or reads anything else from their disk."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

_IN_CLOSE, _IN_OPEN = 0x18, 0x20
_EVENT = struct.Struct("iIII")
"""The watch, the mask, a cookie and the length of a name, which the events of a watched file do not have."""
_MAPPING = re.compile(rb"^\S+ \S+ \S+ (\w+):(\w+) (\d+)", re.MULTILINE)
_READ_BYTES = re.compile(rb"^read_bytes: (\d+)", re.MULTILINE)


class OtherReaders:
    """Watches files that this process has already opened, so that every event comes from another process.

    inotify reports every process, whatever its user or its container, and also works on a network file system.
    """

    def __init__(self, paths: Sequence[Path]) -> None:
        libc = ctypes.CDLL(None, use_errno=True)
        self._fd: int = _checked(libc.inotify_init1(os.O_NONBLOCK))
        self._paths = {
            _checked(libc.inotify_add_watch(self._fd, os.fsencode(path), _IN_OPEN | _IN_CLOSE)): path for path in paths
        }

    def fileno(self) -> int:
        return self._fd

    def events(self) -> list[tuple[Path, bool]]:
        """Return each file that was opened (True) or closed (False) since the last call. A mapped file stays open."""
        try:
            events = _EVENT.iter_unpack(os.read(self._fd, 4096 * _EVENT.size))
        except BlockingIOError:
            return []
        return [(self._paths[watch], bool(mask & _IN_OPEN)) for watch, mask, _, _ in events if watch in self._paths]


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), "inotify")
    return result


def _other_processes() -> list[str]:
    return [pid for pid in os.listdir("/proc") if pid.isdigit() and int(pid) != os.getpid()]


def _open_files(pid: str) -> Iterator[tuple[int, int]]:
    """Yield the device and the inode of each file that a process has mapped or open, if we may see them."""
    with contextlib.suppress(OSError):
        for major, minor, inode in _MAPPING.findall(Path("/proc", pid, "maps").read_bytes()):
            yield os.makedev(int(major, 16), int(minor, 16)), int(inode)
        for link in Path("/proc", pid, "fd").iterdir():
            with contextlib.suppress(OSError):
                status = link.stat()
                yield status.st_dev, status.st_ino


def already_open(paths: Sequence[Path]) -> list[Path]:
    """Return the files that the user's other processes have open or mapped now, which inotify cannot tell."""
    found = {file for pid in _other_processes() for file in _open_files(pid)}
    return [path for path in paths if ((status := path.stat()).st_dev, status.st_ino) in found]


class DiskUsers:
    """Watches the user's other processes for reads from the weights' file systems, such as an engine's imports.

    The kernel counts what a process reads from storage, but not from where. So a process's reads count once it has been
    seen with a file of those file systems open or mapped.
    """

    def __init__(self, paths: Sequence[Path]) -> None:
        self._devices = {path.stat().st_dev for path in paths}
        self._users: set[str] = set()
        self._read_bytes = self._counters()

    def _counters(self) -> dict[str, int]:
        counters = {}
        for pid in _other_processes():
            with contextlib.suppress(OSError), open(f"/proc/{pid}/io", "rb", buffering=0) as file:
                counters[pid] = sum(map(int, _READ_BYTES.findall(file.read())))
        return counters

    def have_read(self) -> bool:
        """Return whether one of them has read from storage since the last call."""
        before, self._read_bytes = self._read_bytes, self._counters()
        readers = {pid for pid, count in self._read_bytes.items() if count > before.get(pid, 0)}
        for pid in readers - self._users:
            if any(device in self._devices for device, _ in _open_files(pid)):
                self._users.add(pid)
        return bool(readers & self._users)
