"""Append to a file from a thread, so that a slow disk never holds up the code that writes."""

from __future__ import annotations

import os
import queue
import threading
from collections.abc import Callable

_MOST_WAITING = 100_000


class BackgroundFile:
    """Each write reaches the file in one piece, so that several processes can append whole lines to it.

    `on_error` is called in the thread. `write` waits only once very many writes are waiting for the disk.
    """

    def __init__(self, path: str, on_error: Callable[[OSError], object]) -> None:
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
        self._on_error = on_error
        self._waiting: queue.Queue[bytes | None] = queue.Queue(_MOST_WAITING)
        self._thread = threading.Thread(target=self._keep_writing, daemon=True)
        self._thread.start()

    def write(self, data: bytes) -> None:
        if data:
            self._waiting.put(data)

    def _keep_writing(self) -> None:
        while data := self._waiting.get():
            try:
                while data:
                    data = data[os.write(self._descriptor, data) :]
            except OSError as error:
                self._on_error(error)
        os.close(self._descriptor)

    def close(self) -> None:
        """Wait until everything has been written."""
        self._waiting.put(None)
        self._thread.join()
