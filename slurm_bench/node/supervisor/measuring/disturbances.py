"""Detect what disturbed a measurement. docs/methods/measuring.md has the rules."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from slurm_bench.contract.plan import LoadPlan
from slurm_bench.metrics.distribution import summary
from slurm_bench.metrics.tally import Tally
from slurm_bench.node.supervisor.measuring.readings import Readings
from slurm_bench.node.supervisor.nodes.agents import Incident

Cause = Literal["strangers", "pause", "silence", "kernel", "client", "stall"]
HINTS: dict[Cause, str] = {
    "strangers": "Look for the other client in the servers' logs, or protect them with `api-key`. Then rerun.",
    "pause": "The job was suspended, or its node was short of CPUs or memory. Rerun.",
    "silence": "The node was frozen, or cut off from the first node. Rerun.",
    "kernel": "Raise load.warmup, or turn on the engine's own precompilation. A rerun finds the kernel in its cache.",
    "client": "Raise load.client.processes, and give the job the cores for them with the cluster's cpus_per_gpu.",
    "stall": "Read the servers' logs for that moment. Then rerun.",
}
_PAUSE_SHARE, _STALL_SHARE = 0.005, 0.02
"""Pauses and stalls are ignored up to these shares of the point, as they move no metric by 1% and 2%."""
_LONG_PAUSE_S = 5
"""A pause of more seconds than this distorts the tail latencies, however long the point is."""
_STALL_S, _STALL_FACTOR = 1, 5
"""A wait is a stall if it exceeds the usual wait both by this many seconds and by this factor."""
_HABITUAL_FROM = 3
"""From this many stalls in one measurement, the servers count as slow and not as disturbed."""
_HEALTH_CHECK_TOKENS, _TOKEN_SHARE = 16, 0.01
"""The tolerance for traffic that is not ours: tokens for each extra request, and a share of our own.

A router's health checks may be counted as requests, but have next to no tokens.
"""
_CLIENT_TEST_REQUESTS = 2
"""The requests that an external client may send beyond the load and its warm-up."""
_BUSY_CORE, _LAG_MS = 0.85, 20
"""The client is the bottleneck above this share of a core, or if its median lag in reading chunks is higher."""


class Disturbance(NamedTuple):
    cause: Cause
    what: str
    """A description that completes the sentence `The measurement was disturbed: ...`."""


class _Traffic(NamedTuple):
    requests: float
    input: float
    output: float


def _our_traffic(tally: Tally, load: LoadPlan) -> _Traffic | None:
    """Return an upper bound on our own traffic as the servers count it, or None if that is not known."""
    if sent := tally.traffic:
        return _Traffic(sent["requests"], math.inf if sent["unknown_input"] else sent["input"], sent["output"])
    if load.client == "custom" or not (load.sets_lengths and load.isl and load.osl):
        return None
    requests = len(tally.ends) + load.warmup + _CLIENT_TEST_REQUESTS
    longest_input = max(load.isl + tally.slack, *tally.inputs, 0)
    return _Traffic(requests, requests * longest_input, requests * load.osl)


def _foreign_traffic(tally: Tally, load: LoadPlan, readings: Readings) -> Iterator[Disturbance]:
    """Yield a disturbance if the servers counted more requests or tokens than we sent."""
    ours = _our_traffic(tally, load)
    if not ours:
        return
    requests, inputs, outputs = readings.server_traffic
    extra_requests = (requests or 0) - ours.requests
    # Without any extra request, the difference may be in how an engine counts tokens.
    slack = _HEALTH_CHECK_TOKENS * extra_requests if extra_requests > 0 else 2 * ours.requests + _HEALTH_CHECK_TOKENS
    for side, counted, sent in (("input", inputs, ours.input), ("output", outputs, ours.output)):
        if counted is not None and counted > sent * (1 + _TOKEN_SHARE) + slack:
            counts = f"{counted:,.0f} {side} tokens where ours had {sent:,.0f}"
            if extra_requests > 0:
                counts = f"{requests:,.0f} requests where we sent {ours.requests:,.0f}, and {counts}"
            yield Disturbance("strangers", f"someone else sent requests (the servers counted {counts})")
            return
    has_token_counts = inputs and outputs and math.isfinite(ours.input)
    if extra_requests > _TOKEN_SHARE * ours.requests and not has_token_counts:
        counts = f"the servers counted {requests:,.0f} where we sent {ours.requests:,.0f}"
        yield Disturbance("strangers", f"someone else sent requests ({counts})")


def _long_waits(tally: Tally, load: LoadPlan) -> Iterator[tuple[float, float]]:
    """Yield the start and end of each wait for a token that is far longer than is usual in this load."""
    served = [index for index, ttft in enumerate(tally.ttft) if not math.isnan(ttft)]
    served.sort(key=tally.dues.__getitem__)
    if not served or not tally.has_starts:
        return
    # A long prompt holds up its own first token, and every other stream.
    factor = _STALL_FACTOR * max(tally.inputs) / max(statistics.median(tally.inputs[index] for index in served), 1)
    usual_gap_s = sorted(tally.longest_gaps[index] for index in served)[len(served) // 4]
    usual_ttft_s = statistics.median(tally.ttft[index] for index in served) / 1000
    is_burst = not load.is_open and not (load.is_steady and load.warmup)
    for position, index in enumerate(served):
        if (gap_s := tally.longest_gaps[index]) > max(_STALL_S + usual_gap_s, factor * usual_gap_s):
            yield tally.gap_ends[index] - gap_s, tally.gap_ends[index]
        is_our_burst = load.trace_sha256 or (is_burst and position < load.concurrency)
        ttft_s = tally.ttft[index] / 1000
        if not is_our_burst and ttft_s > max(_STALL_S + usual_ttft_s, factor * usual_ttft_s):
            yield tally.dues[index], tally.dues[index] + ttft_s


def _stalls_s(tally: Tally, load: LoadPlan) -> list[float]:
    """Return the longest wait of each stall, in seconds. Waits that overlap belong to one stall."""
    episodes: list[float] = []
    until = -math.inf
    for start, end in sorted(_long_waits(tally, load)):
        if start > until:
            episodes.append(0)
        episodes[-1], until = max(episodes[-1], end - start), max(until, end)
    return episodes


def _from_incidents(tally: Tally, incidents: Sequence[Incident]) -> Iterator[Disturbance]:
    """Yield the pauses, silences and kernel compilations during the load that were long enough to matter."""
    client_pauses = [Incident("pause", start + seconds, seconds, "the client") for start, seconds in tally.pauses]
    since_start = [incident for incident in (*incidents, *client_pauses) if incident.at >= tally.start]
    during = [incident for incident in since_start if incident.at - incident.seconds <= tally.end]
    least_s = _PAUSE_SHARE * max(0, tally.end - tally.start)  # A load without requests has no start and no end.
    pauses = [incident for incident in during if incident.cause == "pause"]
    if sum(pause.seconds for pause in pauses) > least_s or any(pause.seconds > _LONG_PAUSE_S for pause in pauses):
        longest = max(pauses, key=lambda pause: pause.seconds)
        yield Disturbance("pause", f"{longest.what} did not run for {longest.seconds:.1f} s")
    for incident in during:
        if incident.cause == "silence" and incident.seconds > min(least_s, _LONG_PAUSE_S):
            yield Disturbance("silence", f"{incident.what} for {incident.seconds:.1f} s")
    kernels = [incident for incident in during if incident.cause == "kernel"]
    ttfts_s = [ttft / 1000 for ttft in tally.ttft if not math.isnan(ttft)]
    if kernels and ttfts_s and max(*tally.longest_gaps, max(ttfts_s) - min(ttfts_s)) > least_s:
        yield Disturbance("kernel", kernels[0].what)


def _client_bottleneck(tally: Tally) -> Iterator[Disturbance]:
    lag_ms = summary(tally.lag)["p50"] or 0
    ttft_ms = statistics.median([ttft for ttft in tally.ttft if not math.isnan(ttft)] or [0])
    if tally.cpu_share > _BUSY_CORE:
        yield Disturbance("client", f"the client was the bottleneck: a process used {tally.cpu_share:.0%} of a core")
    elif lag_ms > max(_LAG_MS, 0.1 * ttft_ms):
        yield Disturbance("client", f"the client was the bottleneck: it read most chunks {lag_ms:.0f} ms late or more")


def find_disturbances(
    tally: Tally, load: LoadPlan, readings: Readings, incidents: Sequence[Incident], simulated: bool = False
) -> list[Disturbance]:
    """Return everything that disturbed one load. A stall comes last, because any other cause would explain it."""
    detected = [*_foreign_traffic(tally, load, readings), *_from_incidents(tally, incidents)]
    if not simulated:  # A simulator responds faster than any GPU, and shares the client's cores.
        detected += _client_bottleneck(tally)
    stalls_s = _stalls_s(tally, load)
    is_habit = len(stalls_s) >= _HABITUAL_FROM or readings.all_metrics()["preemptions"]
    if not is_habit and sum(stalls_s) > _STALL_SHARE * (tally.end - tally.start) > 0:
        what = f"requests waited {max(stalls_s):.1f} s for a token, far longer than others"
        detected.append(Disturbance("stall", what))
    return detected


def remaining_after_retry(first: Sequence[Disturbance], second: Sequence[Disturbance]) -> list[Disturbance]:
    """Return the disturbances that make the second measurement invalid.

    A stall does not if the first measurement had one too: such servers are slow, and not disturbed.
    """
    stalled_before = any(disturbance.cause == "stall" for disturbance in first)
    return [disturbance for disturbance in second if disturbance.cause != "stall" or not stalled_before]
