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

from slurm_bench.common import shell, slurm
from slurm_bench.common.clock import Patience
from slurm_bench.common.faults import Fault
from slurm_bench.contract import wire
from slurm_bench.contract.agents import Leftovers
from slurm_bench.contract.processes import Teardown
from slurm_bench.node.agent import temporary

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


def kill_all(living: Callable[[], list[int]]) -> bool:
    """A process gives its GPU memory back only when it is gone, and the next start needs that memory."""
    patience = Patience(PATIENCE_S, longest_turn_s=1)
    while alive := living():
        if patience.is_spent():
            return False
        send(alive, signal.SIGKILL)
        time.sleep(0.01)
    return True


def would_not_end(what: str) -> Fault:
    """Something that survives SIGKILL is stuck in the node's kernel, driver or container runtime."""
    return Fault("node_failure", f"{what} is still there {PATIENCE_S} s after it was killed.", blames_node=True)


def _clear_container(ending: Teardown) -> Fault | None:
    patience, pause_s = Patience(PATIENCE_S, longest_turn_s=40), 0.05
    while True:
        shell.run(ending.remove, 20)
        left = shell.run(ending.list_remaining, 20)
        if not left.out.strip() and left.code != 124:  # A runtime that refuses to answer has started nothing.
            break
        if patience.is_spent():
            return would_not_end("A container")
        time.sleep(pause_s)
        pause_s = min(2 * pause_s, 2)
    if ending.finalize:
        shell.run(ending.finalize, 30)
    return None


def _steps_named(names: list[str]) -> list[str] | None:
    """The ids of the job's steps of these names. None if the controller does not answer."""
    asked = ["squeue", "--noheader", "--steps", f"--jobs={os.environ.get('SLURM_JOB_ID')}", "--format=%i %j"]
    done = shell.run(asked, 60)
    if done.code not in (0, 127) and "Invalid job id" not in done.err:
        return None
    rows = (line.strip().partition(" ") for line in done.out.splitlines())
    return [step for step, _, name in rows if name in names]


def _cancel_steps(names: list[str]) -> Fault | None:
    """All of a node's steps are asked about and cancelled together, as a site may limit a user's calls to Slurm."""
    patience, pause_s = Patience(PATIENCE_S, longest_turn_s=5), 0.1
    for_controller = Patience(slurm.CONTROLLER_PATIENCE_S, longest_turn_s=65)
    cancelled: set[str] = set()
    while names and (steps := _steps_named(names)) != []:
        if steps is None:
            if for_controller.is_spent():
                return Fault("slurm", f"Slurm's controller has not answered for {slurm.CONTROLLER_PATIENCE_S} s.")
        elif patience.is_spent():
            hint = "Rerun. No node is avoided, as Slurm does not say where a step is stuck."
            headline = f"The step {steps[0]} is still there {PATIENCE_S} s after it was cancelled."
            return Fault("node_failure", headline, hint=hint, blames_node=False)
        elif set(steps) - cancelled and not shell.run(["scancel", "--quiet", "--signal=KILL", *steps], 60).code:
            cancelled.update(steps)
        time.sleep(pause_s)
        pause_s = min(2 * pause_s, 3)
    return None


def clear(leftovers: Leftovers) -> Fault | None:
    """End the containers and steps. Returns the fault of one that would not end."""
    with ThreadPoolExecutor(16) as pool:
        steps = pool.submit(_cancel_steps, leftovers.steps)
        return next(filter(None, [*pool.map(_clear_container, leftovers.containers), steps.result()]), None)


def clear_for_good(leftovers: Leftovers, living: Callable[[], list[int]]) -> bool:
    """As the job ends. The folders also go first, in case Slurm kills this process while it waits."""
    temporary.remove(leftovers.folders)
    fault = clear(leftovers)
    is_gone = kill_all(living)
    temporary.remove(leftovers.folders)
    return is_gone and not fault


def main(argv: list[str]) -> int:
    """Clear up on a node whose agent was killed with its guard."""
    return int(not clear_for_good(wire.decode(Leftovers, json.load(sys.stdin)), list))
