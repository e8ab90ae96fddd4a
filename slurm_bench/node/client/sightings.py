"""A request as it stands at one moment, whether or not it has ended."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from slurm_bench.node.client.records import Record

PACE_OVER_CHUNKS = 12


class Sighting(NamedTuple):
    """Its times are in seconds since the epoch."""

    due: float
    first: float | None
    until: float
    """Its end, or else the moment at which it was seen."""
    input_tokens: int | None
    output_tokens: int | None
    """Until it has ended, those that were asked for."""
    ended: bool = False
    failed: bool = False
    pace_since: float | None = None
    paced_s: float | None = None
    """How long it would decode for in all, at the pace that it has kept since `pace_since`."""

    @classmethod
    def of_record(cls, line: Record) -> Sighting:
        due = line["start"]
        first = None if line["ttft_ms"] is None else due + line["ttft_ms"] / 1000
        counts = line["input_tokens"], line["output_tokens"]
        return cls(due, first, due + line["e2e_ms"] / 1000, *counts, ended=True, failed=bool(line["error"]))

    def with_pace(self, times: Sequence[float], epoch: float, tokens_per_chunk: float | None) -> Sighting:
        """`times` are those of its chunks, on a clock that began at `epoch`."""
        if not tokens_per_chunk or len(times) <= PACE_OVER_CHUNKS:
            return self
        since = times[-1 - PACE_OVER_CHUNKS]
        chunks_left = max(0.0, ((self.output_tokens or 0) - 1) / tokens_per_chunk - (len(times) - 1))
        paced_s = times[-1] - times[0] + chunks_left * (times[-1] - since) / PACE_OVER_CHUNKS
        return self._replace(pace_since=epoch + since, paced_s=paced_s)

    def knows(self, latency: str) -> bool:
        return self.ended or (latency == "ttft" and self.first is not None)

    def at_least_ms(self, latency: str) -> float | None:
        """The latency itself, where it is known. None if the request has none."""
        if self.failed:
            return None
        if latency == "tpot":
            gaps = (self.output_tokens or 0) - 1
            return (self.until - (self.first or self.until)) * 1000 / gaps if gaps > 0 else None
        moment = self.first if latency == "ttft" else None
        return ((moment or self.until) - self.due) * 1000

    def guess_ms(self, latency: str, all_began: float) -> float | None:
        """A pace counts once no request of the wave is in prefill, which holds the others up."""
        if self.knows(latency):
            return self.at_least_ms(latency)
        if self.first is None or self.paced_s is None or (self.pace_since or 0) < all_began:
            return None
        return self._replace(until=self.first + self.paced_s).at_least_ms(latency)

    def is_good(self, limits: Mapping[str, float]) -> bool:
        within = ((self.at_least_ms(name.removesuffix("_ms")) or 0) <= limit for name, limit in limits.items())
        return not self.failed and all(within)
