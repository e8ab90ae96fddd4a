"""Carry TCP connections from a listening socket to somewhere else."""

from __future__ import annotations

import contextlib
import socket
import threading
import time
from collections.abc import Callable
from typing import Any


class Relay:
    def __init__(self, host: str, port: int, connect: Callable[[], Any]) -> None:
        self._listener = socket.create_server((host, port), backlog=1024)
        self._connect = connect
        self.port: int = self._listener.getsockname()[1]
        self.last_used = time.monotonic()
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._carry, args=(self._listener.accept()[0],), daemon=True).start()

    def _carry(self, near: socket.socket) -> None:
        with near, contextlib.suppress(Exception), contextlib.closing(self._connect()) as far:
            for end in (near, far):
                if isinstance(end, socket.socket) and end.family != socket.AF_UNIX:
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._copy, args=(near, far), daemon=True).start()
            self._copy(far, near)

    def _copy(self, source: Any, sink: Any) -> None:
        with contextlib.suppress(OSError, EOFError):
            while data := source.recv(65536):
                self.last_used = time.monotonic()
                sink.sendall(data)
        with contextlib.suppress(OSError, EOFError):
            sink.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
