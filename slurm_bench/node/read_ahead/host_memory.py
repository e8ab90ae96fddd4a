"""Find how much of the node's memory this job can use without pushing anything but cached files out."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

_CGROUP_V2 = ("sys/fs/cgroup", ("memory.max", "memory.high"), "memory.current", r"^(?:in)?active_file (\d+)")
_CGROUP_V1 = (
    "sys/fs/cgroup/memory",
    ("memory.limit_in_bytes",),
    "memory.usage_in_bytes",
    r"^total_(?:in)?active_file (\d+)",
)
"""The mount, the files of the limits, the file of the usage, and the lines of memory.stat that count cached files."""


def _sum(pattern: str, file: Path) -> int:
    return sum(map(int, re.findall(pattern, file.read_text(), re.MULTILINE)))


def _node_bytes(root: Path) -> int:
    """Return the node's available memory, without NUMA nodes that have no CPUs, which on Grace are the GPUs."""
    kib = _sum(r"^MemAvailable: +(\d+)", root / "proc/meminfo")
    for node in root.glob("sys/devices/system/node/node[0-9]*"):
        if not (node / "cpulist").read_text().strip():
            kib -= _sum(r"MemFree: +(\d+)", node / "meminfo")
    return 1024 * kib


def _cgroup_bytes(root: Path) -> Iterator[int]:
    """Yield what is left under each memory limit of this process's cgroup, and of the cgroups above it."""
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limits, usage, cached = _CGROUP_V1 if controllers else _CGROUP_V2
        own = Path(path.lstrip("/"))
        for folder in (root / mount / group for group in (own, *own.parents)):
            for limit in limits:
                with contextlib.suppress(FileNotFoundError, ValueError):  # Either means that there is no limit.
                    used = int((folder / usage).read_text()) - _sum(cached, folder / "memory.stat")
                    yield int((folder / limit).read_text()) - used


def available_bytes(root: Path = Path("/")) -> int:
    """Return the memory that is free or holds only cached files, on the node and within the job's limits."""
    return min([_node_bytes(root), *_cgroup_bytes(root)])
