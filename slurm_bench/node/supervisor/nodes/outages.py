"""Keep track of what a job waits out: a silent node, a controller that is down, and a disk that fails or stalls."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Hashable
from typing import NamedTuple

OUTAGE_S = 2
"""A node or a disk that has not answered for this long has an outage."""


class Outage(NamedTuple):
    what: str
    """A clause such as `n2 was silent`."""
    seconds: float
    ended: float
    """By `time.monotonic`."""

    def __str__(self) -> str:
        return f"{self.what} for {self.seconds:.0f} s"


class Outages:
    """Also the clocks that time limits go by, so that an outage is never taken for a server's stall or slow start.

    Some thread must read a clock more often than every `OUTAGE_S`. A longer gap means that this process was frozen.
    """

    def __init__(self) -> None:
        self.on_end: Callable[[Outage], None] = lambda outage: None
        self._lock = threading.Lock()
        self._read = time.monotonic()
        self._awake_s = self._working_s = 0.0
        self._open: dict[Hashable, tuple[str, float]] = {}
        self._past: list[Outage] = []

    def _advance(self) -> None:
        with self._lock:
            before, self._read = self._read, time.monotonic()
            passed_s = self._read - before
            if passed_s < OUTAGE_S:
                self._awake_s += passed_s
                self._working_s += 0 if self._open else passed_s

    def awake_s(self) -> float:
        """A clock that stands still while the supervisor is frozen."""
        self._advance()
        return self._awake_s

    def working_s(self) -> float:
        """A clock that also stands still during any outage."""
        self._advance()
        return self._working_s

    def begin(self, key: Hashable, what: str, ago_s: float = 0) -> None:
        """Does nothing if the outage of that key has already begun."""
        self._advance()
        self._open.setdefault(key, (what, time.monotonic() - ago_s))

    def end(self, key: Hashable) -> Outage | None:
        """The outage of that key, if there was one."""
        if key not in self._open:
            return None
        self._advance()
        found = self._open.pop(key, None)
        return self.add(found[0], time.monotonic() - found[1]) if found else None

    def add(self, what: str, seconds: float) -> Outage:
        """Record an outage that has just ended."""
        outage = Outage(what, seconds, time.monotonic())
        self._past.append(outage)
        self.on_end(outage)
        return outage

    @property
    def current(self) -> str | None:
        return next((what for what, _ in list(self._open.values())), None)

    def since(self, moment: float) -> Outage | None:
        """The last outage, if it ended after `moment`."""
        return next((outage for outage in self._past[-1:] if outage.ended >= moment), None)

    def longest_between(self, start: float, end: float) -> Outage | None:
        """The longest outage that overlaps these times, which are in seconds since the epoch."""
        shift_s = time.time() - time.monotonic()
        during = [one for one in self._past if start <= one.ended + shift_s <= end + one.seconds]
        return max(during, key=lambda outage: outage.seconds, default=None)
