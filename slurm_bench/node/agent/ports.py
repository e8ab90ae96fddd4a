"""Free ports, and who is listening on one."""

from __future__ import annotations

import contextlib
import os
import random
import socket
import sys
from collections.abc import Iterable
from pathlib import Path

# Below the range from which Linux gives ports to outgoing connections.
_FIRST, _LAST, _BLOCK = 20000, 32000, 16
_LISTEN = "0A"


class Ports:
    def __init__(self) -> None:
        self._claims: list[socket.socket] = []
        self._taken: set[int] = set()

    def reserve(self, count: int) -> int:
        """The first of `count` consecutive ports that are free, and that no other job of ours will choose."""
        for _ in range(2000):
            first = random.randrange(_FIRST, _LAST - count, _BLOCK)
            if all(map(self._claim, range(first, first + count, _BLOCK))) and all(
                map(_is_free, range(first, first + count))
            ):
                return first
        raise OSError(f"no {count} free ports between {_FIRST} and {_LAST}")

    def _claim(self, block: int) -> bool:
        # An engine binds its port minutes later. An abstract socket holds our claim until then, and dies with us.
        if block in self._taken:
            return False
        if sys.platform == "linux":
            claim = socket.socket(socket.AF_UNIX)
            try:
                claim.bind(f"\0slurm-bench-ports-{block}")
            except OSError:
                claim.close()
                return False
            self._claims.append(claim)
        self._taken.add(block)
        return True

    def release(self) -> None:
        for claim in self._claims:
            claim.close()
        self._claims.clear()
        self._taken.clear()


def _is_free(port: int) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind(("", port))
        except OSError:
            return False
    return True


def held_by_stranger(port: int, ours: Iterable[int] | None) -> bool:
    """Whether something else listens on `port`. With `ours` None (a container), only its user can be told."""
    listeners = {}
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError):
            for row in map(str.split, Path("/proc/net", table).read_text().splitlines()[1:]):
                if row[3] == _LISTEN and int(row[1].rpartition(":")[2], 16) == port:
                    listeners[f"socket:[{row[9]}]"] = int(row[7])
    if ours is None:
        return any(user not in (0, os.getuid()) for user in listeners.values())
    for pid in ours:
        try:
            descriptors = os.listdir(f"/proc/{pid}/fd")
        except PermissionError:
            return held_by_stranger(port, None)
        except OSError:
            continue
        for descriptor in descriptors:
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/{pid}/fd/{descriptor}") in listeners:
                    return False
    # A custom command may itself start a container, whose daemon then listens as root.
    return any(user != 0 or os.getuid() == 0 for user in listeners.values())
