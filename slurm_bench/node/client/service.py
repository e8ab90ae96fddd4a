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
from pathlib import Path
from typing import NoReturn

from slurm_bench.contract import wire
from slurm_bench.contract.agents import CLIENT_MARK, ClientProgress, LoadOrder
from slurm_bench.contract.plan import LoadPlan
from slurm_bench.node.client.driver import BEATS, BLANKS, COUNTERS, DONE, IN_FLIGHT, TOKENS, Driver
from slurm_bench.node.client.prompts import FromFile, Synthetic
from slurm_bench.node.client.tally import Tally

STREAMS_PER_PROCESS = 256


def shards_for(load: LoadPlan) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Half the cores are left to the router and the engines, which share the node.
    wanted = load.processes or min(math.ceil(load.concurrency / STREAMS_PER_PROCESS), max(1, cores // 2))
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard if hard > 0 else 10240, hard))
    sockets = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - 64
    return int(min(load.concurrency, max(wanted, math.ceil(load.concurrency / sockets))))


def _drive(order: LoadOrder, make: Callable[[Callable[[str], object]], Driver], began: float, answer: int) -> NoReturn:
    try:
        gc.disable()  # Nothing here makes cycles, and a collection would pause every stream.
        records = os.open(order.records or os.devnull, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
        pending: list[str] = []
        flushed = time.monotonic()

        def write(line: str) -> None:
            nonlocal flushed
            pending.append(line)
            if not line or len(pending) >= 200 or time.monotonic() - flushed > 1:
                data, flushed = "".join(pending).encode(), time.monotonic()
                while data:  # Whole lines in one write, as other drivers append to the same file.
                    data = data[os.write(records, data) :]
                pending.clear()

        tally = make(write).run(began)
        write("")
        with open(answer, "wb") as pipe:
            pickle.dump(tally, pipe)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def run(order: LoadOrder, report: Callable[[ClientProgress], None]) -> Tally:
    """Send one load, and return its tally."""
    load, shards = order.load, shards_for(order.load)
    source = (
        FromFile(load, order.dialect, order.prompts) if order.prompts else Synthetic(load, order.dialect, order.repeat)
    )
    counters = [memoryview(mmap.mmap(-1, 8 * len(COUNTERS))).cast("q") for _ in range(shards)]
    began = time.perf_counter() + 0.003 * shards
    drivers = {}
    for shard in range(shards):
        reading, writing = os.pipe()
        if not (pid := os.fork()):
            own = counters[shard]
            _drive(order, lambda write: Driver(order, source, shard, shards, own, write), began, writing)  # noqa: B023
        os.close(writing)
        drivers[reading] = pid, counters[shard]
    tally = Tally(load.goodput)
    beats, beats_seen = 1, dict.fromkeys(drivers, 0)
    while drivers:
        for reading in select.select(list(drivers), [], [], 0.25)[0]:
            with open(reading, "rb") as pipe:
                data = pipe.read()
            if os.waitpid(drivers.pop(reading)[0], 0)[1]:
                sys.exit("A process of the client failed.")
            tally.merge(pickle.loads(data))
        beats_now = {reading: own[BEATS] for reading, (_, own) in drivers.items()}
        if all(beats_now[reading] > beats_seen[reading] for reading in drivers):
            beats, beats_seen = beats + 1, beats_now
        total = [sum(own[counter] for own in counters) for counter in COUNTERS]
        report(ClientProgress(total[TOKENS], total[DONE], total[IN_FLIGHT], blanks=total[BLANKS], beats=beats))
    return tally


def _say(progress: ClientProgress) -> None:
    print(CLIENT_MARK + json.dumps(wire.encode(progress)), flush=True)


def main(argv: list[str]) -> int:
    for line in sys.stdin:
        order = wire.decode(LoadOrder, json.loads(line))
        tally = run(order, _say)
        if order.tally:  # It grows with the requests, far past what a line of output may hold.
            Path(order.tally).write_text(json.dumps(tally.to_dict()))
        _say(ClientProgress(finished=True))
    return 0
