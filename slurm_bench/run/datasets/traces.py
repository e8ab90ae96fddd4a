"""Traces: Mooncake's and Bailian's JSON Lines, and BurstGPT's CSV. All are stored in Mooncake's form."""

from __future__ import annotations

import contextlib
import json
import math
from typing import Any

from slurm_bench.run.datasets.reading import Survey, length

_MOONCAKE = ("timestamp", "input_length", "output_length", "hash_ids")
_BURSTGPT = ("Timestamp", "Request tokens", "Response tokens")
_OF_BAILIAN = ("chat_id", "parent_chat_id", "type", "turn")
"""Bailian's traces have Mooncake's fields and these. Their times are in seconds."""
BAILIAN_BLOCK_SIZE = 16
_EPOCH_SECONDS = (1e9, 1e10)
_ODD_GAP_MS, _IMPOSSIBLE_GAP_MS, _SHORTEST_MS = 10, 0.5, 1000


def is_bailian(record: Any) -> bool:
    return isinstance(record, dict) and record.keys() >= set(_OF_BAILIAN[:2])


def _number(cell: Any) -> Any:
    with contextlib.suppress(TypeError, ValueError):
        return int(number) if (number := float(cell)).is_integer() else number
    return cell


def _time(name: str, value: Any) -> float:
    if type(value) not in (int, float) or not 0 <= value < 2**63:
        raise ValueError(f'"{name}" is {"not given" if value is None else json.dumps(value)[:40]}; it must be a number')
    return float(value)


class TraceReader:
    what = "requests"
    tables = True

    def __init__(self, block_size: int, time_unit: str | None = None) -> None:
        self._unit = time_unit
        self._is_unit_assumed = False
        self._has_fractions = False
        self.survey = Survey()
        self._block_size = block_size
        self._first_ms: float | None = None

    def read(self, record: Any, line: int) -> dict[str, Any] | None:
        """The request as it is stored. Raises `ValueError`."""
        at_ms, isl, osl, hashes = self._fields(record)
        if not (isl and osl):  # It failed where it was recorded.
            return None
        self._first_ms = at_ms if self._first_ms is None else self._first_ms
        since_ms = round(at_ms - self._first_ms, 3)
        if since_ms / 1000 < self.survey.span_s:
            raise ValueError("it is earlier than the request before it. Sort the trace by its times")
        self.survey.span_s = since_ms / 1000
        self.survey.longest = max(self.survey.longest, (isl + osl, line))
        return dict(zip(_MOONCAKE, (since_ms, isl, osl, self._checked(hashes, isl)), strict=True))

    def finish(self) -> None:
        """Raises `ValueError` if the times were taken for milliseconds, and make more sense as seconds."""
        span_ms, requests = self.survey.span_s * 1000, self.survey.requests
        if not self._is_unit_assumed or not span_ms or requests < 3:
            return
        gap_ms = span_ms / (requests - 1)
        if gap_ms < _IMPOSSIBLE_GAP_MS or (gap_ms < _ODD_GAP_MS and (self._has_fractions or span_ms < _SHORTEST_MS)):
            raise ValueError(
                f"read as milliseconds, its timestamps send {requests:,} requests within {span_ms:,.6g} ms. "
                "If they are seconds, set `load.time_unit: s`. If that pace is meant, set `load.time_unit: ms`"
            )

    def _milliseconds(self, at: float, record: dict[str, Any]) -> float:
        """The first record decides the unit, unless the load names it."""
        if not self._unit:
            is_date = _EPOCH_SECONDS[0] <= at < _EPOCH_SECONDS[1]
            self._unit = "s" if is_date or is_bailian(record) or _BURSTGPT[0] in record else "ms"
            self._is_unit_assumed = self._unit == "ms"
        self._has_fractions |= not at.is_integer()
        return at * 1000 if self._unit == "s" else at

    def _fields(self, record: Any) -> tuple[float, int, int, Any]:
        if not isinstance(record, dict) or not record.keys() & {*_MOONCAKE[1:], *_BURSTGPT[1:]}:
            raise ValueError(
                f"a request needs Mooncake's fields ({', '.join(_MOONCAKE[:3])}), "
                f"or BurstGPT's columns with commas between them ({', '.join(_BURSTGPT)})"
            )
        names = _MOONCAKE if record.keys() & set(_MOONCAKE[1:]) else _BURSTGPT
        known = (*names, *_OF_BAILIAN) if is_bailian(record) else names
        self.survey.unused |= dict.fromkeys(name for name in record if name and name not in known)
        at, isl, osl = (_number(record.get(name)) for name in names[:3])
        at_ms = self._milliseconds(_time(names[0], at), record)
        return at_ms, length(names[1], isl, 0), length(names[2], osl, 0), record.get("hash_ids") or []

    def _checked(self, hashes: Any, isl: int) -> list[int]:
        if not isinstance(hashes, list) or not all(type(number) is int for number in hashes):
            raise ValueError('"hash_ids" must be a list of whole numbers')
        if len(hashes) > math.ceil(isl / self._block_size):
            raise ValueError(
                f"its {len(hashes)} hashes of {self._block_size} tokens are more than its {isl} input tokens. "
                "Set load.block_size to the trace's own"
            )
        return hashes
