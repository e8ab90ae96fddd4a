"""Every process that an agent has started, and their end however the agent itself ends."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import signal
import threading
import time
from collections.abc import Callable, Collection
from typing import NoReturn

from slurm_bench.common.faults import Fault
from slurm_bench.contract import wire
from slurm_bench.contract.agents import Leftovers
from slurm_bench.node.agent import temporary
from slurm_bench.node.agent.children import Child
from slurm_bench.node.agent.endings import clear, clear_for_good, descendants, kill_all, send, would_not_end

_PR_SET_CHILD_SUBREAPER = 36


def _adopt_orphans() -> None:
    with contextlib.suppress(AttributeError, OSError):  # Linux only: a child that daemonizes stays ours.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _guard(agent: int, pipe: int) -> NoReturn:
    """The agent's parent. It adopts every orphan, and Slurm keeps the step until it has ended a killed agent's."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # A zombie looks alive to whoever watches it by its id.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: send([agent], signal.SIGTERM))
    leaders: list[int] = []
    left = wire.encode(Leftovers())
    with open(pipe) as updates:
        for line in updates:
            leaders, left = json.loads(line)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    send([-pid for pid in leaders], signal.SIGKILL)
    clear_for_good(wire.decode(Leftovers, left), lambda: descendants([os.getpid()]))
    os._exit(0)


class Family:
    """Making one splits the process in two, and only the agent returns."""

    def __init__(self) -> None:
        self.members: dict[int, Child] = {}
        self._folders: list[str] = []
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

    def start_again(self, key: int, make: Callable[[Child], Child]) -> None:
        """Replace a child that has ended, unless it has been stopped since."""
        with self._lock:
            if key in self.members:
                self.members[key] = make(self.members[key])
                self._tell_guard()

    def make_folder(self, path: str) -> bool:
        """Make a private folder that is removed however the agent ends. False if it cannot be had."""
        with self._lock:
            self._folders.append(path)
            self._tell_guard()
            return temporary.make(path)

    def _leftovers(self, children: Collection[Child]) -> Leftovers:
        containers = [child.teardown for child in children if child.teardown]
        return Leftovers(containers, [child.order.step for child in children if child.order.step], self._folders)

    def _tell_guard(self) -> None:
        children = self.members.values()
        update = [[child.popen.pid for child in children], wire.encode(self._leftovers(children))]
        with contextlib.suppress(OSError):
            os.write(self._to_guard, json.dumps(update).encode() + b"\n")

    def leave(self) -> None:
        """End everything as the job ends."""
        temporary.remove(self._folders)  # Slurm may not wait for a container or a step to end.
        self.stop(grace_s=0)
        temporary.remove(self._folders)

    def pids(self) -> list[int]:
        return [pid for pid in descendants([self._guard if self.is_guarded else os.getpid()]) if pid != os.getpid()]

    def stop(self, key: int | None = None, grace_s: float = 0.5) -> Fault | None:
        """End one child, or all of them and all that they left. Returns the fault of what would not end."""
        with self._lock:
            chosen = {k: child for k, child in self.members.items() if key in (None, k)}
            leaders = [child.popen.pid for child in chosen.values()]
            _let_end(list(chosen.values()), grace_s)
            send([-pid for pid in leaders], signal.SIGKILL)
            for child in chosen.values():
                if child.popen.stdin:
                    child.popen.stdin.close()
            fault = clear(self._leftovers(chosen.values()))
            gone = kill_all(lambda: descendants(leaders) + (self.pids() if key is None else []))
            for k, child in chosen.items():
                child.pump.join(0.2)
                del self.members[k]
            self._tell_guard()
        return fault if gone else would_not_end("A process")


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
