"""Find out where the processes of a server that hangs stand, with what the node has.

py-spy is used if it is installed and may attach. Otherwise Python's faulthandler is, which logs a process's stacks as
the process is aborted. /proc always tells in which function of the kernel a process of ours sleeps.
"""

from __future__ import annotations

import contextlib
import os
import re
import resource
import signal
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from slurm_bench.common import shell
from slurm_bench.contract.startup import HELPERS, ProcessStack, ReadStacks
from slurm_bench.node.agent.children import Child
from slurm_bench.node.agent.locating import Locator
from slurm_bench.node.agent.process_table import ProcessTable, read_environment, read_proc
from slurm_bench.node.agent.teardown import send_signal

_ABORT_ALL_S = 15
"""The time after which no further process is aborted."""
_DUMP_START_S = 2
_DUMP_PAUSE_S = 0.1
"""A dump is complete once the log has been silent for this long."""


def read(request: ReadStacks, locator: Locator, children: Mapping[int, Child]) -> dict[str, list[ProcessStack]]:
    table = ProcessTable.read()
    found = {}
    with ThreadPoolExecutor(16) as pool:
        for name, launch in request.servers.items():
            pids = locator.find(launch, table)
            found[name] = list(pool.map(_with_py_spy, (_describe(pid, table, launch.is_step) for pid in pids)))
    if not request.may_abort:
        return found
    # The engine would answer the first abort by killing its other processes, so all of them are stopped first.
    pythons = [stack.pid for stacks in found.values() for stack in stacks if stack.is_python]
    send_signal(pythons, signal.SIGSTOP)
    deadline = time.monotonic() + _ABORT_ALL_S
    for name, stacks in found.items():
        child = children.get(request.servers[name].child)
        if not child:  # The step's output goes to the agent of its first node.
            continue
        parents = {stack.parent for stack in stacks if stack.is_python}
        # A rank may die with its parent, and Slurm may end a step at the first abort. So ranks that sleep come first.
        for stack in sorted(stacks, key=lambda stack: (stack.pid in parents, stack.is_running, -stack.pid)):
            if not stack.frames and _can_be_dumped(stack) and time.monotonic() < deadline:
                stacks[stacks.index(stack)] = replace(stack, frames=parse_faulthandler(_abort(stack.pid, child)))
    send_signal(pythons, signal.SIGCONT)
    return found


def _describe(pid: int, table: ProcessTable, is_step: bool) -> ProcessStack:
    command = read_proc(f"{pid}/cmdline")
    title = os.path.basename(re.split(r"[\0 ]", command)[0]) or table.stats[pid].name
    try:
        is_python = os.path.basename(os.readlink(f"/proc/{pid}/exe")).startswith("python")
    except OSError:  # The process has more privileges than we have. The engines give their ranks titles with `::`.
        is_python = title.startswith("python") or "::" in title
    env = read_environment(pid) if is_step else {}
    task = env.get("SLURM_PROCID", "") if env.get("SLURM_STEP_NUM_TASKS", "1") != "1" else ""
    function = read_proc(f"{pid}/wchan")
    return ProcessStack(
        pid=pid,
        parent=table.stats[pid].parent,
        title=next((helper for helper in HELPERS if helper in command), title[:80]),
        is_python=is_python,
        task=int(task) if task.isdigit() else None,
        is_running=table.stats[pid].state == "R",
        waiting_in=function if function not in ("", "0") else None,
    )


def py_spy(pid: int) -> str:
    """Return py-spy's dump of a process, or an empty string if py-spy is missing or may not attach."""
    return shell.run(["py-spy", "dump", "--nonblocking", "--pid", str(pid)], 3).out


def _with_py_spy(stack: ProcessStack) -> ProcessStack:
    return replace(stack, frames=parse_py_spy(py_spy(stack.pid))) if stack.is_python else stack


def parse_py_spy(dump: str) -> list[str]:
    """Return the frames of the main thread in the output of `py-spy dump`."""
    threads = re.split(r"^Thread ", dump, flags=re.MULTILINE)[1:]
    main = next((thread for thread in threads if '"MainThread"' in thread), "".join(threads[:1]))
    return re.findall(r"^ +(\S+ \(.+:\d+\))$", main, re.MULTILINE)


def parse_faulthandler(lines: Iterable[str]) -> list[str]:
    """Return the frames of the main thread, which faulthandler prints last."""
    frames: list[str] = []
    for line in lines:
        if re.search(r"[Tt]hread 0x.*\(most recent call first\)", line):
            frames = []
        elif frame := re.search(r'File "(.+)", line (\d+) in (\S+)', line):
            frames.append(f"{frame[3]} ({'/'.join(frame[1].split('/')[-2:])}:{frame[2]})")
    return frames


def _can_be_dumped(stack: ProcessStack) -> bool:
    """Return whether we may signal the process, and Python's faulthandler would answer SIGABRT."""
    try:
        os.kill(stack.pid, 0)
    except OSError:
        return False
    caught = re.search(r"SigCgt:\s*(\w+)", read_proc(f"{stack.pid}/status"))
    return bool(stack.is_python and caught and int(caught[1], 16) >> (signal.SIGABRT - 1) & 1)


def _abort(pid: int, child: Child) -> list[str]:
    """Abort a stopped process, and return what the server has logged in response."""
    # A core file of a rank would be huge. Only a limit of 1 byte also keeps the kernel from piping it to a program.
    with contextlib.suppress(OSError, ValueError):
        resource.prlimit(pid, resource.RLIMIT_CORE, (1, 1))
    child.note(f"the start hangs, so process {pid} is aborted in order to log its stack.")
    first = seen = child.line_count
    send_signal([pid], signal.SIGABRT)
    send_signal([pid], signal.SIGCONT)
    deadline = time.monotonic() + _DUMP_START_S
    while time.monotonic() < deadline:
        time.sleep(_DUMP_PAUSE_S)
        before, seen = seen, child.line_count
        if first < before == seen:
            break
    return [line.text for line in child.latest_lines(seen - first)] if seen > first else []
