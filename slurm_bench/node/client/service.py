"""Run the built-in client's main process, which forks as many drivers as each load needs.

It reads one `LoadOrder` per line of standard input, and prints its progress as marked lines on standard output.
"""

from __future__ import annotations

import contextlib
import gc
import json
import math
import mmap
import os
import pickle
import resource
import select
import sys
import time
import traceback
from dataclasses import replace
from itertools import chain, count
from pathlib import Path
from typing import Any, NoReturn

from slurm_bench.common.background_file import BackgroundFile
from slurm_bench.contract import wire
from slurm_bench.contract.agents import CLIENT_MARK, ClientProgress, LoadOrder
from slurm_bench.contract.plan import LoadPlan
from slurm_bench.contract.search import LoadEstimates
from slurm_bench.metrics.tally import Tally
from slurm_bench.node.client import arrivals, driver
from slurm_bench.node.client.datasets import FilePrompts, TracePrompts
from slurm_bench.node.client.driver import Driver, PromptSource
from slurm_bench.node.client.prompts import SyntheticPrompts
from slurm_bench.node.client.steady_traffic import SharedWindowState, SteadyArrivals, SteadyStreams
from slurm_bench.node.client.traffic import Traffic, Warmup, WholeArrivals, WholeStreams
from slurm_bench.search.monitor.snapshots import RequestSnapshot
from slurm_bench.search.monitor.watch import KEEP_SENDING, Watch

_STREAMS_PER_PROCESS = 256
"""The concurrency that one driver process is given, as long as there are enough cores."""
_REPORT_EVERY_S = 0.25
"""How often progress is printed."""
_WATCH_EVERY_S = 0.02
"""The shortest time between two updates of the watch, which may end a load early."""
_WATCH_CPU_SHARE = 0.15
"""The fraction of a core that the watch may use. Slow updates are spaced out to stay within it."""


class _RecordsFile(BackgroundFile):
    def _open_at_start(self) -> None:
        """Leave it to the thread. The load's schedule is already running, so a slow open would count as latency."""


def _count_shards(load: LoadPlan) -> int:
    """Return the number of driver processes for a load, after raising the limit on open files as far as possible."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Half the cores are left to the router and the engines, which share the node.
    wanted = load.processes or min(math.ceil(load.concurrency / _STREAMS_PER_PROCESS), max(1, cores // 2))
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard if hard > 0 else 10240, hard))
    sockets = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - 64
    return int(min(load.concurrency, max(wanted, math.ceil(load.concurrency / sockets))))


def _drive(order: LoadOrder, source: PromptSource, traffic: Traffic, counters: Any, to_parent: int) -> NoReturn:
    """Run one driver in a forked process, and exit. `to_parent` is the file descriptor of a pipe."""
    try:
        gc.disable()  # Nothing here makes cycles, and a collection would pause every stream.
        errors: list[OSError] = []
        records = _RecordsFile(order.records or os.devnull, errors.append)
        pending: list[str] = []
        flushed = time.monotonic()

        def write(line: str) -> None:
            """Buffer a line for requests.jsonl. An empty line flushes the buffer."""
            nonlocal flushed
            if errors:
                raise errors[0]
            pending.append(line)
            if not line or len(pending) >= 200 or time.monotonic() - flushed > 1:
                records.write("".join(pending).encode())
                flushed = time.monotonic()
                pending.clear()

        with open(to_parent, "wb") as pipe:
            shard_driver = Driver(order, source, traffic, counters, write, pipe)
            tally = shard_driver.run()
            write("")
            records.close()
            if order.records:
                Path(order.records).touch()  # The load may have ended before its first record.
            if errors:
                raise errors[0]
            shard_driver.send_to_parent([], tally)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


class _Shard:
    """The parent's handle on one driver process. Creating it forks the process."""

    def __init__(self, order: LoadOrder, source: PromptSource, traffic: Traffic) -> None:
        self.counters = memoryview(mmap.mmap(-1, 8 * len(driver.COUNTERS))).cast("q")
        self.beats_seen = 0
        self.tally: Tally | None = None
        """The driver's result, once it has ended."""
        self._reading, writing = os.pipe()
        self._pid = os.fork()
        if not self._pid:
            _drive(order, source, traffic, self.counters, writing)
        os.close(writing)

    def fileno(self) -> int:
        return self._reading

    def _read(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            if not (more := os.read(self._reading, min(size - len(data), 1 << 20))):
                sys.exit("A process of the client failed.")
            data += more
        return data

    def receive(self) -> tuple[list[RequestSnapshot], list[RequestSnapshot]]:
        """Read one message, and return the requests that have ended since the last one and those in flight."""
        ended, in_flight, self.tally = pickle.loads(self._read(int.from_bytes(self._read(8), "big")))
        if self.tally:
            os.close(self._reading)
            os.waitpid(self._pid, 0)
        return ended, in_flight


def _prompt_source(order: LoadOrder) -> PromptSource:
    if not order.prompts:
        return SyntheticPrompts(order.load, order.dialect, order.repeat)
    if order.load.trace_sha256:
        return TracePrompts(order.load, order.dialect, order.prompts, order.repeat)
    return FilePrompts(order.load, order.dialect, order.prompts, order.earlier_loads)


def _traffic(
    order: LoadOrder, source: PromptSource, shard: int, shards: int, board: SharedWindowState, began: float
) -> Traffic:
    load, seed = order.load, f"{order.load.seed}/{order.repeat}"
    if not order.records:
        return Warmup(load, shard, shards)
    if isinstance(source, TracePrompts):
        requests = min(load.requests or len(source), len(source))
        return WholeArrivals(load, shard, shards, began, map(source.due_s, count()), requests)
    if load.rate and load.is_steady:
        return SteadyArrivals(load, shard, shards, board, began, seed)
    if load.rate:
        return WholeArrivals(load, shard, shards, began, arrivals.endless(load, seed), load.requests)
    if load.is_steady:
        return SteadyStreams(load, shard, shards, board, began)
    return WholeStreams(load, shard, shards, began)


class _RunningLoad:
    """The driver processes of one load. Creating it forks them."""

    def __init__(self, order: LoadOrder) -> None:
        source, shards = _prompt_source(order), _count_shards(order.load)
        cells: Any = memoryview(mmap.mmap(-1, 8 * SharedWindowState.size(shards))).cast("d")
        board, began = SharedWindowState(cells, shards), time.perf_counter() + 0.003 * shards
        schedules = [_traffic(order, source, shard, shards, board, began) for shard in range(shards)]
        self.shards = [_Shard(order, source, traffic) for traffic in schedules]
        self._reported = time.monotonic()
        self._beats = 1
        self.ended: list[RequestSnapshot] = []
        """The requests that have ended and that the watch has yet to see."""

    @property
    def running(self) -> list[_Shard]:
        return [shard for shard in self.shards if not shard.tally]

    def listen(self, shards: list[_Shard], timeout_s: float) -> dict[_Shard, list[RequestSnapshot]]:
        """Wait for messages, and return the requests in flight of each shard that sent one. Print progress if due."""
        in_flight = {}
        for shard in select.select(shards, [], [], timeout_s)[0]:
            ended, in_flight[shard] = shard.receive()
            self.ended += ended
        if time.monotonic() - self._reported >= _REPORT_EVERY_S:
            self._report_progress()
        return in_flight

    def _report_progress(self) -> None:
        if all(shard.counters[driver.BEATS] > shard.beats_seen for shard in self.running):
            self._beats += 1
            for shard in self.running:
                shard.beats_seen = shard.counters[driver.BEATS]
        total = [sum(shard.counters[counter] for shard in self.shards) for counter in driver.COUNTERS]
        progress = ClientProgress(total[driver.TOKENS], total[driver.DONE], total[driver.IN_FLIGHT], beats=self._beats)
        _print_progress(replace(progress, blanks=total[driver.BLANKS], is_warming=total[driver.WARMING] > 0))
        self._reported = time.monotonic()

    def update_watch(self, watch: Watch) -> None:
        """Show the watch a snapshot of every request, and pass its signal on to the drivers.

        Drivers send snapshots only when asked, so that none of them blocks on its pipe while the watch computes.
        """
        awaited = self.running
        in_flight: list[RequestSnapshot] = []
        for shard in awaited:
            shard.counters[driver.SNAPSHOTS_WANTED] = 1
        while awaited:
            replies = self.listen(awaited, _REPORT_EVERY_S)
            in_flight += chain(*replies.values())
            awaited = [shard for shard in awaited if shard not in replies]
        watch.observe(self.ended, in_flight)
        self.ended = []
        for shard in self.running:
            shard.counters[driver.SIGNAL] = watch.signal


def _send_load(order: LoadOrder) -> tuple[Tally, LoadEstimates | None]:
    """Send one load. Return its tally and, for a trial of a search, the watch's estimates."""
    load, watch = _RunningLoad(order), Watch(order.load, order.watch)
    pause_s = _WATCH_EVERY_S
    while load.running:
        is_watching = order.is_watched and watch.signal == KEEP_SENDING
        until = time.monotonic() + (pause_s if is_watching else _REPORT_EVERY_S)
        while load.running and (left_s := until - time.monotonic()) > 0:
            load.listen(load.running, min(left_s, _REPORT_EVERY_S))
        if is_watching and load.running:
            cpu_s = time.process_time()
            load.update_watch(watch)
            pause_s = max(_WATCH_EVERY_S, (time.process_time() - cpu_s) / _WATCH_CPU_SHARE)
    tally = Tally(order.load.goodput)
    tally.is_steady = order.load.is_steady
    for shard in load.shards:
        assert shard.tally
        tally.merge(shard.tally)
    return tally, watch.conclude(load.ended) if order.watch else None


def _print_progress(progress: ClientProgress) -> None:
    print(CLIENT_MARK + json.dumps(wire.encode(progress)), flush=True)


def main(argv: list[str]) -> int:
    for line in sys.stdin:
        order = wire.decode(LoadOrder, json.loads(line))
        tally, estimates = _send_load(order)
        if order.tally:  # The tally goes to a file, as it grows far past what a line of output may hold.
            Path(order.tally).write_text(json.dumps(tally.to_dict()))
        _print_progress(ClientProgress(finished=True, estimates=estimates))
    return 0
