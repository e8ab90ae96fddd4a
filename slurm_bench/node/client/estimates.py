"""From the requests so far to what a load of full length would measure. docs/search.md gives the method."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, takewhile

from slurm_bench.contract.search import UNBOUNDED, Drift, Estimate
from slurm_bench.node.client.distribution import PERCENTILES, Distribution
from slurm_bench.node.client.sightings import Sighting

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
_LEAST_ROUGHNESS = 0.2
_FLOOR_ERROR = 0.12
"""Near the limit the figure itself is not far off, and says more than a floor."""
_OVERDUE = 1.3
_UNLIKE = 0.1
_LEAST_MS = 1e-3

Wave = Sequence[Sighting]


def _log(milliseconds: float) -> float:
    return math.log(max(milliseconds, _LEAST_MS))


def _statistic(values: Distribution, share: float | None) -> float:
    return max(values.mean if share is None else values.quantile(share), _LEAST_MS)


class _Sample:
    """One latency's values, by wave. The first meets an empty server all at once, and may be unlike the rest."""

    def __init__(self, latency: str, waves: list[list[float]], full_waves: float, earlier: Drift, usual: float) -> None:
        """`usual` is the drift that is expected until the waves show their own."""
        self._latency = latency
        first, later = waves[0], list(chain(*waves[1:]))
        is_apart = later and abs(_log(statistics.fmean(first)) - _log(statistics.fmean(later))) > _UNLIKE
        self._waves = waves[1:] if is_apart else waves
        self._steady = Distribution(Counter(chain(*self._waves)))
        self._weight = max(1 - 1 / full_waves, 1 / 2) if is_apart else 1
        self._whole = self._weighted(first, later) if is_apart else self._steady
        logs = [[_log(value) for value in wave] for wave in self._waves]
        self._spread = self._spread_of(list(chain(*logs)))
        self.drift = self._drift_of(logs)
        squares = _PRIOR_FREEDOM * usual**2 + earlier.squares + self.drift.squares
        self._of_waves = math.sqrt(squares / (_PRIOR_FREEDOM + earlier.freedom + self.drift.freedom) / len(logs))

    def _weighted(self, first: list[float], later: list[float]) -> Distribution:
        """The first wave counts for as much as it does in a load of full length."""
        each_later = round(len(first) * self._weight / (1 - self._weight))
        counts = Counter({value: n * len(later) for value, n in Counter(first).items()})
        counts.update({value: n * each_later for value, n in Counter(later).items()})
        return Distribution(counts)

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
        steady = self._steady
        if share is None:
            error = max(self._spread, steady.std / max(steady.mean, _LEAST_MS)) / math.sqrt(steady.size)
            return error, error
        above = (steady.count_above(value) + 0.5) / (steady.size + 1)
        of_share = math.sqrt(above * (1 - above) / steady.size)
        if_normal = self._spread * of_share / _NORMAL.pdf(_NORMAL.inv_cdf(above))
        # Woodruff's interval, read at two errors, sees a gap in the distribution that the normal curve does not.
        reach = 2 * self._weight * of_share
        down = (_log(value) - _log(self._whole.quantile(share - reach))) / 2
        up = (_log(self._whole.quantile(share + reach)) - _log(value)) / 2
        return max(down, if_normal / 2), max(up, if_normal if above < 2 * of_share else if_normal / 2)

    def estimate(self, share: float | None) -> Estimate:
        value = _statistic(self._whole, share)
        down, up = self._of_requests(share, value)
        return Estimate(value, math.hypot(down, self._of_waves), math.hypot(up, self._of_waves))


class Estimator:
    """For one load. `drift` is what earlier ones have shown."""

    def __init__(self, is_open: bool, drift: Mapping[str, Drift]) -> None:
        self.drift: dict[str, Drift] = {}
        self.may_guess = True
        self.full_waves = math.inf
        """The length of the load that the estimates are for."""
        self._is_open = is_open
        self._earlier = drift
        self._waves: list[Wave] = []
        self._size = 1
        self._kept: dict[tuple[str, int, int, float], dict[str, Estimate]] = {}

    def see(self, requests: Sequence[Sighting], size: int) -> None:
        """All the requests so far, in the order of their sends. `size` of them make a wave."""
        self._waves = [requests[at : at + size] for at in range(0, len(requests), size)]
        self._size = size

    def known_waves(self, latency: str) -> list[Wave]:
        """Slow requests end last, so a wave counts only once all of it is known."""

        def is_known(wave: Wave) -> bool:
            return len(wave) == self._size and all(request.knows(latency) for request in wave)

        return list(takewhile(is_known, self._waves))

    def _needed_waves(self, latency: str) -> int:
        """In a closed loop, a request of the first wave decodes through as many prefills as any other."""
        return 1 if self.full_waves < 2 or (latency == "tpot" and not self._is_open) else 2

    def telling_waves(self, latency: str) -> int:
        return len(self.known_waves(latency)) - self._needed_waves(latency) + 1

    def _sample(self, latency: str, waves: Iterable[Wave]) -> _Sample | None:
        values = [[ms for request in wave if (ms := request.at_least_ms(latency)) is not None] for wave in waves]
        if not values or not all(values):
            return None
        of_arrivals = _ARRIVALS_DRIFT / math.sqrt(self._size) if self._is_open else 0
        usual = math.hypot(_DRIFT[latency], of_arrivals)
        return _Sample(latency, values, self.full_waves, self._earlier.get(latency, Drift()), usual)

    def _measured(self, latency: str) -> dict[str, Estimate]:
        known = self.known_waves(latency)
        key = latency, len(known), self._size, self.full_waves
        is_new = key not in self._kept and len(known) >= self._needed_waves(latency)
        if is_new and (sample := self._sample(latency, known)):
            self.drift[latency] = sample.drift
            self._kept[key] = {name: sample.estimate(share) for name, share in _SHARES.items()}
        return dict(self._kept.get(key, {}))

    def _is_overdue(self, latency: str, usual_ms: float) -> bool:
        waiting = (request for wave in self._waves for request in wave if not request.knows(latency))
        return any((request.at_least_ms(latency) or 0) > _OVERDUE * usual_ms for request in waiting)

    def _floors(self, latency: str) -> dict[str, Estimate]:
        """A request that still waits has taken at least as long as it has waited."""
        needed = self._needed_waves(latency)
        waves = self._waves[: max(len(self.known_waves(latency)) + 1, needed)]
        if waves and len(waves[-1]) < min(self._size, max(8, self._size / 4)):
            waves = waves[:-1]
        sample = self._sample(latency, waves) if len(waves) >= needed else None
        estimates = {name: sample.estimate(share) for name, share in _SHARES.items()} if sample else {}
        return {
            name: Estimate(found.value, max(found.down, _FLOOR_ERROR), UNBOUNDED) for name, found in estimates.items()
        }

    def _rough(self, latency: str) -> dict[str, Estimate]:
        first = self._waves[0] if self._waves and not self._is_open else ()
        if len(first) < self._size:
            return {}
        all_began = max(request.first or math.inf for request in first)
        guesses = [request.guess_ms(latency, all_began) for request in first if not request.failed]
        if not guesses or None in guesses:
            return {}
        values, error = Distribution(Counter(guesses)), _ROUGH_ERROR[latency]
        if latency == "tpot":
            done = statistics.fmean(request.at_least_ms(latency) or 0 for request in first) / (values.mean or 1)
            error *= max(1 - done, _LEAST_ROUGHNESS)
        # The wait of the first wave's requests for each other says nothing of how short a later one's may be.
        down = error if latency == "tpot" else UNBOUNDED
        return {name: Estimate(_statistic(values, share), down, error, rough=True) for name, share in _SHARES.items()}

    def latency(self, latency: str) -> dict[str, Estimate]:
        """By statistic: what was measured, unless the requests that still wait already show more."""
        best = self._measured(latency)
        if best and not self._is_overdue(latency, best["p90"].value):
            return best
        if not best and self.may_guess:
            best = self._rough(latency)
        for name, floor in self._floors(latency).items():
            if name not in best or floor.low(2) > best[name].high(1) or (best[name].rough and latency != "tpot"):
                best[name] = floor
        return best

    def good_share(self, limits: Mapping[str, float]) -> Estimate | None:
        known = self.known_waves("e2e")
        if len(known) < self._needed_waves("e2e"):
            return None
        first, *later = (statistics.fmean(request.is_good(limits) for request in wave) for wave in known)
        share = (first + (self.full_waves - 1) * statistics.fmean(later)) / self.full_waves if later else first
        requests = self._size * max(1, len(later))
        error = math.sqrt((1 - share + 1 / requests) / (share * requests + 1))
        return Estimate(share, error, error)
