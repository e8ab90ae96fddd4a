"""Track the outages that a job waits out: a silent node, a Slurm controller that is down, and a failing disk."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Hashable
from typing import NamedTuple

OUTAGE_S = 2
"""A node or a disk that has not responded for this many seconds has an outage."""


class Outage(NamedTuple):
    what: str
    """A description of the outage, as a clause such as `n2 was silent`."""
    seconds: float
    ended: float
    """When the outage ended, by `time.monotonic`."""

    def __str__(self) -> str:
        return f"{self.what} for {self.seconds:.0f} s"


class Outages:
    """The job's ongoing and past outages, and two clocks that leave them out.

    Timeouts use these clocks, so that an outage is never mistaken for a server's stall or slow start. Some thread must
    read a clock more often than every `OUTAGE_S`, because a longer gap is taken to mean that this process was frozen.
    """

    def __init__(self) -> None:
        self.on_end: Callable[[Outage], None] = lambda outage: None
        self._lock = threading.Lock()
        self._last_read = time.monotonic()
        self._awake_s = self._working_s = 0.0
        self._ongoing: dict[Hashable, tuple[str, float]] = {}
        """The description and the start time of each ongoing outage, by the key that its reporter chose."""
        self._past: list[Outage] = []

    def _advance(self) -> None:
        with self._lock:
            before, self._last_read = self._last_read, time.monotonic()
            passed_s = self._last_read - before
            if passed_s < OUTAGE_S:
                self._awake_s += passed_s
                if not self._ongoing:
                    self._working_s += passed_s

    def awake_s(self) -> float:
        """Return the time on a clock that stands still while the supervisor is frozen."""
        self._advance()
        return self._awake_s

    def working_s(self) -> float:
        """Return the time on a clock that stands still while the supervisor is frozen and during any outage."""
        self._advance()
        return self._working_s

    def begin(self, key: Hashable, what: str, ago_s: float = 0) -> None:
        """Record that an outage began `ago_s` seconds ago, unless one with this key is already ongoing."""
        self._advance()
        self._ongoing.setdefault(key, (what, time.monotonic() - ago_s))

    def end(self, key: Hashable) -> Outage | None:
        """End and return the ongoing outage with this key, if there is one."""
        if key not in self._ongoing:
            return None
        self._advance()
        if not (ongoing := self._ongoing.pop(key, None)):
            return None
        what, began = ongoing
        return self.add(what, time.monotonic() - began)

    def add(self, what: str, seconds: float) -> Outage:
        """Record an outage that has just ended."""
        outage = Outage(what, seconds, time.monotonic())
        self._past.append(outage)
        self.on_end(outage)
        return outage

    @property
    def any_ongoing(self) -> bool:
        return bool(self._ongoing)

    def since(self, moment: float) -> Outage | None:
        """Return the latest outage if it ended after `moment`, which is a `time.monotonic` value."""
        return next((outage for outage in self._past[-1:] if outage.ended >= moment), None)

    def longest_between(self, start: float, end: float) -> Outage | None:
        """Return the longest outage that overlaps the interval, which is in seconds since the epoch."""
        shift_s = time.time() - time.monotonic()
        overlapping = [past for past in self._past if start <= past.ended + shift_s <= end + past.seconds]
        return max(overlapping, key=lambda outage: outage.seconds, default=None)
