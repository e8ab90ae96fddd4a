"""Add up calls and times by name."""

from __future__ import annotations

from collections import Counter, defaultdict

from slurm_bench.contract.profiling import Kernel, RankProfile

_NAME_CHARS = 500


class Totals:
    def __init__(self) -> None:
        self._calls: Counter[str] = Counter()
        self._microseconds: defaultdict[str, float] = defaultdict(float)

    def __bool__(self) -> bool:
        return bool(self._calls)

    def add(self, name: str, microseconds: float, calls: int = 1) -> None:
        name = name[:_NAME_CHARS]
        self._calls[name] += calls
        self._microseconds[name] += microseconds

    def as_rank(self, on_gpu: bool = True) -> RankProfile:
        kernels = [Kernel(name, calls, self._microseconds[name] / 1000) for name, calls in self._calls.items()]
        return RankProfile(on_gpu, kernels)
