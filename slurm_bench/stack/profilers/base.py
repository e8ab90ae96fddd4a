"""What the planner asks of a profiler. The base is PyTorch's, which is part of the engine."""

from __future__ import annotations

from slurm_bench.contract.placeholders import OUT
from slurm_bench.contract.profiles import TRACES

FOLDER = f"{OUT}/{TRACES}"


class ProfilerStack:
    vendor: str | None = None
    files = "**/*.trace*.json*"
    """Those that `node/traces/` reduces."""
    command: tuple[str, ...] = ()
    """It stands before the engine's."""
