"""Searches in virtual time: the real strategy and the real watch, with a model in place of the sockets."""

import heapq
import itertools
import math
import random
import statistics
from collections import deque
from dataclasses import replace

from slurm_bench.contract.search import Reading, Trial
from slurm_bench.node.client import figures, intervals
from slurm_bench.node.client.records import record
from slurm_bench.node.client.sightings import PACE_OVER_CHUNKS, Sighting
from slurm_bench.node.client.tally import Tally
from slurm_bench.node.client.watch import CUT, FINISH, GO_ON, Watch
from slurm_bench.node.simulator.replay import Replay
from slurm_bench.node.supervisor.search.finder import Finder
from tests import support

STEP_TOKENS = 4
BETWEEN_LOADS_S = 0.15
EPOCH = 1000.0


class Crash(Exception):
    pass


class Request:
    def __init__(self, due, tokens, slowness):
        self.due, self.tokens, self.slowness = due, tokens, slowness
        self.first = self.since_step = None


class Replayed:
    """The simulator's replay of a curve."""

    def __init__(self, curve, noise=0.03, drift=0.01, seed=0, crashes_above=math.inf):
        self.replay = Replay(curve, noise, drift, seed)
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


class Load:
    """One load on one server, as the built-in client sends it."""

    def __init__(self, server, load, now, watch=None, seed=0):
        self.server, self.load, self.watch, self.now = server, load, watch, now
        self.chance = random.Random(seed)
        self.left = load.requests or math.inf
        self.deadline = now + (load.duration or math.inf)
        self.tally, self.unseen = Tally(load.goodput), []
        self.flying = {}  # In the order of their sends, which a set would not keep from run to run.
        self.running, self.order = [], itertools.count()
        self.made, self.sent, self.pace_s, self.step_ends = 0, 0, 0, []
        self.next_due = now

    def _send(self, due):
        tokens = self.chance.randint(max(1, round(self.load.osl * self.load.range_ratio)), self.load.osl)
        request = Request(due, tokens, self.server.replay.slowness())
        self.flying[request] = None
        self.left, self.sent = self.left - 1, self.sent + 1
        self.server.admit(request, len(self.flying), due)

    def _fill(self):
        while self.left > 0 and len(self.flying) < self.load.concurrency and self.next_due <= self.now < self.deadline:
            self._send(self.next_due if self.load.rate else self.now)
            self.next_due += self.chance.expovariate(self.load.rate) if self.load.rate else 0

    def _end(self, request, at):
        del self.flying[request]
        line = record(request.due, request.first - request.due, at - request.due, self.load.isl, request.tokens)
        self.tally.add(line)
        self.unseen.append(Sighting.of_record(line))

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

    def _sighting(self, request):
        seen = Sighting(request.due, request.first, self.now, self.load.isl, request.tokens)
        steps = PACE_OVER_CHUNKS // STEP_TOKENS
        if request.first is None or len(self.step_ends) - request.since_step <= steps:
            return seen
        paced_s = self.now - request.first + (request.ends_at - self.made) * self.pace_s
        return seen._replace(pace_since=self.step_ends[-1 - steps], paced_s=paced_s)

    def _heed(self):
        self.watch.see(self.unseen, map(self._sighting, self.flying))
        self.unseen = []
        if self.watch.signal == FINISH:
            self.left = min(self.left, 0 if self.load.rate else -self.sent % self.load.concurrency)
        if self.watch.signal == CUT:
            self.left = 0

    def run(self):
        looked = 0
        self._fill()
        while self.flying or (self.left > 0 and self.now < self.deadline):
            self._step()
            self._fill()
            is_due = self.made - looked >= max(16, self.load.osl / 24, self.made / 50)
            if self.watch and self.watch.signal == GO_ON and is_due:
                looked = self.made
                self._heed()
            if self.watch and self.watch.signal == CUT:
                for _, _, request in self.running:
                    del self.flying[request]
                self.running = []
        self.now += BETWEEN_LOADS_S
        return self

    @property
    def figures(self):
        return figures.derive(figures.of(self.tally, self.load.concurrency, self.load.rate), 1, None)


def planned(search, **load):
    """The search's point, as the planner hands it to the job."""
    recipe = support.bench({"load": None}, {"load": {"isl": 1024, "osl": 1024, **load}, "search": search})
    return support.sb.Cluster().plan(recipe).jobs[0].for_node().stages[0].points[0]


def ordinary(point, server, level, waves=10, now=EPOCH, seed=0):
    return Load(server, replace(point.load, concurrency=level, requests=waves * level), now, seed=seed).run()


class Job:
    """What the supervisor does with a search. `now` moves on as its loads run."""

    def __init__(self, point, server, can_cut=True, seed=0):
        self.finder = Finder(point.search, point.load, point.gpus)
        self.server, self.can_cut, self.seed = server, can_cut, seed
        self.now, self.served, self.measured, self.history = EPOCH, [], {}, []

    @property
    def seconds(self):
        return self.now - EPOCH

    def _send(self, load, watch=None):
        self.seed += 1000
        sent = Load(self.server, load, self.now, watch, self.seed).run()
        self.now = sent.now
        return sent

    def _try(self, order):
        warmup = replace(order.load, requests=order.load.warmup, duration=None, rate=None)
        if order.purpose == "answer" and not self.finder.is_warm_for(order, self.served):
            self._send(warmup)
        elif not self.served:
            self._send(replace(warmup, osl=min(64, warmup.osl)))
        watch = Watch(order.load, self.finder.watch(order, None, self.can_cut, 1))
        sent = self._send(order.load, watch)
        reading = watch.conclude(sent.unseen)
        self.served.append((order.level, sent.tally.completed))
        self.finder.capacity = getattr(self.server, "capacity", None)
        is_telling = reading.is_whole or sent.tally.completed >= order.load.concurrency
        own = self.measured[str(len(self.finder.trials))] = sent.figures if is_telling else {}
        widths = intervals.of_one_run(sent.tally, own, order.load.concurrency, order.load.rate) if own else {}
        return self.finder.judge(order, reading, own, widths)

    def step(self, others=()):
        """One trial. False once the search has ended."""
        order, began = self.finder.next(others, "salt"), self.now
        self.history.append((self.now, replace(self.finder.record, trials=[], standings=list(self.finder.standings))))
        if not order:
            return False
        try:
            trial = self._try(order)
        except Crash:
            self.server.waiting.clear()
            trial = Trial(order.level, Reading(), order.purpose, order.limit.steering, "It crashed.")
        self.finder.trials.append(replace(trial, id=str(len(self.finder.trials)), seconds=self.now - began))
        return True

    def run(self, others=()):
        while self.step(others):
            pass
        return self

    def published(self, until=math.inf):
        unstarted = replace(self.finder.record, standings=[])
        return next((record for time, record in reversed(self.history) if time <= until), unstarted)

    def answer(self, limit=0):
        found = self.finder.standings[limit].answer
        return found and self.finder.trials[int(found)]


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


def baseline_s(point, server, condition):
    now = EPOCH

    def is_within(level):
        nonlocal now
        measured = ordinary(point, server, level, now=ordinary(point, server, level, 2, now).now)
        now = measured.now
        return condition.holds(measured.figures)

    ladder(is_within, point.search.max)
    return now - EPOCH


def expected(point, make_server, level, names):
    """The mean over many ordinary points."""
    seeds = range(min(60, max(3, 1500 // level)))
    runs = [ordinary(point, make_server(drift=0, seed=seed), level, seed=seed).figures for seed in seeds]
    return {name: statistics.fmean(run[name] for run in runs) for name in names}


def race(jobs):
    """Jobs that run at the same time, each of which sees what the others have found."""
    running = list(jobs)
    while running:
        job = min(running, key=lambda job: job.now)
        if not job.step([other.published(job.now) for other in jobs if other is not job]):
            running.remove(job)
    return jobs
