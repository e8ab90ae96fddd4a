"""Add up the calls and the time of each kernel in a trace."""

from __future__ import annotations

from collections import Counter, defaultdict

from slurm_bench.contract.profiling import Kernel, RankProfile

_MAX_NAME_LENGTH = 500


class Totals:
    def __init__(self) -> None:
        self._calls: Counter[str] = Counter()
        self._microseconds: defaultdict[str, float] = defaultdict(float)

    def __bool__(self) -> bool:
        return bool(self._calls)

    def add(self, name: str, microseconds: float, calls: int = 1) -> None:
        """Add to a kernel's totals. Kernels whose names differ only after `_MAX_NAME_LENGTH` count as one."""
        name = name[:_MAX_NAME_LENGTH]
        self._calls[name] += calls
        self._microseconds[name] += microseconds

    def as_rank(self, on_gpu: bool = True) -> RankProfile:
        kernels = [Kernel(name, calls, self._microseconds[name] / 1000) for name, calls in self._calls.items()]
        return RankProfile(on_gpu, kernels)
