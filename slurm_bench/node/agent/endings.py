"""End processes, and the containers and Slurm steps that would outlive them, and see that they are gone."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from slurm_bench.contract import wire
from slurm_bench.contract.processes import Ending
from slurm_bench.node.common import shell

PATIENCE_S = 60


def descendants(roots: Iterable[int]) -> list[int]:
    """The living processes below `roots`, or in their sessions."""
    wanted = set(roots)
    children: dict[int, list[int]] = {}
    for entry in os.listdir("/proc") if os.path.isdir("/proc") else ():
        with contextlib.suppress(OSError, ValueError):
            pid = int(entry)
            state, parent, _, session = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[:4]
            if state != b"Z":
                for owner in {int(parent), int(session)} - {pid}:
                    children.setdefault(owner, []).append(pid)
    found: dict[int, None] = {}
    queue = list(wanted)
    while queue:
        for pid in children.pop(queue.pop(), ()):
            found[pid] = None
            queue.append(pid)
    return list(found)


def send(pids: Iterable[int], number: int) -> None:
    """A negative id is a process group."""
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, number)


def kill_all(living: Callable[[], list[int]], deadline: float) -> bool:
    """A process gives its GPU memory back only when it is gone, and the next start needs that memory."""
    while alive := living():
        if time.monotonic() > deadline:
            return False
        send(alive, signal.SIGKILL)
        time.sleep(0.01)
    return True


def _clear(ending: Ending, deadline: float) -> bool:
    pause_s = 0.05
    while True:
        shell.run(ending.cleanup, 20)
        left = shell.run(ending.lingers, 20)
        if not left.out.strip() and left.code != 124:  # A runtime that refuses to answer has started nothing.
            break
        if time.monotonic() > deadline:
            return False
        time.sleep(pause_s)
        pause_s = min(2 * pause_s, 2)
    if ending.afterwards:
        shell.run(ending.afterwards, 30)
    return True


def clear_all(endings: Iterable[Ending], deadline: float) -> bool:
    with ThreadPoolExecutor(16) as pool:
        return all(list(pool.map(lambda ending: _clear(ending, deadline), endings)))


def main(argv: list[str]) -> int:
    """Clear up on a node whose agent was killed with its guard."""
    endings = wire.decode(list[Ending], json.load(sys.stdin))
    return int(not clear_all(endings, time.monotonic() + PATIENCE_S))
