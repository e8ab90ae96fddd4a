"""Open the profiler's window once the load is steady.

Steadiness is judged from the engines' counters, so this works with any client.
"""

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

_FULL_BATCH_SHARE = 0.9
"""The batch counts as full at this share of the largest batch so far."""
_NO_GAUGE_SHARE = 0.6
"""If the engines report no running request, the window opens once this share of the load is done."""
_POLL_EVERY_S = 0.05


def get_capture(worker: Process) -> Capture:
    assert worker.capture
    return worker.capture


class Window:
    """Watches the load from a background thread, and tells each worker when to start recording."""

    def __init__(self, telemetry: Telemetry, leaders: list[Process], load: LoadPlan, warmup: int) -> None:
        """Start watching. `warmup` is the number of warm-up requests that are still to be sent."""
        self.asked: dict[str, Future[web.Response]] = {}
        """The response to the start request, for each worker that has been told to record."""
        self._telemetry = telemetry
        self._servers = telemetry.servers
        self._leaders = [leader for leader in leaders if get_capture(leader).routes.start]
        self._load = load
        self._ended_before = self._counts()[0] + warmup
        self._peak_running = 0.0
        self._stop_at: dict[str, float] = {}
        """For each worker that does not stop by itself, the count of served requests at which it is stopped."""
        self._began = time.monotonic()
        self._closed = threading.Event()
        self._watching = self._servers.agents.background(self._watch)

    @property
    def is_short(self) -> bool:
        """Whether the load has under two waves of requests, and so never becomes steady."""
        load = self._load
        return bool(load.requests and load.requests < 2 * load.concurrency and not load.is_open)

    def _counts(self) -> tuple[float, float]:
        """Return how many requests have ended and how many are running, over all workers that decode."""
        decoders = [name for name in self._servers.workers if self._servers.processes[name].role != "prefill"]
        samples = [self._telemetry.sample(name) for name in decoders]
        return sum(sample.get("requests", 0) for sample in samples), sum(sample.get("running", 0) for sample in samples)

    def _is_due(self, role: str, ended: float, running: float) -> bool:
        """Return whether a worker of this role should start recording. `ended` is negative during the warm-up."""
        load = self._load
        if role == "prefill":  # A prefill worker is busy whenever a new request replaces one that has ended.
            return ended >= (0 if self.is_short else 1)
        if ended < 0:
            return False
        elapsed_s = time.monotonic() - self._began
        done = max(ended / (load.requests or math.inf), elapsed_s / (load.duration or math.inf))
        if not running:  # An engine may update this gauge only every so many steps.
            return done >= _NO_GAUGE_SHARE
        is_full = load.is_open or running >= _FULL_BATCH_SHARE * self._peak_running
        return self.is_short or done >= 0.5 or (ended >= self._peak_running and is_full)

    def _watch(self) -> None:
        while (len(self.asked) < len(self._leaders) or self._stop_at) and not self._closed.is_set():
            ended, running = self._counts()
            self._peak_running = max(self._peak_running, running)
            for leader in self._leaders:
                if leader.name not in self.asked and self._is_due(leader.role, ended - self._ended_before, running):
                    self._open(leader)
                elif leader.name in self._stop_at and self._served(leader) >= self._stop_at[leader.name]:
                    del self._stop_at[leader.name]
                    self._post(leader, get_capture(leader).routes.stop, {})
            self._closed.wait(_POLL_EVERY_S)

    def _served(self, leader: Process) -> float:
        return float(self._telemetry.sample(leader.name, live=False).get("requests", 0))

    def _post(self, leader: Process, path: str, body: dict[str, Any]) -> Future[web.Response]:
        url, timeout_s = self._servers.urls[leader.name] + path, get_capture(leader).timeout_s
        return self._servers.agents.background(web.request, "POST", url, json.dumps(body).encode(), timeout_s)

    def _open(self, leader: Process) -> None:
        capture = get_capture(leader)
        self.asked[leader.name] = self._post(leader, capture.routes.start, capture.routes.body)
        if capture.routes.counts_requests:
            self.asked[leader.name].result()
            self._stop_at[leader.name] = self._served(leader) + capture.steps

    def close(self) -> Future[None]:
        """Stop watching, and return the future of the watching thread, which holds any error that it raised."""
        self._closed.set()
        return self._watching
