"""Collect, from each request of one load, the values from which its metrics and its validity are computed."""

from __future__ import annotations

import math
from array import array
from collections import Counter
from collections.abc import Iterable
from typing import Any

from slurm_bench.metrics.grouping import Timing
from slurm_bench.metrics.records import Record

ITL_STEP_MS = 0.01
"""The resolution of the ITL histograms."""
_ITL_PARTS = 20
"""The most ITL histograms that a tally keeps."""
_TIMED_FROM_TOKENS = 8
"""A response needs this many tokens to show whether it was streamed."""
_FASTEST_TPOT_MS = 0.05
"""A response with a lower TPOT than this arrived all at once."""
_SUMS = (
    *("completed", "failed", "uncounted", "empty", "doubtful", "timed", "whole", "bunched", "chunks"),
    *("cpu_s", "idle_s", "peak", "pauses", "processes"),
)
"""The attributes that `merge` adds up, as it does the `_COLUMNS` and the `_COUNTERS`."""
_COLUMNS = ("dues", "sends", "ends", "ttft", "tpot", "e2e", "inputs", "outputs", "good", "longest_gaps", "gap_ends")
_COUNTERS = ("errors", "asked", "off", "lag", "traffic")
_UNTIMED = Timing(1, ())


class Tally:
    """The counts and the per-request values of one load's measured requests.

    Each column has a value for every request, in the order of `add`. Where a request lacks a latency the column holds
    NaN, and where it lacks a count of tokens it holds 0. `goodput` has the thresholds of `load.goodput`.
    """

    def __init__(self, goodput: dict[str, float] | None = None, slack: float = 2) -> None:
        self.goodput = goodput
        self.slack = slack
        """Input tokens that a server may add to a request, such as BOS or a chat template."""
        self.has_starts = True
        """False if the client does not report when each request was sent."""
        self.is_steady = False
        """Whether other requests kept the load on before and after these."""
        self.objection: str | None = None
        """The reason why the client's run is invalid, if it is."""
        self.notes: list[str] = []
        """Remarks of the client, which become caveats of the point."""
        self.completed = self.failed = self.uncounted = self.empty = self.chunks = 0
        """Of the completed requests, the `uncounted` came without token counts, and the `empty` without tokens."""
        self.doubtful = 0
        """The number of responses whose first token cannot be distinguished from an empty event."""
        self.timed = self.whole = 0
        """The number of responses that were long enough to be streamed, and of those that still arrived all at once."""
        self.bunched = 0
        """The number of responses most of whose events arrived together, as through a buffer."""
        self.idle_s = 0.0
        """In a steady load at a concurrency: the time that streams spent between two requests."""
        self.processes = 0
        """The number of processes with which the built-in client sent the load."""
        self.peak = 0
        """The most requests that the built-in client had in flight."""
        self.pauses: list[tuple[float, float]] = []
        """The start and the length in seconds of each pause in which the built-in client did not run."""
        self.traffic: Counter[str] = Counter()
        """The most that the servers can have counted of the built-in client's traffic, whether measured or not.

        It has `requests`, `input` and `output` tokens, and of the unmeasured first turns `openings` and their
        `opening_tokens`. `unknown_input` counts the requests whose input length is not known.
        """
        self.cpu_s = self.cpu_share = self.send_lag_ms = 0.0
        self.start, self.end = math.inf, -math.inf
        self.opened_at = math.inf
        """When the first measured request was sent, whether or not it ended."""
        self.dues, self.sends, self.ends = array("d"), array("d"), array("d")
        """When each request was scheduled, when it was sent and when it ended, in seconds since the epoch."""
        self.longest_gaps, self.gap_ends = array("d"), array("d")
        """The longest time between two chunks of each request, and when that wait ended."""
        self.ttft, self.tpot, self.e2e = array("d"), array("d"), array("d")
        """The latencies of each request, in milliseconds."""
        self.inputs, self.outputs, self.good = array("d"), array("d"), array("d")
        """The input and output tokens of each request, and 1 if the request counts towards goodput."""
        self.errors: Counter[str] = Counter()
        self.asked: Counter[str] = Counter(input=0, output=0)
        """The tokens that were asked for, in all."""
        self.off: Counter[str] = Counter(input=0, output=0)
        """The summed absolute differences between the tokens that were asked for and those that were counted."""
        self.lag: Counter[int] = Counter()
        """A histogram of the milliseconds for which each chunk can have waited for the built-in client."""
        self.itl_parts: list[Counter[int]] = []
        """A histogram of ITL, in steps of `ITL_STEP_MS`, for each equal part of the load. Gaps are too many to keep."""
        self.requests_per_part = 1

    @property
    def has_client_input_counts(self) -> bool:
        """Whether the input counts are the client's, not the server's, as with the one client without start times."""
        return not self.has_starts

    @property
    def input_tokens(self) -> int:
        return int(sum(self.inputs))

    @property
    def output_tokens(self) -> int:
        return int(sum(self.outputs))

    @property
    def in_flight_s(self) -> list[float]:
        """The time from each request's real send to its end."""
        return [end - send for send, end in zip(self.sends, self.ends)]

    @property
    def itl(self) -> Counter[int]:
        return pooled(self.itl_parts)

    @property
    def was_not_streamed(self) -> bool:
        """Whether most responses were not streamed, so that TTFT, TPOT and ITL cannot be measured."""
        return self.whole > self.timed / 2

    def add(self, request: Record, timing: Timing = _UNTIMED) -> None:
        end, waited = request["start"] + request["e2e_ms"] / 1000, request.get("send_lag_ms") or 0
        self.start, self.end = min(self.start, request["start"]), max(self.end, end)
        self.sends.append(request["start"] + waited / 1000)
        self.dues.append(request["start"])
        self.ends.append(end)
        longest_s = max(timing.gaps_s, default=0)
        self.longest_gaps.append(longest_s)
        self.gap_ends.append(end - sum(timing.gaps_s[timing.gaps_s.index(longest_s) + 1 :]) if longest_s else end)
        self.send_lag_ms = max(self.send_lag_ms, waited)
        counted = request["input_tokens"] is not None and request["output_tokens"] is not None
        if request["error"]:
            self.failed += 1
            self.errors[request["error"]] += 1
        else:
            self.completed += 1
            if not counted:
                self.uncounted += 1
        served = request if counted and not request["error"] else {}
        for column, name in ((self.ttft, "ttft_ms"), (self.tpot, "tpot_ms"), (self.e2e, "e2e_ms")):
            column.append(math.nan if served.get(name) is None else served[name])
        self.inputs.append(served.get("input_tokens", 0))
        self.outputs.append(served.get("output_tokens", 0))
        thresholds = (self.goodput or {}).items()
        self.good.append(bool(served) and all((served[name] or 0) <= most_ms for name, most_ms in thresholds))
        if served:
            self._check_lengths(served)
            self._add_gaps(served, timing)

    def _check_lengths(self, request: Record) -> None:
        if not request["output_tokens"] or request["ttft_ms"] is None:
            self.empty += 1
        for side, slack in (("input", self.slack), ("output", 0)):
            if asked := request.get(f"asked_{side}"):
                off = abs(request[f"{side}_tokens"] - asked)
                self.asked[side] += asked
                self.off[side] += off if off > slack else 0

    def _add_gaps(self, request: Record, timing: Timing) -> None:
        chunks, tokens = request.get("chunks") or 0, request["output_tokens"]
        self.chunks += chunks
        if tokens >= _TIMED_FROM_TOKENS:
            self.timed += 1
            if (request["tpot_ms"] or 0) < _FASTEST_TPOT_MS:
                self.whole += 1
            if chunks > 2 * (len(timing.gaps_s) + 1):
                self.bunched += 1
        if not timing.gaps_s:
            return
        scale, histogram = 1000 / ITL_STEP_MS, self._current_part()
        if timing.tokens is None:
            histogram.update(map(round, map(scale.__mul__, timing.gaps_s)))
            return
        for gap_s, count in zip(timing.gaps_s, timing.tokens):
            histogram[round(scale * gap_s / count)] += count

    def _current_part(self) -> Counter[int]:
        """Return the ITL histogram for the latest request. When there are too many, merge them in pairs."""
        while (part := (len(self.ends) - 1) // self.requests_per_part) >= _ITL_PARTS:
            self.itl_parts = [pooled(self.itl_parts[at : at + 2]) for at in range(0, len(self.itl_parts), 2)]
            self.requests_per_part *= 2
        while len(self.itl_parts) <= part:
            self.itl_parts.append(Counter())
        return self.itl_parts[part]

    def merge(self, other: Tally) -> None:
        """Add the tally of another process that sent a share of the same load."""
        for name in _SUMS + _COLUMNS:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        for name in _COUNTERS:
            getattr(self, name).update(getattr(other, name))
        for name in ("cpu_share", "send_lag_ms", "end"):
            setattr(self, name, max(getattr(self, name), getattr(other, name)))
        self.start, self.opened_at = min(self.start, other.start), min(self.opened_at, other.opened_at)
        self.slack = max(self.slack, other.slack)
        fewer, self.itl_parts = sorted([self.itl_parts, other.itl_parts], key=len)
        for at, part in enumerate(fewer):
            self.itl_parts[at * len(self.itl_parts) // len(fewer)].update(part)

    def to_dict(self) -> dict[str, Any]:
        return {
            **vars(self),
            **{name: getattr(self, name).tolist() for name in _COLUMNS},
            **{name: list(getattr(self, name).items()) for name in _COUNTERS},
            "itl_parts": [list(part.items()) for part in self.itl_parts],
        }

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Tally:
        tally = cls()
        vars(tally).update(data)
        vars(tally).update({name: array("d", data[name]) for name in _COLUMNS})
        vars(tally).update({name: Counter(dict(data[name])) for name in _COUNTERS})
        tally.itl_parts = [Counter(dict(part)) for part in data["itl_parts"]]
        return tally


def pooled(histograms: Iterable[Counter[Any]]) -> Counter[Any]:
    """Return the sum of the histograms."""
    total: Counter[Any] = Counter()
    for histogram in histograms:
        total.update(histogram)
    return total
