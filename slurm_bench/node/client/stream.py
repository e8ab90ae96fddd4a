"""One streamed answer, read with as little work as possible between a chunk's arrival and its time stamp.

Events are parsed only until the first token, and the last few once the answer is whole. All between are counted.
"""

from __future__ import annotations

import json
from array import array
from collections import deque
from typing import NamedTuple

from slurm_bench.node.common.secrets import quoted

_TAIL = 5
_UNTIL_CLOSE, _CHUNKED = -1, -2


class Event(NamedTuple):
    has_token: bool = False
    input_tokens: int | None = None
    output_tokens: int | None = None
    error: str | None = None
    finishes: bool = False


def read_event(line: bytes) -> Event:
    """One `data:` line of OpenAI's completions or chat, or of SGLang's /generate."""
    try:
        data = json.loads(line[5:])
    except ValueError:
        if line[5:].strip() in (b"[DONE]", b""):
            return Event()
        return Event(error=f"not JSON: {quoted(line.decode(errors='replace'), 80)!r}")
    if not isinstance(data, dict):
        return Event()
    if error := data.get("error") or (data.get("object") == "error" and data):
        return Event(error=quoted(str(error.get("message", error) if isinstance(error, dict) else error), 200))
    if meta := data.get("meta_info"):
        reason = meta.get("finish_reason")
        aborted = (
            str(reason.get("message") or "aborted")
            if isinstance(reason, dict) and reason.get("type") == "abort"
            else None
        )
        return Event(
            bool(meta.get("completion_tokens")), meta.get("prompt_tokens"), meta.get("completion_tokens"), aborted
        )
    usage, choice = data.get("usage") or {}, (data.get("choices") or [{}])[0]
    delta = choice.get("delta") or {}
    # A token may decode to no text. Its chunk stands for one all the same, unless it only begins or ends the answer.
    text = choice.get("text", delta.get("content"))
    token = bool(text) or (text == "" and not (delta.get("role") or choice.get("finish_reason") or usage))
    token = token or any(delta.get(part) for part in ("reasoning", "reasoning_content", "tool_calls"))
    ended_badly = choice.get("finish_reason") in ("abort", "error")
    return Event(
        token,
        usage.get("prompt_tokens"),
        usage.get("completion_tokens"),
        "aborted by the server" if ended_badly else None,
        bool(choice.get("finish_reason")),
    )


class Stream:
    __slots__ = (
        "_buffer",
        "_left",
        "_line",
        "_tail",
        "error",
        "input_tokens",
        "keep_alive",
        "last_token_at",
        "length",
        "output_tokens",
        "status",
        "times",
    )

    def __init__(self) -> None:
        self.status = 0
        self.length = _UNTIL_CLOSE
        self.keep_alive = True
        self.error: str | None = None
        self.input_tokens: int | None = None
        self.output_tokens: int | None = None
        self.times = array("d")
        """When each chunk of tokens arrived."""
        self.last_token_at: float | None = None
        self._buffer = self._line = b""
        self._left = 0
        self._tail: deque[bytes] = deque(maxlen=_TAIL)

    def feed(self, data: bytes, now: float) -> bool:
        """Take what the socket gave. True once the answer is whole."""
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
        for line in lines:
            if line[:5] == b"data:" and (self.times or self._absorb(read_event(line))):
                self.times.append(now)
                self._tail.append(line)

    def _absorb(self, event: Event) -> bool:
        self.error = self.error or event.error
        if event.output_tokens is not None:
            self.input_tokens, self.output_tokens = event.input_tokens, event.output_tokens
        return event.has_token

    def closed(self) -> None:
        """The server closed the connection before `feed` said that the answer was whole."""
        self.keep_alive = False
        if not self.status or self.length != _UNTIL_CLOSE:
            self.error = "the connection closed before the answer was complete"

    def finish(self, now: float) -> None:
        """Read the token counts, and drop the times of the closing events, which carry no token."""
        if self.status not in (0, 200):
            self.error = f"HTTP {self.status}: {quoted(' '.join(self._line.decode(errors='replace').split()), 200)}"
            return
        if self._line[:5] == b"data:" and not self.error:
            self._payload(b"\n", now)
        events = [read_event(line) for line in self._tail]
        for event in events:
            self._absorb(event)
        # SGLang's chat sends nothing for a token without text, as ignore_eos makes them. Only the finish dates those.
        while events and not events[-1].has_token:
            arrived = self.times.pop()
            if events.pop().finishes:
                self.last_token_at = arrived
        if self.last_token_at is None and self.times:
            self.last_token_at = self.times[-1]
