"""Decide which events of a streamed response carried tokens, and time them. See docs/methods/measuring.md."""

from __future__ import annotations

import re
from array import array
from bisect import bisect_left

from slurm_bench.common.masking import masked_excerpt
from slurm_bench.metrics import grouping
from slurm_bench.node.client.events import Event, read_event

_TEXT = re.compile(rb'"(?:text|content|reasoning|reasoning_content)": ?"(?!")')
"""The start of a text field that is not empty."""
_STRING = re.compile(rb'(?:[^"\\]|\\.)*')
"""The content of a JSON string, up to its closing quote."""
_UNFINISHED = re.compile(rb'"finish_reason": ?null')
_QUOTE = ord('"')


class Response:
    """The tokens, token counts and error of one response, collected from the lines of its event stream.

    Parsing JSON for every token would be too slow. The first event with text therefore yields two *marks*: how this
    server spells its text field, and `"finish_reason": null`. Later events with both marks are *plain*, and not parsed.

    With `keeps_text`, every event is parsed, and the output is kept for the next turn of the session. With
    `is_grouped` (an event may hold several tokens), every event is parsed if the server sends a running token count.
    """

    # Thousands of responses compete for the CPU's cache, and `__slots__` keeps each one small.
    __slots__ = (
        *("text", "ids", "timing", "error", "input_tokens", "output_tokens", "times", "blanks", "last_token_at"),
        *("first_is_doubtful", "_keeps_text", "_is_grouped", "_sizes", "_counts", "_around_text", "_reasoning_tokens"),
        *(
            "_shows_reasoning",
            "_text_mark",
            "_unfinished_mark",
            "_unparsed",
            "_blank",
            "_events_counted",
            "_finished_at",
        ),
        *("_finished_without_text", "_is_done", "_error_follows"),
    )

    def __init__(self, keeps_text: bool = False, is_grouped: bool = False) -> None:
        self.text: list[str] = []
        self.ids: list[int] = []
        self.timing = grouping.Timing(1, ())
        self._keeps_text, self._is_grouped = keeps_text, is_grouped
        self._sizes = array("i")
        """The size in bytes of the text in each event of `times`."""
        self._counts: dict[int, int] = {}
        """The server's running count of output tokens, by index into `times`, for the events that had one."""
        self._around_text = 0
        """The number of bytes of a plain event, from its text mark on, that are not text."""
        self._reasoning_tokens = 0
        self._shows_reasoning = False
        self.error: str | None = None
        self.input_tokens: int | None = None
        self.output_tokens: int | None = None
        self.times = array("d")
        """The arrival time of each event with tokens."""
        self.blanks: list[float] = []
        """The arrival time of each event with empty text. Only the final count can show whether these were tokens."""
        self.last_token_at: float | None = None
        self.first_is_doubtful = False
        """Whether the first token may be timed too early, because the counts do not show which blanks were tokens."""
        self._text_mark = self._unfinished_mark = b""
        self._unparsed = self._blank = b""
        """The latest plain event since a count was parsed, and the latest blank event, whose repeats are not parsed."""
        self._events_counted = 0
        """The number of events in `times` that `output_tokens` covers."""
        self._finished_at: float | None = None
        self._finished_without_text = False
        self._is_done = self._error_follows = False

    @property
    def began_at(self) -> float | None:
        """The time by which the response is known to have had a token. A first blank event may be a mere preamble."""
        return min([*self.times[:1], *self.blanks[1:2]], default=None)

    def take_if_plain(self, event: bytes, now: float, trailer: int = 0) -> bool:
        """Time an event without parsing it, if it only adds text. Return False if the event has to be parsed.

        `event` is one whole event, with any framing before it and `trailer` bytes after it. Generated text cannot
        contain a mark, because JSON escapes quotes.
        """
        at = event.find(self._text_mark)
        if at <= 0 or event[at + len(self._text_mark)] == _QUOTE:
            return False
        if event.rfind(self._unfinished_mark) < 0 or event.find(b'"error"') >= 0:
            return False
        self.times.append(now)
        self._sizes.append(len(event) - at - self._around_text - trailer)
        self._unparsed = event
        return True

    def take_line(self, line: bytes, now: float) -> None:
        """Consume one line of the event stream."""
        if line[:5] != b"data:":
            if line.startswith(b"event:") and line[6:].strip() == b"error":
                self.error, self._error_follows = self.error or "an error event", True
        elif self._error_follows:
            self.error, self._error_follows = masked_excerpt(line[5:].strip().decode(errors="replace"), 200), False
        elif line == self._blank and self._finished_at is None:
            self.blanks.append(now)
        elif not (line.endswith((b"}", b"}\r")) and self.take_if_plain(line, now)):
            self._take_event(line, read_event(line), now)

    def _take_event(self, line: bytes, event: Event, now: float) -> None:
        self.error = self.error or event.error
        self._is_done |= event.is_done
        if event.has_text:
            self._take_text(line, event, now)
        elif event.finishes or self._finished_at is not None:
            pass
        elif event.output_tokens is not None and self._count_shows_tokens(event.output_tokens, event.is_blank):
            self.times.append(now)
            self._sizes.append(0)
        elif event.is_blank and event.output_tokens is None:
            self.blanks.append(now)
            self._blank = line
        if self._keeps_text:
            self._keep_output(event)
        if event.output_tokens is not None and self.times and not event.finishes and self._finished_at is None:
            self._counts[len(self.times) - 1] = event.output_tokens
        self._reasoning_tokens = event.reasoning_tokens or self._reasoning_tokens
        if event.finishes and self._finished_at is None:
            self._finished_at, self._finished_without_text = now, not event.has_text
        if event.input_tokens is not None:
            self.input_tokens = event.input_tokens
        if event.output_tokens is not None:
            self.output_tokens, self._events_counted, self._unparsed = event.output_tokens, len(self.times), b""

    def _take_text(self, line: bytes, event: Event, now: float) -> None:
        """Time a parsed event that has text, and learn from it the marks of a plain event."""
        text, unfinished = _TEXT.search(line), _UNFINISHED.search(line)
        string = text and _STRING.match(line, text.end())
        self.times.append(now)
        self._sizes.append(len(string[0]) if string else 0)
        self._shows_reasoning |= bool(event.reasoning)
        needs_parsing = self._keeps_text or (self._is_grouped and event.output_tokens is not None)
        if text and unfinished and not needs_parsing:
            self._text_mark, self._unfinished_mark = text[0], unfinished[0]
            self._around_text = len(line) - text.start() - self._sizes[-1]

    def _keep_output(self, event: Event) -> None:
        self.text.append(event.text)
        if isinstance(event.ids, list):
            is_cumulative = len(event.ids) == event.output_tokens  # SGLang resends all ids, unless it is incremental.
            self.ids[0 if is_cumulative else len(self.ids) :] = event.ids

    def _count_shows_tokens(self, count: int, is_blank: bool) -> bool:
        """Return whether the running count in an event without text has risen by more than earlier events explain."""
        uncounted_events = len(self.times) - self._events_counted
        if uncounted_events and not is_blank:
            return False
        before = (self.output_tokens or 0) + uncounted_events
        if self._unparsed:
            before = read_event(self._unparsed[self._unparsed.find(b"data:") :]).output_tokens or before
        return count > before

    def finish(self) -> None:
        """Decide from the final token count which events without text were tokens, and compute `timing`."""
        if not (self._is_done or self._finished_at is not None):
            self.error = self.error or "the answer ended with neither a finish_reason nor [DONE]"
        untimed = (self.output_tokens or 0) - len(self.times)
        # ignore_eos produces tokens without text, for which SGLang's chat sends no event. Only the finish times them.
        ends_silently = self._finished_without_text and untimed > 0
        if ends_silently:
            untimed -= 1
        if untimed > 0 and (tokens := self.blanks[-untimed:]):
            comes_first = not self.times or tokens[0] < self.times[0]
            self.first_is_doubtful = comes_first and untimed != len(self.blanks)
            self._add_blanks(tokens)
        if ends_silently and self._finished_at is not None:
            self.last_token_at = self._finished_at
            if not self.times:
                self._add_blanks([self._finished_at])
        elif self.times:
            self.last_token_at = self.times[-1]
        if self.last_token_at is not None and not self.error:
            self._time_tokens(self.last_token_at)

    def _add_blanks(self, times: list[float]) -> None:
        """Count the blank events that arrived at `times` as tokens."""
        for time in times:
            at = bisect_left(self.times, time)
            self.times.insert(at, time)
            self._sizes.insert(at, 0)
        self._counts = {}

    def _time_tokens(self, last_token_at: float) -> None:
        """Distribute the output tokens over the events, and set `timing`.

        Hidden reasoning tokens, which are counted but not streamed, go before the first chunk and so stay out of TPOT,
        unless the running counts or one long gap show that they came later.
        """
        total, hidden = self.output_tokens or 0, 0
        if not self._shows_reasoning and total - self._reasoning_tokens >= len(self.times) - 1:
            hidden = min(self._reasoning_tokens, max(0, total - len(self.times)))
        counts = {at: count - hidden for at, count in self._counts.items()}
        if self._counts.get(0, total) <= hidden:  # The running counts show that the reasoning came later.
            hidden, counts = 0, self._counts
        elif hidden and 0 not in self._counts and (later := grouping.counts_around_pause(total, hidden, self.times)):
            hidden, counts = 0, later
        timing = grouping.timing_from_stream(
            total - hidden, self.times, self._sizes, counts, last_token_at - self.times[-1]
        )
        self.timing = timing._replace(first_tokens=timing.first_tokens + hidden)
