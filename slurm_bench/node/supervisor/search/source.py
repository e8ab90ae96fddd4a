"""A stage's planned points, of which a search stands for all the points that it goes on to make."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from dataclasses import replace

from slurm_bench.contract.plan import PointPlan
from slurm_bench.contract.results import Error, PointResult, Progress
from slurm_bench.contract.search import Reading, SearchPlan, SearchRecord, Trial
from slurm_bench.node.common import files
from slurm_bench.node.common.faults import Fault
from slurm_bench.node.supervisor.clients import Clients
from slurm_bench.node.supervisor.measure import Measurement
from slurm_bench.node.supervisor.records import Records
from slurm_bench.node.supervisor.search.finder import Finder, Order, from_figures
from slurm_bench.node.supervisor.search.trials import Cutting, Probe, TrialMeasurement
from slurm_bench.node.supervisor.servers import Servers
from slurm_bench.node.supervisor.sources import PointSource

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
