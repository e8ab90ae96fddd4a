"""The `steady` window: the warm-up runs into the measured requests, and filler keeps the load on until they have ended.

docs/measuring.md describes the method.
"""

from __future__ import annotations

import copy
import heapq
import math
from abc import abstractmethod
from collections.abc import MutableSequence
from itertools import count

from slurm_bench.contract.ids import LEAST_AT_A_RATE, WAVES
from slurm_bench.contract.plan import LoadPlan
from slurm_bench.node.client import arrivals
from slurm_bench.node.client.opening import Opening
from slurm_bench.node.client.traffic import UNMEASURED_FROM, Flight, Outcome, Ticket, Traffic, share

_FILLER_MARGIN = 0.12
"""Filler outlasts the expected end of the last measured request by this share of an answer."""
_OVERDUE_SHARE = 0.5
_PREFILL_BOUND = 1.5
_FILLING_LATENCIES, _MOST_FILLING_LATENCIES = 2, 4
_LEAST_SECONDS_AT_A_RATE = 10
_NOTICE_S = 0.15
"""How long before the window opens the first shard tells the others."""


class Board:
    """What the shards of one load tell each other. `cells` may be memory that their processes share."""

    def __init__(self, cells: MutableSequence[float], shards: int) -> None:
        self._cells, self._shards = cells, shards
        for at in range(self.size(shards)):
            cells[at] = math.inf

    @staticmethod
    def size(shards: int) -> int:
        return 2 + 2 * shards

    def open(self, at: float, requests: int) -> None:
        self._cells[1] = requests  # First, as the others take the time as the signal.
        self._cells[0] = at

    @property
    def opens_at(self) -> float:
        return self._cells[0]

    @property
    def requests(self) -> int:
        return int(self._cells[1])

    def post(self, shard: int, expected_end: float, give_up_at: float) -> None:
        """Both are infinite while the shard has measured requests to send, and 0 once all have ended."""
        self._cells[2 + shard], self._cells[2 + self._shards + shard] = expected_end, give_up_at

    @property
    def expected_end(self) -> float:
        return max(self._cells[2 : 2 + self._shards])

    @property
    def give_up_at(self) -> float:
        """Filler stops then at the latest. Its tokens would otherwise hide a request that hangs for ever."""
        return max(self._cells[2 + self._shards :])


class _Pace:
    """Moving averages over the latest requests."""

    def __init__(self) -> None:
        self.ttft_s = self.tpot_s = self.full_length = 0.0
        self._seen = self._timed = 0

    def learn(self, outcome: Outcome) -> None:
        if outcome.ttft_s is not None:
            self._seen += 1
            self.ttft_s += (outcome.ttft_s - self.ttft_s) / min(self._seen, 8)
            self.full_length += (outcome.full_length - self.full_length) / min(self._seen, 32)
        if outcome.tpot_s is not None:
            self._timed += 1
            self.tpot_s += (outcome.tpot_s - self.tpot_s) / min(self._timed, 8)

    def latency_s(self, tokens: float) -> float:
        return self.ttft_s + self.tpot_s * max(tokens - 1, 0)


class _Steady(Traffic):
    def __init__(self, load: LoadPlan, shard: int, shards: int, board: Board) -> None:
        super().__init__(load, shard, shards)
        self._board = board
        self._pace = _Pace()
        self._unmeasured = count(UNMEASURED_FROM + shard, shards)
        self._measured: dict[int, tuple[float, int]] = {}
        """The send and the output length of the latest turn of each measured session that has not ended."""
        self._ending_sessions = 0
        """How many of those are in their last turn."""
        self._ended = 0
        self._posted_at = -math.inf

    def sent(self, ticket: Ticket, flight: Flight, full_length: int, now: float) -> None:
        if ticket.is_measured:
            self._measured[ticket.session] = now, full_length
            self._ending_sessions += not self.has_next_turn(ticket)
            self._post(now)

    def ended(self, ticket: Ticket, outcome: Outcome, now: float) -> None:
        super().ended(ticket, outcome, now)
        self._ended += 1
        self._pace.learn(outcome)
        if self.counts(ticket) and not self.has_next_turn(ticket):
            del self._measured[ticket.session]
            self._ending_sessions -= 1
        self._post(now)

    def stop(self) -> None:
        super().stop()
        self._board.post(self._shard, 0, 0)

    @abstractmethod
    def _patience_s(self, tokens: int) -> float:
        """How long after its send a measured request still gets filler beside it."""

    def _post(self, now: float) -> None:
        if self._is_stopped or self._left or self._ending_sessions < len(self._measured):
            return
        if not self._measured:
            self._board.post(self._shard, 0, 0)
        elif now >= self._posted_at + self._pace.latency_s(self._pace.full_length) / 20:
            self._posted_at = now
            running = self._measured.values()
            expected_end = max(sent + self._pace.latency_s(tokens) for sent, tokens in running)
            give_up_at = max(sent + self._patience_s(tokens) for sent, tokens in running)
            self._board.post(self._shard, expected_end, give_up_at if self._ended else math.inf)

    def _wants_filler(self, now: float) -> bool:
        self._post(now)
        return not self._is_stopped and now < self._board.give_up_at

    def _filler(self, now: float, due: float | None = None) -> Ticket:
        """Filler is cut to end soon after the measured requests. So no stream is broken off, and few GPUs wait."""
        pace, left_s = self._pace, self._board.expected_end - now
        ticket = Ticket(next(self._unmeasured), due=due)
        if not pace.tpot_s or left_s == math.inf:
            return ticket
        margin = _FILLER_MARGIN * pace.full_length
        if left_s < -margin * pace.tpot_s / 2:  # Many short requests would be more prefill than the load has.
            return ticket._replace(share=_OVERDUE_SHARE)
        return ticket._replace(most_tokens=max(left_s - pace.ttft_s, 0) / pace.tpot_s + margin)


class SteadyStreams(_Steady):
    """A fixed number of streams. Their first requests have staggered lengths, so that they do not stay in step."""

    def __init__(self, load: LoadPlan, shard: int, shards: int, board: Board, began: float) -> None:
        super().__init__(load, shard, shards, board)
        self._began = began
        self._left = self._share_of_streams(load.requests)
        self._warmups = max(self.streams, share(load.warmup, shard, shards)) if load.warmup else 0
        self._opening = Opening(self.streams, began)
        self._may_rest = self._warmups == self.streams and load.turns == 1
        self._on_trust: list[int] = []
        """The measured sessions that began after a rest, before the burst could show that resting was right."""
        self._withdrawn: set[int] = set()
        self._was_cut = False
        self._burst_tokens = 0
        """The output tokens of the opening burst, had they not been cut."""
        self._resting: list[float] = []
        """When each resting stream goes on."""
        self._free = self.streams
        self._broken = 0
        """Streams whose filler has failed. They stay idle, as they would otherwise flood a failing server."""

    def due(self, now: float) -> float:
        if now >= self.opened_at + (self._load.duration or math.inf):
            self._left = 0
        if self._is_stopped:
            return math.inf
        self._review_rests()
        if self._left or self._has_measured_turn:
            return self._began if self._free else min(self._resting[:1], default=math.inf)
        return self._began if self._wants_filler(now) and self._free + len(self._resting) > self._broken else math.inf

    def _review_rests(self) -> None:
        """If prefill turns out not to be the limit, a request after a rest met too short a queue, and is warm-up."""
        if not (self._resting or self._on_trust):
            return
        is_served = self._opening.is_served
        if not self._is_prefill_bound() or (is_served and self._was_cut and not self._opening.was_even):
            self._may_rest, self._free = False, self._free + len(self._resting)
            self._resting.clear()
            self._withdraw([session for session in self._on_trust if session in self._measured])
        if is_served or not self._may_rest:
            self._on_trust.clear()

    def _withdraw(self, sessions: list[int]) -> None:
        if not sessions or self._is_stopped:
            return
        for session in sessions:
            del self._measured[session]
        self._withdrawn.update(sessions)
        self._ending_sessions -= len(sessions)
        self._left += len(sessions)
        self.opened_at = math.inf
        self._board.post(self._shard, math.inf, math.inf)

    def counts(self, ticket: Ticket) -> bool:
        return ticket.is_measured and ticket.session not in self._withdrawn

    @property
    def _has_measured_turn(self) -> bool:
        return any(ticket.is_measured for ticket in self._next_turns)

    def is_over(self, now: float) -> bool:
        return self.due(now) == math.inf

    def has_next_turn(self, ticket: Ticket) -> bool:
        """A warm-up has one turn. Filler has as many as a measured session."""
        return super().has_next_turn(ticket) and (ticket.is_measured or not self._left)

    def take(self, now: float) -> Ticket:
        has_rested = not self._free
        if has_rested:
            heapq.heappop(self._resting)
        else:
            self._free -= 1
        if self._next_turns:
            return self._next_turns.popleft()
        if not self._left:
            return self._filler(now)
        if self._opening.sent < self._warmups or not (has_rested or self._is_open()):
            stream = self._opening.sent * self._shards + self._shard
            return Ticket(next(self._unmeasured), share=min(1, (stream + 1) / self._load.concurrency))
        self.opened_at = min(self.opened_at, now)
        session = self._begin_session()
        if has_rested and not self._opening.is_served:
            self._on_trust.append(session)
        return Ticket(session)

    def _is_open(self) -> bool:
        return self.opened_at < math.inf or self._opening.is_over(self._pace.latency_s(self._pace.full_length))

    def sent(self, ticket: Ticket, flight: Flight, full_length: int, now: float) -> None:
        super().sent(ticket, flight, full_length, now)
        if ticket.session in self._on_trust[-1:] or (self._left and not ticket.is_measured):
            self._burst_tokens += full_length if self._opening.sent < self.streams else 0
            self._opening.add(ticket.session, flight, now)

    def ended(self, ticket: Ticket, outcome: Outcome, now: float) -> None:
        self._review_rests()
        super().ended(ticket, outcome, now)
        self._opening.end(ticket.session)
        self._was_cut |= outcome.tokens < outcome.full_length
        if not (ticket.is_measured or self._left or outcome.ttft_s is not None):
            self._broken += 1
        if self._ended == 1 and self._opening.is_served:
            self._may_rest = False
        if (self._left or self._on_trust) and not ticket.is_measured and self._is_prefill_bound():
            heapq.heappush(self._resting, now + self._pace.tpot_s * max(0, outcome.full_length - outcome.tokens))
        else:
            self._may_rest &= ticket.is_measured
            self._free += 1

    def _is_prefill_bound(self) -> bool:
        """Where prefill is the bottleneck, its queue staggers the streams, and more warm-up would only lengthen it.

        A stream then rests for as long as the tokens that were cut from its first request would have taken.
        """
        tokens = self._burst_tokens / self.streams
        is_paced = self._pace.tpot_s > 0 or tokens <= 1
        return self._may_rest and is_paced and self._opening.burst_s > _PREFILL_BOUND * self._pace.tpot_s * tokens

    def _patience_s(self, tokens: int) -> float:
        return 4 * self._pace.latency_s(tokens) + 5


class SteadyArrivals(_Steady):
    """Requests come by the clock. The first shard opens the window for all, once the server has filled up."""

    def __init__(self, load: LoadPlan, shard: int, shards: int, board: Board, began: float, seed: str) -> None:
        super().__init__(load, shard, shards, board)
        self._began, self._seed = began, seed
        self._arrivals = self._own(arrivals.endless(load, f"{seed}/warm-up"), began)
        self._due = next(self._arrivals)
        self._warmups_sent = 0
        self._first_latency_s = math.inf
        self._at_opening = _Pace()
        if not load.warmup:
            board.open(began, self._requests())

    def _requests(self) -> int:
        load = self._load
        assert load.rate
        by_time = max(1, round(load.rate * load.duration)) if load.duration else None
        if load.requests or by_time:
            return min(filter(None, (load.requests, by_time)))
        latency_s = min(self._pace.latency_s(self._pace.full_length), 2 * self._first_latency_s)  # Not a long queue's.
        seconds = max(_LEAST_SECONDS_AT_A_RATE, WAVES * latency_s)
        return min(WAVES * load.concurrency, max(LEAST_AT_A_RATE, math.ceil(load.rate * seconds)))

    def _has_filled(self, now: float) -> bool:
        """Latency grows as the server fills, and under too high a rate it never stops growing."""
        if not self._ended or self._warmups_sent * self._shards < self._load.warmup:
            return False
        latency_s = self._pace.latency_s(self._pace.full_length)
        needed_s = min(_FILLING_LATENCIES * latency_s, _MOST_FILLING_LATENCIES * self._first_latency_s)
        return now - self._began >= needed_s

    def ended(self, ticket: Ticket, outcome: Outcome, now: float) -> None:
        super().ended(ticket, outcome, now)
        if self._first_latency_s == math.inf and self._pace.tpot_s:
            self._first_latency_s = self._pace.latency_s(self._pace.full_length)
        if self.opened_at == math.inf or not self._at_opening.ttft_s:
            self._at_opening = copy.copy(self._pace)

    def due(self, now: float) -> float:
        if self._is_stopped:
            return math.inf
        if self.opened_at == math.inf and self._left:
            self._open_when_filled(now)
        return self._due if self._left or self._wants_filler(now) else math.inf

    def _open_when_filled(self, now: float) -> None:
        board = self._board
        if board.opens_at == math.inf and self._shard == 0 and self._has_filled(now):
            board.open(self._due if self._shards == 1 else self._first_due_after(now + _NOTICE_S), self._requests())
        if self._due >= board.opens_at:
            self.opened_at, self._left = board.opens_at, share(board.requests, self._shard, self._shards)
            self._arrivals = self._own(arrivals.at_exact_rate(self._load, self._seed, board.requests), self.opened_at)
            self._due = next(self._arrivals)

    def _first_due_after(self, moment: float) -> float:
        dues = (self._began + at for at in arrivals.endless(self._load, f"{self._seed}/warm-up"))
        return next(due for due in dues if due >= moment)

    def is_over(self, now: float) -> bool:
        return self.due(now) == math.inf

    def take(self, now: float) -> Ticket:
        due, self._due = self._due, next(self._arrivals)
        if not self._left:
            return self._filler(now, due)
        if self.opened_at < math.inf:
            return Ticket(self._begin_session(), due=due)
        self._warmups_sent += 1
        return Ticket(next(self._unmeasured), due=due)

    def _patience_s(self, tokens: int) -> float:
        """By the pace at the opening: filler for an overloaded server would only lengthen its queue."""
        return 2 * self._at_opening.latency_s(tokens) + 0.5
