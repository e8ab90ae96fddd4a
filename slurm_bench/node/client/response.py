"""Which events of an answer carried tokens, and when they came. docs/metrics.md gives the rules."""

from __future__ import annotations

import re
from array import array
from bisect import bisect_left

from slurm_bench.common.masking import quoted
from slurm_bench.metrics import grouping
from slurm_bench.node.client.events import Event, read_event

_TEXT = re.compile(rb'"(?:text|content|reasoning|reasoning_content)": ?"(?!")')
_STRING = re.compile(rb'(?:[^"\\]|\\.)*')
_GOES_ON = re.compile(rb'"finish_reason": ?null')
_QUOTE = ord('"')


class Answer:
    """Takes the lines of an event stream. An event that only adds text is told by its marks, and is not parsed.

    With `keeps_text` every event is parsed, and the answer is kept for the next turn of its session. With `is_grouped`
    every event is parsed if it has a running count of tokens.
    """

    # Thousands of answers take turns in the processor's cache. Slots keep each one small.
    __slots__ = (
        *("text", "ids", "timing", "error", "input_tokens", "output_tokens", "times", "blanks", "last_token_at"),
        *("first_is_doubtful", "_keeps_text", "_is_grouped", "_sizes", "_counts", "_around_text", "_reasoning_tokens"),
        *("_shows_reasoning", "_text_mark", "_goes_on_mark", "_unparsed", "_blank", "_events_counted", "_finished_at"),
        *("_finished_without_text", "_is_done", "_error_follows"),
    )

    def __init__(self, keeps_text: bool = False, is_grouped: bool = False) -> None:
        self.text: list[str] = []
        self.ids: list[int] = []
        self.timing = grouping.Timing(1, ())
        self._keeps_text, self._is_grouped = keeps_text, is_grouped
        self._sizes = array("i")
        """The bytes of text in each event of `times`."""
        self._counts: dict[int, int] = {}
        """The running count of tokens after some of those events."""
        self._around_text = 0
        self._reasoning_tokens = 0
        self._shows_reasoning = False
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

    def take_if_plain(self, event: bytes, now: float, trailer: int = 0) -> bool:
        """`event` is one whole event, with any framing before it and `trailer` bytes after it.

        JSON escapes quotes, so no text holds a mark.
        """
        at = event.find(self._text_mark)
        if at <= 0 or event[at + len(self._text_mark)] == _QUOTE:
            return False
        if event.rfind(self._goes_on_mark) < 0 or event.find(b'"error"') >= 0:
            return False
        self.times.append(now)
        self._sizes.append(len(event) - at - self._around_text - trailer)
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
            self._keep(event)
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
        text, goes_on = _TEXT.search(line), _GOES_ON.search(line)
        string = text and _STRING.match(line, text.end())
        self.times.append(now)
        self._sizes.append(len(string[0]) if string else 0)
        self._shows_reasoning |= bool(event.reasoning)
        needs_parsing = self._keeps_text or (self._is_grouped and event.output_tokens is not None)
        if text and goes_on and not needs_parsing:
            self._text_mark, self._goes_on_mark = text[0], goes_on[0]
            self._around_text = len(line) - text.start() - self._sizes[-1]

    def _keep(self, event: Event) -> None:
        self.text.append(event.text)
        if isinstance(event.ids, list):
            is_whole_answer = len(event.ids) == event.output_tokens  # As SGLang sends it, unless it is incremental.
            self.ids[0 if is_whole_answer else len(self.ids) :] = event.ids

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
        for time in times:
            at = bisect_left(self.times, time)
            self.times.insert(at, time)
            self._sizes.insert(at, 0)
        self._counts = {}

    def _time_tokens(self, last_token_at: float) -> None:
        """Reasoning that was counted and not streamed is no part of TPOT, if it came before the first chunk."""
        total, hidden = self.output_tokens or 0, 0
        if not self._shows_reasoning and total - self._reasoning_tokens >= len(self.times) - 1:
            hidden = min(self._reasoning_tokens, max(0, total - len(self.times)))
        counts = {at: count - hidden for at, count in self._counts.items()}
        if self._counts.get(0, total) <= hidden:  # The running counts show that it came later.
            hidden, counts = 0, self._counts
        elif hidden and 0 not in self._counts and (later := grouping.counts_around_pause(total, hidden, self.times)):
            hidden, counts = 0, later
        timing = grouping.of_stream(total - hidden, self.times, self._sizes, counts, last_token_at - self.times[-1])
        self.timing = timing._replace(first_tokens=timing.first_tokens + hidden)
