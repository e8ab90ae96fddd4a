"""Decode the HTTP framing of a streamed response, with as little work as possible for each chunk."""

from slurm_bench.common.masking import masked_excerpt
from slurm_bench.node.client.response import Response

_UNTIL_CLOSE, _CHUNKED = -1, -2
"""The values of `Stream.length` for a body without a Content-Length."""


class Stream(Response):
    """One HTTP response. This class splits the raw bytes into lines, and its base class times the tokens in them."""

    __slots__ = ("_between_events", "_buffer", "_chunk_left", "_line", "keep_alive", "length", "status")

    def __init__(self, keeps_text: bool = False, is_grouped: bool = False) -> None:
        super().__init__(keeps_text, is_grouped)
        self.status = 0
        self.length = _UNTIL_CLOSE
        """The number of body bytes still to come, or `_UNTIL_CLOSE` or `_CHUNKED`."""
        self.keep_alive = True
        self._buffer = self._line = b""
        """Incomplete framing (headers or a chunk size), and an incomplete line of the body or an error's body."""
        self._chunk_left = 0
        """The number of bytes still to come of an HTTP chunk that an earlier read began, with its CRLF."""
        self._between_events = False
        """Whether the last read ended exactly at the end of an event, which allows the fast path in `feed`."""

    def reset(self, keeps_text: bool, is_grouped: bool) -> None:
        """Forget a failed attempt in place, because the load's `Traffic` follows this object."""
        Stream.__init__(self, keeps_text, is_grouped)

    def feed(self, data: bytes, now: float) -> bool:
        """Consume the bytes of one socket read, which arrived at `now`. Return True once the response is complete."""
        # Nearly every read is one HTTP chunk with one event: the chunk size, one line, and the terminators of both.
        is_one_event = self._between_events and data[data.find(b"\n", 6) - 1 :] == b"}\n\n\r\n"
        if is_one_event:
            if not self.take_if_plain(data, now, 4):
                self.take_line(data[data.rfind(b"\n", 0, -4) + 1 : -4], now)
            return False
        is_complete = self._unframe(data, now)
        is_chunked_stream = self.length == _CHUNKED and self.status == 200
        self._between_events = is_chunked_stream and not (self._buffer or self._line or self._chunk_left)
        return is_complete

    def _unframe(self, data: bytes, now: float) -> bool:
        """The slow path of `feed`: handle headers, and any split of HTTP chunks across reads."""
        if self._buffer:
            data, self._buffer = self._buffer + data, b""
        if not self.status:
            head, separator, data = data.partition(b"\r\n\r\n")
            if not separator:
                self._buffer = head
                return False
            self._read_head(head.lower())
        if self.length != _CHUNKED:
            self._take_body(data, now)
            if self.length == _UNTIL_CLOSE:
                return False
            self.length = max(0, self.length - len(data))
            return self.length == 0
        at, size = 0, len(data)
        while at < size:
            if self._chunk_left:
                taken = min(self._chunk_left, size - at)
                self._take_body(data[at : at + min(taken, max(0, self._chunk_left - 2))], now)
                self._chunk_left -= taken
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
            self._take_body(data[end + 2 : at - 2], now)
            if at > size:
                self._chunk_left = at - size
        return False

    def _read_head(self, head: bytes) -> None:
        self.status = int(head[9:12])
        headers = {name: value.strip() for name, _, value in (line.partition(b":") for line in head.split(b"\r\n")[1:])}
        if b"chunked" in headers.get(b"transfer-encoding", b""):
            self.length = _CHUNKED
        elif b"content-length" in headers:
            self.length = int(headers[b"content-length"])
        self.keep_alive = head.startswith(b"http/1.1") and headers.get(b"connection") != b"close"

    def _take_body(self, data: bytes, now: float) -> None:
        if self.status != 200:
            self._line = (self._line + data)[:8000]
            return
        lines = (self._line + data if self._line else data).split(b"\n")
        self._line = lines.pop()
        for line in filter(None, lines):
            self.take_line(line, now)

    def closed(self) -> None:
        """Note that the server closed the connection before `feed` had reported a complete response."""
        self.keep_alive = False
        if not self.status or self.length != _UNTIL_CLOSE:
            self.error = self.error or "the connection closed before the answer was complete"

    def conclude(self, now: float) -> None:
        """Work out the final error and token timing, once no more data will arrive."""
        if self.status not in (0, 200):
            self.error = (
                f"HTTP {self.status}: {masked_excerpt(' '.join(self._line.decode(errors='replace').split()), 200)}"
            )
            return
        if self._line:
            self.take_line(self._line, now)
        self.finish()
