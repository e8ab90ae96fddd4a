"""The steady window in virtual time, where a server's timing is exact."""

import heapq
import itertools
import json
import os
import random
import statistics
import threading

import pytest

from slurm_bench.common.background_file import BackgroundFile
from slurm_bench.contract.results import Dialect
from slurm_bench.metrics import compute, grouping
from slurm_bench.metrics.records import record
from slurm_bench.metrics.tally import Tally
from slurm_bench.node.client import arrivals, tasks
from slurm_bench.node.client.datasets import FilePrompts
from slurm_bench.node.client.prompts import SyntheticPrompts
from slurm_bench.node.client.traffic import Ticket
from slurm_bench.node.supervisor.measuring import disturbances
from slurm_bench.node.supervisor.measuring.readings import Readings
from tests.helpers.search.virtual import EPOCH, STEP_TOKENS, Batching, Replayed, measured
from tests.helpers.support import plan

TEXT = Dialect("model", "/v1/completions", ids=False, ignore_eos=True, usage_option=True)


def load(**fields):
    (job,) = plan({"load": None}, {"load": {"isl": 64, "osl": 128, **fields}}).jobs
    return job.for_node().task.sessions[0].points[0].load


class InTurn(Replayed):
    """Prompts are computed one after another, and each answer then has a token every 10 ms."""

    def __init__(self, prefill_s):
        super().__init__("1:1:10/2:1:10", 0, 0)
        self.prefill_s, self.busy_until = prefill_s, 0

    def admit(self, request, in_flight, now):
        self.busy_until = max(self.busy_until, now) + self.prefill_s
        heapq.heappush(self.waiting, (self.busy_until, next(self.order), request))


SERVERS = {
    "fixed timing": lambda: Replayed("1:100:10/2:100:10", 0, 0),
    "slower with each stream": lambda: Replayed("1:60:6/16:250:12", 0, 0),
    "batching": lambda: Batching(noise=0, drift=0),
    "short of KV cache": lambda: Batching(capacity=6, noise=0, drift=0),
    "two at a time": lambda: Batching(0.02, capacity=2, noise=0, drift=0),
    "one at a time": lambda: Batching(1, capacity=1, noise=0, drift=0),
    **{f"prefills of {ms} ms in turn": lambda ms=ms: InTurn(ms / 1000) for ms in (20, 50, 90, 200, 2000)},
}


@pytest.mark.parametrize("name", SERVERS)
def test_three_waves_are_within_2_percent_of_fifty(name):
    short, long = (measured(SERVERS[name](), load(concurrency=16, requests=16 * waves)).figures for waves in (3, 50))
    for metric in ("total_tokens_per_s", "ttft_p50_ms", "tpot_p50_ms", "e2e_p99_ms"):
        assert short[metric] == pytest.approx(long[metric], rel=0.02), metric
    # The model of a batching engine admits a request only between steps of several tokens.
    step_ms = STEP_TOKENS * long["tpot_p50_ms"] if name == "batching" else 0
    assert short["ttft_p99_ms"] == pytest.approx(long["ttft_p99_ms"], rel=0.02, abs=step_ms)


@pytest.mark.parametrize("range_ratio", [1, 0.2])
@pytest.mark.parametrize("concurrency", [1, 4, 32])
@pytest.mark.parametrize("name", SERVERS)
def test_a_default_point_takes_at_most_a_tenth_longer_than_a_whole_one(name, concurrency, range_ratio):
    loads = (load(concurrency=concurrency, range_ratio=range_ratio, window=window) for window in ("steady", "whole"))
    steady_s, whole_s = (measured(SERVERS[name](), one).now - EPOCH for one in loads)
    # With one slot, the whole queue must fill before the first measured request and drain after the last.
    assert steady_s <= (1.15 if name == "one at a time" else 1.1) * whole_s


def test_the_opening_burst_is_in_no_percentile():
    steady, whole = (measured(InTurn(0.05), load(concurrency=16, window=name)).figures for name in ("steady", "whole"))
    assert steady["ttft_p99_ms"] == pytest.approx(50) and whole["ttft_p99_ms"] > 700


def test_filler_does_not_go_on_for_ever_beside_a_request_that_hangs():
    class Hanging(Replayed):
        def admit(self, request, in_flight, now):
            if (number := next(self.order)) == 20:
                heapq.heappush(self.waiting, (now + 60, number, request))
            else:
                super().admit(request, in_flight, now)
            self.last_sent = now

    server = Hanging("1:100:10/2:100:10", 0, 0)
    measured(server, load(concurrency=4, requests=12))
    assert server.last_sent - EPOCH < 20


@pytest.mark.parametrize(("rate", "expected"), [(4, 0), (6.4, 0), (12, 20), (32, 20)])
def test_only_a_rate_above_the_capacity_of_8_is_overloaded(rate, expected):
    runs = [measured(InTurn(0.125), load(osl=41, rate=rate, duration=3), seed=seed) for seed in range(100, 120)]
    assert sum(compute.queue_growth(run.tally).is_overload for run in runs) == expected
    assert statistics.fmean(run.figures["requests_per_s"] for run in runs) == pytest.approx(min(rate, 8), rel=0.05)


@pytest.mark.parametrize("burstiness", [0.25, 1, 4])
def test_burstiness_is_the_shape_of_the_gaps_and_keeps_the_rate(burstiness):
    times = list(itertools.islice(arrivals.at_exact_rate(load(rate=20, burstiness=burstiness), "seed", 20_000), 20_000))
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    assert statistics.fmean(gaps) == pytest.approx(1 / 20)
    assert statistics.stdev(gaps) * 20 == pytest.approx(burstiness**-0.5, rel=0.05)


def mean_lengths(source, requests):
    bodies = [json.loads(source.request(Ticket(session)).body) for session in range(requests)]
    return [statistics.fmean(len(body["prompt"]) for body in bodies), statistics.fmean(b["max_tokens"] for b in bodies)]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("order", [list, sorted])
def test_each_load_gets_the_mix_of_lengths_that_the_file_has(tmp_path, seed, order):
    chance = random.Random(seed)
    lengths = order((round(chance.lognormvariate(6, 1)), round(chance.lognormvariate(5, 0.8))) for _ in range(1000))
    lines = (json.dumps({"osl": osl, "prompt": "x" * isl}) for isl, osl in lengths)
    (tmp_path / "p.jsonl").write_text("\n".join(lines))
    of_file = [statistics.fmean(side) for side in zip(*lengths, strict=True)]
    for concurrency in (4, 64):
        source = FilePrompts(load(concurrency=concurrency), TEXT, str(tmp_path / "p.jsonl"))
        assert mean_lengths(source, 10 * concurrency) == pytest.approx(of_file, rel=0.05)


@pytest.mark.parametrize("concurrency", [1, 4, 64])
def test_each_load_gets_the_same_mix_of_synthetic_lengths(concurrency):
    source = SyntheticPrompts(load(concurrency=concurrency, range_ratio=0.25), TEXT, 0)
    requests = [source.request(Ticket(session)) for session in range(10 * concurrency)]
    assert statistics.fmean(request.asked_input for request in requests) == pytest.approx(40, abs=0.5)
    assert statistics.fmean(request.asked_output for request in requests) == pytest.approx(80, abs=0.5)


def test_a_prompt_of_tasks_ends_in_a_real_request():
    source = SyntheticPrompts(load(content="tasks", isl=200), TEXT, 0)
    prompts = [json.loads(source.request(Ticket(session)).body)["prompt"] for session in range(len(tasks.REQUESTS))]
    assert all(map(str.endswith, prompts, tasks.REQUESTS))
    assert {len(prompt.split()) for prompt in prompts} == {200}


@pytest.mark.parametrize("told_by", ["text", "counts"])
@pytest.mark.parametrize(
    "chunks", [[1, 100, 27], [100, 100], [2, *[1] * 30], [4] * 10, [1, 3, 1, 4, 2, 4, 4, 1], [20, *[1] * 180]], ids=str
)
def test_each_token_gets_its_own_time_however_tokens_are_grouped(chunks, told_by):
    made = list(itertools.accumulate(chunks))
    times, counts = [count / 100 for count in made], dict(enumerate(made))
    sizes = [4 * count for count in chunks] if told_by == "text" else [7] * len(chunks)
    timing = grouping.timing_from_stream(
        made[-1], times, sizes, counts if told_by == "counts" or chunks[0] == 2 else {}
    )
    assert [timing.first_tokens, *(timing.tokens or [1] * len(timing.gaps_s))] == chunks


def test_another_clients_last_chunk_is_not_taken_for_a_full_one():
    assert grouping.timing_from_gaps(128, [1.0, 0.27]).tokens == [100, 27]


def test_a_write_does_not_wait_for_the_disk(tmp_path, monkeypatch):
    disk_answers, write = threading.Event(), os.write
    monkeypatch.setattr(os, "write", lambda *arguments: disk_answers.wait() and write(*arguments))
    file = BackgroundFile(str(tmp_path / "records"), pytest.fail)
    file.write(b"one\n")
    file.write(b"two\n")
    assert (tmp_path / "records").read_bytes() == b""
    disk_answers.set()
    file.close()
    assert (tmp_path / "records").read_bytes() == b"one\ntwo\n"


def causes(stalls_at=(), seconds=100, counted=None, **fields):
    """Of a load of one request a second, with a stall of 4 s in each of `stalls_at`."""
    tally = Tally()
    for second in range(seconds):
        gap_s = 4 if second in stalls_at else 0.01
        tally.add(record(second, 0.1, 0.1 + gap_s, 64, 8), grouping.Timing(1, [gap_s]))
    tally.traffic.update(requests=seconds, input=64 * seconds, output=8 * seconds)
    vars(tally).update(fields)
    last = {"worker-0": counted} if counted else {}
    readings = Readings({"worker-0": "worker"}, {"worker-0": {"requests": 0}}, last, [], 0)
    return [found.cause for found in disturbances.find_disturbances(tally, load(), readings, [])]


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        pytest.param({}, [], id="calm"),
        pytest.param({"stalls_at": [50]}, ["stall"], id="one stall"),
        pytest.param({"stalls_at": [50], "seconds": 1000}, [], id="too short to matter"),
        pytest.param({"stalls_at": [20, 50, 80]}, [], id="the server's habit"),
        pytest.param({"pauses": [(50, 2)]}, ["pause"], id="a pause"),
        pytest.param({"pauses": [(-10, 2)]}, [], id="a pause in the warm-up"),
        pytest.param({"cpu_share": 0.99}, ["client"], id="a busy client"),
        pytest.param(
            {"counted": {"requests": 103, "input_tokens": 6403, "output_tokens": 803}}, [], id="health checks"
        ),
        pytest.param({"counted": {"requests": 100, "output_tokens": 2000}}, ["strangers"], id="one long stranger"),
        pytest.param({"counted": {"requests": 124}}, ["strangers"], id="only requests are counted"),
        pytest.param({"counted": {"requests": 124, "lags": 1}}, [], id="counters that lag"),
    ],
)
def test_what_disturbs_a_point(case, expected):
    assert causes(**case) == expected
