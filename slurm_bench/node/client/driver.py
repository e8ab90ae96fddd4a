"""Drive one share of a load from one process: a loop over non-blocking sockets, with no pool to cap it."""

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
from urllib.parse import urlsplit

from slurm_bench.common import web
from slurm_bench.contract.agents import PAUSE_S, LoadOrder
from slurm_bench.metrics.records import record
from slurm_bench.metrics.tally import Tally
from slurm_bench.node.client.datasets import FromFile, FromTrace
from slurm_bench.node.client.prompts import Conversation, Request, Synthetic, continued
from slurm_bench.node.client.stream import Stream
from slurm_bench.node.client.traffic import Outcome, Ticket, Traffic
from slurm_bench.search.monitor.snapshots import RequestSnapshot, recent_tpot_ms
from slurm_bench.search.monitor.watch import CUT, FINISH, STOP

Source = Union[Synthetic, FromFile, FromTrace]
_REPORT_EVERY_S = 0.2
_GATHER_FROM_STREAMS, _GATHER_S, _GATHERED = 64, 0.0002, 64
_WAIT_S, _WATCHED_WAIT_S = 0.05, 0.01
_TASK_SLACK_TOKENS = 12
"""A task's words are not counted in advance, and differ by up to this from as many words of the background."""
COUNTERS = TOKENS, BLANKS, DONE, IN_FLIGHT, BEATS, WARMING, ASKED, SIGNAL = range(8)
"""The parent writes the last two: it asks for the sightings, and gives its watch's signal."""


class _Sent(NamedTuple):
    ticket: Ticket
    request: Request
    due: float
    """Latency counts from this moment."""


class _Socket:
    __slots__ = ("reused", "sent", "sent_at", "socket", "stream", "unsent")
    sent: _Sent

    def __init__(self) -> None:
        self.socket = socket.socket()
        self.stream: Stream | None = None
        self.unsent = memoryview(b"")
        self.sent_at = 0.0
        self.reused = False


class Driver:
    """`counters` are the COUNTERS, in memory that it shares with the parent. `parent` takes the sightings.

    `write` takes the lines of requests.jsonl, and must never wait for a disk.
    """

    def __init__(
        self,
        order: LoadOrder,
        source: Source,
        traffic: Traffic,
        counters: Any,
        write: Callable[[str], object],
        parent: IO[bytes],
    ) -> None:
        load = self._load = order.load
        self._order, self._source, self._traffic = order, source, traffic
        self._counters, self._write, self._repeat = counters, write, order.repeat
        self._streams = traffic.streams
        self._is_timed = load.is_open and order.records is not None
        url = urlsplit(order.url)
        self._address = (socket.gethostbyname(url.hostname or ""), url.port)
        authorization = "".join(f"{name}: {value}\r\n" for name, value in web.authorization().items())
        self._head = (
            f"POST {order.dialect.path} HTTP/1.1\r\nHost: {url.netloc}\r\nContent-Type: application/json\r\n"
            f"Accept: text/event-stream\r\n{authorization.replace('%', '%%')}"
            f"{load.session_header.replace('%', '%%')}: {load.salt}-{self._repeat}-%d\r\n"
            "Content-Length: %d\r\n\r\n"
        ).encode()
        # epoll counts in seconds, and poll, which is all that macOS has, in milliseconds.
        self._poller: Any = select.epoll() if hasattr(select, "epoll") else select.poll()
        self._unit = 1 if hasattr(select, "epoll") else 1000
        self._connections: dict[int, _Socket] = {}
        self._idle: list[_Socket] = []
        self._inbox = mmap.mmap(-1, 65536)
        """Every read goes here first. `recv` would allocate this much for each chunk, and then shrink it."""
        self._ended: deque[tuple[_Socket, float]] = deque()
        self._unrecorded: deque[tuple[_Sent, Stream, float, float]] = deque()
        self._conversations: dict[int, Conversation] = {}
        self._freed_at: deque[float] = deque()
        """When each stream that is free had its last token."""
        self._in_flight = self._token_events_ended = 0
        self._epoch = time.time() - time.perf_counter()
        self._parent = parent
        self._is_watched = order.is_watched
        self._tokens_per_chunk: float | None = None
        self._unseen: list[RequestSnapshot] = []
        self.tally = Tally(load.goodput, _TASK_SLACK_TOKENS if load.content == "tasks" else 2)

    def run(self) -> Tally:
        clock, cpu, traffic = time.perf_counter, time.process_time(), self._traffic
        began = expected = clock()
        report_due = 0.0
        while True:
            now, wait = clock(), _WATCHED_WAIT_S if self._is_watched else _WAIT_S
            if now > expected + PAUSE_S:
                self.tally.pauses.append((self._epoch + expected, now - expected))
            if self._is_watched:
                self._heed_parent()
            # One send at a time: between two, whatever has arrived gets its time stamp.
            due = traffic.due(now) if self._in_flight < self._streams else math.inf
            if due <= now:
                self._send_next(traffic.take(now), now)
            elif not self._in_flight and traffic.is_over(now):
                break
            # The poller rounds up to a millisecond, so the last one before a send is spent awake.
            wait = 0 if self._unrecorded or self._ended else min(max(0.0, due - now - 0.001), wait)
            expected = now + wait
            events = self._poller.poll(wait * self._unit)
            self._read(events)
            while self._ended:
                self._release(*self._ended.popleft())
            sending = self._in_flight < self._streams and traffic.due(now) <= clock()
            if self._unrecorded and (not sending or len(self._unrecorded) > self._streams):
                self._record(*self._unrecorded.popleft())
            if events and not (sending or self._unrecorded) and self._in_flight >= _GATHER_FROM_STREAMS:
                self._gather(len(events), wait)
            if now > report_due:
                self._report()
                report_due = now + _REPORT_EVERY_S
        while self._unrecorded:
            self._record(*self._unrecorded.popleft())
        self._report()
        for connection in self._connections.values():
            connection.socket.close()
        self.tally.opened_at = self._epoch + traffic.opened_at
        self.tally.processes = 1
        self.tally.cpu_s = time.process_time() - cpu
        # A short burst says nothing about a bottleneck, and at a rate the loop spins before each send.
        self.tally.cpu_share = self.tally.cpu_s / max(clock() - began, 1.0) if not self._is_timed else 0.0
        return self.tally

    def _heed_parent(self) -> None:
        if self._counters[ASKED]:
            self._counters[ASKED] = 0
            self._show_sightings()
        if self._counters[SIGNAL] == FINISH:
            self._traffic.finish()
        elif self._counters[SIGNAL] in (STOP, CUT):
            self._traffic.stop()
        if self._counters[SIGNAL] == CUT:
            self._cut()

    def _cut(self) -> None:
        """Only once a stream has a token: an engine may hold on to a KV cache whose transfer was broken off."""
        for connection in list(self._connections.values()):
            if connection.stream and connection.stream.began_at:
                self._token_events_ended += len(connection.stream.times)
                self._in_flight -= 1
                self._count_traffic(connection.sent, None)
                self._close(connection)

    def _show_sightings(self) -> None:
        while self._unrecorded:
            self._record(*self._unrecorded.popleft())
        now, in_flight = self._epoch + time.perf_counter(), []
        for connection in self._connections.values():
            if stream := connection.stream:
                ticket, request, due = connection.sent
                first = stream.began_at and self._epoch + stream.began_at
                tpot_ms = recent_tpot_ms(stream.times, self._traffic.opened_at, self._tokens_per_chunk)
                lengths = request.asked_input, request.asked_output
                in_flight.append(
                    RequestSnapshot(self._epoch + due, first, now, *lengths, tpot_ms, self._traffic.counts(ticket))
                )
        self.tell_parent(in_flight)

    def tell_parent(self, in_flight: list[RequestSnapshot], tally: Tally | None = None) -> None:
        """The last message holds the tally."""
        data = pickle.dumps((self._unseen, in_flight, tally))
        self._parent.write(len(data).to_bytes(8, "big") + data)
        self._parent.flush()
        self._unseen = []

    def _gather(self, just_read: int, wait: float) -> None:
        """Waking costs more than reading, so among many streams a few chunks are left to gather."""
        if just_read < _GATHERED and wait > _GATHER_S:
            time.sleep(_GATHER_S)

    def _report(self) -> None:
        streams = [connection.stream for connection in self._connections.values() if connection.stream]
        self._counters[TOKENS] = self._token_events_ended + sum(len(stream.times) for stream in streams)
        self._counters[BLANKS] = sum(len(stream.blanks) for stream in streams)
        self._counters[IN_FLIGHT] = self._in_flight
        self._counters[WARMING] = self._traffic.opened_at == math.inf
        self._counters[BEATS] += 1

    def _read(self, events: list[tuple[int, int]]) -> None:
        clock, connections, inbox = time.perf_counter, self._connections, self._inbox
        woke = now = clock()
        for descriptor, flags in events:
            connection = connections[descriptor]
            stream = connection.stream
            if stream is None:  # The server closed an idle connection.
                self._idle.remove(connection)
                self._close(connection)
                continue
            try:
                if flags == select.POLLOUT:
                    self._flush(connection)
                    continue
                data = inbox[: connection.socket.recv_into(inbox)]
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
        if events:
            self.tally.lag[int((now - woke) * 1000)] += len(events)

    def _send_next(self, ticket: Ticket, now: float) -> None:
        self._in_flight += 1
        self.tally.peak = max(self.tally.peak, self._in_flight)
        request = self._source.request(ticket, self._conversations.pop(ticket.session, None))
        sent = _Sent(ticket, request, time.perf_counter() if ticket.due is None else ticket.due)
        if self._freed_at and (freed_at := self._freed_at.popleft()) and ticket.is_measured:
            self.tally.idle_s += sent.due - freed_at
        stream = Stream(ticket.turn + 1 < self._load.turns, self._order.groups_tokens)
        self._traffic.sent(ticket, stream, request.full_length, now)
        self._send(sent, stream, self._idle.pop() if self._idle else None)

    def _send(self, sent: _Sent, stream: Stream, connection: _Socket | None) -> None:
        fresh, body = connection is None, sent.request.body
        connection = connection or _Socket()
        connection.sent, connection.stream, connection.reused = sent, stream, not fresh
        connection.unsent = memoryview(self._head % (sent.ticket.session, len(body)) + body)
        connection.sent_at = time.perf_counter()
        if fresh:
            connection.socket.setblocking(False)
            connection.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.socket.connect_ex(self._address)
            self._connections[connection.socket.fileno()] = connection
            self._poller.register(connection.socket.fileno(), select.POLLIN)
        try:
            self._flush(connection)
        except OSError as error:
            stream.error, stream.keep_alive = f"{type(error).__name__}: {error}", False
            self._release(connection, time.perf_counter())

    def _flush(self, connection: _Socket) -> None:
        try:
            connection.unsent = connection.unsent[connection.socket.send(connection.unsent) :]
        except OSError as error:
            if not isinstance(error, BlockingIOError) and error.errno != 57:  # 57: macOS is still connecting.
                raise
        if not connection.unsent:
            connection.unsent = memoryview(b"")
            # Both routers hold the first token until their headers are acknowledged, which Linux delays by 40 ms.
            if hasattr(socket, "TCP_QUICKACK"):
                connection.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        self._poller.modify(connection.socket.fileno(), select.POLLIN | (select.POLLOUT if connection.unsent else 0))

    def _close(self, connection: _Socket) -> None:
        self._poller.unregister(connection.socket.fileno())
        del self._connections[connection.socket.fileno()]
        connection.socket.close()

    def _release(self, connection: _Socket, now: float) -> None:
        stream, sent, connection.stream = connection.stream, connection.sent, None
        assert stream
        if stream.keep_alive and not connection.unsent:
            self._idle.append(connection)
        else:
            self._close(connection)
        if connection.reused and not stream.status and now - connection.sent_at < 0.1:
            # The server closed the idle connection as we took it. It never saw the request, whose clock keeps running.
            return self._send(sent, Stream(sent.ticket.turn + 1 < self._load.turns, self._order.groups_tokens), None)
        ticket, request = sent.ticket, sent.request
        connection.sent = sent = sent._replace(request=request._replace(body=b"", parts=()))
        self._in_flight -= 1
        self._token_events_ended += len(stream.times)
        stream.conclude(now)
        ended = now if stream.error or stream.last_token_at is None else stream.last_token_at
        if self._traffic.has_next_turn(ticket):
            conversation = continued(request, self._order.dialect, "".join(stream.text), stream.ids)
            self._conversations[ticket.session] = conversation
        if not self._is_timed:  # After a warm-up a stream may rest on purpose, which is not the client's delay.
            self._freed_at.append(ended if ticket.is_measured else 0)
        self._traffic.ended(ticket, self._outcome(sent, stream, ended), now)
        self._count_traffic(sent, stream)
        if self._traffic.counts(ticket):
            self._unrecorded.append((sent, stream, connection.sent_at, ended))
        elif not self._order.records:
            self._counters[DONE] += 1

    def _outcome(self, sent: _Sent, stream: Stream, ended: float) -> Outcome:
        tokens = stream.output_tokens or len(stream.times)
        if stream.error or not stream.times:
            return Outcome(None, None, tokens, sent.request.full_length)
        paced, timing = tokens - stream.timing.first_tokens, stream.timing
        if len(timing.gaps_s) > 1:
            self._tokens_per_chunk = paced / (len(stream.times) - 1)
        tpot_s = (ended - stream.times[0]) / paced if paced > 0 else None
        full_length = sent.request.full_length if tokens >= sent.request.asked_output else tokens
        return Outcome(stream.times[0] - sent.due, tpot_s, tokens, full_length)

    def _count_traffic(self, sent: _Sent, stream: Stream | None) -> None:
        """Where the server gave no count, it may have counted all that was asked for."""
        inputs = (stream.input_tokens if stream else None) or sent.request.asked_input or 0
        outputs = (stream.output_tokens if stream and not stream.error else None) or sent.request.asked_output
        self.tally.traffic.update(requests=1, input=inputs, output=outputs, unknown_input=not inputs)
        if not self._traffic.counts(sent.ticket) and not sent.ticket.turn:
            self.tally.traffic.update(openings=1, opening_tokens=inputs)

    def _record(self, sent: _Sent, stream: Stream, sent_at: float, ended: float) -> None:
        ticket, request, due = sent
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
            repeat=self._repeat,
        )
        self.tally.add(line, stream.timing)
        self.tally.doubtful += stream.first_is_doubtful
        self._write(json.dumps(line) + "\n")
        self._counters[DONE] += 1
        if self._is_watched:
            self._unseen.append(RequestSnapshot.of_record(line))
