"""What a server loads from the cluster's disks, and the identity that was found for each part of it.

A job reads these identities as its servers start. `--reuse` has the login node read them again, with the same code.
"""

from dataclasses import dataclass, field, replace
from typing import Optional

from slurm_bench.contract.prefetch import Weights
from slurm_bench.contract.processes import ToolSearch

CLUSTER_ID = "cluster.id"
"""The name of the cluster's own identity: Slurm's ClusterName, or the host name of the local cluster."""
ABSENT = "absent"
"""The identity of a path or model that does not exist, where the servers can do without it."""
LOOKUP_VARIABLES = ("PATH", "PYTHONPATH", "XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_ENDPOINT")
"""The variables that decide which program and which weights a name stands for."""


@dataclass(frozen=True)
class Location:
    """A file or a folder, all of whose content counts."""

    name: str
    """Its key in the identity, such as `weights.org/model` or `mounts.~/src/engine`."""
    path: str
    required: bool = True
    only_if_code: bool = False
    """True for a mount of the cluster file, which is usually a whole file system and then is not fingerprinted."""


@dataclass(frozen=True)
class HubModel:
    """A model, draft model or tokenizer from Hugging Face."""

    name: str
    weights: Weights
    required: bool = True
    follows_main: bool = False
    """True if the recipe gives no revision, so that the run pins one."""
    expected: Optional[str] = None
    """The commit that the run has pinned. An engine without a flag for it may load another."""


@dataclass(frozen=True)
class Program:
    """A server that runs outside a container, so that no image identifies it."""

    name: str
    command: list[str]
    packages: list[str]
    """The Python packages that hold its code, if the command does not show them."""
    tool: Optional[ToolSearch] = None
    has_setup: bool = False
    """True if the recipe's setup lines run first. They may install the program."""


@dataclass(frozen=True)
class Dependencies:
    """What the processes of one role, the router or one service load."""

    process: str
    """The first of those processes."""
    nodes: list[int]
    env: dict[str, str]
    locations: list[Location] = field(default_factory=list)
    named_paths: list[str] = field(default_factory=list)
    """The paths in its flags and setup lines. Those that are scripts, configuration or weights count."""
    models: list[HubModel] = field(default_factory=list)
    program: Optional[Program] = None

    @property
    def before_start(self) -> "Dependencies":
        """The part that can be read while the servers start."""
        return replace(self, models=[], program=None if self._is_installed_late else self.program)

    @property
    def after_start(self) -> "Dependencies":
        """The part that the start itself may download or install."""
        return replace(self, locations=[], named_paths=[], program=self.program if self._is_installed_late else None)

    @property
    def _is_installed_late(self) -> bool:
        return bool(self.program and self.program.has_setup)


@dataclass(frozen=True)
class Identity:
    parts: dict[str, Optional[str]] = field(default_factory=dict)
    """A commit or a fingerprint for each name. None means that it could not be read."""
    setup_env: dict[str, dict[str, str]] = field(default_factory=dict)
    """By process, the lookup variables that setup lines changed. `<<inherited>>` stands for the earlier value."""


def combined(identities: list[Identity]) -> Identity:
    """Merge what several roles or nodes found. Where they disagree, the part lists every value."""
    values: dict[str, set[Optional[str]]] = {}
    for identity in identities:
        for name, value in identity.parts.items():
            values.setdefault(name, set()).add(value)
    parts = {name: None if None in found else ", ".join(sorted(map(str, found))) for name, found in values.items()}
    return Identity(parts, {name: env for identity in identities for name, env in identity.setup_env.items()})
