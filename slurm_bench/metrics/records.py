"""One request's record, as every client's is kept in requests.jsonl."""

from __future__ import annotations

import math
from typing import Any

Record = dict[str, Any]
_CLOCK_SKEW_S = 5
_ROUNDING_MS = 0.01


def record(
    start: float,
    ttft_s: float | None,
    e2e_s: float,
    input_tokens: int | None,
    output_tokens: int | None,
    first_tokens: int = 1,
    **more: Any,
) -> Record:
    """`start` is the scheduled send, in seconds since the epoch. `first_tokens` had been made by the first chunk."""
    tpot_ms = None
    if ttft_s is not None and output_tokens is not None and output_tokens > first_tokens and e2e_s > ttft_s:
        tpot_ms = round((e2e_s - ttft_s) * 1000 / (output_tokens - first_tokens), 6)
    return {
        "start": round(start, 6),
        "ttft_ms": None if ttft_s is None else round(ttft_s * 1000, 4),
        "tpot_ms": tpot_ms,
        "e2e_ms": round(e2e_s * 1000, 4),
        "input_tokens": input_tokens,
        "output_tokens": output_tokens,
        "error": None,
        **more,
    }


def impossibility(request: Record, gaps_s: list[float], began: float, ended: float) -> str | None:
    """What cannot be true of a request of a client that ran from `began` to `ended`."""
    times = [(name, request[name]) for name in ("start", "ttft_ms", "e2e_ms") if request[name] is not None]
    for name, value in times:
        if not math.isfinite(value) or value < 0:
            return f"{name} is {value}"
    if wrong := [gap for gap in gaps_s if not 0 <= gap < math.inf]:
        return f"a gap between chunks is {wrong[0]} s"
    if (request["ttft_ms"] or 0) > request["e2e_ms"] + _ROUNDING_MS and not request["error"]:
        return f"ttft_ms ({request['ttft_ms']:g}) is above e2e_ms ({request['e2e_ms']:g})"
    if not began - _CLOCK_SKEW_S <= request["start"] <= ended + _CLOCK_SKEW_S:
        return (
            f"start is {request['start']:.3f}, and the client ran from {began:.0f} to {ended:.0f}, "
            "in seconds since the epoch"
        )
    return None
