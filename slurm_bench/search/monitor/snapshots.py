"""Describe a request at one moment, whether or not it has ended."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from slurm_bench.metrics.records import Record

PACE_OVER_CHUNKS = 12
"""The TPOT of a stream that is still running is taken over this many of its latest chunks."""


class RequestSnapshot(NamedTuple):
    """One request as the client last saw it. Times are in seconds since the epoch."""

    due: float
    """The time at which the request was scheduled to be sent."""
    first_token_at: float | None
    until: float
    """The time at which the request ended, or else the time of the snapshot."""
    input_tokens: int | None
    output_tokens: int | None
    """The tokens that were received, or the tokens that were asked for if the request has not ended."""
    tpot_ms: float | None = None
    """The request's TPOT, or the TPOT of its latest chunks if it has not ended."""
    is_measured: bool = True
    """False for a request that only keeps the load on, such as one of the warm-up."""
    ended: bool = False
    failed: bool = False

    @classmethod
    def from_record(cls, request: Record) -> RequestSnapshot:
        """Return the snapshot of a request that has ended."""
        due = request["start"]
        first_token_at = None if request["ttft_ms"] is None else due + request["ttft_ms"] / 1000
        counts = request["input_tokens"], request["output_tokens"]
        until = due + request["e2e_ms"] / 1000
        return cls(due, first_token_at, until, *counts, request["tpot_ms"], ended=True, failed=bool(request["error"]))

    def is_final(self, latency: str) -> bool:
        """Return whether this latency of the request (`ttft`, `tpot` or `e2e`) can no longer change."""
        return self.ended or (latency == "ttft" and self.first_token_at is not None)

    def at_least_ms(self, latency: str) -> float | None:
        """Return the latency if it is final, and else a lower bound on it. Return None if the request has none."""
        if self.failed:
            return None
        if latency == "tpot" and self.ended:
            return self.tpot_ms
        if latency == "tpot":
            gaps = (self.output_tokens or 0) - 1
            return (self.until - (self.first_token_at or self.until)) * 1000 / gaps if gaps > 0 else None
        if latency == "ttft" and self.first_token_at:
            return (self.first_token_at - self.due) * 1000
        return (self.until - self.due) * 1000

    def is_good(self, goodput: Mapping[str, float]) -> bool:
        """Return whether the request counts towards goodput, given the thresholds of `load.goodput`."""
        within = ((self.at_least_ms(name.removesuffix("_ms")) or 0) <= most_ms for name, most_ms in goodput.items())
        return not self.failed and all(within)


def recent_tpot_ms(times: Sequence[float], since: float, tokens_per_chunk: float | None) -> float | None:
    """Return the TPOT of the latest chunks of a stream, if enough of their arrival `times` are after `since`."""
    if not tokens_per_chunk or len(times) <= PACE_OVER_CHUNKS or times[-1 - PACE_OVER_CHUNKS] < since:
        return None
    return (times[-1] - times[-1 - PACE_OVER_CHUNKS]) * 1000 / (PACE_OVER_CHUNKS * tokens_per_chunk)
