"""Implement as much of an HTTP/1.1 server as the simulator needs."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Callable
from typing import Any, cast


class HttpConnection(asyncio.Protocol):
    """One client's connection. `handle` is called with the connection, path, headers and body of each request."""

    END = b"e\r\ndata: [DONE]\n\n\r\n0\r\n\r\n"
    """The end of an event stream: the `[DONE]` event, and the last HTTP chunk."""

    def __init__(self, handle: Callable[[HttpConnection, str, dict[str, str], bytes], None]) -> None:
        self._handle, self._buffer = handle, b""
        self.on_lost: Callable[[], object] = lambda: None
        self.arrived = 0.0
        """The event loop's time when the first byte of the latest request arrived."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.host: str = (transport.get_extra_info("peername") or ("",))[0]

    def connection_lost(self, error: Exception | None) -> None:
        self.on_lost()

    def data_received(self, data: bytes) -> None:
        if not self._buffer:
            self.arrived = asyncio.get_running_loop().time()
        self._buffer += data
        head, separator, rest = self._buffer.partition(b"\r\n\r\n")
        if not separator:
            return
        first, *lines = head.decode("latin-1").split("\r\n")
        if " HTTP/1." not in first:  # sglang-router tries gRPC first.
            return self._transport.close()
        headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
        length = int(headers.get("content-length", 0))
        if len(rest) >= length:
            self._buffer, self._closes = rest[length:], headers.get("connection", "").lower() == "close"
            self._handle(self, first.split()[1].partition("?")[0], headers, rest[:length])

    def send(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)

    def reply(self, status: int, content: Any) -> None:
        """Send a complete response: a string as plain text, and anything else as JSON."""
        kind, body = ("text/plain", content) if isinstance(content, str) else ("application/json", json.dumps(content))
        self.send(f"HTTP/1.1 {status} -\r\nContent-Type: {kind}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        if self._closes:
            self._transport.close()

    def begin_events(self) -> None:
        """Send the headers of a stream of server-sent events."""
        self.send(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n")

    @staticmethod
    def frame(event: Any) -> bytes:
        """Return a JSON value as one server-sent event in one HTTP chunk."""
        data = b"data: %s\n\n" % json.dumps(event).encode()
        return b"%x\r\n%s\r\n" % (len(data), data)
