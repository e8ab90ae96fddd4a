"""Reserve free ports, and check whether an unrelated process listens on a port."""

from __future__ import annotations

import contextlib
import os
import random
import socket
import sys
from collections.abc import Iterable

from slurm_bench.common.sockets import listening_sockets

_FIRST, _LAST = 20000, 32000
"""The range of ports to reserve from. It is below the ephemeral ports that Linux gives to outgoing connections."""
_BLOCK = 16
"""Ports are claimed in aligned blocks of this size."""


class Ports:
    def __init__(self) -> None:
        self._claims: dict[int, socket.socket] = {}

    def reserve(self, count: int) -> int:
        """Return the first of `count` consecutive free ports, which no other slurm-bench job will choose."""
        for _ in range(2000):
            first = random.randrange(_FIRST, _LAST - count, _BLOCK)
            ports = range(first, first + count)
            if all(map(self._claim, ports[::_BLOCK])) and all(map(_is_free, ports)):
                return first
        raise OSError(f"no {count} free ports between {_FIRST} and {_LAST}")

    def _claim(self, block: int) -> bool:
        """Claim the block that starts at the port `block`. Return False if it is already claimed.

        An engine binds its port only minutes later. On Linux an abstract socket holds the claim until then, and
        disappears with this process.
        """
        if block in self._claims:
            return False
        claim = socket.socket(socket.AF_UNIX)
        if sys.platform == "linux":
            try:
                claim.bind(f"\0slurm-bench-ports-{block}")
            except OSError:
                claim.close()
                return False
        self._claims[block] = claim
        return True

    def release(self) -> None:
        for claim in self._claims.values():
            claim.close()
        self._claims.clear()


def _is_free(port: int) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind(("", port))
        except OSError:
            return False
    return True


def has_foreign_listener(port: int, job_pids: Iterable[int] | None) -> bool:
    """Return whether a process that is not the job's listens on `port`.

    `job_pids` are the job's processes. Pass None if they are not known, as for a server in a container. Only the user
    who owns the listening socket is checked then.
    """
    listeners = listening_sockets(port)
    if job_pids is None:
        return any(user not in (0, os.getuid()) for user in listeners.values())
    for pid in job_pids:
        try:
            descriptors = os.listdir(f"/proc/{pid}/fd")
        except PermissionError:
            return has_foreign_listener(port, None)
        except OSError:
            continue
        for descriptor in descriptors:
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/{pid}/fd/{descriptor}") in listeners:
                    return False
    # A custom command may itself start a container, whose daemon then listens as root.
    return any(user != 0 or os.getuid() == 0 for user in listeners.values())
