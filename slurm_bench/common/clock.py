"""Time limits that do not run while the node is frozen."""

from __future__ import annotations

import time


class Patience:
    """The time limit of a loop. A turn counts for at most `longest_turn_s`, as the node stood still in a longer one."""

    def __init__(self, seconds: float, longest_turn_s: float) -> None:
        self._left_s = seconds
        self._longest_turn_s = longest_turn_s
        self._asked = time.monotonic()

    def is_spent(self) -> bool:
        before, self._asked = self._asked, time.monotonic()
        self._left_s -= min(self._asked - before, self._longest_turn_s)
        return self._left_s < 0
