"""What must be in the cluster's cache before a GPU is held."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Optional

from slurm_bench.contract import placeholders
from slurm_bench.contract.processes import Image, Process, ToolSearch

COMMIT = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True)
class Weights:
    """A repository on Hugging Face."""

    repository: str
    revision: str
    env: dict[str, str]
    """The engine's own HF_* variables, with paths as they are outside its container."""
    certain: bool
    """False where the engine may mean something else by the name, or have another source."""
    pinned_from: Optional[str] = None
    """The branch that `revision` stood for at submission, if the run pinned it."""

    def in_cache(self, cache: Path) -> "Weights":
        """With this cache folder and the home folder filled into its variables."""
        return replace(self, env={name: placeholders.with_folders(value, cache) for name, value in self.env.items()})


@dataclass(frozen=True)
class Needs:
    images: list[Image] = field(default_factory=list)
    weights: list[Weights] = field(default_factory=list)
    tools: list[ToolSearch] = field(default_factory=list)
    container_check: Optional[Process] = None
    """A container that shows whether the site allows sudo and root, as the cluster file asks."""
    machine: Optional[str] = None
    """As `uname -m` names it. Another machine would fetch the wrong images and tools."""
    installs: list[Process] = field(default_factory=list)
    """Each lays a package beside its image's Python, if that lacks it, and ends."""

    @property
    def processes(self) -> list[Process]:
        return [self.container_check, *self.installs] if self.container_check else self.installs

    def __bool__(self) -> bool:
        return bool(self.images or self.weights or self.tools or self.processes)
