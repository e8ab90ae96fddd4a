"""Schedule the requests of a `steady` window, in which only requests that ran under the full load are measured.

The warm-up runs straight into the measured requests. Unmeasured *filler* requests then keep the load on until the last
measured request has ended. docs/methods/measuring.md describes the method.
"""

from __future__ import annotations

import copy
import heapq
import math
from abc import abstractmethod
from collections.abc import MutableSequence

from slurm_bench.contract.ids import MIN_REQUESTS_AT_A_RATE, WAVES
from slurm_bench.contract.plan import LoadPlan
from slurm_bench.node.client import arrivals
from slurm_bench.node.client.opening import OpeningBurst
from slurm_bench.node.client.traffic import InFlight, Outcome, Ticket, Traffic, shard_share

_FILLER_MARGIN = 0.12
"""Filler outlasts the expected end of the last measured request by this fraction of the full output length."""
_OVERDUE_FRACTION = 0.5
"""The fraction of the full output length that filler gets once the measured requests are overdue."""
_PREFILL_BOUND = 1.5
"""Prefill is the bottleneck if the opening burst's prefill takes this many times as long as one request's decode."""
_FILLING_LATENCIES, _MAX_FILLING_LATENCIES = 2, 4
"""A server under a rate has filled up after 2 current latencies, or at the latest after 4 of the first latency."""
_LEAST_SECONDS_AT_A_RATE = 10
"""The shortest measurement at a rate, where the load gives neither `requests` nor `duration`."""
_NOTICE_S = 0.15
"""How far in advance the first shard announces to the others that the window opens."""


class SharedWindowState:
    """The state that the shards of one load share: when the window opens, and when each shard expects to end.

    `cells` is an array of `size(shards)` floats, which may be shared memory. It holds the opening time, the number of
    measured requests, each shard's expected end, and each shard's deadline for filler.
    """

    def __init__(self, cells: MutableSequence[float], shards: int) -> None:
        self._cells, self._shards = cells, shards
        for at in range(self.size(shards)):
            cells[at] = math.inf

    @staticmethod
    def size(shards: int) -> int:
        return 2 + 2 * shards

    def open(self, at: float, requests: int) -> None:
        """Announce the time at which the window opens, and the number of requests that it measures."""
        self._cells[1] = requests  # Written first, because the other shards read it as soon as they see the time.
        self._cells[0] = at

    @property
    def opens_at(self) -> float:
        return self._cells[0]

    @property
    def requests(self) -> int:
        return int(self._cells[1])

    def post(self, shard: int, expected_end: float, give_up_at: float) -> None:
        """Publish when a shard expects its measured requests to end, and when filler should stop waiting for them.

        Both times are infinite while the shard has measured requests to send, and 0 once all of them have ended.
        """
        self._cells[2 + shard], self._cells[2 + self._shards + shard] = expected_end, give_up_at

    @property
    def expected_end(self) -> float:
        return max(self._cells[2 : 2 + self._shards])

    @property
    def give_up_at(self) -> float:
        """The time at which filler stops at the latest. Its tokens would otherwise hide a request that hangs."""
        return max(self._cells[2 + self._shards :])


class _Averages:
    """Moving averages of TTFT, TPOT and the full output length over the latest requests."""

    def __init__(self) -> None:
        self.ttft_s = self.tpot_s = self.full_length = 0.0
        self._ttft_samples = self._tpot_samples = 0
        self.typical_latency_s = 0.0
        """The expected end-to-end latency of a request with the average output length."""

    def update(self, outcome: Outcome) -> None:
        if outcome.ttft_s is not None:
            self._ttft_samples += 1
            self.ttft_s += (outcome.ttft_s - self.ttft_s) / min(self._ttft_samples, 8)
            self.full_length += (outcome.full_length - self.full_length) / min(self._ttft_samples, 32)
        if outcome.tpot_s is not None:
            self._tpot_samples += 1
            self.tpot_s += (outcome.tpot_s - self.tpot_s) / min(self._tpot_samples, 8)
        self.typical_latency_s = self.latency_s(self.full_length)

    def latency_s(self, tokens: float) -> float:
        """Return the expected end-to-end latency of a request with this many output tokens."""
        return self.ttft_s + self.tpot_s * max(tokens - 1, 0)


class _Steady(Traffic):
    """The part that both steady schedules share: tracking the measured sessions, and sizing the filler."""

    def __init__(self, load: LoadPlan, shard: int, shards: int, board: SharedWindowState) -> None:
        super().__init__(load, shard, shards)
        self._board = board
        self._averages = _Averages()
        self._measured: dict[int, tuple[float, int]] = {}
        """The send time and output length of the latest turn of each measured session that has not ended."""
        self._ending_sessions = 0
        """The number of sessions in `_measured` that are in their last turn."""
        self._ended = 0
        self._posted_at = -math.inf

    def sent(self, ticket: Ticket, flight: InFlight, full_length: int, now: float) -> None:
        if ticket.is_measured:
            self._measured[ticket.session] = now, full_length
            if not self.has_next_turn(ticket):
                self._ending_sessions += 1
            self._post_expected_end(now)

    def ended(self, ticket: Ticket, outcome: Outcome, now: float) -> None:
        super().ended(ticket, outcome, now)
        self._ended += 1
        self._averages.update(outcome)
        if self.counts(ticket) and not self.has_next_turn(ticket):
            del self._measured[ticket.session]
            self._ending_sessions -= 1
        self._post_expected_end(now)

    def stop(self) -> None:
        super().stop()
        self._board.post(self._shard, 0, 0)

    @abstractmethod
    def _patience_s(self, tokens: int) -> float:
        """Return for how long after its send a measured request with this output length is accompanied by filler."""

    def _post_expected_end(self, now: float) -> None:
        """Publish this shard's expected end once its last measured request is sent, up to 20 times per latency."""
        if self._is_stopped or self._left or self._ending_sessions < len(self._measured):
            return
        if not self._measured:
            self._board.post(self._shard, 0, 0)
        elif now >= self._posted_at + self._averages.typical_latency_s / 20:
            self._posted_at = now
            running = self._measured.values()
            expected_end = max(sent + self._averages.latency_s(tokens) for sent, tokens in running)
            give_up_at = max(sent + self._patience_s(tokens) for sent, tokens in running)
            self._board.post(self._shard, expected_end, give_up_at if self._ended else math.inf)

    def _wants_filler(self, now: float) -> bool:
        self._post_expected_end(now)
        return not self._is_stopped and now < self._board.give_up_at

    def _filler(self, now: float, due: float | None = None) -> Ticket:
        """Return a filler request sized to end soon after the measured ones, so that none has to be aborted."""
        averages, left_s = self._averages, self._board.expected_end - now
        ticket = Ticket(next(self._unmeasured), due=due)
        if not averages.tpot_s or left_s == math.inf:
            return ticket
        margin = _FILLER_MARGIN * averages.full_length
        if left_s < -margin * averages.tpot_s / 2:  # Many short requests would be more prefill than the load has.
            return ticket._replace(output_fraction=_OVERDUE_FRACTION)
        return ticket._replace(max_tokens=max(left_s - averages.ttft_s, 0) / averages.tpot_s + margin)


class SteadyStreams(_Steady):
    """A steady window at a concurrency. The warm-up's output lengths are staggered, so streams do not run in lockstep.

    A stream that is free before the burst's queue has drained sends more warm-up. If prefill is the bottleneck, that
    would only lengthen the queue, so the stream *rests* for the time that the tokens cut from its warm-up would take.
    """

    def __init__(self, load: LoadPlan, shard: int, shards: int, board: SharedWindowState, began: float) -> None:
        super().__init__(load, shard, shards, board)
        self._began = began
        self._left = self._sessions_for(load.requests)
        self._warmups = max(self.streams, shard_share(load.warmup, shard, shards)) if load.warmup else 0
        self._burst = OpeningBurst(self.streams, began)
        self._may_rest = self._warmups == self.streams and load.turns == 1
        self._provisional: list[int] = []
        """The measured sessions that began after a rest, before prefill was confirmed as the bottleneck."""
        self._withdrawn: set[int] = set()
        """The provisional sessions that were reclassified as warm-up."""
        self._any_was_shortened = False
        """Whether any request has ended with fewer tokens than its full output length."""
        self._burst_tokens = 0
        """The sum of the full output lengths in the opening burst."""
        self._resting: list[float] = []
        """A heap of the times at which the resting streams resume."""
        self._free = self.streams
        """The number of streams that are neither in flight nor resting."""
        self._failed_streams = 0
        """The number of streams whose filler has failed. They stay idle, so as not to flood a failing server."""

    def due(self, now: float) -> float:
        if now >= self.opened_at + (self._load.duration or math.inf):
            self._left = 0
        if self._is_stopped:
            return math.inf
        self._review_rests()
        if self._left or any(ticket.is_measured for ticket in self._next_turns):
            return self._began if self._free else min(self._resting[:1], default=math.inf)
        return (
            self._began
            if self._wants_filler(now) and self._free + len(self._resting) > self._failed_streams
            else math.inf
        )

    def _review_rests(self) -> None:
        """End all rests if prefill turns out not to be the bottleneck.

        The requests that followed a rest then met too short a queue, so they are reclassified as warm-up.
        """
        if not (self._resting or self._provisional):
            return
        has_first_tokens = self._burst.has_first_tokens
        if not self._is_prefill_bound() or (has_first_tokens and self._any_was_shortened and not self._burst.was_even):
            self._may_rest, self._free = False, self._free + len(self._resting)
            self._resting.clear()
            self._withdraw([session for session in self._provisional if session in self._measured])
        if has_first_tokens or not self._may_rest:
            self._provisional.clear()

    def _withdraw(self, sessions: list[int]) -> None:
        """Reclassify measured sessions as warm-up, and close the window so that others are sent in their place."""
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

    def has_next_turn(self, ticket: Ticket) -> bool:
        """Give a warm-up session only one turn. A filler session has as many as a measured one."""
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
        if self._burst.sent < self._warmups or not (has_rested or self._may_measure()):
            stream = self._burst.sent * self._shards + self._shard
            return Ticket(next(self._unmeasured), output_fraction=min(1, (stream + 1) / self._load.concurrency))
        self.opened_at = min(self.opened_at, now)
        session = self._begin_session()
        if has_rested and not self._burst.has_first_tokens:
            self._provisional.append(session)
        return Ticket(session)

    def _may_measure(self) -> bool:
        return self.opened_at < math.inf or self._burst.is_over(self._averages.typical_latency_s)

    def sent(self, ticket: Ticket, flight: InFlight, full_length: int, now: float) -> None:
        super().sent(ticket, flight, full_length, now)
        if ticket.session in self._provisional[-1:] or (self._left and not ticket.is_measured):
            self._burst_tokens += full_length if self._burst.sent < self.streams else 0
            self._burst.add(ticket.session, flight, now)

    def ended(self, ticket: Ticket, outcome: Outcome, now: float) -> None:
        self._review_rests()
        super().ended(ticket, outcome, now)
        self._burst.end(ticket.session)
        self._any_was_shortened |= outcome.tokens < outcome.full_length
        is_filler = not (ticket.is_measured or self._left)
        if is_filler and outcome.ttft_s is None:
            self._failed_streams += 1
        if self._ended == 1 and self._burst.has_first_tokens:
            self._may_rest = False
        if (self._left or self._provisional) and not ticket.is_measured and self._is_prefill_bound():
            heapq.heappush(self._resting, now + self._averages.tpot_s * max(0, outcome.full_length - outcome.tokens))
        else:
            self._may_rest &= ticket.is_measured
            self._free += 1

    def _is_prefill_bound(self) -> bool:
        """Return whether streams should rest, because the prefill queue already staggers them."""
        tokens = self._burst_tokens / self.streams
        knows_decode_time = self._averages.tpot_s > 0 or tokens <= 1
        return (
            self._may_rest
            and knows_decode_time
            and self._burst.burst_s > _PREFILL_BOUND * self._averages.tpot_s * tokens
        )

    def _patience_s(self, tokens: int) -> float:
        return 4 * self._averages.latency_s(tokens) + 5


class SteadyArrivals(_Steady):
    """A steady window at a rate. The first shard opens the window for all shards, once the server has filled up."""

    def __init__(
        self, load: LoadPlan, shard: int, shards: int, board: SharedWindowState, began: float, seed: str
    ) -> None:
        super().__init__(load, shard, shards, board)
        self._began, self._seed = began, seed
        self._arrivals = self._shard_arrivals(arrivals.endless(load, f"{seed}/warm-up"), began)
        self._due = next(self._arrivals)
        self._warmups_sent = 0
        self._first_latency_s = math.inf
        self._averages_at_opening = _Averages()
        if not load.warmup:
            board.open(began, self._measured_requests())

    def _measured_requests(self) -> int:
        """Return the number of requests to measure, in all shards together."""
        load = self._load
        assert load.rate
        by_time = max(1, round(load.rate * load.duration)) if load.duration else None
        if load.requests or by_time:
            return min(filter(None, (load.requests, by_time)))
        latency_s = min(self._averages.typical_latency_s, 2 * self._first_latency_s)  # The cap leaves out a long queue.
        seconds = max(_LEAST_SECONDS_AT_A_RATE, WAVES * latency_s)
        return min(WAVES * load.concurrency, max(MIN_REQUESTS_AT_A_RATE, math.ceil(load.rate * seconds)))

    def _has_filled(self, now: float) -> bool:
        """Return whether the server has filled up. The wait is capped, as an overload's latency never levels off."""
        if not self._ended or self._warmups_sent * self._shards < self._load.warmup:
            return False
        needed_s = min(
            _FILLING_LATENCIES * self._averages.typical_latency_s, _MAX_FILLING_LATENCIES * self._first_latency_s
        )
        return now - self._began >= needed_s

    def ended(self, ticket: Ticket, outcome: Outcome, now: float) -> None:
        super().ended(ticket, outcome, now)
        if self._first_latency_s == math.inf and self._averages.tpot_s:
            self._first_latency_s = self._averages.typical_latency_s
        if self.opened_at == math.inf or not self._averages_at_opening.ttft_s:
            self._averages_at_opening = copy.copy(self._averages)

    def due(self, now: float) -> float:
        if self._is_stopped:
            return math.inf
        if self.opened_at == math.inf and self._left:
            self._open_when_filled(now)
        return self._due if self._left or self._wants_filler(now) else math.inf

    def _open_when_filled(self, now: float) -> None:
        board = self._board
        if board.opens_at == math.inf and self._shard == 0 and self._has_filled(now):
            board.open(
                self._due if self._shards == 1 else self._first_due_after(now + _NOTICE_S), self._measured_requests()
            )
        if self._due >= board.opens_at:
            self.opened_at, self._left = board.opens_at, shard_share(board.requests, self._shard, self._shards)
            self._arrivals = self._shard_arrivals(
                arrivals.at_exact_rate(self._load, self._seed, board.requests), self.opened_at
            )
            self._due = next(self._arrivals)

    def _first_due_after(self, moment: float) -> float:
        dues = (self._began + at for at in arrivals.endless(self._load, f"{self._seed}/warm-up"))
        return next(due for due in dues if due >= moment)

    def take(self, now: float) -> Ticket:
        due, self._due = self._due, next(self._arrivals)
        if not self._left:
            return self._filler(now, due)
        if self.opened_at < math.inf:
            return Ticket(self._begin_session(), due=due)
        self._warmups_sent += 1
        return Ticket(next(self._unmeasured), due=due)

    def _patience_s(self, tokens: int) -> float:
        """Go by the latency when the window opened. More filler would only lengthen an overloaded server's queue."""
        return 2 * self._averages_at_opening.latency_s(tokens) + 0.5
