"""Loads and searches in virtual time: the real traffic, strategy and watch, with a model in place of the sockets."""

import heapq
import itertools
import math
from collections import deque
from dataclasses import replace

from slurm_bench.contract.search import LoadEstimates, Trial
from slurm_bench.metrics import compute, intervals
from slurm_bench.metrics.records import record
from slurm_bench.metrics.tally import Tally
from slurm_bench.node.client import arrivals, mix
from slurm_bench.node.client.steady_traffic import SharedWindowState, SteadyArrivals, SteadyStreams
from slurm_bench.node.client.traffic import Outcome, Warmup, WholeArrivals, WholeStreams
from slurm_bench.node.simulator.batching import LatencyCurve
from slurm_bench.search.monitor.snapshots import PACE_OVER_CHUNKS, RequestSnapshot
from slurm_bench.search.monitor.watch import CLOSE_STREAMS, FINISH_AS_POINT, KEEP_SENDING, STOP_SENDING, Watch
from slurm_bench.search.searcher import Searcher
from tests.helpers import support

STEP_TOKENS = 4
BETWEEN_LOADS_S = 0.15
EPOCH = 1000.0


class Crash(Exception):
    pass


class Request:
    def __init__(self, due, tokens, slowness):
        self.due, self.tokens, self.slowness = due, tokens, slowness
        self.first = self.since_step = None

    @property
    def began_at(self):
        return self.first


class Replayed:
    """The simulator's replay of a curve."""

    def __init__(self, curve, noise=0.03, drift=0.01, seed=0, crashes_above=math.inf):
        self.replay = LatencyCurve(curve, noise, drift, seed)
        self.crashes_above = crashes_above
        self.waiting = []
        self.order = itertools.count()

    def admit(self, request, in_flight, now):
        if in_flight > self.crashes_above:
            raise Crash
        heapq.heappush(self.waiting, (now + self.replay.ttft(in_flight, now), next(self.order), request))

    def step(self, running, now):
        """When the step ends, the tokens that it gives each running request, and those that have their first."""
        end = now + STEP_TOKENS * self.replay.tpot(running + len(self.waiting), now)
        begun = []
        while self.waiting and self.waiting[0][0] <= end:
            first, _, request = heapq.heappop(self.waiting)
            request.first = first
            begun.append(request)
        return end, STEP_TOKENS, begun


class Batching(Replayed):
    """An engine that prefills a few requests at a time while the others wait, and holds only so many."""

    def __init__(self, prefill_s=0.05, capacity=math.inf, noise=0.03, drift=0.01, seed=0):
        super().__init__("4:1:6.4/32:1:11/128:1:19/512:1:42", noise, drift, seed)
        self.prefill_s, self.capacity, self.waiting = prefill_s, capacity, deque()

    def admit(self, request, in_flight, now):
        self.waiting.append(request)

    def step(self, running, now):
        begun = [self.waiting.popleft() for _ in range(int(min(2, len(self.waiting), self.capacity - running)))]
        tokens = 1 if begun else STEP_TOKENS
        end = now + tokens * self.replay.tpot(running, now) + len(begun) * self.prefill_s * self.replay.slowness()
        for request in begun:
            request.first = end
        return end, tokens, begun


def traffic_of(load, began, seed=0):
    board = SharedWindowState([0.0] * SharedWindowState.size(1), 1)
    if load.is_steady:
        return (
            SteadyArrivals(load, 0, 1, board, began, str(seed))
            if load.rate
            else SteadyStreams(load, 0, 1, board, began)
        )
    if load.rate:
        return WholeArrivals(load, 0, 1, began, arrivals.endless(load, str(seed)), load.requests)
    return WholeStreams(load, 0, 1, began)


class Load:
    """One load on one server, as the built-in client sends it."""

    def __init__(self, server, load, now, watch=None, seed=0, traffic=None):
        self.server, self.load, self.watch, self.now = server, load, watch, now
        self.traffic = traffic or traffic_of(load, now, seed)
        self.tally, self.unseen = Tally(load.goodput), []
        self.tally.is_steady = load.is_steady
        self.flying = {}  # In the order of their sends, which a set would not keep from run to run.
        self.running, self.order = [], itertools.count()
        self.made, self.pace_s, self.step_ends = 0, 0, []

    def _send(self, ticket, now):
        least = max(1, round(self.load.osl * self.load.range_ratio))
        full_length = least + round(mix.quantiles(ticket.session)[1] * (self.load.osl - least))
        request = Request(ticket.due or now, ticket.output_tokens(full_length), self.server.replay.slowness())
        self.flying[request] = ticket, full_length
        self.traffic.sent(ticket, request, full_length, now)
        self.server.admit(request, len(self.flying), max(request.due, now))

    def _fill(self, now):
        while len(self.flying) < self.load.concurrency and (due := self.traffic.due(now)) <= now:
            self._send(
                self.traffic.take(now), max(due, self.step_ends[-2]) if self.load.rate and self.step_ends[1:] else now
            )

    def _end(self, request, at):
        ticket, full_length = self.flying.pop(request)
        ttft_s, tpot_s = request.first - request.due, (at - request.first) / max(request.tokens - 1, 1)
        self.traffic.ended(ticket, Outcome(ttft_s, tpot_s or None, request.tokens, full_length), at)
        if self.traffic.counts(ticket):
            line = record(request.due, ttft_s, at - request.due, self.load.isl, request.tokens)
            self.tally.add(line)
            self.unseen.append(RequestSnapshot.from_record(line))
        if not self.load.rate:
            self._fill(at)

    def _step(self):
        began = self.now
        self.now, tokens, begun = self.server.step(len(self.running), began)
        self.made += tokens
        self.pace_s = (self.now - began) / tokens
        self.step_ends.append(self.now)
        for request in begun:
            request.since_step = len(self.step_ends)
            request.ends_at = self.made - (self.now - request.first) / self.pace_s
            request.ends_at += (request.tokens - 1) * request.slowness
            heapq.heappush(self.running, (request.ends_at, next(self.order), request))
        while self.running and self.running[0][0] <= self.made:
            ends_at, _, request = heapq.heappop(self.running)
            self._end(request, max(request.first, self.now - (self.made - ends_at) * self.pace_s))

    def _snapshot(self, request):
        steps = PACE_OVER_CHUNKS // STEP_TOKENS
        has_pace = request.first and len(self.step_ends) - request.since_step > steps
        has_pace = has_pace and self.step_ends[-1 - steps] >= self.traffic.opened_at
        tpot_ms = 1000 * self.pace_s * request.slowness if has_pace else None
        ticket, _ = self.flying[request]
        return RequestSnapshot(
            request.due, request.first, self.now, self.load.isl, request.tokens, tpot_ms, self.traffic.counts(ticket)
        )

    def _heed(self):
        self.watch.observe(self.unseen, map(self._snapshot, self.flying))
        self.unseen = []
        if self.watch.signal == FINISH_AS_POINT:
            self.traffic.finish()
        if self.watch.signal in (STOP_SENDING, CLOSE_STREAMS):
            self.traffic.stop()

    def run(self):
        looked = 0
        self._fill(self.now)
        while self.flying or not self.traffic.is_over(self.now):
            self._step()
            self._fill(self.now)
            is_due = self.made - looked >= max(16, self.load.osl / 24, self.made / 50)
            if self.watch and self.watch.signal == KEEP_SENDING and is_due:
                looked = self.made
                self._heed()
            if self.watch and self.watch.signal == CLOSE_STREAMS:
                for _, _, request in self.running:
                    del self.flying[request]
                self.running = []
        self.now += BETWEEN_LOADS_S
        return self

    @property
    def figures(self):
        return compute.add_derived(compute.compute_metrics(self.tally, self.load.concurrency, self.load.rate), 1, None)


def planned(search, **load):
    """The search, as the planner hands it to the job."""
    recipe = support.bench({"load": None}, {"load": {"isl": 1024, "osl": 1024, **load}, "search": search})
    return support.sb.Cluster().plan(recipe).jobs[0].for_node().task.sessions[0].searches[0]


def measured(server, load, now=EPOCH, watch=None, seed=0):
    """A load with its warm-up."""
    if not load.is_steady:
        now = Load(server, replace(load, rate=None), now, traffic=Warmup(load, 0, 1)).run().now
    return Load(server, load, now, watch, seed).run()


def ordinary(point, server, level, now=EPOCH, seed=0):
    return measured(
        server, replace(point.template.load, concurrency=level, requests=10 * level, warmup=level), now, seed=seed
    )


class Job:
    """What the supervisor does with a search. `now` moves on as its loads run."""

    def __init__(self, point, server, can_cut=True, seed=0):
        self.searcher = Searcher(point.parameters, point.template.load, point.template.gpus)
        self.searcher.kv_capacity = getattr(server, "capacity", None)
        self.server, self.can_cut, self.seed = server, can_cut, seed
        self.now, self.measured, self.history = EPOCH, {}, []

    @property
    def seconds(self):
        return self.now - EPOCH

    def _try(self, order):
        self.seed += 1000
        watch = Watch(order.load, self.searcher.watch_order(order, None, self.can_cut))
        sent = measured(self.server, order.load, self.now, watch, self.seed)
        self.now = sent.now
        reading = watch.conclude(sent.unseen)
        is_telling = reading.ran_to_end or sent.tally.completed >= order.load.concurrency
        own = self.measured[str(len(self.searcher.trials))] = sent.figures if is_telling else {}
        widths = intervals.confidence_intervals(sent.tally, own, order.load.concurrency, order.load.rate) if own else {}
        return self.searcher.judge(order, reading, own, widths)

    def step(self, others=()):
        """One trial. False once the search has ended."""
        order, began = self.searcher.next_trial(others, "salt"), self.now
        self.history.append((self.now, replace(self.searcher.record, trials=[], states=list(self.searcher.states))))
        if not order:
            return False
        try:
            trial = self._try(order)
        except Crash:
            self.server.waiting.clear()
            trial = Trial(order.level, LoadEstimates(), order.kind, order.slo.monotone, "It crashed.")
        self.searcher.trials.append(replace(trial, id=str(len(self.searcher.trials)), seconds=self.now - began))
        return True

    def run(self, others=()):
        while self.step(others):
            pass
        return self

    def published(self, until=math.inf):
        unstarted = replace(self.searcher.record, states=[])
        return next((record for time, record in reversed(self.history) if time <= until), unstarted)

    def answer(self, limit=0):
        found = self.searcher.states[limit].answer
        return found and self.searcher.trials[int(found)]


def ladder(is_within, most, precision=0.05):
    """The baseline: double from 1, then bisect to 5%. Returns the highest level that is within the limit."""
    within, over = 0, 1
    while is_within(over):
        if over == most:
            return most
        within, over = over, min(2 * over, most)
    while over > max(within + 1, within * (1 + precision)):
        middle = (within + over) // 2
        within, over = (middle, over) if is_within(middle) else (within, middle)
    return within


def bisected(point, server, condition):
    """The ladder's answer, and the seconds that its ordinary points take."""
    now = EPOCH

    def is_within(level):
        nonlocal now
        sent = ordinary(point, server, level, now=now)
        now = sent.now
        return condition.holds(sent.figures)

    level = ladder(is_within, point.parameters.max)
    return level, now - EPOCH


def race(jobs):
    """Jobs that run at the same time, each of which sees what the others have found."""
    running = list(jobs)
    while running:
        job = min(running, key=lambda job: job.now)
        if not job.step([other.published(job.now) for other in jobs if other is not job]):
            running.remove(job)
    return jobs
