"""This module describes what must be in the cluster's cache before a job takes any GPU."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Optional

from slurm_bench.contract import placeholders
from slurm_bench.contract.processes import Image, Process, ToolSearch

COMMIT = re.compile(r"[0-9a-f]{40}")
TRIAL_FILE = ".trial"
"""The file that the container check writes into its home folder, and into the job's temporary folder."""


@dataclass(frozen=True)
class Weights:
    """A repository on Hugging Face."""

    repository: str
    revision: str
    env: dict[str, str]
    """The engine's HF_* variables, with paths as they are outside its container."""
    certain: bool
    """False if the engine may interpret the name differently, or load the model from another source."""
    pinned_from: Optional[str] = None
    """The branch that resolved to `revision` at submission, if the run pinned the revision."""

    def in_cache(self, cache: Path) -> "Weights":
        """Return a copy whose variables have this cache folder and the user's home folder filled in."""
        return replace(self, env={name: placeholders.with_folders(value, cache) for name, value in self.env.items()})


@dataclass(frozen=True)
class Needs:
    """Everything that is to be prefetched for a job."""

    images: list[Image] = field(default_factory=list)
    weights: list[Weights] = field(default_factory=list)
    tools: list[ToolSearch] = field(default_factory=list)
    container_check: Optional[Process] = None
    """A container that tests whether the site allows sudo and root, and whether root can mount the job's folders."""
    machine: Optional[str] = None
    """The nodes' architecture, as `uname -m` names it. Another architecture would fetch the wrong images and tools."""
    installs: list[Process] = field(default_factory=list)
    """Processes that each install a package beside an image's Python, if the image does not have it, and then exit."""

    @property
    def processes(self) -> list[Process]:
        return [self.container_check, *self.installs] if self.container_check else self.installs

    def __bool__(self) -> bool:
        return bool(self.images or self.weights or self.tools or self.processes)
