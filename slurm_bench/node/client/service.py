"""The built-in client's main process. It takes one load per line, and forks as many drivers as that load needs."""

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
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Any, NoReturn

from slurm_bench.common.background_file import BackgroundFile
from slurm_bench.contract import wire
from slurm_bench.contract.agents import CLIENT_MARK, ClientProgress, LoadOrder
from slurm_bench.contract.plan import LoadPlan
from slurm_bench.contract.search import LoadEstimates
from slurm_bench.metrics.tally import Tally
from slurm_bench.node.client import arrivals
from slurm_bench.node.client.datasets import FromFile, FromTrace
from slurm_bench.node.client.driver import (
    ASKED,
    BEATS,
    BLANKS,
    COUNTERS,
    DONE,
    IN_FLIGHT,
    SIGNAL,
    TOKENS,
    WARMING,
    Driver,
    Source,
)
from slurm_bench.node.client.prompts import Synthetic
from slurm_bench.node.client.steady_traffic import Board, SteadyArrivals, SteadyStreams
from slurm_bench.node.client.traffic import Traffic, Warmup, WholeArrivals, WholeStreams
from slurm_bench.search.monitor.snapshots import RequestSnapshot
from slurm_bench.search.monitor.watch import GO_ON, Watch

STREAMS_PER_PROCESS = 256
_REPORT_EVERY_S = 0.25
_LOOK_EVERY_S = 0.02
_WATCH_CPU_SHARE = 0.15


def shards_for(load: LoadPlan) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Half the cores are left to the router and the engines, which share the node.
    wanted = load.processes or min(math.ceil(load.concurrency / STREAMS_PER_PROCESS), max(1, cores // 2))
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard if hard > 0 else 10240, hard))
    sockets = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - 64
    return int(min(load.concurrency, max(wanted, math.ceil(load.concurrency / sockets))))


def _drive(order: LoadOrder, make: Callable[..., Driver], answer: int) -> NoReturn:
    try:
        gc.disable()  # Nothing here makes cycles, and a collection would pause every stream.
        errors: list[OSError] = []
        records = BackgroundFile(order.records or os.devnull, errors.append)
        pending: list[str] = []
        flushed = time.monotonic()

        def write(line: str) -> None:
            nonlocal flushed
            if errors:
                raise errors[0]
            pending.append(line)
            if not line or len(pending) >= 200 or time.monotonic() - flushed > 1:
                records.write("".join(pending).encode())
                flushed = time.monotonic()
                pending.clear()

        with open(answer, "wb") as pipe:
            driver = make(write, pipe)
            tally = driver.run()
            write("")
            records.close()
            if errors:
                raise errors[0]
            driver.tell_parent([], tally)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


class _Shard:
    """A driver, as its parent sees it."""

    def __init__(self, order: LoadOrder, make: Callable[..., Driver]) -> None:
        self.counters = memoryview(mmap.mmap(-1, 8 * len(COUNTERS))).cast("q")
        self.beats_seen = 0
        self.tally: Tally | None = None
        self._reading, writing = os.pipe()
        self._pid = os.fork()
        if not self._pid:
            _drive(order, partial(make, self.counters), writing)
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
        """The requests that have ended since the last call, and those in flight."""
        ended, in_flight, self.tally = pickle.loads(self._read(int.from_bytes(self._read(8), "big")))
        if self.tally:
            os.close(self._reading)
            os.waitpid(self._pid, 0)
        return ended, in_flight


def _source_of(order: LoadOrder) -> Source:
    if not order.prompts:
        return Synthetic(order.load, order.dialect, order.repeat)
    if order.load.trace_sha256:
        return FromTrace(order.load, order.dialect, order.prompts, order.repeat)
    return FromFile(order.load, order.dialect, order.prompts, order.earlier_loads)


def _traffic_of(order: LoadOrder, source: Source, shard: int, shards: int, board: Board, began: float) -> Traffic:
    load, seed = order.load, f"{order.load.seed}/{order.repeat}"
    if not order.records:
        return Warmup(load, shard, shards)
    if isinstance(source, FromTrace):
        requests = min(load.requests or len(source), len(source))
        return WholeArrivals(load, shard, shards, began, map(source.due_s, count()), requests)
    if load.rate and load.is_steady:
        return SteadyArrivals(load, shard, shards, board, began, seed)
    if load.rate:
        return WholeArrivals(load, shard, shards, began, arrivals.endless(load, seed), load.requests)
    if load.is_steady:
        return SteadyStreams(load, shard, shards, board, began)
    return WholeStreams(load, shard, shards, began)


class _Sending:
    """One load, from the forks to the last tally."""

    def __init__(self, order: LoadOrder, report: Callable[[ClientProgress], None]) -> None:
        source, shards = _source_of(order), shards_for(order.load)
        cells: Any = memoryview(mmap.mmap(-1, 8 * Board.size(shards))).cast("d")
        board, began = Board(cells, shards), time.perf_counter() + 0.003 * shards
        shares = [_traffic_of(order, source, shard, shards, board, began) for shard in range(shards)]
        self.shards = [_Shard(order, partial(Driver, order, source, traffic)) for traffic in shares]
        self._report = report
        self._reported = time.monotonic()
        self._beats = 1
        self.ended: list[RequestSnapshot] = []
        """Those that the watch has yet to see."""

    @property
    def running(self) -> list[_Shard]:
        return [shard for shard in self.shards if not shard.tally]

    def listen(self, to: list[_Shard], patience_s: float) -> dict[_Shard, list[RequestSnapshot]]:
        """The requests in flight of each that spoke."""
        in_flight = {}
        for shard in select.select(to, [], [], patience_s)[0]:
            ended, in_flight[shard] = shard.receive()
            self.ended += ended
        if time.monotonic() - self._reported >= _REPORT_EVERY_S:
            self._tell_progress()
        return in_flight

    def _tell_progress(self) -> None:
        if all(shard.counters[BEATS] > shard.beats_seen for shard in self.running):
            self._beats += 1
            for shard in self.running:
                shard.beats_seen = shard.counters[BEATS]
        total = [sum(shard.counters[counter] for shard in self.shards) for counter in COUNTERS]
        progress = ClientProgress(total[TOKENS], total[DONE], total[IN_FLIGHT], blanks=total[BLANKS], beats=self._beats)
        self._report(replace(progress, is_warming=total[WARMING] > 0))
        self._reported = time.monotonic()

    def look(self, watch: Watch) -> None:
        """The drivers speak only when asked, so that none of them waits while the watch thinks."""
        silent = self.running
        in_flight: list[RequestSnapshot] = []
        for shard in silent:
            shard.counters[ASKED] = 1
        while silent:
            heard = self.listen(silent, _REPORT_EVERY_S)
            in_flight += chain(*heard.values())
            silent = [shard for shard in silent if shard not in heard]
        watch.see(self.ended, in_flight)
        self.ended = []
        for shard in self.running:
            shard.counters[SIGNAL] = watch.signal


def run(order: LoadOrder, report: Callable[[ClientProgress], None]) -> tuple[Tally, LoadEstimates | None]:
    """Send one load. It has a reading if it is a search's."""
    sending, watch = _Sending(order, report), Watch(order.load, order.watch)
    pause_s = _LOOK_EVERY_S
    while sending.running:
        is_watching = order.is_watched and watch.signal == GO_ON
        until = time.monotonic() + (pause_s if is_watching else _REPORT_EVERY_S)
        while sending.running and (left_s := until - time.monotonic()) > 0:
            sending.listen(sending.running, min(left_s, _REPORT_EVERY_S))
        if is_watching and sending.running:
            cpu_s = time.process_time()
            sending.look(watch)
            pause_s = max(_LOOK_EVERY_S, (time.process_time() - cpu_s) / _WATCH_CPU_SHARE)
    tally = Tally(order.load.goodput)
    tally.is_steady = order.load.is_steady
    for shard in sending.shards:
        assert shard.tally
        tally.merge(shard.tally)
    if not order.watch:
        return tally, None
    return tally, watch.conclude(sending.ended)


def _say(progress: ClientProgress) -> None:
    print(CLIENT_MARK + json.dumps(wire.encode(progress)), flush=True)


def main(argv: list[str]) -> int:
    for line in sys.stdin:
        order = wire.decode(LoadOrder, json.loads(line))
        tally, reading = run(order, _say)
        if order.tally:  # It grows with the requests, far past what a line of output may hold.
            Path(order.tally).write_text(json.dumps(tally.to_dict()))
        _say(ClientProgress(finished=True, estimates=reading))
    return 0
