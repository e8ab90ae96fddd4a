"""Say which ranks of a server that hangs are behind, and where each stands."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from slurm_bench.contract.startup import ProcessStack

_RANK_TITLE = re.compile(r"(TP|DP|PP|EP|rank)_?\d+|::(Worker|scheduler|EngineCore)$")
"""The titles that vLLM and SGLang give their ranks, such as `VLLM::Worker_TP3` and `sglang::scheduler_DP1_TP1`."""
_FRAMES = 3
_NAMES = 4
_GROUPS = 4
"""How many frames, names and groups of ranks a message shows. The diagnostics folder has all."""


class Rank(NamedTuple):
    node: str
    stack: ProcessStack
    is_busy: bool

    @property
    def name(self) -> str:
        stack = self.stack
        if _RANK_TITLE.search(stack.title):
            return f"{stack.title} on {self.node}"
        title = stack.title if stack.task is None else f"rank {stack.task}"
        return f"{title} (pid {stack.pid}) on {self.node}"

    @property
    def place(self) -> str:
        state = "busy" if self.is_busy else "asleep"
        if self.stack.frames:
            return f"{state} in {' < '.join(self.stack.frames[:_FRAMES])}"
        if self.stack.waiting_in and not self.is_busy:
            return f"{state} in the kernel's {self.stack.waiting_in}"
        return state


def _ranks(processes: Sequence[Rank]) -> list[Rank]:
    """Return the processes that are ranks: those with a rank's title, or else the innermost ones."""
    titled = [process for process in processes if _RANK_TITLE.search(process.stack.title)]
    pythons = [each for each in processes if each.stack.is_python and each.stack.title != "resource_tracker"]
    chosen = titled or pythons or processes
    parents = {(process.node, process.stack.parent) for process in chosen}
    return [process for process in chosen if (process.node, process.stack.pid) not in parents]


def _names(ranks: Sequence[Rank]) -> str:
    rest = f" and {len(ranks) - _NAMES} more" if len(ranks) > _NAMES else ""
    return ", ".join(rank.name for rank in ranks[:_NAMES]) + rest


def describe(worker: str, processes: Sequence[Rank]) -> list[str]:
    """Return one line for each group of a worker's ranks that stand at one place, beginning with those behind.

    Ranks that busy-wait have reached a collective, so those that sleep are behind. Otherwise the few are, who stand
    apart from the majority.
    """
    ranks = _ranks(processes)
    groups: dict[str, list[Rank]] = {}
    for rank in ranks:
        groups.setdefault(rank.place, []).append(rank)
    behind = {rank.place for rank in ranks if not rank.is_busy}
    if not behind or behind == groups.keys():
        majority = {place for place, group in groups.items() if 2 * len(group) > len(ranks)}
        behind = groups.keys() - majority if majority else set()
    lines, others = [], "Waiting in" if behind else "In"
    for place in sorted(groups, key=lambda place: place not in behind)[:_GROUPS]:
        heading = "Behind in" if place in behind else others
        lines.append(f"{heading} {worker}: {_names(groups[place])}, {place}.")
    return lines


def dump(server: str, processes: Sequence[Rank]) -> str:
    """Return the whole stacks of a server's processes, for the diagnostics folder."""
    lines = [f"== {server} =="]
    for process in processes:
        state = "busy" if process.is_busy else f"asleep in {process.stack.waiting_in or 'an unknown function'}"
        lines += [f"{process.name}: {state}", *(f"    {frame}" for frame in process.stack.frames)]
    return "\n".join(lines)
