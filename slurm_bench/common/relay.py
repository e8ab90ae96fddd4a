"""Carry TCP connections from a listening socket to somewhere else, and with a key only those that present it."""

from __future__ import annotations

import contextlib
import hmac
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

_LONGEST_HEAD = 65536
_HEAD_TIMEOUT_S = 60
_UNAUTHORIZED = b'{"error": "Unauthorized. Send the header `Authorization: Bearer KEY`."}'


def _read_head(caller: socket.socket) -> bytes:
    """Read at least the headers of the first HTTP request, unless they are too long or the caller leaves."""
    received = b""
    while b"\r\n\r\n" not in received and len(received) < _LONGEST_HEAD:
        if not (data := caller.recv(_LONGEST_HEAD)):
            break
        received += data
    return received


def _presents(received: bytes, key: str) -> bool:
    for line in received.partition(b"\r\n\r\n")[0].split(b"\r\n")[1:]:
        name, _, value = line.partition(b":")
        scheme, _, token = value.strip().partition(b" ")
        if (name.lower(), scheme.lower()) == (b"authorization", b"bearer"):
            return hmac.compare_digest(token, key.encode())
    return False


def _turn_away(caller: socket.socket, status: bytes, body: bytes = b"") -> None:
    caller.sendall(b"HTTP/1.1 %s\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%s" % (status, len(body), body))
    caller.shutdown(socket.SHUT_WR)
    while caller.recv(65536):  # Closing with a body still unread would reset the connection, and lose the answer.
        pass


class Relay:
    """With a `key`, a connection is carried only if its first HTTP request has that bearer token."""

    def __init__(self, host: str, port: int, connect: Callable[[], Any], key: str | None = None) -> None:
        self._listener = socket.create_server((host, port), backlog=1024)
        self._connect = connect
        self._key = key
        self.port: int = self._listener.getsockname()[1]
        self.last_used = time.monotonic()
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._carry, args=(self._listener.accept()[0],), daemon=True).start()

    def _carry(self, near: socket.socket) -> None:
        with near, contextlib.suppress(Exception):
            far = self._connect_if_admitted(near, self._key) if self._key else self._connect()
            if far is None:
                return
            with contextlib.closing(far):
                for end in (near, far):
                    if isinstance(end, socket.socket) and end.family != socket.AF_UNIX:
                        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self._copy, args=(near, far), daemon=True).start()
                self._copy(far, near)

    def _connect_if_admitted(self, near: socket.socket, key: str) -> Any:
        """Return the far end, which has been sent what was read so far, or None if the caller was turned away."""
        near.settimeout(_HEAD_TIMEOUT_S)
        received = _read_head(near)
        if not _presents(received, key):
            _turn_away(near, b"401 Unauthorized", _UNAUTHORIZED)
            return None
        try:
            far = self._connect()
        except OSError:
            _turn_away(near, b"502 Bad Gateway")
            return None
        near.settimeout(None)
        self.last_used = time.monotonic()
        far.sendall(received)
        return far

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
