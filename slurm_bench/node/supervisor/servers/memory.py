"""Record what each worker states of its weights and its KV cache: in the job's events, and for `fit` in the cache."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from dataclasses import replace

from slurm_bench.common import files, web
from slurm_bench.contract import agents, events
from slurm_bench.contract.memory.logged import RECORDS_FOLDER, LoggedMemory, MemoryPatterns, MemoryRecord
from slurm_bench.node.supervisor.measuring import engine_metrics
from slurm_bench.node.supervisor.servers.lifecycle import Servers

_TIMEOUT_S = 2
_ROUNDING = 0.005
"""The most by which a logged number of requests, which has two decimals, is off."""


def _matches(pattern: str | None, lines: Sequence[str]) -> list[re.Match[str]]:
    return [match for line in lines if pattern and (match := re.search(pattern, line))]


def _number(match: re.Match[str], group: str = "value") -> float:
    return float(match[group].replace(",", ""))


def parse(lines: Sequence[str], patterns: MemoryPatterns) -> LoggedMemory:
    """Return what the log lines of all of a worker's ranks say of its fullest GPU."""
    by_part: dict[str | None, float] = {}
    for match in _matches(patterns.weights_gib, lines):
        part = match.groupdict().get("part")
        by_part[part] = max(by_part.get(part, 0), _number(match))
    tokens = min(map(_number, _matches(patterns.kv_tokens, lines)), default=None)
    if fullest := min(_matches(patterns.full_requests, lines), key=_number, default=None):
        # Some releases log tokens that are not the capacity of a sliding-window or hybrid model. The requests are.
        requests, length = _number(fullest), _number(fullest, "length")
        if tokens is None or abs(tokens / length - requests) > _ROUNDING:
            tokens = requests * length
    pool_gib = min(map(_number, _matches(patterns.pool_gib, lines)), default=None)
    return LoggedMemory(sum(by_part.values()) or None, None if tokens is None else int(tokens), pool_gib)


def _read_metrics(servers: Servers) -> dict[str, engine_metrics.Sample]:
    urls, names = servers.route_urls("metrics"), servers.session.diagnostics.metric_names
    pages = servers.agents.results(
        servers.agents.background(web.request, "GET", url, None, _TIMEOUT_S) for url in urls.values()
    )
    return {worker: engine_metrics.parse(page.text, names) for worker, page in zip(urls, pages)}


def _read_workers(servers: Servers, samples: dict[str, engine_metrics.Sample]) -> dict[str, LoggedMemory]:
    by_node = servers.agents.gather(servers.agents.ask_all(agents.NotedLines()), _TIMEOUT_S)
    lines: dict[str, list[str]] = {}
    for noted in by_node.values():
        for process, own in noted.items():
            if process in servers.processes:
                worker = process.partition(".")[0]  # A worker's further nodes are NAME.1 and on.
                lines.setdefault(worker, []).extend(own)
    workers: dict[str, LoggedMemory] = {}
    for worker in servers.workers:
        for patterns in servers.session.diagnostics.memory:
            logged = parse(lines.get(worker, []), patterns)
            # A quiet log has no figures. The metrics page has the tokens, but not `full_requests` to correct them.
            reported = None if patterns.full_requests else samples.get(worker, {}).get("kv_capacity_of_rank")
            if tokens := logged.kv_tokens or reported:
                workers.setdefault(worker, replace(logged, kv_tokens=int(tokens)))
    return workers


def _keep_for_fit(servers: Servers, workers: dict[str, LoggedMemory]) -> None:
    """Write each role's smallest KV cache to the cluster's cache. A cache that cannot be written fails no job."""
    for role, key in servers.session.memory_keys.items():
        of_role = [logged for worker, logged in workers.items() if servers.processes[worker].role == role]
        if smallest := min(of_role, key=lambda logged: logged.kv_tokens or 0, default=None):
            folder = servers.allocation.cache / RECORDS_FOLDER / key.layout
            with contextlib.suppress(OSError):
                files.write(files.make_folder(folder) / f"{key.settings}.json", MemoryRecord(key, smallest))


def record_memory(servers: Servers) -> float | None:
    """Record the memory of servers that have just started. Return the KV tokens of all ranks that decode, if known."""
    samples = _read_metrics(servers)
    if workers := _read_workers(servers, samples):
        servers.allocation.event(events.WorkerMemory(workers))
    if not servers.allocation.plan.simulated:
        _keep_for_fit(servers, workers)
    decoders = [sample for worker, sample in samples.items() if servers.processes[worker].role != "prefill"]
    return sum(sample.get("kv_capacity", 0) for sample in decoders) or None
