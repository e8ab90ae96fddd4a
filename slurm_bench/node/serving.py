"""`serve`: keep the servers up while they are used, and measure the points that are dropped in the inbox."""

from __future__ import annotations

import contextlib
import socket
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from . import files
from .client.probe import PLAIN_LOAD
from .relay import Relay
from .servers import Servers


def points_until_idle(servers: Servers, idle_s: float) -> Iterator[dict[str, Any]]:
    job, entry = servers.job, urlsplit(servers.url)
    servers.dialect(PLAIN_LOAD)
    # Users connect through a relay, so that idleness is known for any engine.
    address = (entry.hostname or "", entry.port or 0)
    with contextlib.closing(Relay(address[0], 0, lambda: socket.create_connection(address))) as relay:
        job.event("serving", host=address[0], port=relay.port)
        seen: set[str] = set()
        job.progress("serving", host=address[0], port=relay.port)
        while time.monotonic() - relay.last_used < idle_s:
            job.crew.until(lambda: False, 0.1)
            for order in sorted((job.folder / "inbox").glob("[0-9]*.json")):
                if order.name not in seen:
                    seen.add(order.name)
                    yield from files.read_json(order) or ()
                    relay.last_used = time.monotonic()
                    job.progress("serving", host=address[0], port=relay.port)
    job.event("idle")
