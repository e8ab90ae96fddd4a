"""Read request traces: Mooncake's and Bailian's JSON Lines, and BurstGPT's CSV. All are stored in Mooncake's form."""

from __future__ import annotations

import contextlib
import json
import math
from typing import Any

from slurm_bench.run.datasets.reading import Survey, parse_length

_MOONCAKE_FIELDS = ("timestamp", "input_length", "output_length", "hash_ids")
_BURSTGPT_FIELDS = ("Timestamp", "Request tokens", "Response tokens")
_BAILIAN_FIELDS = ("chat_id", "parent_chat_id", "type", "turn")
"""Bailian's traces have Mooncake's fields and these. Their times are in seconds."""
BAILIAN_BLOCK_SIZE = 16
_EPOCH_SECONDS = (1e9, 1e10)
"""A timestamp in this range is taken for a Unix time in seconds."""
_ODD_GAP_MS, _IMPOSSIBLE_GAP_MS, _SHORTEST_MS = 10, 0.5, 1000
"""The limits by which timestamps in seconds are recognised after they were read as milliseconds.

A mean gap between requests below the impossible gap is always refused. One below the odd gap is refused if the
timestamps have fractions, or if the whole trace is shorter than `_SHORTEST_MS`.
"""


def is_bailian(record: Any) -> bool:
    return isinstance(record, dict) and record.keys() >= set(_BAILIAN_FIELDS[:2])


def _to_number(cell: Any) -> Any:
    """Return a CSV cell or JSON value as a number if it can be read as one, and otherwise unchanged."""
    with contextlib.suppress(TypeError, ValueError):
        return int(number) if (number := float(cell)).is_integer() else number
    return cell


def _parse_time(name: str, value: Any) -> float:
    if type(value) not in (int, float) or not 0 <= value < 2**63:
        raise ValueError(f'"{name}" is {"not given" if value is None else json.dumps(value)[:40]}; it must be a number')
    return float(value)


class TraceReader:
    """Converts the records of a trace to stored requests, and collects statistics in `survey`."""

    item_name = "requests"
    accepts_csv = True

    def __init__(self, block_size: int, time_unit: str | None = None) -> None:
        self._unit = time_unit
        self._is_unit_assumed = False
        self._has_fractions = False
        self.survey = Survey()
        self._block_size = block_size
        self._first_ms: float | None = None

    def read(self, record: Any, line: int) -> dict[str, Any] | None:
        """Return a record as a stored request, or None to leave it out. Raise `ValueError` if it is malformed."""
        at_ms, isl, osl, hashes = self._parse_record(record)
        if not (isl and osl):  # The request failed on the system that recorded the trace.
            return None
        self._first_ms = at_ms if self._first_ms is None else self._first_ms
        since_ms = round(at_ms - self._first_ms, 3)
        if since_ms / 1000 < self.survey.span_s:
            raise ValueError("it is earlier than the request before it. Sort the trace by its times")
        self.survey.span_s = since_ms / 1000
        self.survey.longest = max(self.survey.longest, (isl + osl, line))
        return dict(zip(_MOONCAKE_FIELDS, (since_ms, isl, osl, self._checked_hashes(hashes, isl)), strict=True))

    def check_time_unit(self) -> None:
        """After the last record, raise `ValueError` if times that were assumed to be in ms look like seconds."""
        span_ms, requests = self.survey.span_s * 1000, self.survey.requests
        if not self._is_unit_assumed or not span_ms or requests < 3:
            return
        gap_ms = span_ms / (requests - 1)
        if gap_ms < _IMPOSSIBLE_GAP_MS or (gap_ms < _ODD_GAP_MS and (self._has_fractions or span_ms < _SHORTEST_MS)):
            raise ValueError(
                f"read as milliseconds, its timestamps send {requests:,} requests within {span_ms:,.6g} ms. "
                "If they are seconds, set `load.time_unit: s`. If that pace is meant, set `load.time_unit: ms`"
            )

    def _milliseconds(self, timestamp: float, record: dict[str, Any]) -> float:
        """Return a timestamp in milliseconds. The first record decides the unit, unless the load names it."""
        if not self._unit:
            is_date = _EPOCH_SECONDS[0] <= timestamp < _EPOCH_SECONDS[1]
            self._unit = "s" if is_date or is_bailian(record) or _BURSTGPT_FIELDS[0] in record else "ms"
            self._is_unit_assumed = self._unit == "ms"
        self._has_fractions |= not timestamp.is_integer()
        return timestamp * 1000 if self._unit == "s" else timestamp

    def _parse_record(self, record: Any) -> tuple[float, int, int, Any]:
        """Return a record's time in milliseconds, its input and output lengths, and its prefix hashes."""
        if not isinstance(record, dict) or not record.keys() & {*_MOONCAKE_FIELDS[1:], *_BURSTGPT_FIELDS[1:]}:
            raise ValueError(
                f"a request needs Mooncake's fields ({', '.join(_MOONCAKE_FIELDS[:3])}), "
                f"or BurstGPT's columns with commas between them ({', '.join(_BURSTGPT_FIELDS)})"
            )
        names = _MOONCAKE_FIELDS if record.keys() & set(_MOONCAKE_FIELDS[1:]) else _BURSTGPT_FIELDS
        known = (*names, *_BAILIAN_FIELDS) if is_bailian(record) else names
        self.survey.unused |= dict.fromkeys(name for name in record if name and name not in known)
        timestamp, isl, osl = (_to_number(record.get(name)) for name in names[:3])
        at_ms = self._milliseconds(_parse_time(names[0], timestamp), record)
        return at_ms, parse_length(names[1], isl, 0), parse_length(names[2], osl, 0), record.get("hash_ids") or []

    def _checked_hashes(self, hashes: Any, isl: int) -> list[int]:
        if not isinstance(hashes, list) or not all(type(number) is int for number in hashes):
            raise ValueError('"hash_ids" must be a list of whole numbers')
        if len(hashes) > math.ceil(isl / self._block_size):
            raise ValueError(
                f"its {len(hashes)} hashes of {self._block_size} tokens are more than its {isl} input tokens. "
                "Set load.block_size to the trace's own"
            )
        return hashes
