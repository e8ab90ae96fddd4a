"""A request as it stands at one moment, whether or not it has ended."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from slurm_bench.metrics.records import Record

PACE_OVER_CHUNKS = 12


class RequestSnapshot(NamedTuple):
    """Its times are in seconds since the epoch."""

    due: float
    first: float | None
    until: float
    """Its end, or else the moment at which it was seen."""
    input_tokens: int | None
    output_tokens: int | None
    """Until it has ended, those that were asked for."""
    tpot_ms: float | None = None
    """Until it has ended, that of its latest chunks."""
    is_measured: bool = True
    ended: bool = False
    failed: bool = False

    @classmethod
    def of_record(cls, line: Record) -> RequestSnapshot:
        due = line["start"]
        first = None if line["ttft_ms"] is None else due + line["ttft_ms"] / 1000
        counts = line["input_tokens"], line["output_tokens"]
        until = due + line["e2e_ms"] / 1000
        return cls(due, first, until, *counts, line["tpot_ms"], ended=True, failed=bool(line["error"]))

    def knows(self, latency: str) -> bool:
        return self.ended or (latency == "ttft" and self.first is not None)

    def at_least_ms(self, latency: str) -> float | None:
        """The latency itself, where it is known. None if the request has none."""
        if self.failed:
            return None
        if latency == "tpot" and self.ended:
            return self.tpot_ms
        if latency == "tpot":
            gaps = (self.output_tokens or 0) - 1
            return (self.until - (self.first or self.until)) * 1000 / gaps if gaps > 0 else None
        moment = self.first if latency == "ttft" else None
        return ((moment or self.until) - self.due) * 1000

    def is_good(self, limits: Mapping[str, float]) -> bool:
        within = ((self.at_least_ms(name.removesuffix("_ms")) or 0) <= limit for name, limit in limits.items())
        return not self.failed and all(within)


def recent_tpot_ms(times: Sequence[float], since: float, tokens_per_chunk: float | None) -> float | None:
    """The pace of a stream's latest chunks, if enough of them have come after `since`."""
    if not tokens_per_chunk or len(times) <= PACE_OVER_CHUNKS or times[-1 - PACE_OVER_CHUNKS] < since:
        return None
    return (times[-1] - times[-1 - PACE_OVER_CHUNKS]) * 1000 / (PACE_OVER_CHUNKS * tokens_per_chunk)
