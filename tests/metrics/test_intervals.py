"""Intervals from one run, held to servers whose truth is known. Every draw is seeded."""

import heapq
import itertools
import math
import random

import pytest

from slurm_bench.metrics import compute, intervals
from slurm_bench.metrics.grouping import Timing
from slurm_bench.metrics.records import record
from slurm_bench.metrics.tally import Tally

TOKENS = 9
NAMES = [
    *(
        f"{name}_{statistic}_ms"
        for name in ("ttft", "tpot", "itl", "e2e")
        for statistic in ("mean", "p50", "p90", "p99")
    ),
    *("output_tokens_per_s", "steady_total_tokens_per_s", "goodput_requests_per_s", "interactivity_p90_tokens_per_s"),
]


def measure(seed, concurrency, requests, own, shared, rate=None, slower=1.0):
    """One run. Each request has noise of its `own`, and all that start within a request's time have a `shared` one."""
    chance, moods = random.Random(seed), {}
    tally = Tally({"ttft_ms": 100 * math.exp(math.hypot(own, shared) / 2)})
    free, arrival = [0.0] * concurrency, 0.0
    for _ in range(requests):
        start = max(heapq.heappop(free), arrival)
        arrival += chance.expovariate(rate) if rate else 0
        mood = moods.setdefault(round(start / slower), chance.lognormvariate(0, shared))
        ttft, tpot = (usual * slower * mood * chance.lognormvariate(0, own) for usual in (0.1, 0.1125))
        gaps = [tpot * chance.uniform(0.9, 1.1) for _ in range(TOKENS - 1)]
        tally.add(record(start, ttft, ttft + sum(gaps), 64, TOKENS, chunks=TOKENS), Timing(1, gaps))
        heapq.heappush(free, start + ttft + sum(gaps))
    found = compute.compute_metrics(tally, concurrency, rate)
    return found, intervals.confidence_intervals(tally, found, concurrency, rate)


def differ(first, second, name):
    return abs(first[0][name] - second[0][name]) > math.hypot(first[1][name], second[1][name])


@pytest.mark.parametrize(
    ("concurrency", "requests", "own", "shared", "rate"),
    [
        (1, 10, 0.3, 0, None),
        (8, 16, 0.2, 0.1, None),
        (8, 80, 0.5, 0, None),
        (16, 64, 0.02, 0.2, None),
        (32, 320, 0.05, 0, None),
        (32, 320, 0.1, 0.2, None),
        (64, 200, 0.2, 0.1, 10),
    ],
)
@pytest.mark.slow
def test_equal_servers_get_a_winner_at_most_7_times_in_100(concurrency, requests, own, shared, rate):
    runs = [measure(seed, concurrency, requests, own, shared, rate) for seed in range(15_000 // requests)]
    pairs = [(first, second) for at, first in enumerate(runs) for second in runs[max(0, at - 20) : at]]
    false = {name: sum(differ(*pair, name) for pair in pairs) / len(pairs) for name in NAMES}
    assert {name: share for name, share in false.items() if share > 0.07} == {}


@pytest.mark.parametrize("concurrency", [4, 64])
def test_a_change_of_a_tenth_is_found_at_1000_requests(concurrency):
    pairs = [
        [measure(f"{seed}/{slower}", concurrency, 1000, 0.2, 0.02, slower=slower) for slower in (1, 1.1)]
        for seed in range(10)
    ]
    for name in ("ttft_p50_ms", "tpot_p50_ms", "itl_p50_ms", "output_tokens_per_s"):
        assert sum(differ(*pair, name) for pair in pairs) >= 9, name


def test_a_queue_that_grows_in_the_first_wave_does_not_hide_a_change_of_a_tenth():
    def run(seed, step_s):
        """64 streams on a server that takes one request at a time."""
        chance, tally, ends = random.Random(seed), Tally(), [0.0] * 64
        for n in range(1000):
            ends.append(ends[-1] + step_s * chance.lognormvariate(0, 0.2))
            tally.add(record(ends[n], ends[-2] - ends[n], ends[-1] - ends[n], 64, 8))
        found = compute.compute_metrics(tally, 64)
        return found, intervals.confidence_intervals(tally, found, 64, None)

    equal, slower = [run(seed, 0.01) for seed in range(20)], run(20, 0.011)
    for name in ("output_tokens_per_s", "ttft_p50_ms"):
        assert all(differ(each, slower, name) for each in equal)
        assert sum(differ(*pair, name) for pair in itertools.combinations(equal, 2)) <= 0.07 * 190


def test_two_good_requests_against_three_is_a_tie():
    def run(good):
        tally = Tally({"ttft_ms": 100})
        for n in range(200):
            tally.add(record(n // 4, 0.05 if n % 50 == 0 and n // 50 < good else 0.2, 1, 64, 8))
        found = compute.compute_metrics(tally, 4)
        return found, intervals.confidence_intervals(tally, found, 4, None)

    assert (run(2)[0]["goodput_requests_per_s"], run(3)[0]["goodput_requests_per_s"]) == (0.04, 0.06)
    assert not differ(run(2), run(3), "goodput_requests_per_s")


def test_one_wave_of_requests_gives_no_interval():
    assert measure(0, 32, 40, 0.1, 0)[1] == {}
