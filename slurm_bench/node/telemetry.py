"""The engines' Prometheus metrics and the GPUs' readings, sampled while a load runs."""

from __future__ import annotations

import contextlib
import re
import statistics
import threading
import time
from collections.abc import Iterable
from typing import Any

from . import files, web
from .servers import Servers

_SERIES = {
    "running": ("vllm:num_requests_running", "sglang:num_running_reqs"),
    "queued": ("vllm:num_requests_waiting", "sglang:num_queue_reqs"),
    "kv_use": ("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc", "sglang:token_usage"),
    "kv_capacity": ("vllm:cache_config_info", "sglang:max_total_num_tokens"),
    "preemptions": ("vllm:num_preemptions_total", "sglang:num_retracted_requests_total"),
    "prefix_hits": ("vllm:prefix_cache_hits_total", "sglang:cached_tokens_total"),
    "prefix_queries": ("vllm:prefix_cache_queries_total",),
    "input_tokens": ("vllm:prompt_tokens_total", "sglang:prompt_tokens_total"),
    "output_tokens": ("vllm:generation_tokens_total", "sglang:generation_tokens_total"),
    "live_tokens": ("sglang:realtime_tokens_total",),
    "requests": ("vllm:request_success_total", "sglang:num_requests_total"),
    "draft_accepted": ("vllm:spec_decode_num_accepted_tokens_total",),
    "draft_tokens": ("vllm:spec_decode_num_draft_tokens_total",),
    "draft_rate": ("sglang:spec_accept_rate",),
}
_NAMES = {series: name for name, group in _SERIES.items() for series in group}
_LINE = re.compile(rf"\n({'|'.join(_NAMES)})(?:\{{(.*)\}})? (\S+)")
Sample = dict[str, Any]


def parse(page: str) -> Sample:
    """One worker's figures, summed over its DP ranks."""
    ranks: dict[str, dict[str, float]] = {}
    for series, labels, text in _LINE.findall("\n" + page):
        name, label = _NAMES[series], dict(re.findall(r'(\w+)="([^"]*)"', labels))
        try:
            value = (
                float(text) if "config_info" not in series else int(label["num_gpu_blocks"]) * int(label["block_size"])
            )
        except (KeyError, ValueError):
            continue
        if value == value:  # Not NaN.
            values, rank = ranks.setdefault(name, {}), label.get("engine") or label.get("dp_rank") or "0"
            # Counters are split by further labels; gauges are repeated by each TP rank.
            values[rank] = values.get(rank, 0) + value if series.endswith("_total") else max(values.get(rank, 0), value)
    sample: Sample = {name: (max if name in ("kv_use", "draft_rate") else sum)(v.values()) for name, v in ranks.items()}
    return {**sample, "requests_by_rank": ranks.get("requests", {})} if sample else {}


class Telemetry:
    def __init__(self, servers: Servers) -> None:
        self.servers, self.job = servers, servers.job
        self.latest: dict[str, Sample] = {}
        self._pages = {
            name: url + servers.processes[name]["routes"]["metrics"] for name, url in servers.workers.items()
        }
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
        answer = web.request("GET", self._pages.get(name, ""), timeout=3) if name in self._pages else web.Answer(0, "")
        if answer.status == 404:
            self._pages.pop(name, None)
        self.latest[name] = parse(answer.text) if answer.status == 200 else {}
        if self.latest[name] and self._point:
            self._samples.append({"time": time.time(), "source": name, **self.latest[name]})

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

    def finish(self, start: float, end: float) -> dict[str, Any]:
        """The figures of the load that ran from `start` to `end`. What has no source is None."""
        last = self._scrape_all()
        self.close()
        roles = {name: self.servers.processes[name]["role"] for name in self._pages}
        readers = [name for name, role in roles.items() if role != "decode"]
        writers = [name for name, role in roles.items() if role != "prefill"]
        during = [sample for sample in self._samples if start <= sample["time"] <= end]

        def grown(name: str, workers: Iterable[str]) -> float | None:
            known = [w for w in workers if name in last.get(w, {}) and self._first.get(w)]
            return sum(last[w][name] - self._first[w].get(name, 0) for w in known) if known else None

        def seen(name: str, sources: Iterable[str] | None = None) -> list[float]:
            return [s[name] for s in during if s.get(name) is not None and (sources is None or s["source"] in sources)]

        def ratio(part: float | None, whole: float | None) -> float | None:
            return part / whole if part is not None and whole else None

        gpus = {sample["source"] for sample in during if sample.get("power_w") is not None}
        capacities = [last[name]["kv_capacity"] for name in writers if "kv_capacity" in last.get(name, {})]
        return {
            "kv_capacity_tokens": sum(capacities) if capacities else None,
            "kv_use_max": max(seen("kv_use", writers), default=None),
            "queue_max": max(seen("queued"), default=None),
            "preemptions": grown("preemptions", roles),
            "prefix_hit_rate": ratio(
                grown("prefix_hits", readers), grown("prefix_queries", readers) or grown("input_tokens", readers)
            ),
            "draft_acceptance": ratio(grown("draft_accepted", writers), grown("draft_tokens", writers))
            or _mean(seen("draft_rate", writers))
            or None,
            # The power of some of the GPUs would flatter tokens per joule, so it is all of them or nothing.
            "gpu_power_w": sum(statistics.fmean(seen("power_w", [gpu])) for gpu in gpus)
            if gpus and len(gpus) >= len(self._ours)
            else None,
            "gpu_memory_max_mib": max(seen("memory_mib"), default=None),
            "gpu_use_percent": _mean(seen("use_percent")),
            "server_input_tokens": grown("input_tokens", readers),
            "requests_by_rank": {
                name: {
                    rank: count - self._first.get(name, {}).get("requests_by_rank", {}).get(rank, 0)
                    for rank, count in sample["requests_by_rank"].items()
                }
                for name, sample in last.items()
                if sample
            },
        }


def _mean(values: list[float]) -> float | None:
    return statistics.fmean(values) if values else None
