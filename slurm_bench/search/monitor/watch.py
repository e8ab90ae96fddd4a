"""Watch a load as it runs, and signal the client to end it once it has shown what it was sent for.

`Watch.signal` is one of the four signals below. They are plain integers, because the client passes them to its sending
processes in shared memory. The client stops watching at the first signal that ends the load.
"""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Sequence
from itertools import chain

from slurm_bench.contract.conditions import Condition
from slurm_bench.contract.plan import LoadPlan
from slurm_bench.contract.search import (
    ANSWER_SIGMAS,
    VERDICT_SIGMAS,
    Estimate,
    LoadEstimates,
    TrialKind,
    WatchOrder,
    estimated_excess,
)
from slurm_bench.metrics import compute, intervals, overload
from slurm_bench.metrics.records import record
from slurm_bench.metrics.tally import Tally
from slurm_bench.search.monitor import projection
from slurm_bench.search.monitor.estimates import Estimator
from slurm_bench.search.monitor.snapshots import RequestSnapshot

KEEP_SENDING = 0
"""Keep sending: nothing is decided yet."""
FINISH_AS_POINT = 1
"""The metrics are precise enough. End the load in order, so that it is a valid point, only a shorter one."""
STOP_SENDING = 2
"""Abort the trial: send nothing more, but let the requests in flight run to their end. Its metrics are estimates."""
CLOSE_STREAMS = 3
"""Abort the trial faster: send nothing more, and close each stream as soon as it has a token."""

_MAX_UNCLEAR_WAVES = 4
"""A verdict trial that stays unclear ends after this many waves."""
_MIN_UNCLEAR_WAVES = 2
"""It ends after only this many, if they hold `_ENOUGH_REQUESTS`."""
_ENOUGH_REQUESTS = 60
"""The number of requests after which an unclear verdict trial may end before `_MAX_UNCLEAR_WAVES`."""
_MIN_WAVE_AT_A_RATE = 8
"""At a rate, a wave has at least this many requests."""
_WAVES_TO_PASS_A_RATE = 3
"""No rate passes before this many waves have ended, as an overload takes time to show."""
_STEEP_OVERLOAD = 0.75
"""Before that, an overload ends the trial only if latency grows by this many seconds in each second."""
_MIN_REQUESTS_FOR_OVERLOAD = 100
"""Such an early overload is judged from at least this many first tokens."""
_SERVED_RATE_ERROR = 0.05
"""The relative standard error of the rate that was served under an overload."""
_MIN_REQUESTS_FOR_PRECISION = 8
"""The precision of a load is first checked after this many requests."""
_RECHECK_GROWTH = 1.05
"""It is checked again each time that the number of requests has grown by this factor."""


class Watch:
    """Decides when one load ends. Without an `order` from a search, it only ends a load that has its `precision`."""

    def __init__(self, load: LoadPlan, order: WatchOrder | None) -> None:
        self.signal = KEEP_SENDING
        """What the client is to do, as of the last call of `observe`."""
        self._load = load
        self._order = order
        self._estimator = Estimator(bool(load.rate), order.drift if order else {})
        self._ended: list[RequestSnapshot] = []
        self._was_precise = False
        self._requests_at_last_check = 0
        self._estimates_at_abort: LoadEstimates | None = None

    def observe(self, ended: Iterable[RequestSnapshot], in_flight: Iterable[RequestSnapshot]) -> None:
        """Update `signal`, given the measured requests that have ended since the last call, and all those in flight."""
        self._update(ended, list(in_flight))
        if self._order and self._estimator.requests and self._load.is_steady:
            self.signal = self._decide(self._order)
        elif not self._order and self._is_precise():
            self.signal = FINISH_AS_POINT

    def conclude(self, ended: Iterable[RequestSnapshot]) -> LoadEstimates:
        """Return the trial's estimates, once every stream has ended.

        An aborted trial keeps the estimates from the moment of the abort, as the servers were emptying after that.
        """
        assert self._order
        self._update(ended, [])
        return self._estimates_at_abort or self._load_estimates(self._order, ran_to_end=True)

    def _update(self, ended: Iterable[RequestSnapshot], in_flight: list[RequestSnapshot]) -> None:
        self._ended += ended
        measured = (request for request in in_flight if request.is_measured)
        requests = sorted(chain(self._ended, measured), key=lambda request: request.due)
        wave = self._load.concurrency
        if self._load.rate:  # Little's law, on the earliest requests: under too high a rate, latency grows without end.
            latencies_s = [request.until - request.due for request in requests[: 2 * _MIN_WAVE_AT_A_RATE]]
            wave = max(_MIN_WAVE_AT_A_RATE, round(self._load.rate * statistics.median(latencies_s or [0])))
        self._estimator.update(requests, in_flight, wave)

    def _decide(self, order: WatchOrder) -> int:
        """Return the signal for a trial. Only a coarse trial may be decided by rough estimates."""
        names = [name for name in Condition(order.where).names if name not in order.settings]
        may_guess = order.kind == TrialKind.COARSE
        metrics = projection.project_metrics(self._estimator, self._load, order, may_guess, names)
        if self._is_hopeless() or self._has_shown_enough(order, metrics, names):
            self._estimates_at_abort = self._load_estimates(order, ran_to_end=False)
            return CLOSE_STREAMS if order.can_close_streams else STOP_SENDING
        is_within = estimated_excess(order.where, metrics, order.settings, VERDICT_SIGMAS).most < 0
        return FINISH_AS_POINT if order.kind == TrialKind.FULL and is_within and self._is_precise() else KEEP_SENDING

    def _is_hopeless(self) -> bool:
        """Return whether the load is overloaded, or has so many failures that no later request could make it valid."""
        failed = sum(request.failed for request in self._ended)
        total = max(self._load.requests or 0, len(self._estimator.requests))
        is_overloaded = self._overload_slope() > (0 if self._can_judge_rate() else _STEEP_OVERLOAD)
        return failed > self._load.tolerance.failed_requests * total or is_overloaded

    def _has_shown_enough(self, order: WatchOrder, metrics: dict[str, Estimate], names: Sequence[str]) -> bool:
        """Return whether a trial of this kind can be aborted. `names` are the metrics in the SLO."""
        estimator = self._estimator
        # A clear breach ends any trial. Nothing else aborts a full trial, and its breach must be clearer.
        if order.kind == TrialKind.FULL:
            return estimated_excess(order.where, metrics, order.settings, ANSWER_SIGMAS).least > 0
        excess = estimated_excess(order.where, metrics, order.settings, VERDICT_SIGMAS)
        if excess.least > 0:
            return True
        if not self._can_judge_rate():
            return False
        # A coarse trial ends at its first estimate. It also needs a TPOT, or it has no throughput to show a peak.
        is_estimated = all(name in metrics and metrics[name].is_two_sided for name in names)
        if order.kind == TrialKind.COARSE:
            tpots = estimator.estimate("tpot", may_guess=True).values()
            has_tpot = estimator.waves("e2e") > 0 or any(tpot.is_two_sided for tpot in tpots)
            if has_tpot and (excess.most < 0 or is_estimated):
                return True
        # A clear pass ends the trial once a wave has begun to decode. By then the KV cache is as full as it gets.
        if excess.most < 0 and estimator.waves("ttft") >= 1:
            return True
        # A trial that stays unclear ends after a few waves.
        latencies = projection.latencies_behind(names) if is_estimated else []
        waves = min(map(estimator.waves, latencies or ["e2e"]))
        has_enough_requests = waves * estimator.wave >= _ENOUGH_REQUESTS
        return waves >= (_MIN_UNCLEAR_WAVES if has_enough_requests else _MAX_UNCLEAR_WAVES)

    def _is_precise(self) -> bool:
        """Return whether the load has reached its `precision`, by the intervals that its point will report."""
        load, ended = self._load, self._estimator.counted("e2e")
        next_check = max(_MIN_REQUESTS_FOR_PRECISION, _RECHECK_GROWTH * self._requests_at_last_check)
        if load.precision and len(ended) >= next_check:
            self._requests_at_last_check = len(ended)
            tally = _make_tally(ended, load.is_steady)
            metrics = compute.compute_metrics(tally, load.concurrency, load.is_open)
            ci95 = intervals.confidence_intervals(tally, metrics, load.concurrency, load.is_open)
            self._was_precise = intervals.worst_relative_width(metrics, ci95) <= load.precision
        return self._was_precise

    def _can_judge_rate(self) -> bool:
        """Return whether the load has run for long enough to show if the servers keep up. True at a concurrency."""
        return not self._load.rate or self._estimator.waves("e2e") >= _WAVES_TO_PASS_A_RATE

    def _overload_slope(self) -> float:
        """Return the seconds by which latency grows in each second if the servers are overloaded, and else 0."""
        if not self._load.rate:
            return 0
        if self._can_judge_rate():
            served = [
                overload.Served(request.due, first - request.due, request.until - first, request.output_tokens or 1)
                for request in self._estimator.counted("e2e")
                if (first := request.first_token_at) and not request.failed
            ]
        else:  # Under far too high a rate, TTFT alone shows the overload long before a wave of requests has ended.
            begun = self._estimator.final_prefix("ttft")
            served = [overload.Served(r.due, r.first_token_at - r.due, 0, 1) for r in begun if r.first_token_at]
            if len(served) < _MIN_REQUESTS_FOR_OVERLOAD:
                return 0
        growth = overload.latency_growth(served)
        return growth.slope if growth.is_overload else 0

    def _load_estimates(self, order: WatchOrder, ran_to_end: bool) -> LoadEstimates:
        """Return all that the trial has shown so far. Rough estimates fill in for the metrics that have no other."""
        estimator, slo_names = self._estimator, Condition(order.where).names
        metrics = projection.project_metrics(estimator, self._load, order, may_guess=True)
        if order.kind != TrialKind.COARSE:  # The SLO's metrics keep the estimates by which the trial was decided.
            decisive = projection.project_metrics(estimator, self._load, order, may_guess=False)
            metrics |= {name: decisive[name] for name in slo_names if name in decisive}
        is_overloaded = self._overload_slope() > 0
        if is_overloaded:  # The rate of first tokens is the rate that was served.
            firsts = sorted(request.first_token_at for request in estimator.requests if request.first_token_at)
            served = Estimate((len(firsts) - 1) / (firsts[-1] - firsts[0]), _SERVED_RATE_ERROR, _SERVED_RATE_ERROR)
            metrics = {**projection.without_throughputs(metrics), "requests_per_s": served}
        elif not (ran_to_end or self._can_judge_rate()):
            metrics = projection.without_throughputs(metrics, keep=slo_names)
        return LoadEstimates(metrics, estimator.drift, ran_to_end, falls_behind=is_overloaded)


def _make_tally(requests: Iterable[RequestSnapshot], is_steady: bool) -> Tally:
    tally = Tally()
    tally.is_steady = is_steady
    for request in requests:
        ttft_s = request.first_token_at and request.first_token_at - request.due
        line = record(request.due, ttft_s, request.until - request.due, request.input_tokens, request.output_tokens)
        tally.add({**line, "tpot_ms": request.tpot_ms, "error": "failed" if request.failed else None})
    return tally
