"""Notice when another process of the node opens one of the weight files.

inotify reports that for every process, whatever its user or its container, and also on a network file system.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

_IN_CLOSE, _IN_OPEN = 0x18, 0x20
_EVENT = struct.Struct("iIII")
"""The watch, the mask, a cookie and the length of a name, which the events of a watched file do not have."""


class OtherReaders:
    """Watches files that this process has already opened, so that every event comes from another process."""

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


def _open_paths(process: Path) -> Iterator[str]:
    with contextlib.suppress(OSError):
        yield from (line.partition(" /")[2] for line in os.fsdecode((process / "maps").read_bytes()).splitlines())
        for link in (process / "fd").iterdir():
            with contextlib.suppress(OSError):
                yield os.readlink(link)[1:]


def already_open(paths: Sequence[Path]) -> list[Path]:
    """Return the files that the user's other processes have open or mapped now, which inotify cannot tell."""
    others = [Path("/proc", pid) for pid in os.listdir("/proc") if pid.isdigit() and int(pid) != os.getpid()]
    found = {f"/{name}" for process in others for name in _open_paths(process)}
    return [path for path in paths if str(path) in found]
