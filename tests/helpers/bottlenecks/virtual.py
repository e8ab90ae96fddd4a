"""A deployment under load in virtual time.

The ranks, their metrics pages, the client's traffic, the parsing, the evidence and the verdict are the product's own.
The sockets, the router and the CPUs of the router and the client are modelled here.
"""

import heapq
import itertools
import math
import os
import random
from dataclasses import dataclass, replace
from functools import cache
from unittest import mock

from slurm_bench.contract.evidence import Judgement
from slurm_bench.metrics import bottleneck, compute
from slurm_bench.metrics.grouping import Timing
from slurm_bench.metrics.records import record
from slurm_bench.metrics.tally import Tally
from slurm_bench.node.client.traffic import Outcome
from slurm_bench.node.simulator import pages
from slurm_bench.node.simulator.batching import Rank, Sequence
from slurm_bench.node.simulator.settings import Settings
from slurm_bench.node.supervisor.measuring import engine_metrics, evidence
from slurm_bench.node.supervisor.measuring.readings import Readings
from slurm_bench.stack.engines import all_diagnostics
from tests.helpers import support
from tests.helpers.search.virtual import traffic_of

WAVES = 5
METRIC_NAMES = all_diagnostics().metric_names


@dataclass(frozen=True)
class Setup:
    """A deployment and its load. Without `prefills`, the `decodes` are aggregated workers."""

    engine: str = "vllm"
    prefills: int = 0
    decodes: int = 1
    gpus: int = 4
    dp: int = 1
    routes_by_load: bool = False
    isl: int = 1024
    osl: int = 64
    range_ratio: float = 0.8
    concurrency: int = 32
    rate: float | None = None
    batch_limit: int = 2048
    """Of one DP rank that decodes, as is `kv_tokens`."""
    tells_batch_limit: bool = True
    kv_tokens: int = 10**7
    speed: float = 0.1
    prefill_speed: float = 1
    decode_speed: float = 1
    batch_cost: float = 1
    link_gb_per_s: float = 0
    router_s: float = 0
    """The router's CPU time for one request."""
    client_s: float = 0
    slow_worker: str | None = None
    slowness: float = 1
    seed: int = 0


class Loop:
    """The part of an event loop that a rank uses."""

    def __init__(self):
        self.now, self.calls, self.order = 1000.0, [], itertools.count()

    def time(self):
        return self.now

    def call_at(self, when, function, *arguments):
        heapq.heappush(self.calls, (max(when, self.now), next(self.order), function, arguments))

    def call_soon(self, function, *arguments):
        self.call_at(self.now, function, *arguments)

    def step(self):
        self.now, _, function, arguments = heapq.heappop(self.calls)
        function(*arguments)


class Core:
    """One CPU core, which handles a request at a time."""

    def __init__(self, loop, seconds):
        self.loop, self.seconds, self.free_at, self.booked_s = loop, seconds, 0, 0

    def handle(self, function, *arguments):
        self.free_at = max(self.free_at, self.loop.now) + self.seconds
        self.booked_s += self.seconds
        self.loop.call_at(self.free_at, function, *arguments)

    @property
    def busy_s(self):
        return self.booked_s - max(0, self.free_at - self.loop.now)


class Worker:
    def __init__(self, setup, role, number, loop):
        self.name, self.role, self.in_flight = f"{role}-{number}", role, 0
        decodes = role != "prefill"
        self.batch_limit = setup.batch_limit if decodes else 2048
        options = {name: getattr(setup, name) for name in ("prefill_speed", "batch_cost", "link_gb_per_s")}
        options["speed"] = setup.speed / (setup.slowness if self.name == setup.slow_worker else 1)
        if decodes:
            options |= {"kv_tokens": setup.kv_tokens, "decode_speed": setup.decode_speed}
        dp = setup.dp if decodes else 1
        flags = {
            "vllm": {
                "tensor-parallel-size": setup.gpus // dp,
                "data-parallel-size": dp,
                "max-num-seqs": self.batch_limit,
            },
            "sglang": {"tp-size": setup.gpus, "dp-size": dp, "max-running-requests": self.batch_limit * dp},
        }[setup.engine] | {"host": "127.0.0.1", "port": 1}
        planned = {"engine": setup.engine, "role": role, "gpus": setup.gpus, "user_flags": list(flags)}
        text = ",".join(f"{name}={value}" for name, value in options.items())
        with mock.patch.dict(os.environ, {"SLURM_BENCH_SIMULATE": text}, clear=True):
            self.settings = Settings(planned, ["engine", "serve", "model", *(f"--{k}={v}" for k, v in flags.items())])
        self.ranks = [Rank(self.settings, loop) for _ in range(dp)]
        self.next_rank = itertools.cycle(self.ranks)

    def sample(self):
        sample = engine_metrics.parse(pages.metrics(self.settings, self.ranks), METRIC_NAMES)
        if self.settings.engine == "sglang":
            sample |= engine_metrics.parse_loads(pages.loads(self.ranks), METRIC_NAMES)
        return sample


class Request:
    def __init__(self, ticket, due, prompt, full_length):
        self.ticket, self.due, self.prompt, self.full_length = ticket, due, prompt, full_length
        self.tokens = ticket.output_tokens(full_length)
        self.times = []

    @property
    def began_at(self):
        return self.times[0] if self.times else None


@cache
def _steady_load():
    return support.planned_load(requests=None)


class Trial:
    """One measurement of a setup. Without `sampled` there is no telemetry, which is faster."""

    def __init__(self, setup, sampled=True):
        self.setup, self.loop, self.random = setup, Loop(), random.Random(setup.seed)
        role = "decode" if setup.prefills else "worker"
        self.prefills = [Worker(setup, "prefill", number, self.loop) for number in range(setup.prefills)]
        self.decodes = [Worker(setup, role, number, self.loop) for number in range(setup.decodes)]
        self.workers = {worker.name: worker for worker in (*self.prefills, *self.decodes)}
        self.turn = itertools.count()
        self.router, self.client = Core(self.loop, setup.router_s), Core(self.loop, setup.client_s)
        self.load = replace(
            _steady_load(),
            isl=setup.isl,
            osl=setup.osl,
            rate=setup.rate,
            concurrency=4096 if setup.rate else setup.concurrency,
            requests=max(60, WAVES * setup.concurrency),
            warmup=setup.concurrency,
        )
        self.traffic, self.tally = traffic_of(self.load, self.loop.now, setup.seed), Tally()
        self.tally.is_steady = True
        self.in_flight, self.alarm, self.samples, self.client_busy = 0, None, [], []
        self.first = self._sample_workers() if sampled else {}
        if sampled:
            self._sample(0)
        self._fill()
        while self.in_flight or not self.traffic.is_over(self.loop.now):
            self.loop.step()
        self.metrics = compute.compute_metrics(self.tally, self.load.concurrency, self.load.is_open)

    def _sample_workers(self):
        return {name: worker.sample() for name, worker in self.workers.items()}

    def _sample(self, router_busy_s):
        now, share = self.loop.now, self.router.busy_s - router_busy_s
        router = {"cpu_share": share, "thread_cpu_share": share, "cpu_wait_share": 0, "cpu_wait_ms": 0}
        sources = {**self._sample_workers(), "router-0": router}
        self.samples += [{"time": now, "source": name, **sample} for name, sample in sources.items()]
        self.client_busy.append((now, self.client.busy_s))
        self.loop.call_at(now + 1, self._sample, self.router.busy_s)

    def _fill(self):
        now = self.loop.now
        while self.in_flight < self.load.concurrency:
            if (due := self.traffic.due(now)) > now:
                if due != math.inf and due != self.alarm:
                    self.alarm = due
                    self.loop.call_at(due, self._fill)
                return
            ticket = self.traffic.take(now)
            prompt, length = (
                round(most * self.random.uniform(self.setup.range_ratio, 1)) for most in (self.load.isl, self.load.osl)
            )
            request = Request(ticket, ticket.due or now, prompt, length)
            self.in_flight += 1
            self.traffic.sent(ticket, request, length, now)
            self.client.handle(self.router.handle, self._route, request)

    def _choose(self, workers, turn):
        worker = workers[turn % len(workers)]
        if self.setup.routes_by_load:
            worker = min([worker, *workers], key=lambda each: each.in_flight)
        worker.in_flight += 1
        return worker, next(worker.next_rank)

    def _route(self, request):
        turn, loop = next(self.turn), self.loop
        decode, rank = self._choose(self.decodes, turn)

        def emit(new, done):
            request.times.append(loop.now)
            if done:
                decode.in_flight -= 1
                loop.call_soon(self._end, request)

        def arrive():
            rank.add(sequence, loop.now)

        sequence = Sequence(request.prompt, 0, request.tokens, emit)
        if not self.prefills:
            rank.counts["computed"] += request.prompt
            return arrive()
        prefill, first = self._choose(self.prefills, turn)

        def prefilled(new, done):
            prefill.in_flight -= 1
            first.counts["computed"] += request.prompt
            if self.setup.engine == "sglang":
                return first.send(prompt, arrive)
            return rank.reserve(sequence, lambda: rank.transfer(sequence, arrive))

        prompt = Sequence(request.prompt, 0, 1, prefilled)
        if self.setup.engine == "sglang":  # Decode reserves the KV cache first, and prefill waits for that.
            return rank.reserve(sequence, lambda: first.add(prompt, loop.now))
        return first.add(prompt, loop.now)

    def _end(self, request):
        now, times = self.loop.now, request.times
        ttft_s, tpot_s = times[0] - request.due, (now - times[0]) / max(request.tokens - 1, 1)
        self.in_flight -= 1
        self.traffic.ended(request.ticket, Outcome(ttft_s, tpot_s or None, request.tokens, request.full_length), now)
        if self.traffic.counts(request.ticket):
            gaps = [later - earlier for earlier, later in itertools.pairwise(times)] if self.samples else []
            line = record(request.due, ttft_s, now - request.due, request.prompt, request.tokens)
            self.tally.add(line, Timing(1, gaps))
        self._fill()

    @property
    def throughput(self):
        return self.metrics["total_tokens_per_s"]

    @property
    def readings(self):
        during = [sample for sample in self.samples if self.tally.start <= sample["time"] <= self.tally.end]
        roles = {name: worker.role for name, worker in self.workers.items()}
        return Readings(roles, self.first, self._sample_workers(), during, 0)

    @property
    def judgement(self):
        (began, _), (ended, busy_s) = self.client_busy[0], self.client_busy[-1]
        metrics = self.metrics | {"client_cpu_share": busy_s / (ended - began) or None}
        limits = {name: worker.batch_limit for name, worker in self.workers.items() if self.setup.tells_batch_limit}
        gathered = evidence.gather(self.tally, self.load, self.readings, metrics, limits)
        return Judgement(bottleneck.judge(gathered), gathered)
