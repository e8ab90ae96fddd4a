"""Which events of an answer carried tokens, and when they came. docs/metrics.md gives the rules."""

from __future__ import annotations

import re
from array import array

from slurm_bench.node.client.events import Event, read_event
from slurm_bench.node.common.secrets import quoted

_TEXT = re.compile(rb'"(?:text|content|reasoning|reasoning_content)": ?"(?!")')
_GOES_ON = re.compile(rb'"finish_reason": ?null')
_QUOTE = ord('"')


class Answer:
    """Takes the lines of an event stream. An event that only adds text is told by its marks, and is not parsed."""

    def __init__(self) -> None:
        self.error: str | None = None
        self.input_tokens: int | None = None
        self.output_tokens: int | None = None
        self.times = array("d")
        """When each event with tokens arrived."""
        self.blanks: list[float] = []
        """When the events arrived that only the final count can show to be tokens."""
        self.last_token_at: float | None = None
        self.first_is_doubtful = False
        self._text_mark = self._goes_on_mark = b""
        self._unparsed = self._blank = b""
        self._events_counted = 0
        self._finished_at: float | None = None
        self._finished_without_text = False
        self._is_done = self._error_follows = False

    @property
    def began_at(self) -> float | None:
        """While it streams: when it had a token, at the latest. One empty event may be only its heading."""
        return min([*self.times[:1], *self.blanks[1:2]], default=None)

    def take_if_plain(self, event: bytes, now: float) -> bool:
        """`event` is one whole event, with any framing around it. JSON escapes quotes, so no text holds a mark."""
        at = event.find(self._text_mark)
        if at <= 0 or event[at + len(self._text_mark)] == _QUOTE:
            return False
        if event.rfind(self._goes_on_mark) < 0 or event.find(b'"error"') >= 0:
            return False
        self.times.append(now)
        self._unparsed = event
        return True

    def take_line(self, line: bytes, now: float) -> None:
        if line[:5] != b"data:":
            if line.startswith(b"event:") and line[6:].strip() == b"error":
                self.error, self._error_follows = self.error or "an error event", True
        elif self._error_follows:
            self.error, self._error_follows = quoted(line[5:].strip().decode(errors="replace"), 200), False
        elif line == self._blank and self._finished_at is None:
            self.blanks.append(now)
        elif not (line.endswith((b"}", b"}\r")) and self.take_if_plain(line, now)):
            self._take(line, read_event(line), now)

    def _take(self, line: bytes, event: Event, now: float) -> None:
        self.error = self.error or event.error
        self._is_done |= event.is_done
        if event.has_text:
            self.times.append(now)
            self._learn_marks(line)
        elif event.finishes or self._finished_at is not None:
            pass
        elif event.output_tokens is not None and self._count_shows_tokens(event.output_tokens, event.is_blank):
            self.times.append(now)
        elif event.is_blank and event.output_tokens is None:
            self.blanks.append(now)
            self._blank = line
        if event.finishes and self._finished_at is None:
            self._finished_at, self._finished_without_text = now, not event.has_text
        if event.input_tokens is not None:
            self.input_tokens = event.input_tokens
        if event.output_tokens is not None:
            self.output_tokens, self._events_counted, self._unparsed = event.output_tokens, len(self.times), b""

    def _learn_marks(self, line: bytes) -> None:
        text, goes_on = _TEXT.search(line), _GOES_ON.search(line)
        if text and goes_on:
            self._text_mark, self._goes_on_mark = text[0], goes_on[0]

    def _count_shows_tokens(self, count: int, is_blank: bool) -> bool:
        """Whether the count of an event without text has risen by more than the events before it explain."""
        since = len(self.times) - self._events_counted
        if since and not is_blank:
            return False
        before = (self.output_tokens or 0) + since
        if self._unparsed:
            before = read_event(self._unparsed[self._unparsed.find(b"data:") :]).output_tokens or before
        return count > before

    def finish(self) -> None:
        """Settle, by the final count, which of the events without text were tokens."""
        if not (self._is_done or self._finished_at is not None):
            self.error = self.error or "the answer ended with neither a finish_reason nor [DONE]"
        unseen = (self.output_tokens or 0) - len(self.times)
        # SGLang's chat sends nothing for a token without text, as ignore_eos makes them. Only the finish dates those.
        ends_silently = self._finished_without_text and unseen > 0
        unseen -= ends_silently
        if unseen > 0 and (tokens := self.blanks[-unseen:]):
            comes_first = not self.times or tokens[0] < self.times[0]
            self.first_is_doubtful = comes_first and unseen != len(self.blanks)
            self.times = array("d", sorted([*self.times, *tokens]))
        if ends_silently and self._finished_at is not None:
            self.last_token_at = self._finished_at
            self.times = self.times or array("d", [self._finished_at])
        elif self.times:
            self.last_token_at = self.times[-1]
