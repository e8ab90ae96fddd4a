"""Append to a file from a thread, so that a slow disk never holds up the code that writes."""

from __future__ import annotations

import contextlib
import os
import queue
import threading
from collections.abc import Callable

from slurm_bench.common import disk

_MOST_WAITING = 100_000


class BackgroundFile:
    """Each write reaches the file in one piece, so that several processes can append whole lines to it.

    `on_error` is called in the thread. `write` waits only once very many writes are waiting for the disk.
    """

    def __init__(self, path: str, on_error: Callable[[OSError], object]) -> None:
        self._path = path
        self._on_error = on_error
        self._descriptor: int | None = None
        self._waiting: queue.Queue[bytes | None] = queue.Queue(_MOST_WAITING)
        self._prepare()
        self._thread = threading.Thread(target=self._keep_writing, daemon=True)
        self._thread.start()

    def _prepare(self) -> None:
        self._opened()

    def _opened(self) -> int:
        if self._descriptor is None:
            self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
        return self._descriptor

    def _close_descriptor(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def write(self, data: bytes) -> None:
        if data:
            self._waiting.put(data)

    def _write_some(self, data: bytes) -> int:
        return os.write(self._opened(), data)

    def _keep_writing(self) -> None:
        while data := self._waiting.get():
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
        self._waiting.put(None)
        self._thread.join()


class BackgroundLog(BackgroundFile):
    """A log outlasts a disk that fails for a while. `on_error` is called only for a failure that does not pass."""

    def _prepare(self) -> None:
        with contextlib.suppress(OSError):
            self._opened()

    def _close_descriptor(self) -> None:
        with contextlib.suppress(OSError):
            super()._close_descriptor()

    def write(self, data: bytes) -> None:
        """Lines are dropped rather than hold up the program, should very many be waiting for the disk."""
        if data:
            with contextlib.suppress(queue.Full):
                self._waiting.put_nowait(data)

    def _write_some(self, data: bytes) -> int:
        def attempt() -> int:
            try:
                return os.write(self._opened(), data)
            except OSError:
                self._close_descriptor()  # A stale handle stays stale.
                raise

        return disk.retrying(attempt)
