"""The engines' Prometheus metrics and the GPUs' readings, sampled while a load runs."""

from __future__ import annotations

import contextlib
import threading
import time
from typing import Any

from . import engine_metrics, files, web
from .engine_metrics import Sample
from .readings import Readings
from .servers import Servers


def _read(pages: dict[str, str], worker: str) -> web.Answer:
    """A page that the worker does not have is not asked for again."""
    url = pages.get(worker)
    answer = web.request("GET", url, timeout=3) if url else web.Answer(0, "")
    if answer.status == 404:
        pages.pop(worker, None)
    return answer if answer.status == 200 else web.Answer(answer.status, "")


class Telemetry:
    def __init__(self, servers: Servers) -> None:
        self.servers, self.job = servers, servers.job
        self.latest: dict[str, Sample] = {}
        self._pages = servers.pages("metrics")
        self._loads = servers.pages("loads")
        self._samples: list[Sample] = []
        self._point: str | None = None
        self._first: dict[str, Sample] = {}
        self._closed = threading.Event()
        self._ours = {
            (process["node"], gpu)
            for process in servers.processes.values()
            if process["gpus"]
            for gpu in self.job.blanks.gpu_ids(process["node"], "visible", process["gpus"])
        }
        self.job.crew.on_gpus = self._on_gpus

    def _on_gpus(self, node: int, readings: list[dict[str, Any]]) -> None:
        for reading in readings:
            if self._point and {(node, reading["gpu"]), (node, reading.pop("uuid", None))} & self._ours:
                self._samples.append(
                    {"time": time.time(), "source": f"{self.job.crew.names[node]}/gpu{reading.pop('gpu')}", **reading}
                )

    def _scrape(self, name: str) -> None:
        sample = engine_metrics.parse(_read(self._pages, name).text)
        if sample and self._point:
            sample |= engine_metrics.parse_loads(_read(self._loads, name).json())
            self._samples.append({"time": time.time(), "source": name, **sample})
        self.latest[name] = sample

    def _scrape_all(self) -> dict[str, Sample]:
        crew = self.job.crew
        crew.results(crew.background(self._scrape, name) for name in list(self._pages))
        return dict(self.latest)

    def _keep_scraping(self, closed: threading.Event) -> None:
        while not closed.wait(1):
            for name in list(self._pages):
                self._scrape(name)

    def begin(self, point: str) -> None:
        self._point, self._samples, self._closed = point, [], threading.Event()
        self.job.crew.ask_all("sample", vendor=self.servers.stage["vendor"])
        self._first = self._scrape_all()
        threading.Thread(target=self._keep_scraping, args=(self._closed,), daemon=True).start()

    def close(self) -> None:
        """Stop sampling, and write the samples to the job's telemetry.jsonl."""
        self._closed.set()
        point, self._point = self._point, None
        with contextlib.suppress(OSError):
            for sample in self._samples if point else ():
                kept = {name: value for name, value in sample.items() if name != "requests_by_rank"}
                files.append_line(self.job.folder / "telemetry.jsonl", {"point": point, **kept})

    def activity(self) -> tuple[float, bool]:
        """A count that grows while any worker makes tokens, and whether one has work or has stopped answering."""
        samples = list(self.latest.items())
        tokens = sum(
            sample.get(name, 0) for _, sample in samples for name in ("input_tokens", "output_tokens", "live_tokens")
        )
        return tokens, bool(self.busy_workers())

    def busy_workers(self) -> list[str]:
        latest = list(self.latest.items())
        silent = [name for name, sample in latest if not sample and self._first.get(name)]
        return silent or [name for name, sample in latest if sample.get("running") or sample.get("queued")]

    def finish(self, start: float, end: float) -> Readings:
        """The samples of the load that ran from `start` to `end`."""
        last = self._scrape_all()
        self.close()
        roles = {name: self.servers.processes[name]["role"] for name in self._pages}
        during = [sample for sample in self._samples if start <= sample["time"] <= end]
        return Readings(roles, self._first, last, during, len(self._ours))
