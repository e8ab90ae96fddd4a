"""Decide when reading ahead must make way for the engine. No clock is read here.

An engine that reads a file which is already in the page cache needs no disk, so the reading goes on ahead of it. Once
it opens any other file, or reads its libraries from the same disk, the disk is the engine's.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from pathlib import Path

_QUIET_S = 0.25
"""How long the reading still waits after another process has used the disk, which may be about to use it again."""
_LOADING_S = 2
"""A process that keeps a file open for this long is loading it, and not merely reading its header or a fingerprint."""


class Turns:
    def __init__(self, unread: Collection[Path]) -> None:
        """`unread` holds the files that have not been read to their end, and shrinks as they are."""
        self._unread = unread
        self._open_since: dict[Path, float] = {}
        self._last_event = -math.inf

    def note(self, now: float, path: Path, is_open: bool) -> None:
        """Record that another process has opened or closed a file."""
        if path in self._unread:
            self.note_disk_use(now)
        if is_open:
            self._open_since.setdefault(path, now)
        else:
            self._open_since.pop(path, None)

    def note_disk_use(self, now: float) -> None:
        self._last_event = now

    def _unread_open_since(self) -> float:
        return min((since for path, since in self._open_since.items() if path in self._unread), default=math.inf)

    def may_read(self, now: float) -> bool:
        return self._unread_open_since() == math.inf and now - self._last_event >= _QUIET_S

    def engine_has_caught_up(self, now: float) -> bool:
        return now - self._unread_open_since() >= _LOADING_S
