"""This module appends to a file from a thread, so that a slow disk never blocks the code that writes."""

from __future__ import annotations

import contextlib
import os
import queue
import threading
from collections.abc import Callable

from slurm_bench.common import disk

_MAX_QUEUED_WRITES = 100_000
"""The number of writes that may wait for the disk."""


class BackgroundFile:
    """A file that a background thread appends to.

    Each write reaches the file in one piece, so several processes can append whole lines to the same file. `write`
    blocks only if the queue is full. `on_error` is called in the background thread.
    """

    def __init__(self, path: str, on_error: Callable[[OSError], object]) -> None:
        self._path = path
        self._on_error = on_error
        self._descriptor: int | None = None
        self._queue: queue.Queue[bytes | None] = queue.Queue(_MAX_QUEUED_WRITES)
        self._open_at_start()
        self._thread = threading.Thread(target=self._drain_queue, daemon=True)
        self._thread.start()

    def _open_at_start(self) -> None:
        self._ensure_open()

    def _ensure_open(self) -> int:
        if self._descriptor is None:
            self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
        return self._descriptor

    def _close_descriptor(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def write(self, data: bytes) -> None:
        if data:
            self._queue.put(data)

    def _write_some(self, data: bytes) -> int:
        return os.write(self._ensure_open(), data)

    def _drain_queue(self) -> None:
        while data := self._queue.get():
            try:
                while data:
                    data = data[self._write_some(data) :]
            except OSError as error:
                self._on_error(error)
        try:
            self._close_descriptor()
        except OSError as error:  # NFS may report a failed write only now.
            self._on_error(error)

    def close(self) -> None:
        """Wait until everything has been written."""
        self._queue.put(None)
        self._thread.join()


class BackgroundLog(BackgroundFile):
    """A log file that survives temporary disk failures. `on_error` is called only if a failure persists."""

    def _open_at_start(self) -> None:
        with contextlib.suppress(OSError):
            self._ensure_open()

    def _close_descriptor(self) -> None:
        with contextlib.suppress(OSError):
            super()._close_descriptor()

    def write(self, data: bytes) -> None:
        """Queue the data. If the queue is full, drop the data instead of blocking the program."""
        if data:
            with contextlib.suppress(queue.Full):
                self._queue.put_nowait(data)

    def _write_some(self, data: bytes) -> int:
        def attempt() -> int:
            try:
                return os.write(self._ensure_open(), data)
            except OSError:
                self._close_descriptor()  # A stale handle stays stale.
                raise

        return disk.retrying(attempt)
