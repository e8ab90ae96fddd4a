"""Send one shard of a load from one process, in an event loop over non-blocking sockets.

No connection pool caps the concurrency. `Driver._read` runs for every chunk, so any work added there is timing error.
"""

from __future__ import annotations

import json
import math
import mmap
import pickle
import select
import socket
import time
from collections import deque
from collections.abc import Callable
from typing import IO, Any, NamedTuple, Union

from slurm_bench.contract.agents import PAUSE_S, LoadOrder
from slurm_bench.metrics.records import record
from slurm_bench.metrics.tally import Tally
from slurm_bench.node.client.datasets import FilePrompts, TracePrompts
from slurm_bench.node.client.front_ends import FrontEnd, FrontEnds
from slurm_bench.node.client.prompts import Conversation, Request, SyntheticPrompts, continue_conversation
from slurm_bench.node.client.stream import Stream
from slurm_bench.node.client.traffic import Outcome, Ticket, Traffic
from slurm_bench.search.monitor.snapshots import RequestSnapshot, recent_tpot_ms
from slurm_bench.search.monitor.watch import CLOSE_STREAMS, FINISH_AS_POINT, STOP_SENDING

PromptSource = Union[SyntheticPrompts, FilePrompts, TracePrompts]
_REPORT_EVERY_S = 0.2
"""How often a driver updates its shared counters."""
_GATHER_FROM_STREAMS, _GATHER_S, _GATHER_BELOW_CHUNKS = 64, 0.0002, 64
"""With this many streams in flight, the loop sleeps for this long after it has read fewer than this many chunks."""
_WAIT_S, _WATCHED_WAIT_S = 0.05, 0.01
"""The longest wait in the poller. The driver of a watched load must notice its parent's signals sooner."""
_POLL_BLOCKED_S = 0.001
"""A poll that takes this long has found no chunk waiting."""
_RESEND_WITHIN_S = 0.1
"""A reused connection that closes this soon, without a response, was closed by the server while it was idle."""
_TASK_SLACK_TOKENS = 12
"""The input error allowed with `content: tasks`, whose request text is sized as if it were background words."""
COUNTERS = TOKENS, BLANKS, DONE, IN_FLIGHT, BEATS, WARMING, SNAPSHOTS_WANTED, SIGNAL = range(8)
"""The indices of the counters that a driver shares with its parent. The first six are fields of `ClientProgress`.

The parent writes the last two: a request for snapshots, and the signal of its `Watch`.
"""


class _SentRequest(NamedTuple):
    ticket: Ticket
    request: Request
    due: float
    """The time from which latency counts: the scheduled send if there is one, or else the real send."""
    front_end: FrontEnd


class _Connection:
    """A keep-alive connection to one front end. Its `stream` is None while it is idle."""

    __slots__ = ("reused", "sent", "sent_at", "socket", "stream", "unsent")
    sent: _SentRequest

    def __init__(self) -> None:
        self.socket = socket.socket()
        self.stream: Stream | None = None
        self.unsent = memoryview(b"")
        self.sent_at = 0.0
        self.reused = False


class Driver:
    """The event loop that sends one shard's requests, times their responses and records them.

    `counters` is memory shared with the parent process, indexed by `COUNTERS`. `write` takes the lines of
    requests.jsonl, and must never wait for a disk. `parent` is the pipe that carries snapshots and the final tally.
    """

    def __init__(
        self,
        order: LoadOrder,
        source: PromptSource,
        traffic: Traffic,
        counters: Any,
        write: Callable[[str], object],
        parent: IO[bytes],
    ) -> None:
        load = self._load = order.load
        self._order, self._source, self._traffic = order, source, traffic
        self._counters, self._write, self._parent = counters, write, parent
        self._streams = traffic.streams
        self._is_open_loop = load.is_open and order.records is not None
        self._front_ends = FrontEnds(order, traffic.earlier_streams)
        # The timeout of epoll is in seconds. macOS has only poll, whose timeout is in milliseconds.
        self._poller: Any = select.epoll() if hasattr(select, "epoll") else select.poll()
        self._poll_units_per_s = 1 if hasattr(select, "epoll") else 1000
        self._connections: dict[int, _Connection] = {}
        self._idle: dict[FrontEnd, list[_Connection]] = {front_end: [] for front_end in self._front_ends.all}
        self._read_buffer = mmap.mmap(-1, 65536)
        """The buffer for every read. A plain `recv` would allocate this much for each chunk, and then shrink it."""
        self._ended: deque[tuple[_Connection, float]] = deque()
        """The connections whose response has ended and that have yet to be released, each with the time of the end."""
        self._unrecorded: deque[tuple[_SentRequest, Stream, float, float]] = deque()
        """The arguments of `_record` for requests that have ended. Recording waits until no send is due."""
        self._conversations: dict[int, Conversation] = {}
        self._freed_at: deque[float] = deque()
        """For each free stream, the time of its last token, or 0 if that request was not measured."""
        self._in_flight = self._token_events_ended = 0
        self._epoch = time.time() - time.perf_counter()
        """The offset that turns a `perf_counter` time into seconds since the epoch."""
        self._is_watched = order.is_watched
        self._tokens_per_chunk: float | None = None
        self._unreported: list[RequestSnapshot] = []
        """Snapshots of the requests that have ended since the last message to the parent."""
        self.tally = Tally(load.goodput, _TASK_SLACK_TOKENS if load.content == "tasks" else 2)

    def run(self) -> Tally:
        """Send the shard's requests until its traffic is over, and return their tally."""
        clock, cpu_at_start, traffic = time.perf_counter, time.process_time(), self._traffic
        began = expected_wakeup = read_until = clock()
        report_due = 0.0
        while True:
            now, wait = clock(), _WATCHED_WAIT_S if self._is_watched else _WAIT_S
            if now > expected_wakeup + PAUSE_S:
                self.tally.pauses.append((self._epoch + expected_wakeup, now - expected_wakeup))
            if self._is_watched:
                self._handle_parent_signals()
            # Send only one request in each round, so that chunks get their timestamps between two sends.
            due = traffic.due(now) if self._in_flight < self._streams else math.inf
            if due <= now:
                self._send_next(traffic.take(now), now)
            elif not self._in_flight and traffic.is_over(now):
                break
            # The poller rounds its timeout up to a millisecond, so the loop spins for the last one before a send.
            wait = 0 if self._unrecorded or self._ended else min(max(0.0, due - now - 0.001), wait)
            expected_wakeup = now + wait
            polled = clock()
            events = self._poller.poll(wait * self._poll_units_per_s)
            woke = clock()
            # Chunks that were there at once may have waited ever since the last read.
            has_blocked = wait and woke - polled >= _POLL_BLOCKED_S
            waiting_since = min(woke, polled + wait) if has_blocked else read_until
            read_until = self._read(events, woke)
            if events:
                self.tally.lag[int((read_until - waiting_since) * 1000)] += len(events)
            while self._ended:
                self._release(*self._ended.popleft())
            is_send_due = self._in_flight < self._streams and traffic.due(now) <= clock()
            if self._unrecorded and (not is_send_due or len(self._unrecorded) > self._streams):
                self._record(*self._unrecorded.popleft())
            # Waking up costs more than reading, so with many streams a few chunks are left to gather.
            may_gather = self._in_flight >= _GATHER_FROM_STREAMS and not (is_send_due or self._unrecorded)
            if may_gather and 0 < len(events) < _GATHER_BELOW_CHUNKS and wait > _GATHER_S:
                time.sleep(_GATHER_S)
            if now > report_due:
                self._update_counters()
                report_due = now + _REPORT_EVERY_S
        while self._unrecorded:
            self._record(*self._unrecorded.popleft())
        self._update_counters()
        for connection in self._connections.values():
            connection.socket.close()
        self.tally.opened_at = self._epoch + traffic.opened_at
        self.tally.processes = 1
        self.tally.cpu_s = time.process_time() - cpu_at_start
        # A short burst says nothing about a bottleneck, and at a rate the loop spins before each send.
        self.tally.cpu_share = 0.0 if self._is_open_loop else self.tally.cpu_s / max(clock() - began, 1.0)
        return self.tally

    def _handle_parent_signals(self) -> None:
        if self._counters[SNAPSHOTS_WANTED]:
            self._counters[SNAPSHOTS_WANTED] = 0
            self._send_snapshots()
        if self._counters[SIGNAL] == FINISH_AS_POINT:
            self._traffic.finish()
        elif self._counters[SIGNAL] in (STOP_SENDING, CLOSE_STREAMS):
            self._traffic.stop()
        if self._counters[SIGNAL] == CLOSE_STREAMS:
            self._cut_streams()

    def _cut_streams(self) -> None:
        """Close the streams that have a first token. Closed earlier, one could leak a KV cache that is in transfer."""
        for connection in list(self._connections.values()):
            if connection.stream and connection.stream.began_at:
                self._token_events_ended += len(connection.stream.times)
                self._in_flight -= 1
                self._count_traffic(connection.sent, None)
                self._close(connection)

    def _send_snapshots(self) -> None:
        """Send the parent a snapshot of each request that is in flight, or has ended since the last message."""
        while self._unrecorded:
            self._record(*self._unrecorded.popleft())
        now, in_flight = self._epoch + time.perf_counter(), []
        for connection in self._connections.values():
            if stream := connection.stream:
                ticket, request, due, _ = connection.sent
                first_token_at = stream.began_at and self._epoch + stream.began_at
                tpot_ms = recent_tpot_ms(stream.times, self._traffic.opened_at, self._tokens_per_chunk)
                lengths, is_measured = (request.asked_input, request.asked_output), self._traffic.counts(ticket)
                in_flight.append(
                    RequestSnapshot(self._epoch + due, first_token_at, now, *lengths, tpot_ms, is_measured)
                )
        self.send_to_parent(in_flight)

    def send_to_parent(self, in_flight: list[RequestSnapshot], tally: Tally | None = None) -> None:
        """Write one message to the parent: a pickle, preceded by its length. Only the last message has a tally."""
        data = pickle.dumps((self._unreported, in_flight, tally))
        self._parent.write(len(data).to_bytes(8, "big") + data)
        self._parent.flush()
        self._unreported = []

    def _update_counters(self) -> None:
        streams = [connection.stream for connection in self._connections.values() if connection.stream]
        self._counters[TOKENS] = self._token_events_ended + sum(len(stream.times) for stream in streams)
        self._counters[BLANKS] = sum(len(stream.blanks) for stream in streams)
        self._counters[IN_FLIGHT] = self._in_flight
        self._counters[WARMING] = self._traffic.opened_at == math.inf
        self._counters[BEATS] += 1

    def _read(self, events: list[tuple[int, int]], now: float) -> float:
        """Read once from each ready socket, and feed its stream the data with its time. Return the last such time."""
        clock, connections, read_buffer = time.perf_counter, self._connections, self._read_buffer
        for descriptor, flags in events:
            connection = connections[descriptor]
            stream = connection.stream
            if stream is None:  # The server closed an idle connection.
                self._idle[connection.sent.front_end].remove(connection)
                self._close(connection)
                continue
            try:
                if flags == select.POLLOUT:
                    self._flush(connection)
                    continue
                data = read_buffer[: connection.socket.recv_into(read_buffer)]
                now = clock()
                if not data:
                    stream.closed()
                elif not stream.feed(data, now):
                    continue
            except BlockingIOError:
                continue
            except (OSError, ValueError) as error:
                stream.error, stream.keep_alive = f"{type(error).__name__}: {error}", False
            self._ended.append((connection, clock()))
        return now

    def _send_next(self, ticket: Ticket, now: float) -> None:
        self._in_flight += 1
        self.tally.peak = max(self.tally.peak, self._in_flight)
        request = self._source.request(ticket, self._conversations.pop(ticket.session, None))
        front_end = self._front_ends.assign(ticket)
        sent = _SentRequest(ticket, request, time.perf_counter() if ticket.due is None else ticket.due, front_end)
        if self._freed_at and (freed_at := self._freed_at.popleft()) and ticket.is_measured:
            self.tally.idle_s += sent.due - freed_at
        stream = Stream(ticket.turn + 1 < self._load.turns, self._order.groups_tokens)
        self._traffic.sent(ticket, stream, request.full_length, now)
        idle = self._idle[front_end]
        self._send(sent, stream, idle.pop() if idle else None)

    def _send(self, sent: _SentRequest, stream: Stream, connection: _Connection | None) -> None:
        """Start to send a request on an idle connection, or on a new one if `connection` is None."""
        is_new = connection is None
        connection = connection or _Connection()
        connection.sent, connection.stream, connection.reused = sent, stream, not is_new
        connection.unsent = memoryview(sent.front_end.message(sent.ticket.session, sent.request.body))
        connection.sent_at = time.perf_counter()
        if is_new:
            connection.socket.setblocking(False)
            connection.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.socket.connect_ex(sent.front_end.address)
            self._connections[connection.socket.fileno()] = connection
            self._poller.register(connection.socket.fileno(), select.POLLIN)
        try:
            self._flush(connection)
        except OSError as error:
            stream.error, stream.keep_alive = f"{type(error).__name__}: {error}", False
            self._release(connection, time.perf_counter())

    def _flush(self, connection: _Connection) -> None:
        """Send as much of the request as the socket takes, and poll for writability while any is left."""
        try:
            connection.unsent = connection.unsent[connection.socket.send(connection.unsent) :]
        except OSError as error:
            if not isinstance(error, BlockingIOError) and error.errno != 57:  # 57: macOS is still connecting.
                raise
        if not connection.unsent:
            connection.unsent = memoryview(b"")
            # sglang-router and vllm-router hold back the first token until their response headers are acknowledged,
            # and Linux delays that ACK by 40 ms.
            if hasattr(socket, "TCP_QUICKACK"):
                connection.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        self._poller.modify(connection.socket.fileno(), select.POLLIN | (select.POLLOUT if connection.unsent else 0))

    def _close(self, connection: _Connection) -> None:
        self._poller.unregister(connection.socket.fileno())
        del self._connections[connection.socket.fileno()]
        connection.socket.close()

    def _release(self, connection: _Connection, now: float) -> None:
        """Free a connection whose response has ended, tell the traffic the outcome, and queue the request's record."""
        stream, sent, connection.stream = connection.stream, connection.sent, None
        assert stream
        if stream.keep_alive and not connection.unsent:
            self._idle[sent.front_end].append(connection)
        else:
            self._close(connection)
        if connection.reused and not stream.status and now - connection.sent_at < _RESEND_WITHIN_S:
            # The server closed the idle connection just as we reused it. Resend, with the latency still counting.
            stream.reset(sent.ticket.turn + 1 < self._load.turns, self._order.groups_tokens)
            return self._send(sent, stream, None)
        ticket, request = sent.ticket, sent.request
        connection.sent = sent = sent._replace(request=request._replace(body=b"", parts=()))  # Frees the prompt.
        self._in_flight -= 1
        self._token_events_ended += len(stream.times)
        stream.conclude(now)
        ended = now if stream.error or stream.last_token_at is None else stream.last_token_at
        if self._traffic.has_next_turn(ticket):
            conversation = continue_conversation(request, self._order.dialect, "".join(stream.text), stream.ids)
            self._conversations[ticket.session] = conversation
        else:
            self._front_ends.release(ticket.session)
        if not self._is_open_loop:  # After a warm-up a stream may rest on purpose, which is not the client's delay.
            self._freed_at.append(ended if ticket.is_measured else 0)
        self._traffic.ended(ticket, self._outcome(sent, stream, ended), now)
        self._count_traffic(sent, stream)
        if self._traffic.counts(ticket):
            self._unrecorded.append((sent, stream, connection.sent_at, ended))
        elif not self._order.records:
            self._counters[DONE] += 1

    def _outcome(self, sent: _SentRequest, stream: Stream, ended: float) -> Outcome:
        tokens = stream.output_tokens or len(stream.times)
        if stream.error or not stream.times:
            return Outcome(None, None, tokens, sent.request.full_length)
        later_tokens = tokens - stream.timing.first_tokens
        if len(stream.timing.gaps_s) > 1:
            self._tokens_per_chunk = later_tokens / (len(stream.times) - 1)
        tpot_s = (ended - stream.times[0]) / later_tokens if later_tokens > 0 else None
        full_length = sent.request.full_length if tokens >= sent.request.asked_output else tokens
        return Outcome(stream.times[0] - sent.due, tpot_s, tokens, full_length)

    def _count_traffic(self, sent: _SentRequest, stream: Stream | None) -> None:
        """Add a request, measured or not, to the upper bound on what the servers can have counted of our traffic.

        Where the server reported no token count, the requested length is assumed. `stream` is None for a cut request.
        """
        inputs = (stream.input_tokens if stream else None) or sent.request.asked_input or 0
        outputs = (stream.output_tokens if stream and not stream.error else None) or sent.request.asked_output
        self.tally.traffic.update(requests=1, input=inputs, output=outputs, unknown_input=not inputs)
        if not self._traffic.counts(sent.ticket) and not sent.ticket.turn:
            self.tally.traffic.update(openings=1, opening_tokens=inputs)

    def _record(self, sent: _SentRequest, stream: Stream, sent_at: float, ended: float) -> None:
        """Add a measured request to the tally, and write its line of requests.jsonl."""
        ticket, request, due, _ = sent
        line = record(
            self._epoch + due,
            stream.times[0] - due if stream.times else None,
            ended - due,
            stream.input_tokens,
            stream.output_tokens,
            stream.timing.first_tokens,
            error=stream.error,
            asked_input=request.asked_input,
            asked_output=request.asked_output,
            chunks=len(stream.times),
            send_lag_ms=0.0 if ticket.due is None else round((sent_at - due) * 1000, 3),
            session=ticket.session,
            turn=ticket.turn,
            repeat=self._order.repeat,
        )
        self.tally.add(line, stream.timing)
        if stream.first_is_doubtful:
            self.tally.doubtful += 1
        self._write(json.dumps(line) + "\n")
        self._counters[DONE] += 1
        if self._is_watched:
            self._unreported.append(RequestSnapshot.from_record(line))
