"""The command `reduce KIND FILE` prints, as JSON, the kernel totals of each rank in a profiler's trace."""

import importlib
import json
from pathlib import Path

from slurm_bench.contract import wire

_READERS = {"torch": "torch_trace", "nsys": "nsys_export", "rocprof": "rocprof_csv"}
"""The reader module for each profiler. Only one is imported, as a node's Python may lack SQLite."""


def main(argv: list[str]) -> int:
    kind, path = argv
    reader = importlib.import_module(f"slurm_bench.node.profiling.{_READERS[kind]}")
    print(json.dumps(wire.encode(reader.read(Path(path)))))
    return 0
