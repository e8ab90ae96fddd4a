"""Watch a load as it runs, and end it once it has shown what it was sent for."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Sequence
from itertools import chain, takewhile

from slurm_bench.contract import search
from slurm_bench.contract.conditions import Condition
from slurm_bench.contract.plan import LoadPlan
from slurm_bench.contract.search import Estimate, LoadEstimates, TrialKind, WatchOrder
from slurm_bench.metrics import compute, intervals, overload
from slurm_bench.metrics.records import record
from slurm_bench.metrics.tally import Tally
from slurm_bench.search.monitor import projection
from slurm_bench.search.monitor.estimates import Estimator
from slurm_bench.search.monitor.snapshots import RequestSnapshot

GO_ON, FINISH, STOP, CUT = range(4)
"""To finish is to end as a valid load, which is shorter. To stop is to send nothing more, and to cut closes streams."""
_LEAST_WAVE_AT_A_RATE = 8
_PROBE_WAVES, _PROBE_REQUESTS, _MOST_PROBE_WAVES = 2, 60, 4
_WAVES_TO_PASS_A_RATE = 3
_LEAST_REQUESTS = 8
_RECHECK_AFTER = 1.05
_SERVED_ERROR = 0.05
_STEEP_SLOPE, _STEEP_REQUESTS = 0.75, 100


class Watch:
    """Without an `order`, it only ends a load that has reached its `precision`."""

    def __init__(self, load: LoadPlan, order: WatchOrder | None) -> None:
        self.signal = GO_ON
        self._load = load
        self._order = order
        self._estimator = Estimator(bool(load.rate), order.drift if order else {})
        self._ended: list[RequestSnapshot] = []
        self._requests: list[RequestSnapshot] = []
        self._is_precise_yet = False
        self._precision_checked_at = 0
        self._ended_early_with: LoadEstimates | None = None

    def see(self, ended: Iterable[RequestSnapshot], in_flight: Iterable[RequestSnapshot]) -> None:
        """`ended` are those that are new since the last call."""
        self._take_in(ended, list(in_flight))
        if self._order and self._requests and self._load.is_steady:
            self.signal = self._decide(self._order)
        elif not self._order and self._is_precise():
            self.signal = FINISH

    def conclude(self, ended: Iterable[RequestSnapshot]) -> LoadEstimates:
        """Once every stream has ended. After an early end the server was emptying, so that moment counts."""
        assert self._order
        self._take_in(ended, [])
        return self._ended_early_with or self._reading(self._order, is_whole=True)

    def _take_in(self, ended: Iterable[RequestSnapshot], in_flight: list[RequestSnapshot]) -> None:
        self._ended += ended
        measured = (request for request in in_flight if request.is_measured)
        self._requests = sorted(chain(self._ended, measured), key=lambda request: request.due)
        wave = self._load.concurrency
        if self._load.rate:  # By the earliest requests: under too high a rate, latency grows without end.
            earliest = [request.until - request.due for request in self._requests[: 2 * _LEAST_WAVE_AT_A_RATE]]
            wave = max(_LEAST_WAVE_AT_A_RATE, round(self._load.rate * statistics.median(earliest or [0])))
        self._estimator.see(self._requests, in_flight, wave)

    def _figures(self, order: WatchOrder, names: Sequence[str] = ()) -> dict[str, Estimate]:
        """With `names`, only those and only what may decide this load. Else all that can be told."""
        self._estimator.may_guess = order.kind == TrialKind.COARSE
        found = projection.project_metrics(self._estimator, self._requests, self._load, order, names)
        if names or order.kind == TrialKind.COARSE:
            return found
        self._estimator.may_guess = True
        named = {name: found[name] for name in Condition(order.where).names if name in found}
        return projection.project_metrics(self._estimator, self._requests, self._load, order) | named

    def _reading(self, order: WatchOrder, is_whole: bool) -> LoadEstimates:
        found, slope = self._figures(order), self._overload()
        if slope:
            firsts = sorted(request.first for request in self._requests if request.first)
            served = Estimate((len(firsts) - 1) / (firsts[-1] - firsts[0]), _SERVED_ERROR, _SERVED_ERROR)
            found = {**projection.without_throughputs(found), "requests_per_s": served}
        elif not (is_whole or self._shows_its_rate()):
            found = projection.without_throughputs(found, but=Condition(order.where).names)
        return LoadEstimates(found, self._estimator.drift, is_whole, falls_behind=bool(slope))

    def _decide(self, order: WatchOrder) -> int:
        names = [name for name in Condition(order.where).names if name not in order.settings]
        found = self._figures(order, names)
        if self._is_lost() or self._has_shown_enough(order, found, names):
            self._ended_early_with = self._reading(order, is_whole=False)
            return CUT if order.can_close_streams else STOP
        is_within = search.excess(order.where, found, order.settings, search.VERDICT_ERRORS).most < 0
        return FINISH if order.kind == TrialKind.FULL and is_within and self._is_precise() else GO_ON

    def _is_lost(self) -> bool:
        """No later request could make the load a valid one."""
        failed = sum(request.failed for request in self._ended)
        most = max(self._load.requests or 0, len(self._requests))
        is_overloaded = self._overload() > (0 if self._shows_its_rate() else _STEEP_SLOPE)
        return failed > self._load.tolerance.failed_requests * most or is_overloaded

    def _has_shown_enough(self, order: WatchOrder, found: dict[str, Estimate], names: Sequence[str]) -> bool:
        if order.kind == TrialKind.FULL:
            return search.excess(order.where, found, order.settings, search.ANSWER_ERRORS).least > 0
        excess = search.excess(order.where, found, order.settings, search.VERDICT_ERRORS)
        if excess.least > 0:
            return True
        if not self._shows_its_rate():
            return False
        is_estimated = all(name in found and found[name].is_two_sided for name in names)
        if order.kind == TrialKind.COARSE:  # Without a pace it has no throughput, and a peak would go unseen.
            paces = self._estimator.latency("tpot").values()
            has_pace = self._estimator.waves("e2e") > 0 or any(pace.is_two_sided for pace in paces)
            if has_pace and (excess.most < 0 or is_estimated):
                return True
        latencies = projection.latencies_of(names) if is_estimated else []
        waves = min(map(self._estimator.waves, latencies or ["e2e"]))
        if excess.most < 0 and self._estimator.waves("ttft") >= 1:  # By then the KV cache is as full as it gets.
            return True
        requests = waves * self._estimator.wave
        return waves >= _MOST_PROBE_WAVES or (waves >= _PROBE_WAVES and requests >= _PROBE_REQUESTS)

    def _is_precise(self) -> bool:
        """By the intervals that the point will report."""
        load, known = self._load, self._estimator.known("e2e")
        if load.precision and len(known) >= max(_LEAST_REQUESTS, _RECHECK_AFTER * self._precision_checked_at):
            self._precision_checked_at = len(known)
            tally = _tally_of(known, load.is_steady)
            measured = compute.compute_metrics(tally, load.concurrency, load.is_open)
            widths = intervals.confidence_intervals(tally, measured, load.concurrency, load.is_open)
            self._is_precise_yet = intervals.least_precise(measured, widths) <= load.precision
        return self._is_precise_yet

    def _shows_its_rate(self) -> bool:
        """Whether the load has run for long enough to show if the servers keep up with its rate."""
        return not self._load.rate or self._estimator.waves("e2e") >= _WAVES_TO_PASS_A_RATE

    def _overload(self) -> float:
        """Under far too high a rate, the first tokens show it long before a wave of requests has ended."""
        if not self._load.rate:
            return 0
        if not self._shows_its_rate():
            begun = list(takewhile(lambda request: request.knows("ttft"), self._requests))
            waits = [overload.Served(one.due, one.first - one.due, 0, 1) for one in begun if one.first]
            return overload.slope(waits) if len(waits) >= _STEEP_REQUESTS else 0
        known = self._estimator.known("e2e")
        return overload.slope(
            overload.Served(one.due, one.first - one.due, one.until - one.first, one.output_tokens or 1)
            for one in known
            if one.first and not one.failed
        )


def _tally_of(requests: Iterable[RequestSnapshot], is_steady: bool) -> Tally:
    tally = Tally()
    tally.is_steady = is_steady
    for request in requests:
        ttft_s = request.first and request.first - request.due
        line = record(request.due, ttft_s, request.until - request.due, request.input_tokens, request.output_tokens)
        tally.add({**line, "tpot_ms": request.tpot_ms, "error": "failed" if request.failed else None})
    return tally
