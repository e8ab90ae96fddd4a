"""Open a profile's window once the load is steady. It is judged by the engines' counters, so any client will do."""

from __future__ import annotations

import json
import math
import threading
import time
from concurrent.futures import Future
from typing import Any

from slurm_bench.common import web
from slurm_bench.contract.plan import LoadPlan
from slurm_bench.contract.processes import Process
from slurm_bench.contract.profiling import Capture
from slurm_bench.node.supervisor.measuring.telemetry import Telemetry

_FULL = 0.9
_LAST_CHANCE = 0.6
_LOOK_EVERY_S = 0.05


def capture_of(worker: Process) -> Capture:
    assert worker.capture
    return worker.capture


class Window:
    def __init__(self, telemetry: Telemetry, leaders: list[Process], load: LoadPlan, warmup: int) -> None:
        """`warmup` is the number of the requests to come that are not the load's own."""
        self.asked: dict[str, Future[web.Response]] = {}
        """The workers that have been told to record."""
        self._telemetry = telemetry
        self._servers = telemetry.servers
        self._leaders = [leader for leader in leaders if capture_of(leader).routes.start]
        self._load = load
        self._before = self._counts()[0] + warmup
        self._peak = 0.0
        self._stop_at: dict[str, float] = {}
        """By worker, the count of its requests at which it is told to stop."""
        self._began = time.monotonic()
        self._over = threading.Event()
        self._watching = self._servers.agents.background(self._watch)

    @property
    def is_short(self) -> bool:
        """Whether the load has no second wave."""
        load = self._load
        return bool(load.requests and load.requests < 2 * load.concurrency and not load.is_open)

    def _counts(self) -> tuple[float, float]:
        """The requests that have ended, and those that are getting tokens."""
        writers = [name for name in self._servers.workers if self._servers.processes[name].role != "prefill"]
        samples = [self._telemetry.sample(name) for name in writers]
        return sum(one.get("requests", 0) for one in samples), sum(one.get("running", 0) for one in samples)

    def _is_due(self, role: str, ended: float, running: float) -> bool:
        load = self._load
        if role == "prefill":  # It works as requests take each other's places.
            return ended >= (0 if self.is_short else 1)
        if ended < 0:
            return False
        done = max(ended / (load.requests or math.inf), (time.monotonic() - self._began) / (load.duration or math.inf))
        if not running:  # An engine may renew that gauge only every so many steps.
            return done >= _LAST_CHANCE
        is_full = load.is_open or running >= _FULL * self._peak
        return self.is_short or done >= 0.5 or (ended >= self._peak and is_full)

    def _watch(self) -> None:
        while (len(self.asked) < len(self._leaders) or self._stop_at) and not self._over.is_set():
            ended, running = self._counts()
            self._peak = max(self._peak, running)
            for leader in self._leaders:
                if leader.name not in self.asked and self._is_due(leader.role, ended - self._before, running):
                    self._open(leader)
                elif leader.name in self._stop_at and self._served(leader) >= self._stop_at[leader.name]:
                    del self._stop_at[leader.name]
                    self._tell(leader, capture_of(leader).routes.stop, {})
            self._over.wait(_LOOK_EVERY_S)

    def _served(self, leader: Process) -> float:
        return float(self._telemetry.sample(leader.name, live=False).get("requests", 0))

    def _tell(self, leader: Process, path: str, body: dict[str, Any]) -> Future[web.Response]:
        url, patience_s = self._servers.urls[leader.name] + path, capture_of(leader).timeout_s
        return self._servers.agents.background(web.request, "POST", url, json.dumps(body).encode(), patience_s)

    def _open(self, leader: Process) -> None:
        capture = capture_of(leader)
        self.asked[leader.name] = self._tell(leader, capture.routes.start, capture.routes.body)
        if capture.routes.counts_requests:
            self.asked[leader.name].result()
            self._stop_at[leader.name] = self._served(leader) + capture.steps

    def close(self) -> Future[None]:
        self._over.set()
        return self._watching
