"""Sample the CPU time of the front ends while a load runs, and decide from it whether they limit the result.

The front ends run on the supervisor's node, so /proc shows them, whether or not they are in a container.
"""

from __future__ import annotations

import contextlib
import os
import statistics
import time
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from slurm_bench.common.sockets import listening_sockets
from slurm_bench.contract.evidence import Evidence
from slurm_bench.contract.results import Caveat, Metrics
from slurm_bench.node.supervisor.measuring.engine_metrics import Sample
from slurm_bench.node.supervisor.measuring.readings import Readings

_FEWEST_SAMPLES = 3
_FULL_CORE = 0.9
"""The share of the time from which a thread, or a process, counts as using a whole core."""
_STARVED_WAIT, _STARVED_CORES = 0.5, 0.25
"""Front ends lack CPUs if they wait for this share of the time that they run, and run on at least this many cores."""
_WAKE_UP_MS = 0.2
"""A thread can wait this long each time even on an idle node, while its CPU leaves a sleep state."""
_OUTSIDE_SHARE, _OUTSIDE_REQUESTS = 0.25, 8
"""A backlog is at least this share, and this number, of the requests in flight that no engine reports."""


def _holders(sockets: Collection[str]) -> Iterator[Path]:
    """Yield the /proc folder of each of the user's processes that has one of these sockets open."""
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            for descriptor in os.listdir(process / "fd"):
                with contextlib.suppress(FileNotFoundError):
                    if os.readlink(process / "fd" / descriptor) in sockets:
                        yield process
                        break


class _ThreadTimes(NamedTuple):
    """The fields of a thread's schedstat file."""

    running_ns: int = 0
    waiting_ns: int = 0
    """The time for which the thread was ready to run, and had no CPU."""
    slices: int = 0
    """The number of times that the thread got a CPU."""

    def since(self, earlier: _ThreadTimes) -> _ThreadTimes:
        return _ThreadTimes(*(now - then for now, then in zip(self, earlier)))


class CpuMeter:
    """Reads the scheduler's statistics of the processes that listen on one port of this node."""

    def __init__(self, port: int) -> None:
        self._processes = list(_holders(listening_sockets(port)))
        self._threads, self._read_at = self._read_threads(), time.monotonic_ns()

    def _read_threads(self) -> dict[str, _ThreadTimes]:
        threads = {}
        for process in self._processes:
            with contextlib.suppress(OSError):
                for thread in os.listdir(process / "task"):
                    with contextlib.suppress(OSError), open(f"{process}/task/{thread}/schedstat", "rb") as file:
                        threads[thread] = _ThreadTimes(*map(int, file.read().split()[:3]))
        return threads

    def sample(self) -> Sample:
        """Return the CPU use since the previous sample, in cores. It is empty if the processes cannot be read."""
        before, since = self._threads, self._read_at
        self._threads, self._read_at = self._read_threads(), time.monotonic_ns()
        if not self._threads:
            return {}
        elapsed_ns = self._read_at - since
        threads = [now.since(before.get(thread, _ThreadTimes())) for thread, now in self._threads.items()]
        total = _ThreadTimes(*map(sum, zip(*threads)))
        return {
            "cpu_share": total.running_ns / elapsed_ns,
            "cpu_wait_share": total.waiting_ns / elapsed_ns,
            "cpu_wait_ms": total.waiting_ns / max(total.slices, 1) / 1e6,
            "thread_cpu_share": max(thread.running_ns for thread in threads) / elapsed_ns,
        }


def _means(readings: Readings, name: str) -> dict[str, float]:
    """Return a value's mean over the measured window, for each source that has enough samples of it."""
    values: dict[str, list[float]] = {}
    for sample in readings.during:
        if name in sample:
            values.setdefault(sample["source"], []).append(sample[name])
    return {source: statistics.fmean(found) for source, found in values.items() if len(found) >= _FEWEST_SAMPLES}


def cpu_metrics(readings: Readings) -> Metrics:
    return {"router_cpu_share": max(_means(readings, "cpu_share").values(), default=None)}


def _in_engines(readings: Readings) -> float | None:
    """Return the mean number of requests that the workers run or queue, or None unless every worker reports it."""
    running, queued = _means(readings, "running"), _means(readings, "queued")
    if not readings.roles or not all(name in running and name in queued for name in readings.roles):
        return None
    return sum(running[name] + queued[name] for name in readings.roles)


def _lack_cpus(readings: Readings) -> bool:
    running, waiting = (sum(_means(readings, name).values()) for name in ("cpu_share", "cpu_wait_share"))
    waits_for_others = max(_means(readings, "cpu_wait_ms").values()) > _WAKE_UP_MS
    return waits_for_others and running >= _STARVED_CORES and waiting >= _STARVED_WAIT * running


def _limit(readings: Readings, in_flight: float) -> str | None:
    cores = _means(readings, "cpu_share")
    if not cores:
        return None
    running, waiting = sum(cores.values()), sum(_means(readings, "cpu_wait_share").values())
    if _lack_cpus(readings):
        return (
            f"The first node is short of CPUs: its front ends wanted {running + waiting:.1f} cores and got "
            f"{running:.1f}, which delays every token. Give the job more CPUs, or keep the workers off that node "
            "with deployment.head_node."
        )
    share, name = max((share, name) for name, share in _means(readings, "thread_cpu_share").items())
    if share >= _FULL_CORE:
        return (
            f"The front end limits this point: one thread of {name} was busy for {share:.0%} of the time. "
            "Raise deployment.router.count."
        )
    share, name = max((share, name) for name, share in cores.items())
    inside = _in_engines(readings)
    if inside is None or share < _FULL_CORE or in_flight - inside < max(_OUTSIDE_SHARE * in_flight, _OUTSIDE_REQUESTS):
        return None
    return (
        f"The front end may limit this point: {name} used {share:.1f} cores, and of {in_flight:,.0f} requests in "
        f"flight only {inside:,.0f} were in the engines. Compare with a higher deployment.router.count."
    )


def with_cpu_evidence(evidence: Evidence, readings: Readings) -> Evidence:
    """Return the evidence with what the front ends' CPU time shows, if it was sampled."""
    threads = _means(readings, "thread_cpu_share")
    if not threads:
        return evidence
    busiest = max(threads, key=threads.__getitem__)
    return replace(
        evidence,
        router=busiest,
        router_cpu=threads[busiest],
        router_is_saturated=_limit(readings, evidence.in_flight) is not None,
        router_lacks_cpus=_lack_cpus(readings),
    )


def limit_caveats(readings: Readings, metrics: Metrics) -> list[Caveat]:
    """Return a warning if the front ends, and not the workers, may have set the load's throughput or latency."""
    message = _limit(readings, metrics["concurrency_mean"] or 0)
    return [Caveat("front_end", message)] if message else []
