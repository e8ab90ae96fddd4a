"""Decide which request one shard of a load sends next, and when. Nothing here reads a clock or a socket.

A *shard* is the part of a load that one client process sends. A *stream* is one unit of concurrency, and a *wave* is
one session on every stream. A *session* is one conversation, which is a single request unless the load has `turns`.

This module has the base class and the `whole` window. `steady_traffic.py` has the `steady` window.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from itertools import count, islice
from typing import NamedTuple, Protocol

from slurm_bench.contract.plan import LoadPlan

UNMEASURED_FROM = 10**9 + 14_489
"""The number of the first warm-up or filler session. Their own numbers give them other prompts than measured ones."""
_FEWEST_TOKENS = 4
"""The shortest output length to which a warm-up or filler request is shortened."""


class Ticket(NamedTuple):
    """The traffic's decision to send one request. A prompt source builds the request from it."""

    session: int
    turn: int = 0
    due: float | None = None
    """The scheduled send time, in an open-loop load (a rate or a trace)."""
    output_fraction: float = 1
    """The fraction of its full output length to which an unmeasured request is shortened."""
    max_tokens: float = math.inf
    """The number of output tokens to which an unmeasured request is shortened."""

    @property
    def is_measured(self) -> bool:
        """Whether the request was sent to be measured. `Traffic` may still reclassify it as warm-up."""
        return self.session < UNMEASURED_FROM

    def output_tokens(self, full_length: int) -> int:
        """Return the output length to ask for, given the length that the request would have unshortened."""
        wanted = math.ceil(min(self.output_fraction * full_length, self.max_tokens))
        return min(full_length, max(wanted, _FEWEST_TOKENS))


class InFlight(Protocol):
    """What the traffic can see of a request that is in flight."""

    @property
    def began_at(self) -> float | None:
        """The time of the first token, or None before it has arrived."""


class Outcome(NamedTuple):
    """How a request ended. A failed request has neither a TTFT nor a TPOT."""

    ttft_s: float | None
    tpot_s: float | None
    tokens: int
    full_length: int
    """The output length that the request would have had if its ticket had not shortened it."""


def shard_share(total: int, shard: int, shards: int) -> int:
    """Return how many of `total` items one shard gets when they are dealt round-robin."""
    return len(range(shard, total, shards))


class Traffic(ABC):
    """The schedule of one shard, which has every `shards`-th stream and arrival of the load.

    While a stream is free, the driver asks when the next request is `due`, and calls `take` once that time has come.
    It reports back through `sent` and `ended`.
    """

    def __init__(self, load: LoadPlan, shard: int, shards: int) -> None:
        self.streams = shard_share(load.concurrency, shard, shards)
        self.earlier_streams = sum(shard_share(load.concurrency, earlier, shards) for earlier in range(shard))
        """The number of streams that the shards before this one have."""
        self.opened_at = math.inf
        """The time at which the measurement window opened. It is infinite during the warm-up."""
        self._load, self._shard, self._shards = load, shard, shards
        self._left = math.inf
        """The number of measured sessions that have yet to begin."""
        self._begun = 0
        self._unmeasured = count(UNMEASURED_FROM + shard, shards)
        """The numbers of this shard's warm-up and filler sessions."""
        self._next_turns: deque[Ticket] = deque()
        self._is_stopped = False

    @abstractmethod
    def due(self, now: float) -> float:
        """Return the time at which a free stream should send its next request, or infinity if it has none to send."""

    @abstractmethod
    def take(self, now: float) -> Ticket:
        """Return the ticket of the request that is due, and advance the schedule."""

    def is_over(self, now: float) -> bool:
        """Return whether the shard has ended. Call this only while no request is in flight."""
        return self.due(now) == math.inf

    def counts(self, ticket: Ticket) -> bool:
        """Return whether the request belongs in the point's records and metrics."""
        return ticket.is_measured

    def sent(self, ticket: Ticket, flight: InFlight, full_length: int, now: float) -> None:  # noqa: B027
        """Note that a request has been sent. `full_length` is its output length before any shortening."""

    def ended(self, ticket: Ticket, outcome: Outcome, now: float) -> None:
        """Note that a request has ended, and queue the next turn of its session."""
        if self.has_next_turn(ticket):
            self._next_turns.append(Ticket(ticket.session, ticket.turn + 1))

    def has_next_turn(self, ticket: Ticket) -> bool:
        return ticket.turn + 1 < self._load.turns and not self._is_stopped

    def finish(self) -> None:
        """End the load early but validly: send only what the measured requests still need."""
        self._left = 0

    def stop(self) -> None:
        """Send nothing more."""
        self._left, self._is_stopped = 0, True
        self._next_turns.clear()

    def _sessions_for(self, requests: int | None) -> float:
        """Return this shard's number of sessions at a concurrency. Whole waves keep the streams equally loaded."""
        if requests is None:
            return math.inf
        waves, rest = divmod(math.ceil(requests / self._load.turns), self._load.concurrency)
        return waves * self.streams + shard_share(rest, self._shard, self._shards)

    def _begin_session(self) -> int:
        """Begin a measured session, and return its number. Together, the shards use each number from 0 up once."""
        wave, stream = divmod(self._begun, self.streams)
        if self._load.is_open:
            wave, stream = 0, self._begun
        self._begun += 1
        self._left -= 1
        return wave * self._load.concurrency + stream * self._shards + self._shard

    def _shard_arrivals(self, arrivals: Iterator[float], since: float) -> Iterator[float]:
        """Return this shard's send times, given the whole load's arrivals in seconds after `since`."""
        return (since + at for at in islice(arrivals, self._shard, None, self._shards))


class WholeStreams(Traffic):
    """A whole window at a concurrency: all streams start at once, and each ends when no request is left."""

    def __init__(self, load: LoadPlan, shard: int, shards: int, began: float) -> None:
        super().__init__(load, shard, shards)
        self.opened_at = began
        self._left = self._sessions_for(load.requests)

    def due(self, now: float) -> float:
        if self._begun and now >= self.opened_at + (self._load.duration or math.inf):
            self._left = 0
        return self.opened_at if self._next_turns or self._left else math.inf

    def take(self, now: float) -> Ticket:
        return self._next_turns.popleft() if self._next_turns else Ticket(self._begin_session())

    def finish(self) -> None:
        """Complete the current wave, because a partial wave would run on a partly empty server."""
        self._left = min(self._left, -self._begun % self.streams)


class WholeArrivals(Traffic):
    """A whole window at a rate or from a trace. `arrivals` are all shards' send times, in seconds from `began`."""

    def __init__(
        self, load: LoadPlan, shard: int, shards: int, began: float, arrivals: Iterator[float], requests: int | None
    ) -> None:
        super().__init__(load, shard, shards)
        self.opened_at = began
        self._left = math.inf if requests is None else shard_share(requests, shard, shards)
        self._arrivals = self._shard_arrivals(arrivals, began)
        self._due = next(self._arrivals)

    def due(self, now: float) -> float:
        is_in_time = self._due < self.opened_at + (self._load.duration or math.inf)
        return self._due if self._left and is_in_time else math.inf

    def take(self, now: float) -> Ticket:
        due, self._due = self._due, next(self._arrivals)
        return Ticket(self._begin_session(), due=due)


class Warmup(Traffic):
    """The warm-up before a whole window. It is sent as a separate load, which ends before the measured one begins."""

    def __init__(self, load: LoadPlan, shard: int, shards: int) -> None:
        super().__init__(load, shard, shards)
        self._left = shard_share(load.warmup, shard, shards)

    def due(self, now: float) -> float:
        return 0 if self._left else math.inf

    def take(self, now: float) -> Ticket:
        self._left -= 1
        return self._next_turns.popleft() if self._next_turns else Ticket(next(self._unmeasured))
