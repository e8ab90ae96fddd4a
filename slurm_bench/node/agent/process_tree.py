"""Track every process that the agent starts, so that none outlives the agent, even if the agent is killed."""

from __future__ import annotations

import contextlib
import ctypes
import json
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Collection
from typing import NoReturn

from slurm_bench.common.faults import Fault
from slurm_bench.contract import wire
from slurm_bench.contract.agents import Leftovers
from slurm_bench.node.agent import private_folders
from slurm_bench.node.agent.children import Child
from slurm_bench.node.agent.teardown import clear, descendants, kill_all, send_signal, tear_down_node, unkillable_fault

_PR_SET_CHILD_SUBREAPER = 36
_HUNG_START_S = 3
"""As the job ends, a start that has taken this long is not waited for. It is stuck on the disk that holds its log."""


def _adopt_orphans() -> None:
    """Become the parent of orphaned descendants, so that one which daemonizes is still found. This needs Linux."""
    with contextlib.suppress(AttributeError, OSError):
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _run_guard(agent_pid: int, pipe: int) -> NoReturn:
    """Run the guard process, which is the agent's parent and tears down whatever the agent leaves behind.

    Each line on `pipe` lists the agent's current process groups and `Leftovers`, and the pipe closes when the agent
    exits. The guard adopts every orphan, and Slurm keeps the step alive until the guard has finished.
    """
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Reap at once: a zombie looks alive to whoever checks its pid.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: send_signal([agent_pid], signal.SIGTERM))
    leaders: list[int] = []
    leftovers = wire.encode(Leftovers())
    with open(pipe) as updates:
        for line in updates:
            leaders, leftovers = json.loads(line)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    send_signal([-pid for pid in leaders], signal.SIGKILL)
    tear_down_node(wire.decode(Leftovers, leftovers), lambda: descendants([os.getpid()]))
    os._exit(0)


class ProcessTree:
    """The agent's children and private folders.

    The constructor forks. The parent becomes the guard process and never returns, and the child goes on as the agent.
    """

    def __init__(self) -> None:
        self.children: dict[int, Child] = {}
        self._folders: list[str] = []
        self._lock = threading.RLock()
        self._starting_since = math.inf
        """When the start that holds the lock began, in monotonic time. It is infinite while there is none."""
        self._guard_pid = os.getpid()
        from_agent, self._to_guard = os.pipe()
        _adopt_orphans()
        if agent_pid := os.fork():
            os.close(self._to_guard)
            _run_guard(agent_pid, from_agent)
        os.close(from_agent)

    @property
    def is_guarded(self) -> bool:
        """Whether the guard process is still alive."""
        return os.getppid() == self._guard_pid

    def _start(self, key: int, make: Callable[[], Child]) -> None:
        self._starting_since = time.monotonic()
        try:
            self.children[key] = make()
        finally:
            self._starting_since = math.inf
        self._update_guard()

    def add(self, key: int, make: Callable[[], Child]) -> None:
        with self._lock:
            self._start(key, make)

    def start_again(self, key: int, make: Callable[[Child], Child]) -> None:
        """Replace a child that has exited with `make(child)`, unless the child has been stopped in the meantime."""
        with self._lock:
            if key in self.children:
                self._start(key, lambda: make(self.children[key]))

    def make_folder(self, path: str) -> bool:
        """Create a private folder that is removed however the agent exits. Return False if it cannot be created."""
        with self._lock:
            self._folders.append(path)
            self._update_guard()
            return private_folders.make(path)

    def _leftovers(self, children: Collection[Child]) -> Leftovers:
        containers = [child.order.teardown for child in children if child.order.teardown]
        return Leftovers(containers, [child.order.step for child in children if child.order.step], self._folders)

    def _update_guard(self) -> None:
        """Send the guard what it must tear down if the agent is killed now."""
        children = self.children.values()
        update = [[child.popen.pid for child in children], wire.encode(self._leftovers(children))]
        with contextlib.suppress(OSError):
            os.write(self._to_guard, json.dumps(update).encode() + b"\n")

    def shut_down(self) -> None:
        """Kill all processes and remove the private folders, as the job ends."""
        private_folders.remove(self._folders)  # Slurm may not wait for a container or a step to end.
        while not self._lock.acquire(timeout=0.1):
            if time.monotonic() - self._starting_since > _HUNG_START_S:
                tear_down_node(self._leftovers(list(self.children.values())), self.pids)
                return
        try:
            self.stop(None, grace_s=0)
        finally:
            self._lock.release()
        private_folders.remove(self._folders)

    def pids(self) -> list[int]:
        """Return the ids of all live processes that the agent started, directly or not, including orphans."""
        return [pid for pid in descendants([self._guard_pid if self.is_guarded else os.getpid()]) if pid != os.getpid()]

    def stop(self, key: int | None, grace_s: float) -> Fault | None:
        """Stop the child `key`, or every process if `key` is None, together with their containers and Slurm steps.

        A graceful child gets `grace_s` seconds to exit after SIGTERM. Return a fault if something cannot be killed.
        """
        with self._lock:
            chosen = {k: child for k, child in self.children.items() if key in (None, k)}
            leaders = [child.popen.pid for child in chosen.values()]
            _signal_and_wait(list(chosen.values()), grace_s)
            send_signal([-pid for pid in leaders], signal.SIGKILL)
            for child in chosen.values():
                if child.popen.stdin:
                    child.popen.stdin.close()
            fault = clear(self._leftovers(chosen.values()))
            gone = kill_all(lambda: descendants(leaders) + (self.pids() if key is None else []))
            for k, child in chosen.items():
                child.output_reader.join(0.2)
                del self.children[k]
            self._update_guard()
        return fault if gone else unkillable_fault("A process")


def _signal_and_wait(children: list[Child], grace_s: float) -> None:
    """Send SIGTERM to the graceful children and SIGKILL to the rest, and wait up to `grace_s` for all to exit."""
    for child in children:
        child.stopping = True
        if child.order.graceful and grace_s:
            child.terminate()
        else:
            send_signal([-child.popen.pid], signal.SIGKILL)
    deadline = time.monotonic() + grace_s
    while time.monotonic() < deadline and any(child.popen.returncode is None for child in children):
        time.sleep(0.005)
