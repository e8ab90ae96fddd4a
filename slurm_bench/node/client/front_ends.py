"""Spread one shard's sessions over the deployment's front ends."""

from __future__ import annotations

import math
import socket
from collections import deque
from hashlib import sha256
from operator import attrgetter
from urllib.parse import urlsplit

from slurm_bench.common import web
from slurm_bench.contract.agents import LoadOrder
from slurm_bench.node.client.traffic import Ticket


class FrontEnd:
    """One URL that takes the load's requests."""

    def __init__(self, url: str, order: LoadOrder) -> None:
        parts, needs = urlsplit(url), order.load.router_needs
        self.address = (socket.gethostbyname(parts.hostname or ""), parts.port)
        self.sessions = 0
        """The number of this shard's sessions that are under way here."""
        headers = {"Host": parts.netloc, "Content-Type": "application/json", "Accept": "text/event-stream"}
        lines = [f"{name}: {value}" for name, value in {**headers, **web.authorization()}.items()]
        self._head = "\r\n".join([f"POST {order.dialect.path} HTTP/1.1", *lines, ""]).encode()
        names = {name.lower(): name for name in (needs.session_header, order.load.session_header) if name}
        self._session_headers = [name.encode() for name in names.values()]
        self._session_in_body = needs.session_in_body and "session_params" not in order.load.extra_body
        self._salt = f"{order.load.salt}-{order.repeat}".encode()

    def message(self, session: int, body: bytes) -> bytes:
        """Return the whole HTTP request for a body, with the session's id wherever the router looks for it."""
        # A hash, because a policy that matches prefixes would take ids that begin alike for one session.
        key = sha256(b"%s-%d" % (self._salt, session)).hexdigest()[:16].encode()
        if self._session_in_body:
            body = b'%s,"session_params":{"session_id":"%s"}}' % (body[:-1], key)
        session_lines = b"".join([b"%s: %s\r\n" % (name, key) for name in self._session_headers])
        return b"%s%sContent-Length: %d\r\n\r\n%s" % (self._head, session_lines, len(body), body)


class FrontEnds:
    """The choice of a front end for each session. All turns of a session go to the same one.

    Each front end has a round robin of its own. If they took turns with single sessions, all would choose the first
    worker, then all the second, and the other workers would idle. So a front end gets a whole routing cycle of
    consecutive sessions, which reaches every worker equally.

    At a concurrency, the front end with the fewest sessions gets the next cycle, so that a slow one does not collect
    the streams. A shard begins where the `earlier_streams` of the shards before it ended. Scheduled requests go to
    the front ends in turn.
    """

    def __init__(self, order: LoadOrder, earlier_streams: int) -> None:
        self.all = [FrontEnd(url, order) for url in order.urls]
        self._cycle = order.routing_cycle
        self._queue = deque(self.all)
        """The front ends in the order in which they win a tie. The last one has the current cycle."""
        self._queue.rotate(-math.ceil(earlier_streams / self._cycle))
        self._begun = 0
        self._by_session: dict[int, FrontEnd] = {}

    def _for_next_stream(self) -> FrontEnd:
        if self._begun % self._cycle == 0:
            least_busy = min(self._queue, key=attrgetter("sessions"))
            self._queue.remove(least_busy)
            self._queue.append(least_busy)
        self._begun += 1
        return self._queue[-1]

    def assign(self, ticket: Ticket) -> FrontEnd:
        """Return the front end for a request, which is chosen at the first turn of its session."""
        if ticket.turn:
            return self._by_session[ticket.session]
        if ticket.due is None:
            front_end = self._for_next_stream()
        else:
            front_end = self.all[ticket.session // self._cycle % len(self.all)]
        front_end.sessions += 1
        self._by_session[ticket.session] = front_end
        return front_end

    def release(self, session: int) -> None:
        """Note that a session's last request has ended."""
        self._by_session.pop(session).sessions -= 1
