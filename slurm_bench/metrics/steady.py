"""For a load that was measured whole: the throughput over the time in which it was fully on."""

from __future__ import annotations

import math
import statistics

from slurm_bench.metrics.tally import Tally

Levels = list[tuple[float, int]]
_HELD = 0.95
_ROUNDING_S = 1e-5


def in_flight(tally: Tally) -> Levels:
    """Each moment at which a request was sent or ended, and how many were in flight after it."""
    # A client's next send may be stamped a rounding error before the end that freed its stream.
    edges = sorted([(send + _ROUNDING_S, 1) for send in tally.sends] + [(end, -1) for end in tally.ends])
    level = 0
    for at, (moment, step) in enumerate(edges):
        level += step
        edges[at] = moment, level
    return edges


def _at_a_concurrency(tally: Tally, levels: Levels, concurrency: int) -> tuple[float, float] | None:
    if max(tally.sends) + _ROUNDING_S < min(tally.ends):  # No request took the place of another.
        return None
    full = [at for at, (_, level) in enumerate(levels[:-1]) if level >= _HELD * concurrency]
    return (levels[full[0]][0], levels[full[-1] + 1][0]) if full else None


def _at_a_rate(tally: Tally) -> tuple[float, float] | None:
    latency = statistics.median(end - send for send, end in zip(tally.sends, tally.ends))
    begin, end = min(tally.sends) + latency, max(tally.sends)
    return (begin, end) if end - begin >= latency else None


def _share_within(first: float, last: float, begin: float, end: float) -> float:
    if last <= first:
        return float(begin < last <= end)
    return max(0.0, min(last, end) - max(first, begin)) / (last - first)


def throughput(tally: Tally, levels: Levels, concurrency: int, is_open: bool) -> tuple[float, float] | None:
    """Input and output tokens a second, or None if there was no steady state."""
    if not tally.completed or not tally.has_starts:
        return None
    window = _at_a_rate(tally) if is_open else _at_a_concurrency(tally, levels, concurrency)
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
