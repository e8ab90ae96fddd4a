"""One HTTP response, read with as little work as possible between a chunk's arrival and its time stamp."""

from __future__ import annotations

from slurm_bench.common.masking import quoted
from slurm_bench.node.client.response import Answer

_UNTIL_CLOSE, _CHUNKED = -1, -2


class Stream(Answer):
    __slots__ = ("_between_events", "_buffer", "_left", "_line", "keep_alive", "length", "status")

    def __init__(self, keeps_text: bool = False, is_grouped: bool = False) -> None:
        super().__init__(keeps_text, is_grouped)
        self.status = 0
        self.length = _UNTIL_CLOSE
        self.keep_alive = True
        self._buffer = self._line = b""
        self._left = 0
        self._between_events = False

    def feed(self, data: bytes, now: float) -> bool:
        """Take what the socket gave. True once the answer is whole."""
        # Nearly every read is one chunk that holds one event: its size, one line, and the ends of both.
        is_one_event = self._between_events and data[data.find(b"\n", 6) - 1 :] == b"}\n\n\r\n"
        if is_one_event:
            if not self.take_if_plain(data, now, 4):
                self.take_line(data[data.rfind(b"\n", 0, -4) + 1 : -4], now)
            return False
        is_whole = self._unframe(data, now)
        is_framed = self.length == _CHUNKED and self.status == 200
        self._between_events = is_framed and not (self._buffer or self._line or self._left)
        return is_whole

    def _unframe(self, data: bytes, now: float) -> bool:
        if self._buffer:
            data, self._buffer = self._buffer + data, b""
        if not self.status:
            head, found, data = data.partition(b"\r\n\r\n")
            if not found:
                self._buffer = head
                return False
            self._read_head(head.lower())
        if self.length != _CHUNKED:
            self._payload(data, now)
            if self.length == _UNTIL_CLOSE:
                return False
            self.length = max(0, self.length - len(data))
            return self.length == 0
        at, size = 0, len(data)
        while at < size:
            if self._left:  # The rest of a chunk that an earlier read began, and the line end after it.
                taken = min(self._left, size - at)
                self._payload(data[at : at + min(taken, max(0, self._left - 2))], now)
                self._left -= taken
                at += taken
                continue
            end = data.find(b"\r\n", at)
            length = int(data[at:end].partition(b";")[0], 16) if end >= 0 else 0
            if not length:
                if end >= 0 and data.endswith(b"\r\n\r\n"):
                    return True
                self._buffer = data[at:]
                return False
            at = end + length + 4
            self._payload(data[end + 2 : at - 2], now)
            if at > size:
                self._left = at - size
        return False

    def _read_head(self, head: bytes) -> None:
        self.status = int(head[9:12])
        headers = {name: value.strip() for name, _, value in (line.partition(b":") for line in head.split(b"\r\n")[1:])}
        if b"chunked" in headers.get(b"transfer-encoding", b""):
            self.length = _CHUNKED
        elif b"content-length" in headers:
            self.length = int(headers[b"content-length"])
        self.keep_alive = head.startswith(b"http/1.1") and headers.get(b"connection") != b"close"

    def _payload(self, data: bytes, now: float) -> None:
        if self.status != 200:
            self._line = (self._line + data)[:8000]
            return
        lines = (self._line + data if self._line else data).split(b"\n")
        self._line = lines.pop()
        for line in filter(None, lines):
            self.take_line(line, now)

    def closed(self) -> None:
        """The server closed the connection before `feed` said that the answer was whole."""
        self.keep_alive = False
        if not self.status or self.length != _UNTIL_CLOSE:
            self.error = self.error or "the connection closed before the answer was complete"

    def conclude(self, now: float) -> None:
        """Nothing more will come."""
        if self.status not in (0, 200):
            self.error = f"HTTP {self.status}: {quoted(' '.join(self._line.decode(errors='replace').split()), 200)}"
            return
        if self._line:
            self.take_line(self._line, now)
        self.finish()
