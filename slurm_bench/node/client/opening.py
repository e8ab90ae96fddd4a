"""Follow the opening burst of a steady load, to tell when a new request would no longer wait behind it."""

from __future__ import annotations

from bisect import bisect_left

from slurm_bench.node.client.traffic import Flight

_SHRINKING = 0.1
"""A queue is still draining while each second takes more than this many seconds off the wait."""
_LOOK_BACK = 0.15
"""The share of a request's latency over which that is judged."""
_MOST_WAVES = 4
_EVEN = 1.03


class Opening:
    """It is told of each warm-up request of one shard. The first `streams` of them are the burst."""

    def __init__(self, streams: int, began: float) -> None:
        self.sent = 0
        self._streams, self._began = streams, began
        self._waiting: dict[int, tuple[int, float, Flight]] = {}
        """By session, in the order of their sends: the place, the send and the flight of those without a token."""
        self._running: set[int] = set()
        """The sessions of the burst that have not ended."""
        self._first_tokens: list[float] = []
        """When each request of the burst had its first token, or the one before it did if that was later."""
        self._waits: list[tuple[float, float]] = []
        """The send and the TTFT of each request that followed the burst."""

    def add(self, session: int, flight: Flight, now: float) -> None:
        self._waiting[session] = self.sent, now, flight
        if self.sent < self._streams:
            self._running.add(session)
        self.sent += 1

    def end(self, session: int) -> None:
        self._catch_up()
        self._waiting.pop(session, None)
        self._running.discard(session)

    def _catch_up(self) -> None:
        while self._waiting:
            session, (place, sent, flight) = next(iter(self._waiting.items()))
            if not (began_at := flight.began_at):
                return
            del self._waiting[session]
            if place < self._streams:
                self._first_tokens.append(max([began_at, *self._first_tokens[-1:]]))
            else:
                self._waits.append((sent, began_at - sent))

    @property
    def burst_s(self) -> float:
        """How long all of the burst takes to get its first tokens, going by as much of it as has them."""
        self._catch_up()
        times = self._first_tokens
        return (times[-1] - self._began) * self._streams / len(times) if times else 0

    @property
    def was_even(self) -> bool:
        """Whether the burst's first tokens came at an even pace, though its answers get longer from first to last.

        If so, prefill was the limit. A limit on the batch or on the KV cache slows the pace as the answers lengthen.
        """
        times, half = self._first_tokens, (len(self._first_tokens) - 1) // 2
        return half > 0 and times[-1] - times[-1 - half] <= _EVEN * (times[half] - times[0])

    @property
    def is_served(self) -> bool:
        """Whether all of the burst has its first token."""
        self._catch_up()
        return not self._waiting or next(iter(self._waiting.values()))[0] >= self._streams

    def is_over(self, latency_s: float) -> bool:
        """Whether the queue that the burst built has drained, as far as it ever will."""
        self._catch_up()
        if not self._waiting or not self._running or self.sent >= _MOST_WAVES * self._streams:
            return True
        if not self._waits:
            return False
        since = self._waits[-1][0] - _LOOK_BACK * latency_s
        half = max(len(self._waits) - bisect_left(self._waits, (since, 0.0)), 3)
        if len(self._waits) < 2 * half:
            return False
        earlier, later = self._waits[-2 * half : -half], self._waits[-half:]
        elapsed_s, growth_s = (sum(one[at] for one in later) - sum(one[at] for one in earlier) for at in (0, 1))
        return growth_s >= -_SHRINKING * elapsed_s
