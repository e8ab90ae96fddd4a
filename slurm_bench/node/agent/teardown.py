"""Tear down processes, and the containers and Slurm steps that would outlive them, and verify that they are gone."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from slurm_bench.common import shell, slurm
from slurm_bench.common.faults import Fault
from slurm_bench.contract import wire
from slurm_bench.contract.agents import Leftovers
from slurm_bench.contract.processes import Teardown
from slurm_bench.node.agent import private_folders
from slurm_bench.node.agent.process_table import ProcessTable


class LoopTimeout:
    """The timeout of a polling loop.

    One iteration counts for at most `longest_turn_s`, because a longer iteration means that the node was frozen.
    """

    def __init__(self, seconds: float, longest_turn_s: float) -> None:
        self._remaining_s = seconds
        self._longest_turn_s = longest_turn_s
        self._last_check = time.monotonic()

    def has_expired(self) -> bool:
        """Count the time since the previous call, and return whether the timeout has expired."""
        before, self._last_check = self._last_check, time.monotonic()
        self._remaining_s -= min(self._last_check - before, self._longest_turn_s)
        return self._remaining_s < 0


PATIENCE_S = 60
"""How long a process, container or step may take to disappear after it was killed."""


def descendants(roots: Iterable[int]) -> list[int]:
    """Return the ids of the live processes that descend from `roots` or belong to their sessions."""
    children: dict[int, list[int]] = {}
    for pid, stat in ProcessTable.read().stats.items():
        for owner in {stat.parent, stat.session} - {pid}:
            children.setdefault(owner, []).append(pid)
    found: dict[int, None] = {}
    queue = list(set(roots))
    while queue:
        for pid in children.pop(queue.pop(), ()):
            found[pid] = None
            queue.append(pid)
    return list(found)


def send_signal(pids: Iterable[int], signal_number: int) -> None:
    """Send a signal to each process that still exists. A negative id means a process group."""
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, signal_number)


def kill_all(list_alive: Callable[[], list[int]]) -> bool:
    """Kill the processes that `list_alive` returns until none is left. Return False if one survives `PATIENCE_S`.

    The wait is needed because a process frees its GPU memory only when it is gone, and the next server needs that
    memory.
    """
    patience = LoopTimeout(PATIENCE_S, longest_turn_s=1)
    while alive := list_alive():
        if patience.has_expired():
            return False
        send_signal(alive, signal.SIGKILL)
        time.sleep(0.01)
    return True


def unkillable_fault(what: str) -> Fault:
    """Return the fault for something that survives SIGKILL: it is stuck in the node's kernel, driver or runtime."""
    return Fault("node_failure", f"{what} is still there {PATIENCE_S} s after it was killed.", blames_node=True)


def _remove_container(teardown: Teardown) -> Fault | None:
    """Remove a container and wait until it is gone. Return a fault if it stays."""
    patience, pause_s = LoopTimeout(PATIENCE_S, longest_turn_s=40), 0.05
    while True:
        shell.run(teardown.remove, 20)
        remaining = shell.run(teardown.list_remaining, 20)
        if not remaining.out.strip() and remaining.code != 124:  # A runtime that returns an error has started nothing.
            break
        if patience.has_expired():
            return unkillable_fault("A container")
        time.sleep(pause_s)
        pause_s = min(2 * pause_s, 2)
    if teardown.finalize:
        shell.run(teardown.finalize, 30)
    return None


def _find_steps(names: list[str]) -> list[str] | None:
    """Return the ids of the job's steps that have these names, or None if Slurm's controller does not respond."""
    steps = slurm.list_steps(os.environ.get("SLURM_JOB_ID", ""))
    return None if steps is None else [step for step, name in steps.items() if name in names]


def _cancel_steps(names: list[str]) -> Fault | None:
    """Cancel the named steps and wait until they are gone. Return a fault if one stays or the controller stays down.

    All of a node's steps are queried and cancelled together, because a site may limit a user's calls to Slurm.
    """
    patience, pause_s = LoopTimeout(PATIENCE_S, longest_turn_s=5), 0.1
    controller_patience = LoopTimeout(slurm.CONTROLLER_TIMEOUT_S, longest_turn_s=65)
    cancelled: set[str] = set()
    while names and (steps := _find_steps(names)) != []:
        if steps is None:
            if controller_patience.has_expired():
                return Fault("slurm", f"Slurm's controller has not answered for {slurm.CONTROLLER_TIMEOUT_S} s.")
        elif patience.has_expired():
            hint = "Rerun. No node is avoided, as Slurm does not say where a step is stuck."
            headline = f"The step {steps[0]} is still there {PATIENCE_S} s after it was cancelled."
            return Fault("node_failure", headline, hint=hint, blames_node=False)
        elif set(steps) - cancelled and not shell.run(["scancel", "--quiet", "--signal=KILL", *steps], 60).code:
            cancelled.update(steps)
        time.sleep(pause_s)
        pause_s = min(2 * pause_s, 3)
    return None


def clear(leftovers: Leftovers) -> Fault | None:
    """Remove the containers and cancel the steps. Return the first fault, or None if all of them are gone."""
    with ThreadPoolExecutor(16) as pool:
        steps = pool.submit(_cancel_steps, leftovers.steps)
        return next(filter(None, [*pool.map(_remove_container, leftovers.containers), steps.result()]), None)


def tear_down_node(leftovers: Leftovers, list_alive: Callable[[], list[int]]) -> bool:
    """Remove all containers, steps, processes and private folders as the job ends. Return whether that succeeded.

    The folders are removed both first and last, because Slurm may kill this process while it waits.
    """
    private_folders.remove(leftovers.folders)
    fault = clear(leftovers)
    is_gone = kill_all(list_alive)
    private_folders.remove(leftovers.folders)
    return is_gone and not fault


def main(argv: list[str]) -> int:
    """Run the `clear` command, which tears down a node whose agent and guard were both killed."""
    return 0 if tear_down_node(wire.decode(Leftovers, json.load(sys.stdin)), lambda: []) else 1
