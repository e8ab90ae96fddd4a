"""Read the node's processes from /proc."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple


class Stat(NamedTuple):
    """The content of a process's or a thread's `stat` file."""

    name: str
    fields: list[str]
    """The fields after the name. The first is the state, which proc(5) numbers 3."""

    @property
    def state(self) -> str:
        return self.fields[0]

    @property
    def parent(self) -> int:
        return self.field(4)

    @property
    def session(self) -> int:
        return self.field(6)

    def field(self, number: int) -> int:
        """Return the field that has this number in proc(5)."""
        return int(self.fields[number - 3])


def read_proc(path: str) -> str:
    """Return the text of a file below /proc, or an empty string if its process is gone or is not ours to read."""
    try:
        with open(f"/proc/{path}", "rb", buffering=0) as file:
            return file.read().decode(errors="replace")
    except OSError:
        return ""


def read_stat(folder: str) -> Stat | None:
    head, _, rest = read_proc(f"{folder}/stat").rpartition(")")
    return Stat(head.partition("(")[2], rest.split()) if head else None


def read_environment(pid: int) -> dict[str, str]:
    """Return the variables that a process started with. A process that sets its title overwrites them."""
    pairs = (entry.partition("=") for entry in read_proc(f"{pid}/environ").split("\0"))
    return {name: value for name, _, value in pairs}


class ProcessTable:
    """The node's live processes at one moment."""

    def __init__(self, stats: Mapping[int, Stat]) -> None:
        self.stats = stats
        self._children: dict[int, list[int]] = {}
        for pid, stat in stats.items():
            self._children.setdefault(stat.parent, []).append(pid)

    @classmethod
    def read(cls) -> ProcessTable:
        stats = {}
        with contextlib.suppress(OSError):
            for entry in filter(str.isdigit, os.listdir("/proc")):
                if (stat := read_stat(entry)) and stat.state != "Z":
                    stats[int(entry)] = stat
        return cls(stats)

    def below(self, roots: Iterable[int]) -> set[int]:
        """Return the descendants of `roots`."""
        found: set[int] = set()
        waiting = list(roots)
        while waiting:
            children = set(self._children.get(waiting.pop(), ())) - found
            found |= children
            waiting += children
        return found

    def trees(self, roots: Iterable[int]) -> set[int]:
        """Return the live processes among `roots`, and their descendants."""
        live = set(roots) & self.stats.keys()
        return live | self.below(live)

    def ancestors(self, pid: int) -> Iterator[int]:
        while pid in self.stats and (pid := self.stats[pid].parent) in self.stats:
            yield pid
