"""The engines' Prometheus metrics and the GPUs' readings, sampled while a load runs."""

from __future__ import annotations

import contextlib
import threading
import time

from slurm_bench.common import files, web
from slurm_bench.contract.agents import GpuReading, SampleGpus
from slurm_bench.node.supervisor.measuring import engine_metrics
from slurm_bench.node.supervisor.measuring.engine_metrics import Sample
from slurm_bench.node.supervisor.measuring.readings import Readings
from slurm_bench.node.supervisor.servers.lifecycle import Servers

_STALE_FOR_S = 35
"""An idle SGLang may renew its gauges only every 30 s."""


def _read(pages: dict[str, str], worker: str) -> web.Response:
    """A page that the worker does not have is not asked for again."""
    url = pages.get(worker)
    answer = web.request("GET", url, timeout=3) if url else web.Response(0, "")
    if answer.status == 404:
        pages.pop(worker, None)
    return answer if answer.status == 200 else web.Response(answer.status, "")


class Telemetry:
    def __init__(self, servers: Servers) -> None:
        self.servers = servers
        self.allocation = servers.allocation
        self.latest: dict[str, Sample] = {}
        self._pages = servers.pages("metrics")
        self._loads = servers.pages("loads")
        self._samples: list[Sample] = []
        self._point: str | None = None
        self._first: dict[str, Sample] = {}
        self._closed = threading.Event()
        self._ours = self._in_use("visible")
        self._addresses = self._in_use("pci")
        self.allocation.agents.on_gpus = self._on_gpus

    def _in_use(self, view: str) -> set[tuple[int, str]]:
        return {
            (node, self.allocation.placeholders.gpu_ids(node, view, [position])[0])
            for process in self.servers.processes.values()
            for node, position in process.held_gpus
        }

    def _is_ours(self, node: int, reading: GpuReading) -> bool:
        if reading.pci and self.allocation.placeholders.nodes[node].gpus.pci:
            return (node, reading.pci) in self._addresses
        return bool({(node, reading.gpu), (node, reading.uuid)} & self._ours)

    def _on_gpus(self, node: int, readings: list[GpuReading]) -> None:
        for reading in readings:
            if self._point and self._is_ours(node, reading):
                self._samples.append(
                    {
                        "time": time.time(),
                        "source": f"{self.allocation.agents.names[node]}/gpu{reading.gpu}",
                        "power_w": reading.power_w,
                        "memory_mib": reading.memory_mib,
                        "use_percent": reading.use_percent,
                    }
                )

    def sample(self, name: str, live: bool = True) -> Sample:
        """`live` also asks for the load of the moment, where the engine's gauges lag."""
        known = self.servers.session.diagnostics.metric_names
        sample = engine_metrics.parse(_read(self._pages, name).text, known)
        if sample and live:
            sample |= engine_metrics.parse_loads(_read(self._loads, name).json(), known)
        return sample

    def _scrape(self, name: str) -> None:
        sample = self.latest[name] = self.sample(name, live=bool(self._point))
        if sample and self._point:
            self._samples.append({"time": time.time(), "source": name, **sample})

    def _scrape_all(self) -> dict[str, Sample]:
        agents = self.allocation.agents
        agents.results(agents.background(self._scrape, name) for name in list(self._pages))
        return dict(self.latest)

    def _keep_scraping(self, closed: threading.Event) -> None:
        while not closed.wait(1):
            for name in list(self._pages):
                self._scrape(name)

    def begin(self, point: str) -> None:
        """The samples of a load that was not closed are dropped: it was disturbed, and is being measured again."""
        self._point, self._samples, self._closed = point, [], threading.Event()
        self.allocation.agents.ask_all(SampleGpus(self.servers.allocation.plan.vendor))
        self._first = self._scrape_all()
        threading.Thread(target=self._keep_scraping, args=(self._closed,), daemon=True).start()

    def rename(self, point: str) -> None:
        self._point = point

    @property
    def sees_requests(self) -> bool:
        """Whether every worker says how many requests it holds."""
        return all("running" in self.latest.get(name, {}) for name in self.servers.workers)

    def wait_until_idle(self) -> float | None:
        """Streams have been closed, and the workers may still be at them.

        Returns how long after their last token they said that they were idle, or None if they never did.
        """
        deadline = time.monotonic() + self.servers.session.stall_s
        tokens, moved = -1.0, time.monotonic()
        while time.monotonic() < min(deadline, moved + _STALE_FOR_S):
            self._scrape_all()
            before, (tokens, busy) = tokens, self.activity()
            if tokens != before:
                moved = time.monotonic()
            elif not busy:
                return time.monotonic() - moved
            self.allocation.agents.pause(0.02 if time.monotonic() < moved + 1 else 0.5)
        return None

    def close(self) -> None:
        """Stop sampling, and write the samples to the job's telemetry.jsonl."""
        self._closed.set()
        point, self._point = self._point, None
        with contextlib.suppress(OSError):
            for sample in self._samples if point else ():
                kept = {name: value for name, value in sample.items() if name not in ("requests_by_rank", "lags")}
                files.append_line(self.allocation.paths.telemetry, {"point": point, **kept})

    def activity(self) -> tuple[float, bool]:
        """A count that grows while any worker makes tokens, and whether one has work or has stopped answering."""
        samples = list(self.latest.items())
        tokens = sum(
            sample.get(name, 0) for _, sample in samples for name in ("input_tokens", "output_tokens", "live_tokens")
        )
        return tokens, bool(self.busy_workers())

    def is_making_tokens(self, over_s: float) -> bool:
        self._scrape_all()
        before, _ = self.activity()
        self.allocation.agents.pause(over_s)
        self._scrape_all()
        return self.activity()[0] > before

    def busy_workers(self) -> list[str]:
        latest = list(self.latest.items())
        silent = [name for name, sample in latest if not sample and self._first.get(name)]
        return silent or [name for name, sample in latest if sample.get("running") or sample.get("queued")]

    def finish(self, start: float, end: float) -> Readings:
        """The samples of the load that ran from `start` to `end`."""
        last = self._scrape_all()
        self._closed.set()
        roles = {name: self.servers.processes[name].role for name in self._pages}
        before = {sample["source"]: sample for sample in self._samples if sample["time"] < start}
        during = [sample for sample in self._samples if start <= sample["time"] <= end]
        return Readings(roles, self._first, last, during, len(self._ours), before)
