"""Compute the steady throughput of a load with `window: whole`, by leaving out its ramp-up and its drain."""

from __future__ import annotations

import math
import statistics

from slurm_bench.metrics.tally import Tally

Timeline = list[tuple[float, int]]
_FULL_SHARE = 0.95
"""A load is fully on while this share of its concurrency is in flight."""
_ROUNDING_S = 1e-5
"""A client's next send may be stamped up to this long before the end that freed its stream, by rounding."""


def in_flight(tally: Tally) -> Timeline:
    """Return each moment at which a request was sent or ended, with the number of requests in flight after it."""
    edges = sorted([(send + _ROUNDING_S, 1) for send in tally.sends] + [(end, -1) for end in tally.ends])
    count = 0
    for at, (moment, step) in enumerate(edges):
        count += step
        edges[at] = moment, count
    return edges


def _window_at_concurrency(tally: Tally, timeline: Timeline, concurrency: int) -> tuple[float, float] | None:
    """Return the first and the last moment at which the load was fully on."""
    if max(tally.sends) + _ROUNDING_S < min(tally.ends):  # No request took the place of another.
        return None
    full = [at for at, (_, count) in enumerate(timeline[:-1]) if count >= _FULL_SHARE * concurrency]
    return (timeline[full[0]][0], timeline[full[-1] + 1][0]) if full else None


def _window_at_rate(tally: Tally) -> tuple[float, float] | None:
    """Return the time from one median latency after the first send to the last send, if it is at least that long."""
    latency = statistics.median(tally.in_flight_s)
    begin, end = min(tally.sends) + latency, max(tally.sends)
    return (begin, end) if end - begin >= latency else None


def _share_within(first: float, last: float, begin: float, end: float) -> float:
    """Return the share of the time from `first` to `last` that lies in the window from `begin` to `end`."""
    if last <= first:
        return float(begin < last <= end)
    return max(0.0, min(last, end) - max(first, begin)) / (last - first)


def throughput(tally: Tally, timeline: Timeline, concurrency: int, is_open: bool) -> tuple[float, float] | None:
    """Return the input and the output tokens per second while the load was fully on, or None if it never was.

    A request that crosses an end of that window counts in part. `timeline` is the result of `in_flight`.
    """
    if not tally.completed or not tally.has_starts:
        return None
    window = _window_at_rate(tally) if is_open else _window_at_concurrency(tally, timeline, concurrency)
    if not window or window[1] <= window[0]:
        return None
    inputs = outputs = 0.0
    for at, (send, end) in enumerate(zip(tally.sends, tally.ends)):
        decoding_s = (tally.e2e[at] - tally.ttft[at]) / 1000
        inputs += tally.inputs[at] * _share_within(send, end, *window)
        if not math.isnan(decoding_s):
            outputs += tally.outputs[at] * _share_within(end - decoding_s, end, *window)
    seconds = window[1] - window[0]
    return inputs / seconds, outputs / seconds
