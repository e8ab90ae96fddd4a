"""A stage's planned points, of which a search stands for all the points that it goes on to make."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from slurm_bench.common import files
from slurm_bench.common.faults import Fault
from slurm_bench.contract import ids
from slurm_bench.contract.agents import LoadOrder
from slurm_bench.contract.plan import PointPlan
from slurm_bench.contract.results import Error, Figures, PointResult, Progress
from slurm_bench.contract.search import ANSWER_ERRORS, Reading, SearchPlan, SearchRecord, Trial
from slurm_bench.metrics.tally import Tally
from slurm_bench.node.supervisor.measuring import validity
from slurm_bench.node.supervisor.measuring.clients import Clients
from slurm_bench.node.supervisor.measuring.measurement import Measurement
from slurm_bench.node.supervisor.measuring.readings import Readings
from slurm_bench.node.supervisor.records import Records
from slurm_bench.node.supervisor.servers.lifecycle import Servers
from slurm_bench.node.supervisor.work import PointSource
from slurm_bench.search.searcher import Finder, Order, from_figures

_FAULTS_OF_LOAD = ("server_crash", "out_of_memory", "stall", "request_errors", "fabric", "unknown")
"""They make a level an upper bound. Any other would come again at a lower one, and ends the search."""
_Published = dict[str, SearchRecord]


class _Search:
    def __init__(self, records: Records, point: PointPlan, plan: SearchPlan) -> None:
        self.point = point
        self.order: Order | None = None
        self._records = records
        self._allocation = records.allocation
        self._plan = plan
        self._file = self._allocation.run.search(point.id, point.attempt)
        before_requeue = files.read(SearchRecord, self._file)
        self.finder = Finder(plan, point.load, point.gpus, before_requeue.trials if before_requeue else plan.earlier)
        for name, level in plan.alike.items():
            self._take_hint(name, level)
        self.advance()

    def _take_hint(self, point: str, level: float) -> None:
        result = next((result for result in self._records.results if result.id == point), None)
        if result and result.state == "succeeded":
            self.finder.hints.append(Trial(level, Reading(from_figures(result.metrics, result.ci95, result.metrics))))

    def _others(self) -> list[SearchRecord]:
        run = self._allocation.run
        jobs = files.access(lambda: os.listdir(run.jobs))
        published = (files.read(_Published, run.job(name).standings) or {} for name in jobs)
        return [record for by_id in published for name, record in by_id.items() if name != self.point.id]

    def advance(self) -> None:
        """Choose the next trial, and write down all that is known."""
        self.order = self.finder.next(self._others(), salt=os.urandom(4).hex())
        files.make_folder(self._file.parent)
        files.write(self._file, self.finder.record, durable=True)
        standings = self._allocation.paths.standings
        own = files.read(_Published, standings) or {}
        files.write(standings, {**own, self.point.id: replace(self.finder.record, trials=[])})

    def probe(self, cutting: Cutting) -> Probe:
        order = self.order
        assert order
        doing = "measuring the answer at" if order.purpose == "answer" else "probing"
        progress = Progress(f"{doing} {self._plan.axis} {order.level:g} for", self.point.id)
        return Probe(self.finder, order, cutting, order.recipe, progress, self._file.parent)

    def take(self, probe: Probe, result: PointResult) -> None:
        order, error = probe.order, result.error
        if error:
            trial = Trial(order.level, Reading(), order.purpose, order.limit.steering, error.message.partition("\n")[0])
        else:
            reading = replace(probe.reading, falls_behind=result.overloaded)
            trial = self.finder.judge(order, reading, probe.own_figures, result.ci95)
        seconds = round(time.monotonic() - probe.began, 3)
        self.finder.trials.append(replace(trial, id=probe.id, digest=probe.digest, load=probe.recipe, seconds=seconds))
        if capacity := result.metrics.get("kv_capacity_tokens"):
            self._learn_capacity(capacity)
        if error and error.kind not in _FAULTS_OF_LOAD:
            self.finder.trials[-1] = replace(self.finder.trials[-1], is_void=True)
            files.write(self._file, self.finder.record, durable=True)
            self.order = None
            return self._conclude(error)
        self.advance()
        return None if self.order else self.conclude()

    def _learn_capacity(self, tokens: float) -> None:
        load = self.point.load
        if self._plan.axis == "concurrency" and load.isl and load.osl:
            self.finder.capacity = tokens / (load.isl + load.osl)

    def conclude(self) -> None:
        missed = [one for one in self.finder.standings if not one.answer and one.ending != "outdone"]
        if not missed:
            return self._conclude(None)
        evidence = files.read(PointResult, self._allocation.run.result(missed[0].evidence or "", 1))
        if evidence and evidence.error:
            return self._conclude(evidence.error)
        headline = " ".join(f"No answer for {standing.where}. {standing.message}" for standing in missed)
        return self._conclude(Fault("limit", headline).to_error())

    def _conclude(self, error: Error | None) -> None:
        point, state = self.point, "failed" if error else "succeeded"
        spent = {"duration_s": sum(trial.seconds for trial in self.finder.trials)}
        result = PointResult(point.id, point.attempt, state, self._allocation.plan.simulated, error, metrics=spent)
        self._records.add(replace(result, provenance=self._allocation.provenance([])))


class Planned(PointSource):
    """A search stays among the waiting points until it has ended, so that servers that fell are started again."""

    def __init__(self, records: Records, points: Sequence[PointPlan]) -> None:
        super().__init__(points)
        self._records = records
        self._search: _Search | None = None
        self._probe: Probe | None = None
        self._cutting = Cutting()

    def open(self, servers: Servers) -> None:
        self._cutting = Cutting(lets_go=self._cutting.lets_go)

    @property
    def needs_fresh_servers(self) -> bool:
        return self._cutting.is_clogged and bool(self.waiting)

    def next(self, results: Sequence[PointResult]) -> PointPlan | None:
        while self.waiting and (plan := self.waiting[0].search):
            search = self._search = self._search or _Search(self._records, self.waiting[0], plan)
            if search.order:
                probe = self._probe = search.probe(self._cutting)
                return replace(search.point, id=probe.id, attempt=1, load=probe.order.load, search=None, probe=True)
            search.conclude()
            self._end_search()
        return self.waiting.pop(0) if self.waiting else None

    def _end_search(self) -> None:
        self._search = None
        self.waiting.pop(0)

    def measurement(self, clients: Clients, point: PointPlan) -> Measurement:
        return TrialMeasurement(clients, point, self._probe) if self._probe else super().measurement(clients, point)

    def drop(self, point: PointPlan) -> None:
        super().drop(point)
        if self._search and self._search.point is point:
            self._search = self._probe = None

    def review(self, results: Sequence[PointResult]) -> None:
        probe, self._probe = self._probe, None
        if probe and self._search and results:
            self._search.take(probe, results[-1])
            if not self._search.order:
                self._end_search()


_SOON_S = 5
_COUNTS = ("requests", "requests_failed", "duration_s", "input_tokens", "output_tokens")


@dataclass
class Cutting:
    """How the servers have taken it when their streams were closed."""

    lets_go: bool = True
    """Whether the workers are soon idle afterwards."""
    is_clogged: bool = False
    """They still hold such requests, which would slow every later load."""


@dataclass
class Probe:
    """A trial on its way. Its recipe, and so its id, changes if it ends early as an answer."""

    finder: Finder
    order: Order
    cutting: Cutting
    recipe: dict[str, Any]
    progress: Progress
    scratch: Path
    reading: Reading = field(default_factory=Reading)
    began: float = field(default_factory=time.monotonic)
    own_figures: Figures = field(default_factory=dict)
    """As far as the requests that ended give them."""

    @property
    def digest(self) -> str:
        return ids.point_digest(self.finder.plan.servers, self.recipe, *ids.sizes_of(self.recipe))

    @property
    def id(self) -> str:
        return ids.point_id(self.finder.plan.series, self.order.load.concurrency, self.digest)


class TrialMeasurement(Measurement):
    def __init__(self, clients: Clients, point: PointPlan, probe: Probe) -> None:
        super().__init__(clients, point, probe.scratch)
        self._probe = probe
        self._seen: Figures = {}

    @property
    def _was_cut(self) -> bool:
        return not self._probe.reading.is_whole

    def _progress(self, phase: str, total: int | None) -> Progress:
        return self._probe.progress

    def _send(self, order: LoadOrder) -> Tally:
        if order.repeat:
            return super()._send(order)
        probe = self._probe
        can_cut = self._clients.telemetry.sees_requests and probe.cutting.lets_go
        tally = super()._send(replace(order, watch=probe.finder.watch(probe.order, self._dollars_per_hour, can_cut)))
        assert self._clients.reading
        probe.reading = self._clients.reading
        if self._was_cut:
            tally.start, tally.end = min(tally.start, tally.opened_at), time.time()
            if can_cut:
                self._wait_until_idle()
        return tally

    def _wait_until_idle(self) -> None:
        cutting, late_s = self._probe.cutting, self._clients.telemetry.wait_until_idle()
        cutting.lets_go = late_s is not None and late_s < _SOON_S
        cutting.is_clogged = late_s is None
        if cutting.is_clogged:
            self._notes.append("The workers held on to the requests that were closed, so they were started again.")

    def _accept(self, tally: Tally) -> None:
        """An answer that ended once it was precise records its length, so that a rerun sends what was sent here."""
        is_open_ended = self._load.precision or not (self._load.requests or self._load.duration)
        if self._was_cut or self._repeats or not is_open_ended:
            return
        probe, requests = self._probe, tally.completed + tally.failed
        kept = {name: value for name, value in probe.recipe.items() if name not in ("precision", "duration")}
        probe.recipe = {**kept, "requests": requests}
        self._load = replace(self._load, requests=requests, duration=None, precision=None)
        self._point = replace(self._point, id=probe.id, load=self._load)
        self._clients.telemetry.rename(probe.id)

    def _judge(self, tally: Tally, readings: Readings, seen: Figures) -> Fault | None:
        self._seen = seen
        if not self._was_cut:
            return super()._judge(tally, readings, seen)
        fault = validity.judge(tally, replace(self._load, requests=None)) if tally.ends else None
        if fault:
            self._blame_small_cache(tally, readings)
        return fault

    def _is_over(self) -> bool:
        return self._was_cut

    def _caveats(self, metrics: Figures) -> list[str]:
        if not self._was_cut:
            return super()._caveats(metrics)
        return ["A probe that was ended early. Its figures are estimates for a load of full length."]

    def _result(self, began: float, fault: Fault | None) -> PointResult:
        result = super()._result(began, fault)
        is_telling = not self._was_cut or result.metrics["requests"] >= self._load.concurrency or self._load.rate
        self._probe.own_figures = result.metrics if is_telling else self._seen
        if not self._was_cut:
            return result
        known = {name: found for name, found in self._probe.reading.figures.items() if found.is_solid}
        result.metrics = {
            **{name: found.value for name, found in known.items()},
            **{name: result.metrics[name] for name in _COUNTS},
            **self._seen,
        }
        result.ci95 = {name: found.high(ANSWER_ERRORS) - found.value for name, found in known.items() if found.up}
        result.overloaded = self._probe.reading.falls_behind
        return result
