"""Decide which request one process of the client sends next, and when. Nothing here reads a clock or a socket.

This module has what all loads share, and the `whole` window. `steady_traffic.py` has the `steady` one.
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
"""Sessions that are not measured are numbered from here, so that their prompts are not the measured ones."""
_FEWEST_TOKENS = 4


class Ticket(NamedTuple):
    """The order for one request."""

    session: int
    turn: int = 0
    due: float | None = None
    """Its scheduled send, for a load that is sent by the clock."""
    share: float = 1
    most_tokens: float = math.inf
    """A request that is not measured may be cut to this share of its output length, or to this many tokens."""

    @property
    def is_measured(self) -> bool:
        """Whether it was sent to be measured. `Traffic.counts` has the last word."""
        return self.session < UNMEASURED_FROM

    def output_tokens(self, full_length: int) -> int:
        wanted = math.ceil(min(self.share * full_length, self.most_tokens))
        return min(full_length, max(wanted, _FEWEST_TOKENS))


class Flight(Protocol):
    """A request that has been sent."""

    @property
    def began_at(self) -> float | None:
        """When its first token came, if one has."""


class Outcome(NamedTuple):
    """How a request ended. Times are in seconds, and a request that failed has none."""

    ttft_s: float | None
    tpot_s: float | None
    tokens: int
    full_length: int
    """The output length that it would have had, had its ticket not cut it."""


def share(total: int, shard: int, shards: int) -> int:
    return total // shards + (shard < total % shards)


class Traffic(ABC):
    """One shard of a load. Of its streams, and of its arrivals, a shard has every `shards`-th."""

    def __init__(self, load: LoadPlan, shard: int, shards: int) -> None:
        self.streams = share(load.concurrency, shard, shards)
        self.opened_at = math.inf
        """When the measured requests began."""
        self._load, self._shard, self._shards = load, shard, shards
        self._left = math.inf
        """The measured sessions that have yet to begin."""
        self._begun = 0
        self._next_turns: deque[Ticket] = deque()
        self._is_stopped = False

    @abstractmethod
    def due(self, now: float) -> float:
        """When a free stream should send its next request. Infinite if it has none to send."""

    @abstractmethod
    def take(self, now: float) -> Ticket:
        """The request that is due."""

    @abstractmethod
    def is_over(self, now: float) -> bool:
        """With no request in flight: whether none will follow."""

    def counts(self, ticket: Ticket) -> bool:
        """Whether the request is one of the point's own."""
        return ticket.is_measured

    def sent(self, ticket: Ticket, flight: Flight, full_length: int, now: float) -> None:
        return None

    def ended(self, ticket: Ticket, outcome: Outcome, now: float) -> None:
        if self.has_next_turn(ticket):
            self._next_turns.append(Ticket(ticket.session, ticket.turn + 1))

    def has_next_turn(self, ticket: Ticket) -> bool:
        return ticket.turn + 1 < self._load.turns and not self._is_stopped

    def finish(self) -> None:
        """Measure no more than is needed to end the load as a valid one."""
        self._left = 0

    def stop(self) -> None:
        """Send nothing more."""
        self._left, self._is_stopped = 0, True
        self._next_turns.clear()

    def _share_of_streams(self, requests: int | None) -> float:
        """This shard's sessions at a concurrency. They go by whole waves, so that no stream has more to do."""
        if requests is None:
            return math.inf
        waves, rest = divmod(math.ceil(requests / self._load.turns), self._load.concurrency)
        return waves * self.streams + share(rest, self._shard, self._shards)

    def _begin_session(self) -> int:
        """Its number. All shards together use each number from 0 up exactly once."""
        wave, stream = divmod(self._begun, self.streams)
        if self._load.is_open:
            wave, stream = 0, self._begun
        self._begun += 1
        self._left -= 1
        return wave * self._load.concurrency + stream * self._shards + self._shard

    def _own(self, arrivals: Iterator[float], since: float) -> Iterator[float]:
        return (since + at for at in islice(arrivals, self._shard, None, self._shards))


class WholeStreams(Traffic):
    """All streams start at once, and each ends when it has no request left."""

    def __init__(self, load: LoadPlan, shard: int, shards: int, began: float) -> None:
        super().__init__(load, shard, shards)
        self.opened_at = began
        self._left = self._share_of_streams(load.requests)

    def due(self, now: float) -> float:
        if self._begun and now >= self.opened_at + (self._load.duration or math.inf):
            self._left = 0
        return self.opened_at if self._next_turns or self._left else math.inf

    def take(self, now: float) -> Ticket:
        return self._next_turns.popleft() if self._next_turns else Ticket(self._begin_session())

    def is_over(self, now: float) -> bool:
        return self.due(now) == math.inf

    def finish(self) -> None:
        """A wave that was only begun would run on an emptying server, so it is completed."""
        self._left = min(self._left, -self._begun % self.streams)


class WholeArrivals(Traffic):
    """Requests come by the clock to an empty server. `arrivals` are their times from the start, for all shards."""

    def __init__(
        self, load: LoadPlan, shard: int, shards: int, began: float, arrivals: Iterator[float], requests: int | None
    ) -> None:
        super().__init__(load, shard, shards)
        self.opened_at = began
        self._left = math.inf if requests is None else share(requests, shard, shards)
        self._arrivals = self._own(arrivals, began)
        self._due = next(self._arrivals)

    def due(self, now: float) -> float:
        is_in_time = self._due < self.opened_at + (self._load.duration or math.inf)
        return self._due if self._left and is_in_time else math.inf

    def take(self, now: float) -> Ticket:
        due, self._due = self._due, next(self._arrivals)
        return Ticket(self._begin_session(), due=due)

    def is_over(self, now: float) -> bool:
        return self.due(now) == math.inf


class Warmup(Traffic):
    """The warm-up of a whole load, which ends before the load begins."""

    def __init__(self, load: LoadPlan, shard: int, shards: int) -> None:
        super().__init__(load, shard, shards)
        self._left = share(load.warmup, shard, shards)
        self._sessions = count(UNMEASURED_FROM + shard, shards)

    def due(self, now: float) -> float:
        return 0 if self._left else math.inf

    def take(self, now: float) -> Ticket:
        self._left -= 1
        return self._next_turns.popleft() if self._next_turns else Ticket(next(self._sessions))

    def is_over(self, now: float) -> bool:
        return not self._left
