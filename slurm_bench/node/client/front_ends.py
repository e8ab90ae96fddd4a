"""Spread one shard's sessions over the deployment's front ends."""

from __future__ import annotations

import socket
from operator import attrgetter
from urllib.parse import urlsplit

from slurm_bench.common import web
from slurm_bench.contract.agents import LoadOrder
from slurm_bench.node.client.traffic import Ticket


class FrontEnd:
    """One URL that takes the load's requests."""

    def __init__(self, url: str, order: LoadOrder) -> None:
        parts, load = urlsplit(url), order.load
        self.address = (socket.gethostbyname(parts.hostname or ""), parts.port)
        self.sessions = 0
        """The number of this shard's sessions that are under way here."""
        authorization = "".join(f"{name}: {value}\r\n" for name, value in web.authorization().items())
        self._head = (
            f"POST {order.dialect.path} HTTP/1.1\r\nHost: {parts.netloc}\r\nContent-Type: application/json\r\n"
            f"Accept: text/event-stream\r\n{authorization.replace('%', '%%')}"
            f"{load.session_header.replace('%', '%%')}: {load.salt}-{order.repeat}-%d\r\n"
            "Content-Length: %d\r\n\r\n"
        ).encode()

    def head(self, session: int, body_bytes: int) -> bytes:
        """Return the request line and the headers of a request."""
        return self._head % (session, body_bytes)


class FrontEnds:
    """The choice of a front end for each session. All turns of a session go to the same one.

    At a concurrency, each front end keeps an equal share of the streams, however slow it is. A shard deals its streams
    on from where the `earlier_streams` of the shards before it ended. Scheduled requests go round robin.
    """

    def __init__(self, order: LoadOrder, earlier_streams: int) -> None:
        self.all = [FrontEnd(url, order) for url in order.urls]
        first = earlier_streams % len(self.all)
        self._preferred = self.all[first:] + self.all[:first]
        self._by_session: dict[int, FrontEnd] = {}

    def assign(self, ticket: Ticket) -> FrontEnd:
        """Return the front end for a request, which is chosen at the first turn of its session."""
        if ticket.turn:
            return self._by_session[ticket.session]
        if ticket.due is None:
            front_end = min(self._preferred, key=attrgetter("sessions"))
        else:
            front_end = self.all[ticket.session % len(self.all)]
        front_end.sessions += 1
        self._by_session[ticket.session] = front_end
        return front_end

    def release(self, session: int) -> None:
        """Note that a session's last request has ended."""
        self._by_session.pop(session).sessions -= 1
