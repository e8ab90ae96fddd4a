"""Find the sockets that listen on a TCP port of this node."""

import contextlib
from pathlib import Path

_LISTEN = "0A"
"""The state of a listening socket in /proc/net/tcp."""


def listening_sockets(port: int) -> dict[str, int]:
    """Return the user id of each socket that listens on `port`, keyed by the socket's name in /proc/PID/fd."""
    listeners = {}
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError):
            for row in map(str.split, Path("/proc/net", table).read_text().splitlines()[1:]):
                if row[3] == _LISTEN and int(row[1].rpartition(":")[2], 16) == port:
                    listeners[f"socket:[{row[9]}]"] = int(row[7])
    return listeners
