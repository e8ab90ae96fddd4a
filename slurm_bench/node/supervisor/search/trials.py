"""Measure one of a search's loads. It is an ordinary point that the client may end early."""

from __future__ import annotations

import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from slurm_bench.contract import ids
from slurm_bench.contract.agents import LoadOrder
from slurm_bench.contract.plan import PointPlan
from slurm_bench.contract.results import Figures, PointResult, Progress
from slurm_bench.contract.search import ANSWER_ERRORS, Reading
from slurm_bench.node.client.tally import Tally
from slurm_bench.node.common.faults import Fault
from slurm_bench.node.supervisor import validity
from slurm_bench.node.supervisor.clients import Clients
from slurm_bench.node.supervisor.measure import Measurement
from slurm_bench.node.supervisor.readings import Readings
from slurm_bench.node.supervisor.search.finder import Finder, Order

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
