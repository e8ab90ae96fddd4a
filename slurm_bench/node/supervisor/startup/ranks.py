"""Say which ranks of a server that hangs are behind, and where each stands."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from slurm_bench.contract.startup import HELPERS, ProcessStack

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
    def has_title(self) -> bool:
        return bool(_RANK_TITLE.search(self.stack.title))

    @property
    def name(self) -> str:
        stack = self.stack
        if self.has_title:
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


def _innermost(processes: Sequence[Rank]) -> list[Rank]:
    parents = {(process.node, process.stack.parent) for process in processes}
    return [process for process in processes if (process.node, process.stack.pid) not in parents]


def _ranks(processes: Sequence[Rank]) -> list[Rank]:
    """Return the processes that are ranks: those that have a rank's title or no title yet, or else the innermost."""
    pythons = [each for each in processes if each.stack.is_python and each.stack.title not in HELPERS]
    titled = [each for each in processes if each.has_title]
    if not titled:
        return _innermost(pythons or processes)
    workers = {(each.node, each.stack.pid) for each in titled if "EngineCore" not in each.stack.title}
    untitled = [each for each in _innermost(pythons) if each.stack.title.startswith("python")]
    return _innermost(titled + [each for each in untitled if (each.node, each.stack.parent) not in workers])


def _names(ranks: Sequence[Rank]) -> str:
    rest = f" and {len(ranks) - _NAMES} more" if len(ranks) > _NAMES else ""
    return ", ".join(rank.name for rank in ranks[:_NAMES]) + rest


def describe(worker: str, processes: Sequence[Rank]) -> list[str]:
    """Return one line for each group of a worker's ranks that stand at one place, beginning with those behind.

    A rank that has not set its title yet is behind those that have. Ranks that busy-wait have reached a collective, so
    those that sleep are behind. Failing both, the few are behind that stand apart from the majority.
    """
    ranks = _ranks(processes)
    groups: dict[str, list[Rank]] = {}
    for rank in ranks:
        groups.setdefault(rank.place, []).append(rank)
    suspects = (
        {rank.place for rank in ranks if not rank.has_title},
        {rank.place for rank in ranks if not rank.is_busy},
        {place for place, group in groups.items() if 2 * len(group) <= len(ranks)},
    )
    behind = next((places for places in suspects if 0 < len(places) < len(groups)), set[str]())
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
