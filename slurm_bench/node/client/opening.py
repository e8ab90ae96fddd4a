"""Track the opening burst of a steady load, to find out when a new request would no longer queue behind it."""

from bisect import bisect_left

from slurm_bench.node.client.traffic import InFlight

_SHRINKING = 0.1
"""A queue is still draining while TTFT falls by more than this many seconds each second."""
_LOOK_BACK = 0.15
"""The time over which the trend of TTFT is judged, as a fraction of a request's latency."""
_MAX_WAVES = 4
"""After this many waves of warm-up, the burst counts as over whatever the queue does."""
_EVEN = 1.03
"""The pace of first tokens is even if the burst's second half takes at most this many times as long as its first."""


class OpeningBurst:
    """The first tokens of one shard's warm-up requests. The first `streams` requests are the burst."""

    def __init__(self, streams: int, began: float) -> None:
        self.sent = 0
        self._streams, self._began = streams, began
        self._waiting: dict[int, tuple[int, float, InFlight]] = {}
        """The position, send time and state of each request without a first token, by session and in sending order."""
        self._running: set[int] = set()
        """The sessions of the burst that have not ended."""
        self._first_tokens: list[float] = []
        """The first-token times of the burst in sending order, each raised to at least the one before it."""
        self._ttfts: list[tuple[float, float]] = []
        """The send time and TTFT of each request that followed the burst."""

    def add(self, session: int, flight: InFlight, now: float) -> None:
        self._waiting[session] = self.sent, now, flight
        if self.sent < self._streams:
            self._running.add(session)
        self.sent += 1

    def end(self, session: int) -> None:
        self._collect_first_tokens()
        self._waiting.pop(session, None)
        self._running.discard(session)

    def _collect_first_tokens(self) -> None:
        """Collect the first tokens that have arrived, in sending order, up to the first request without one."""
        while self._waiting:
            session, (position, sent, flight) = next(iter(self._waiting.items()))
            if not (began_at := flight.began_at):
                return
            del self._waiting[session]
            if position < self._streams:
                self._first_tokens.append(max([began_at, *self._first_tokens[-1:]]))
            else:
                self._ttfts.append((sent, began_at - sent))

    @property
    def burst_s(self) -> float:
        """The time that the whole burst needs to get its first tokens, extrapolated from those that have arrived."""
        self._collect_first_tokens()
        times = self._first_tokens
        return (times[-1] - self._began) * self._streams / len(times) if times else 0

    @property
    def was_even(self) -> bool:
        """Whether the burst's first tokens came at an even pace, though its outputs get longer from first to last.

        If so, prefill was the bottleneck. A full batch or KV cache would slow the pace as the outputs lengthen.
        """
        times, half = self._first_tokens, (len(self._first_tokens) - 1) // 2
        return half > 0 and times[-1] - times[-1 - half] <= _EVEN * (times[half] - times[0])

    @property
    def has_first_tokens(self) -> bool:
        """Whether every request of the burst has its first token."""
        self._collect_first_tokens()
        return not self._waiting or next(iter(self._waiting.values()))[0] >= self._streams

    def is_over(self, latency_s: float) -> bool:
        """Return whether the burst's queue has drained as far as it ever will. `latency_s` is a typical request's."""
        self._collect_first_tokens()
        if not self._waiting or not self._running or self.sent >= _MAX_WAVES * self._streams:
            return True
        if not self._ttfts:
            return False
        since = self._ttfts[-1][0] - _LOOK_BACK * latency_s
        half = max(len(self._ttfts) - bisect_left(self._ttfts, (since, 0.0)), 3)
        if len(self._ttfts) < 2 * half:
            return False
        earlier, later = self._ttfts[-2 * half : -half], self._ttfts[-half:]
        elapsed_s = sum(sent for sent, _ in later) - sum(sent for sent, _ in earlier)
        growth_s = sum(ttft for _, ttft in later) - sum(ttft for _, ttft in earlier)
        return growth_s >= -_SHRINKING * elapsed_s
