"""This module forwards TCP connections from a listening socket to another address, and can require an API key."""

from __future__ import annotations

import contextlib
import hmac
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

_MAX_HEADER_BYTES = 65536
_HEADER_TIMEOUT_S = 60
_UNAUTHORIZED = b'{"error": "Unauthorized. Send the header `Authorization: Bearer KEY`."}'


def _read_headers(client: socket.socket) -> bytes:
    """Read at least the headers of the first HTTP request, unless they are too long or the client disconnects."""
    received = b""
    while b"\r\n\r\n" not in received and len(received) < _MAX_HEADER_BYTES:
        if not (data := client.recv(_MAX_HEADER_BYTES)):
            break
        received += data
    return received


def _has_bearer_token(received: bytes, key: str) -> bool:
    for line in received.partition(b"\r\n\r\n")[0].split(b"\r\n")[1:]:
        name, _, value = line.partition(b":")
        scheme, _, token = value.strip().partition(b" ")
        if (name.lower(), scheme.lower()) == (b"authorization", b"bearer"):
            return hmac.compare_digest(token, key.encode())
    return False


def _reject(client: socket.socket, status: bytes, body: bytes = b"") -> None:
    client.sendall(b"HTTP/1.1 %s\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%s" % (status, len(body), body))
    client.shutdown(socket.SHUT_WR)
    while client.recv(65536):  # Closing with a body still unread would reset the connection, and lose the response.
        pass


class Relay:
    """A TCP forwarder that runs in background threads.

    `connect` opens the upstream end of each connection. With a `key`, a connection is forwarded only if its first HTTP
    request has that bearer token.
    """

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
                threading.Thread(target=self._forward, args=(self._listener.accept()[0],), daemon=True).start()

    def _forward(self, client: socket.socket) -> None:
        with client, contextlib.suppress(Exception):
            upstream = self._connect_if_authorized(client, self._key) if self._key else self._connect()
            if upstream is None:
                return
            with contextlib.closing(upstream):
                for end in (client, upstream):
                    if isinstance(end, socket.socket) and end.family != socket.AF_UNIX:
                        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self._copy, args=(client, upstream), daemon=True).start()
                self._copy(upstream, client)

    def _connect_if_authorized(self, client: socket.socket, key: str) -> Any:
        """Connect upstream and send what has been read so far. Return the connection, or None after a rejection."""
        client.settimeout(_HEADER_TIMEOUT_S)
        received = _read_headers(client)
        if not _has_bearer_token(received, key):
            _reject(client, b"401 Unauthorized", _UNAUTHORIZED)
            return None
        try:
            upstream = self._connect()
        except OSError:
            _reject(client, b"502 Bad Gateway")
            return None
        client.settimeout(None)
        self.last_used = time.monotonic()
        upstream.sendall(received)
        return upstream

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
