"""The torch profiler's trace, in Chrome's format. One file is one rank."""

from __future__ import annotations

import gzip
import heapq
from array import array
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from slurm_bench.common.json_arrays import ArrayReader
from slurm_bench.contract.profiling import RankProfile
from slurm_bench.node.profiling.totals import Totals

_ON_GPU = ("kernel", "gpu_memcpy", "gpu_memset")
_PIECE = 200_000


class _Thread:
    """The operators of one thread, in 20 bytes each."""

    def __init__(self) -> None:
        self._starts, self._durations, self._names = array("d"), array("d"), array("I")
        self._numbers: dict[str, int] = {}

    def add(self, name: str, start: float, duration: float) -> None:
        self._starts.append(start)
        self._durations.append(duration)
        self._names.append(self._numbers.setdefault(name, len(self._numbers)))

    def _outermost_first(self) -> Iterator[int]:
        """They are sorted in pieces, as one sort would take five times the memory that they do."""

        def order(at: int) -> tuple[float, float]:
            return self._starts[at], -self._durations[at]

        every = range(len(self._starts))
        pieces = [array("I", sorted(every[first : first + _PIECE], key=order)) for first in every[::_PIECE]]
        return iter(heapq.merge(*pieces, key=order))

    def add_own_times(self, totals: Totals) -> None:
        """An operator's time leaves out those that it calls, or the shares would add up to more than the whole."""
        names, starts, durations = list(self._numbers), self._starts, self._durations
        enclosing: list[int] = []
        for at in self._outermost_first():
            middle = starts[at] + durations[at] / 2  # The ends of neighbours may overlap by a rounding error.
            while enclosing and starts[enclosing[-1]] + durations[enclosing[-1]] < middle:
                enclosing.pop()
            totals.add(names[self._names[at]], durations[at])
            if enclosing:
                totals.add(names[self._names[enclosing[-1]]], -durations[at], calls=0)
            enclosing.append(at)


def read(path: Path) -> list[RankProfile]:
    kernels, operators = Totals(), Totals()
    threads: defaultdict[object, _Thread] = defaultdict(_Thread)
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8", errors="replace") as file:
        reader = ArrayReader(file)
        reader.skip_past(r'"traceEvents"\s*:\s*\[')
        for _, event in reader.items():
            if event.get("cat") in _ON_GPU:
                kernels.add(event["name"], event["dur"])
            elif event.get("cat") == "cpu_op" and not kernels:
                threads[event["pid"], event["tid"]].add(event["name"], event["ts"], event["dur"])
    if kernels:
        return [kernels.as_rank()]
    for thread in threads.values():
        thread.add_own_times(operators)
    return [operators.as_rank(on_gpu=False)] if operators else []
