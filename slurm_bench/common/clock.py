"""This module provides a timeout that does not count the time during which the node is frozen."""

from __future__ import annotations

import time


class LoopTimeout:
    """The timeout of a polling loop.

    One iteration counts for at most `longest_turn_s`, because a longer iteration means that the node was frozen.
    """

    def __init__(self, seconds: float, longest_turn_s: float) -> None:
        self._remaining_s = seconds
        self._longest_turn_s = longest_turn_s
        self._last_check = time.monotonic()

    def has_expired(self) -> bool:
        """Count the time since the previous call, and return whether the timeout has expired."""
        before, self._last_check = self._last_check, time.monotonic()
        self._remaining_s -= min(self._last_check - before, self._longest_turn_s)
        return self._remaining_s < 0
