"""Every process that an agent has started, and their end however the agent itself ends."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from slurm_bench.contract import wire
from slurm_bench.contract.processes import Ending
from slurm_bench.node.agent.children import Child
from slurm_bench.node.agent.endings import PATIENCE_S, clear_all, descendants, kill_all, send

_PR_SET_CHILD_SUBREAPER = 36


def _adopt_orphans() -> None:
    with contextlib.suppress(AttributeError, OSError):  # Linux only: a child that daemonizes stays ours.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _guard(agent: int, pipe: int) -> NoReturn:
    """The agent's parent. It adopts every orphan, and Slurm keeps the step until it has ended a killed agent's."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # A zombie looks alive to whoever watches it by its id.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: send([agent], signal.SIGTERM))
    left: dict[str, Ending | None] = {}
    with open(pipe) as updates:
        for line in updates:
            left = {pid: ending and wire.decode(Ending, ending) for pid, ending in json.loads(line).items()}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    send([-int(pid) for pid in left], signal.SIGKILL)
    deadline = time.monotonic() + PATIENCE_S
    clear_all(filter(None, left.values()), deadline)
    kill_all(lambda: descendants([os.getpid()]), deadline)
    os._exit(0)


class Family:
    """Making one splits the process in two, and only the agent returns."""

    def __init__(self) -> None:
        self.members: dict[int, Child] = {}
        self._lock = threading.Lock()
        self._guard = os.getpid()
        reading, self._to_guard = os.pipe()
        _adopt_orphans()
        if agent := os.fork():
            os.close(self._to_guard)
            _guard(agent, reading)
        os.close(reading)

    @property
    def is_guarded(self) -> bool:
        return os.getppid() == self._guard

    def add(self, key: int, make: Callable[[], Child]) -> Child:
        with self._lock:
            child = self.members[key] = make()
            self._tell_guard()
        return child

    def _tell_guard(self) -> None:
        left = {child.popen.pid: child.ending for child in self.members.values()}
        with contextlib.suppress(OSError):
            os.write(self._to_guard, json.dumps(wire.encode(left)).encode() + b"\n")

    def pids(self) -> list[int]:
        return [pid for pid in descendants([self._guard if self.is_guarded else os.getpid()]) if pid != os.getpid()]

    def stop(self, key: int | None = None, grace_s: float = 0.5) -> bool:
        """End one child, or all of them and whatever they left behind. False if something would not go."""
        with self._lock:
            chosen = {k: child for k, child in self.members.items() if key in (None, k)}
            leaders = [child.popen.pid for child in chosen.values()]
            _let_end(list(chosen.values()), grace_s)
            send([-pid for pid in leaders], signal.SIGKILL)
            for child in chosen.values():
                if child.popen.stdin:
                    child.popen.stdin.close()
            deadline = time.monotonic() + PATIENCE_S
            cleared = clear_all(filter(None, (child.ending for child in chosen.values())), deadline)
            gone = kill_all(lambda: descendants(leaders) + (self.pids() if key is None else []), deadline)
            for k, child in chosen.items():
                child.pump.join(0.2)
                del self.members[k]
            self._tell_guard()
        return cleared and gone


def _let_end(children: list[Child], grace_s: float) -> None:
    for child in children:
        child.stopping = True
        if child.graceful and grace_s:
            child.ask_to_end()
        else:
            send([-child.popen.pid], signal.SIGKILL)
    deadline = time.monotonic() + grace_s
    while time.monotonic() < deadline and any(child.popen.returncode is None for child in children):
        time.sleep(0.005)
