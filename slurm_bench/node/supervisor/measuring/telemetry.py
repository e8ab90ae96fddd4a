"""Sample the engines' Prometheus metrics, the GPUs' readings and the front ends' CPU time while a load runs."""

from __future__ import annotations

import contextlib
import threading
import time
from functools import cached_property
from urllib.parse import urlsplit

from slurm_bench.common import files, web
from slurm_bench.contract.agents import GpuReading, SampleGpus
from slurm_bench.node.supervisor.measuring import engine_metrics
from slurm_bench.node.supervisor.measuring.engine_metrics import Sample
from slurm_bench.node.supervisor.measuring.front_ends import CpuMeter
from slurm_bench.node.supervisor.measuring.readings import Readings
from slurm_bench.node.supervisor.servers.lifecycle import Servers

_STALE_FOR_S = 35
"""How long a worker's gauges may be out of date. An idle SGLang may update them only every 30 s."""
_NOT_STORED = ("requests_by_rank", "gauges_by_rank", "lags")
_SAMPLE_EVERY_S = 1


def _fetch(urls: dict[str, str], worker: str) -> web.Response:
    """Fetch a worker's URL. The text is empty on any error, and after a 404 the URL is removed from `urls`."""
    url = urls.get(worker)
    response = web.request("GET", url, timeout=3) if url else web.Response(0, "")
    if response.status == 404:
        urls.pop(worker, None)
    return response if response.status == 200 else web.Response(response.status, "")


class Telemetry:
    def __init__(self, servers: Servers) -> None:
        self.servers = servers
        self.allocation = servers.allocation
        self.latest: dict[str, Sample] = {}
        """The latest sample of each worker. It is empty if the worker did not respond."""
        self._metrics_urls = servers.route_urls("metrics")
        self._load_urls = servers.route_urls("loads")
        self._samples: list[Sample] = []
        self._is_recording = False
        self._first: dict[str, Sample] = {}
        """The sample of each worker from just before the current load."""
        self._closed = threading.Event()
        self._gpu_ids = self._gpus_in_use("visible")
        self._gpu_addresses = self._gpus_in_use("pci")
        self.allocation.agents.on_gpus = self._on_gpus

    def _gpus_in_use(self, view: str) -> set[tuple[int, str]]:
        """Return the node and the id of each GPU that the servers use. `view` is a field of `NodeGpus`."""
        return {
            (node, self.allocation.placeholders.gpu_ids(node, view, [position])[0])
            for process in self.servers.processes.values()
            for node, position in process.held_gpus
        }

    def _is_ours(self, node: int, reading: GpuReading) -> bool:
        if reading.pci and self.allocation.placeholders.nodes[node].gpus.pci:
            return (node, reading.pci) in self._gpu_addresses
        return bool({(node, reading.gpu), (node, reading.uuid)} & self._gpu_ids)

    def _on_gpus(self, node: int, readings: list[GpuReading]) -> None:
        for reading in readings:
            if self._is_recording and self._is_ours(node, reading):
                source = f"{self.allocation.agents.names[node]}/gpu{reading.gpu}"
                sample = {name: getattr(reading, name) for name in ("power_w", "memory_mib", "use_percent")}
                self._samples.append({"time": time.time(), "source": source, **sample})

    def sample(self, name: str, live: bool = True) -> Sample:
        """Return a worker's current metrics.

        With `live`, the worker's load report replaces gauges that the engine updates only with a delay.
        """
        metric_names = self.servers.session.diagnostics.metric_names
        sample = engine_metrics.parse(_fetch(self._metrics_urls, name).text, metric_names)
        if sample and live:
            sample |= engine_metrics.parse_loads(_fetch(self._load_urls, name).json(), metric_names)
        return sample

    def _scrape(self, name: str) -> None:
        sample = self.latest[name] = self.sample(name, live=self._is_recording)
        if sample and self._is_recording:
            self._samples.append({"time": time.time(), "source": name, **sample})

    def _scrape_all(self) -> dict[str, Sample]:
        agents = self.allocation.agents
        agents.results(agents.background(self._scrape, name) for name in list(self._metrics_urls))
        return dict(self.latest)

    @cached_property
    def _cpu_meters(self) -> dict[str, CpuMeter]:
        routers = [name for name, process in self.servers.processes.items() if process.role == "router"]
        return {name: CpuMeter(urlsplit(self.servers.urls[name]).port or 0) for name in routers}

    def _sample_front_ends(self) -> list[Sample]:
        samples = {name: meter.sample() for name, meter in self._cpu_meters.items()}
        return [{"time": time.time(), "source": name, **sample} for name, sample in samples.items() if sample]

    def _keep_scraping(self, closed: threading.Event) -> None:
        self._sample_front_ends()  # This sample is dropped, as it covers the pause before the load.
        # A rehearsal's load may last less than a second, so its samples begin close together and then spread out.
        interval_s = 0.05 if self.allocation.plan.simulated else _SAMPLE_EVERY_S
        while not closed.wait(interval_s):
            interval_s = min(1.1 * interval_s, _SAMPLE_EVERY_S)
            self._samples.extend(self._sample_front_ends())
            for name in list(self._metrics_urls):
                self._scrape(name)

    def begin(self) -> None:
        """Start sampling for a load.

        If the previous load was not closed, its samples are dropped: it was disturbed, and is being measured again.
        """
        self._is_recording, self._samples, self._closed = True, [], threading.Event()
        self.allocation.agents.ask_all(SampleGpus(self.allocation.plan.vendor))
        self._first = self._scrape_all()
        threading.Thread(target=self._keep_scraping, args=(self._closed,), daemon=True).start()

    @property
    def reports_running_requests(self) -> bool:
        """Whether every worker reports how many requests it is running."""
        return all("running" in self.latest.get(name, {}) for name in self.servers.workers)

    def wait_until_idle(self) -> float | None:
        """Wait until the workers have stopped working on requests whose streams were closed.

        Return how many seconds after their last token they reported being idle, or None if they never did.
        """
        deadline = time.monotonic() + self.servers.session.stall_s
        tokens, last_token_at = -1.0, time.monotonic()
        while time.monotonic() < min(deadline, last_token_at + _STALE_FOR_S):
            self._scrape_all()
            before, tokens = tokens, self.token_count()
            if tokens != before:
                last_token_at = time.monotonic()
            elif not self.busy_workers():
                return time.monotonic() - last_token_at
            self.allocation.agents.pause(0.02 if time.monotonic() < last_token_at + 1 else 0.5)
        return None

    def close(self, point_id: str) -> None:
        """Stop sampling, and append the samples to the job's telemetry.jsonl under this id."""
        self._closed.set()
        if not self._is_recording:
            return
        self._is_recording = False
        with contextlib.suppress(OSError):
            for sample in self._samples:
                kept = {name: value for name, value in sample.items() if name not in _NOT_STORED}
                files.append_line(self.allocation.paths.telemetry, {"point": point_id, **kept})

    def token_count(self) -> float:
        """Return a count that grows for as long as any worker processes tokens."""
        counters = ("input_tokens", "output_tokens", "live_tokens")
        return sum(sample.get(name, 0) for sample in list(self.latest.values()) for name in counters)

    def is_making_tokens(self, over_s: float) -> bool:
        self._scrape_all()
        before = self.token_count()
        self.allocation.agents.pause(over_s)
        self._scrape_all()
        return self.token_count() > before

    def busy_workers(self) -> list[str]:
        """Return the workers that have stopped responding, or if there are none, those with requests."""
        latest = list(self.latest.items())
        silent = [name for name, sample in latest if not sample and self._first.get(name)]
        return silent or [name for name, sample in latest if sample.get("running") or sample.get("queued")]

    def finish(self, start: float, end: float) -> Readings:
        """Take a last sample, and return the readings of the load that was measured from `start` to `end`."""
        last = self._scrape_all()
        self._closed.set()
        roles = {name: self.servers.processes[name].role for name in self._metrics_urls}
        before = {sample["source"]: sample for sample in self._samples if sample["time"] < start}
        during = [sample for sample in self._samples if start <= sample["time"] <= end]
        return Readings(roles, self._first, last, during, len(self._gpu_ids), before)
