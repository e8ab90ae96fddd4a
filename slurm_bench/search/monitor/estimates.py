"""Estimate, from the requests so far, the latency statistics that a load of full length would measure.

An estimate is of one of three sorts:

- *Measured*, from the requests whose latency is final. Its error has a part for the spread between requests, and a part
  for the drift between waves.
- *Rough*, guessed from requests that have only begun, while there is no measured estimate.
- A *lower bound*, from requests that are still waiting. It replaces either of the others if it is clearly higher.

All spreads and errors are those of the latency's logarithm, so 0.03 is about 3%.
"""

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
"""The latencies that can be estimated while a load runs."""
_QUANTILES: dict[str, float | None] = {"mean": None, **{f"p{percent}": percent / 100 for percent in PERCENTILES}}
"""The statistics that are estimated, each with its quantile. The mean has none."""
_NORMAL = statistics.NormalDist()
_PRIOR_SPREAD = {"ttft": 0.15, "tpot": 0.03, "e2e": 0.05}
"""The standard deviation between requests that is assumed until the requests show better."""
_PRIOR_DRIFT = {"ttft": 0.02, "tpot": 0.01, "e2e": 0.01}
"""The standard deviation between waves that is assumed until the waves show better."""
_PRIOR_FREEDOM = 2
"""The weight of those two priors, in degrees of freedom."""
_ARRIVALS_DRIFT = 1.0
"""At a rate, the number in flight wanders by its square root. Latency follows it by this factor, which adds drift."""
_ROUGH_ERROR = {"ttft": 0.3, "tpot": 0.12, "e2e": 0.15}
"""The standard error of a rough estimate."""
_MIN_TO_GUESS = 3
"""A rough estimate needs this many requests, or a whole wave if that is fewer."""
_MIN_BATCH = 8
"""Estimates are updated after batches of at least this many requests, or a whole wave if that is fewer."""
_BATCHES_PER_WAVE = 4
"""Estimates are updated at most this many times in a wave."""
_LOWER_BOUND_ERROR = 0.12
"""The least error of a lower bound. Near the SLO, the latency itself will soon be known, and says more than a bound."""
_OVERDUE = 1.3
"""A request that has waited for this multiple of the measured p90 puts the measured estimates in doubt."""
_MIN_MS = 1e-3
"""Shorter latencies are raised to this, so that they have a logarithm."""


def _log(milliseconds: float) -> float:
    return math.log(max(milliseconds, _MIN_MS))


def _statistic(values: Distribution, quantile: float | None) -> float:
    return max(values.mean if quantile is None else values.quantile(quantile), _MIN_MS)


def _latencies_ms(latency: str, requests: Sequence[RequestSnapshot]) -> list[float]:
    return [ms for request in requests if (ms := request.at_least_ms(latency)) is not None]


class _Sample:
    """The values of one latency, in the order of the requests, of which `wave` run together.

    `earlier` is the drift that earlier trials have shown, and `prior_drift` is the drift that is assumed beforehand.
    """

    def __init__(self, latency: str, values: list[float], wave: int, earlier: Drift, prior_drift: float) -> None:
        self._values = Distribution(Counter(values))
        logs = [_log(value) for value in values]
        mean = statistics.fmean(logs)
        spread_squares = _PRIOR_FREEDOM * _PRIOR_SPREAD[latency] ** 2 + sum((value - mean) ** 2 for value in logs)
        self._spread = math.sqrt(spread_squares / (_PRIOR_FREEDOM + len(logs) - 1))
        self.drift = self._measure_drift([logs[at : at + wave] for at in range(0, len(logs) - wave + 1, wave)])
        drift_squares = _PRIOR_FREEDOM * prior_drift**2 + earlier.squares + self.drift.squares
        freedom = _PRIOR_FREEDOM + earlier.freedom + self.drift.freedom
        self._drift_error = math.sqrt(drift_squares / freedom / max(1, len(logs) / wave))

    def _measure_drift(self, waves: list[list[float]]) -> Drift:
        """Return the variation between the means of the waves that the spread between requests does not explain."""
        if len(waves) < 2:
            return Drift()
        unexplained = statistics.variance(map(statistics.fmean, waves)) - self._spread**2 / len(waves[0])
        return Drift(max(unexplained, 0) * (len(waves) - 1), len(waves) - 1)

    def _sampling_errors(self, quantile: float | None, value: float) -> tuple[float, float]:
        """Return the errors, downward and upward, that a statistic with this value has from the number of requests."""
        values = self._values
        if quantile is None:
            error = max(self._spread, values.std / max(values.mean, _MIN_MS)) / math.sqrt(values.size)
            return error, error
        share_above = (values.count_above(value) + 0.5) / (values.size + 1)
        share_error = math.sqrt(share_above * (1 - share_above) / values.size)
        if_normal = self._spread * share_error / _NORMAL.pdf(_NORMAL.inv_cdf(share_above))
        # Woodruff's interval, read at two errors, sees a gap in the distribution that the normal curve does not.
        reach = 2 * share_error
        down = (_log(value) - _log(values.quantile(quantile - reach))) / 2
        up = (_log(values.quantile(quantile + reach)) - _log(value)) / 2
        return max(down, if_normal / 2), max(up, if_normal if share_above < reach else if_normal / 2)

    def estimate(self, quantile: float | None) -> Estimate:
        value = _statistic(self._values, quantile)
        down, up = self._sampling_errors(quantile, value)
        return Estimate(value, math.hypot(down, self._drift_error), math.hypot(up, self._drift_error))


class Estimator:
    """Estimates the latencies of one load. `earlier_drift` is what earlier trials have shown, by latency."""

    def __init__(self, is_at_rate: bool, earlier_drift: Mapping[str, Drift]) -> None:
        self.drift: dict[str, Drift] = {}
        """The drift that this load has shown, by latency."""
        self.wave = 1
        """The number of requests that run together."""
        self.requests: Sequence[RequestSnapshot] = ()
        """All measured requests so far, ended or not, in the order of their sends."""
        self._in_flight: Sequence[RequestSnapshot] = ()
        """All requests that are in flight, measured or not."""
        self._is_at_rate = is_at_rate
        self._earlier_drift = earlier_drift
        self._cache: dict[tuple[str, int, int], dict[str, Estimate]] = {}

    def update(self, requests: Sequence[RequestSnapshot], in_flight: Sequence[RequestSnapshot], wave: int) -> None:
        self.requests, self._in_flight, self.wave = requests, in_flight, wave

    def estimate(self, latency: str, may_guess: bool) -> dict[str, Estimate]:
        """Return the best estimate so far of each statistic of a latency. `may_guess` allows rough estimates."""
        best = self._measured(latency)
        if best and not self._has_overdue_request(latency, best["p90"].value):
            return best
        if not best and may_guess:
            best = self._rough(latency)
        for name, bound in self._lower_bounds(latency).items():
            if name not in best or bound.low(2) > best[name].high(1):
                best[name] = bound
        return best

    def good_share(self, goodput: Mapping[str, float]) -> Estimate | None:
        """Return the share of requests that meet the thresholds of `load.goodput`, or None until a wave has ended."""
        ended = self.counted("e2e")
        if len(ended) < self.wave:
            return None
        share = statistics.fmean(request.is_good(goodput) for request in ended)
        error = math.sqrt((1 - share + 1 / len(ended)) / (share * len(ended) + 1))
        return Estimate(share, error, error)

    def final_prefix(self, latency: str) -> list[RequestSnapshot]:
        """Return the requests before the first one whose latency is not final.

        Slow requests end last, so counting the ended ones beyond that request would bias the estimate.
        """
        return list(takewhile(lambda request: request.is_final(latency), self.requests))

    def counted(self, latency: str) -> list[RequestSnapshot]:
        """Return the requests from which a latency is measured: the `final_prefix`, cut to whole batches."""
        final = self.final_prefix(latency)
        return final[: len(final) - len(final) % self._batch]

    def waves(self, latency: str) -> float:
        """Return the number of waves from which a latency is measured."""
        return len(self.counted(latency)) / self.wave

    @property
    def _batch(self) -> int:
        """The number of requests after which the estimates are updated."""
        return max(min(self.wave, _MIN_BATCH), math.ceil(self.wave / _BATCHES_PER_WAVE))

    def _estimate_from(self, latency: str, requests: Sequence[RequestSnapshot]) -> tuple[dict[str, Estimate], Drift]:
        values = _latencies_ms(latency, requests)
        if len(values) < 2:
            return {}, Drift()
        arrivals_drift = _ARRIVALS_DRIFT / math.sqrt(self.wave) if self._is_at_rate else 0
        prior_drift = math.hypot(_PRIOR_DRIFT[latency], arrivals_drift)
        sample = _Sample(latency, values, self.wave, self._earlier_drift.get(latency, Drift()), prior_drift)
        return {name: sample.estimate(quantile) for name, quantile in _QUANTILES.items()}, sample.drift

    def _measured(self, latency: str) -> dict[str, Estimate]:
        counted = self.counted(latency)
        if (key := (latency, len(counted), self.wave)) not in self._cache:
            self._cache[key], self.drift[latency] = self._estimate_from(latency, counted)
        return dict(self._cache[key])

    def _has_overdue_request(self, latency: str, p90_ms: float) -> bool:
        waiting = (request for request in self.requests if not request.is_final(latency))
        return any((request.at_least_ms(latency) or 0) > _OVERDUE * p90_ms for request in waiting)

    def _lower_bounds(self, latency: str) -> dict[str, Estimate]:
        """Return bounds from one more batch of requests, in which a request counts with the time that it has waited."""
        count = len(self.counted(latency)) + self._batch
        if len(self.requests) < count:
            return {}
        bounds, _ = self._estimate_from(latency, self.requests[:count])
        return {name: Estimate(b.value, max(b.down, _LOWER_BOUND_ERROR), UNBOUNDED) for name, b in bounds.items()}

    def _rough(self, latency: str) -> dict[str, Estimate]:
        guesses = self._guesses_ms(latency)
        if len(guesses) < min(self.wave, _MIN_TO_GUESS):
            return {}
        values, error = Distribution(Counter(guesses)), _ROUGH_ERROR[latency]
        return {name: Estimate(_statistic(values, q), error, error, rough=True) for name, q in _QUANTILES.items()}

    def _guesses_ms(self, latency: str) -> list[float]:
        """Guess TTFT from the first few requests, TPOT from the running streams' latest chunks, and e2e from both."""
        if latency == "ttft":
            return _latencies_ms("ttft", self.final_prefix("ttft"))
        tpots_ms = [request.tpot_ms for request in self._in_flight if request.tpot_ms]
        if len(tpots_ms) < sum(1 for request in self._in_flight if request.first_token_at) / 2:
            return []
        if latency == "tpot":
            return tpots_ms
        ttft_ms = statistics.fmean(self._guesses_ms("ttft") or [0])
        lengths = [request.output_tokens or 1 for request in self.requests]
        return [ttft_ms + tpot_ms * (tokens - 1) for tpot_ms, tokens in zip(tpots_ms, cycle(lengths))]
