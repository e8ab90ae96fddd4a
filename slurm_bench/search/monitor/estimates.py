"""From the requests so far to what a load of full length would measure. docs/search.md gives the method."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import cycle, takewhile

from slurm_bench.contract.search import UNBOUNDED, Drift, Estimate
from slurm_bench.metrics.distribution import PERCENTILES, Distribution
from slurm_bench.search.monitor.snapshots import RequestSnapshot

LATENCIES = ("ttft", "tpot", "e2e")
_SHARES: dict[str, float | None] = {"mean": None, **{f"p{percentile}": percentile / 100 for percentile in PERCENTILES}}
_NORMAL = statistics.NormalDist()
# Until the requests show better: how far one lies from the next, and one wave from the next.
_SPREAD = {"ttft": 0.15, "tpot": 0.03, "e2e": 0.05}
_DRIFT = {"ttft": 0.02, "tpot": 0.01, "e2e": 0.01}
_ARRIVALS_DRIFT = 1.0
"""At a rate the number in flight wanders by its square root, and latency follows it."""
_PRIOR_FREEDOM = 2
_ROUGH_ERROR = {"ttft": 0.3, "tpot": 0.12, "e2e": 0.15}
_FEWEST_TO_GUESS, _FEWEST_TO_ESTIMATE, _STEPS_A_WAVE = 3, 8, 4
_FLOOR_ERROR = 0.12
"""Near the limit the figure itself is not far off, and says more than a floor."""
_OVERDUE = 1.3
_LEAST_MS = 1e-3


def _log(milliseconds: float) -> float:
    return math.log(max(milliseconds, _LEAST_MS))


def _statistic(values: Distribution, share: float | None) -> float:
    return max(values.mean if share is None else values.quantile(share), _LEAST_MS)


class _Sample:
    """One latency's values, in the order of the requests. `wave` of them run together."""

    def __init__(self, latency: str, values: list[float], wave: int, earlier: Drift, usual: float) -> None:
        """`usual` is the drift that is expected until the waves show their own."""
        self._latency = latency
        self._values = Distribution(Counter(values))
        logs = [_log(value) for value in values]
        self._spread = self._spread_of(logs)
        self.drift = self._drift_of([logs[at : at + wave] for at in range(0, len(logs) - wave + 1, wave)])
        squares = _PRIOR_FREEDOM * usual**2 + earlier.squares + self.drift.squares
        freedom = _PRIOR_FREEDOM + earlier.freedom + self.drift.freedom
        self._of_waves = math.sqrt(squares / freedom / max(1, len(logs) / wave))

    def _spread_of(self, logs: list[float]) -> float:
        mean = statistics.fmean(logs)
        squares = _PRIOR_FREEDOM * _SPREAD[self._latency] ** 2 + sum((value - mean) ** 2 for value in logs)
        return math.sqrt(squares / (_PRIOR_FREEDOM + len(logs) - 1))

    def _drift_of(self, logs: list[list[float]]) -> Drift:
        if len(logs) < 2:
            return Drift()
        unexplained = statistics.variance(map(statistics.fmean, logs)) - self._spread**2 / len(logs[0])
        return Drift(max(unexplained, 0) * (len(logs) - 1), len(logs) - 1)

    def _of_requests(self, share: float | None, value: float) -> tuple[float, float]:
        """The errors down and up that come of drawing so few requests."""
        values = self._values
        if share is None:
            error = max(self._spread, values.std / max(values.mean, _LEAST_MS)) / math.sqrt(values.size)
            return error, error
        above = (values.count_above(value) + 0.5) / (values.size + 1)
        of_share = math.sqrt(above * (1 - above) / values.size)
        if_normal = self._spread * of_share / _NORMAL.pdf(_NORMAL.inv_cdf(above))
        # Woodruff's interval, read at two errors, sees a gap in the distribution that the normal curve does not.
        reach = 2 * of_share
        down = (_log(value) - _log(values.quantile(share - reach))) / 2
        up = (_log(values.quantile(share + reach)) - _log(value)) / 2
        return max(down, if_normal / 2), max(up, if_normal if above < 2 * of_share else if_normal / 2)

    def estimate(self, share: float | None) -> Estimate:
        value = _statistic(self._values, share)
        down, up = self._of_requests(share, value)
        return Estimate(value, math.hypot(down, self._of_waves), math.hypot(up, self._of_waves))


class Estimator:
    """For one load. `drift` is what earlier ones have shown."""

    def __init__(self, is_open: bool, drift: Mapping[str, Drift]) -> None:
        self.drift: dict[str, Drift] = {}
        self.may_guess = True
        self.wave = 1
        """How many requests run together."""
        self._is_open = is_open
        self._earlier = drift
        self._requests: Sequence[RequestSnapshot] = ()
        self._in_flight: Sequence[RequestSnapshot] = ()
        self._kept: dict[tuple[str, int, int], dict[str, Estimate]] = {}

    def see(self, requests: Sequence[RequestSnapshot], in_flight: Sequence[RequestSnapshot], wave: int) -> None:
        """All measured requests so far, in the order of their sends; and all that are in flight, measured or not."""
        self._requests, self._in_flight, self.wave = requests, in_flight, wave

    @property
    def _step(self) -> int:
        """Estimates are renewed after this many requests."""
        return max(min(self.wave, _FEWEST_TO_ESTIMATE), math.ceil(self.wave / _STEPS_A_WAVE))

    def known(self, latency: str) -> Sequence[RequestSnapshot]:
        """Slow requests end last, so a request counts only once all before it are known too."""
        count = sum(1 for _ in takewhile(lambda request: request.knows(latency), self._requests))
        return self._requests[: count - count % self._step]

    def waves(self, latency: str) -> float:
        return len(self.known(latency)) / self.wave

    def _estimates(self, latency: str, requests: Sequence[RequestSnapshot]) -> tuple[dict[str, Estimate], Drift]:
        values = [ms for request in requests if (ms := request.at_least_ms(latency)) is not None]
        if len(values) < 2:
            return {}, Drift()
        of_arrivals = _ARRIVALS_DRIFT / math.sqrt(self.wave) if self._is_open else 0
        usual = math.hypot(_DRIFT[latency], of_arrivals)
        sample = _Sample(latency, values, self.wave, self._earlier.get(latency, Drift()), usual)
        return {name: sample.estimate(share) for name, share in _SHARES.items()}, sample.drift

    def _measured(self, latency: str) -> dict[str, Estimate]:
        known = self.known(latency)
        if (key := (latency, len(known), self.wave)) not in self._kept:
            self._kept[key], self.drift[latency] = self._estimates(latency, known)
        return dict(self._kept[key])

    def _is_overdue(self, latency: str, usual_ms: float) -> bool:
        waiting = (request for request in self._requests if not request.knows(latency))
        return any((request.at_least_ms(latency) or 0) > _OVERDUE * usual_ms for request in waiting)

    def _floors(self, latency: str) -> dict[str, Estimate]:
        """A request that still waits has taken at least as long as it has waited."""
        count = len(self.known(latency)) + self._step
        estimates, _ = self._estimates(latency, self._requests[:count] if len(self._requests) >= count else ())
        return {
            name: Estimate(found.value, max(found.down, _FLOOR_ERROR), UNBOUNDED) for name, found in estimates.items()
        }

    def _guesses_ms(self, latency: str) -> list[float]:
        """TTFT from the first few requests, and TPOT from the pace of the streams that are running."""
        if latency == "ttft":
            begun = takewhile(lambda request: request.knows("ttft"), self._requests)
            return [ms for request in begun if (ms := request.at_least_ms("ttft")) is not None]
        paced = [request for request in self._in_flight if request.tpot_ms]
        if len(paced) < sum(1 for request in self._in_flight if request.first) / 2:
            return []
        if latency == "tpot":
            return [request.tpot_ms or 0 for request in paced]
        ttft_ms = statistics.fmean(self._guesses_ms("ttft") or [0])
        lengths = [request.output_tokens or 1 for request in self._requests]
        return [ttft_ms + (one.tpot_ms or 0) * (tokens - 1) for one, tokens in zip(paced, cycle(lengths))]

    def _rough(self, latency: str) -> dict[str, Estimate]:
        guesses = self._guesses_ms(latency)
        if len(guesses) < min(self.wave, _FEWEST_TO_GUESS):
            return {}
        values, error = Distribution(Counter(guesses)), _ROUGH_ERROR[latency]
        return {name: Estimate(_statistic(values, share), error, error, rough=True) for name, share in _SHARES.items()}

    def latency(self, latency: str) -> dict[str, Estimate]:
        """By statistic: what was measured, unless the requests that still wait already show more."""
        best = self._measured(latency)
        if best and not self._is_overdue(latency, best["p90"].value):
            return best
        if not best and self.may_guess:
            best = self._rough(latency)
        for name, floor in self._floors(latency).items():
            if name not in best or floor.low(2) > best[name].high(1):
                best[name] = floor
        return best

    def good_share(self, limits: Mapping[str, float]) -> Estimate | None:
        known = self.known("e2e")
        if len(known) < self.wave:
            return None
        share = statistics.fmean(request.is_good(limits) for request in known)
        error = math.sqrt((1 - share + 1 / len(known)) / (share * len(known) + 1))
        return Estimate(share, error, error)
