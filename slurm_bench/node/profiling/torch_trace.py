"""Read kernel times from a torch profiler trace, which is in Chrome's trace format. One file holds one rank."""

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

_GPU_CATEGORIES = ("kernel", "gpu_memcpy", "gpu_memset")
_PIECE = 200_000
"""The number of operator calls that are sorted at a time."""


class _Thread:
    """The CPU operator calls of one thread, stored in 20 bytes each."""

    def __init__(self) -> None:
        self._starts, self._durations, self._names = array("d"), array("d"), array("I")
        self._name_ids: dict[str, int] = {}

    def add(self, name: str, start: float, duration: float) -> None:
        self._starts.append(start)
        self._durations.append(duration)
        self._names.append(self._name_ids.setdefault(name, len(self._name_ids)))

    def _outermost_first(self) -> Iterator[int]:
        """Return the indices of the calls by start time, each call before those nested in it.

        The calls are sorted in pieces and merged, because a single sort would take five times the memory of the data.
        """

        def order(index: int) -> tuple[float, float]:
            return self._starts[index], -self._durations[index]

        calls = range(len(self._starts))
        pieces = [array("I", sorted(calls[first : first + _PIECE], key=order)) for first in calls[::_PIECE]]
        return iter(heapq.merge(*pieces, key=order))

    def add_self_times(self, totals: Totals) -> None:
        """Add each operator's self time to `totals`.

        Self time excludes nested operators. With them, the operators' shares would add up to more than the whole.
        """
        names, starts, durations = list(self._name_ids), self._starts, self._durations
        enclosing: list[int] = []
        for index in self._outermost_first():
            middle = starts[index] + durations[index] / 2  # The ends of neighbours may overlap by a rounding error.
            while enclosing and starts[enclosing[-1]] + durations[enclosing[-1]] < middle:
                enclosing.pop()
            totals.add(names[self._names[index]], durations[index])
            if enclosing:
                totals.add(names[self._names[enclosing[-1]]], -durations[index], calls=0)
            enclosing.append(index)


def read(path: Path) -> list[RankProfile]:
    """Return the kernel totals of the file's one rank, or its CPU operators if the trace has no kernel."""
    kernels, operators = Totals(), Totals()
    threads: defaultdict[object, _Thread] = defaultdict(_Thread)
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8", errors="replace") as file:
        reader = ArrayReader(file)
        reader.skip_past(r'"traceEvents"\s*:\s*\[')
        for _, event in reader.items():
            if event.get("cat") in _GPU_CATEGORIES:
                kernels.add(event["name"], event["dur"])
            elif event.get("cat") == "cpu_op" and not kernels:
                threads[event["pid"], event["tid"]].add(event["name"], event["ts"], event["dur"])
    if kernels:
        return [kernels.as_rank()]
    for thread in threads.values():
        thread.add_self_times(operators)
    return [operators.as_rank(on_gpu=False)] if operators else []
