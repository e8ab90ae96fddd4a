"""This module describes what a server loads from the cluster's disks, and the identity of each part.

An identity is a commit or a fingerprint. A job reads the identities as its servers start. For `--reuse`, the login node
reads them again with the same code.
"""

from dataclasses import dataclass, field, replace
from typing import Optional

from slurm_bench.contract.prefetch import Weights
from slurm_bench.contract.processes import ToolSearch

CLUSTER_ID = "cluster.id"
"""The key of the cluster's identity, which is Slurm's ClusterName, or the host name for the local cluster."""
ABSENT = "absent"
"""The identity of a path or model that does not exist and is not required."""
LOOKUP_VARIABLES = ("PATH", "PYTHONPATH", "XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_ENDPOINT")
"""The variables that decide which program and which weights a name resolves to."""


@dataclass(frozen=True)
class FingerprintedPath:
    """A file or a folder whose whole content is fingerprinted."""

    name: str
    """The key in `Identity.parts`, such as `weights.org/model` or `mounts.~/src/engine`."""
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
    """The commit that the run has pinned. An engine without a flag for the revision may load another commit."""


@dataclass(frozen=True)
class HostProgram:
    """A server that runs outside a container, so that no image identifies it."""

    name: str
    command: list[str]
    packages: list[str]
    """The Python packages that hold the server's code, if the command does not show them."""
    tool: Optional[ToolSearch] = None
    has_setup: bool = False
    """True if the recipe's setup lines run first. They may install the program."""


@dataclass(frozen=True)
class Dependencies:
    """Everything that the processes of one role, the router or one service load."""

    process: str
    """The name of the first process that has these dependencies."""
    nodes: list[int]
    env: dict[str, str]
    locations: list[FingerprintedPath] = field(default_factory=list)
    named_paths: list[str] = field(default_factory=list)
    """The paths in the flags and setup lines. Only scripts, configuration files and weights are fingerprinted."""
    models: list[HubModel] = field(default_factory=list)
    program: Optional[HostProgram] = None

    @property
    def before_start(self) -> "Dependencies":
        """The dependencies that can be identified while the servers are still starting."""
        return replace(self, models=[], program=None if self._is_installed_late else self.program)

    @property
    def after_start(self) -> "Dependencies":
        """The dependencies that the servers may download or install as they start."""
        return replace(self, locations=[], named_paths=[], program=self.program if self._is_installed_late else None)

    @property
    def _is_installed_late(self) -> bool:
        return bool(self.program and self.program.has_setup)


@dataclass(frozen=True)
class Identity:
    """The identities of everything that some servers loaded."""

    parts: dict[str, Optional[str]] = field(default_factory=dict)
    """A commit or a fingerprint for each name, or None if it could not be read."""
    setup_env: dict[str, dict[str, str]] = field(default_factory=dict)
    """The lookup variables that setup lines changed, keyed by process. `<<inherited>>` marks the earlier value."""


def merge_identities(identities: list[Identity]) -> Identity:
    """Merge the identities from several roles or nodes. Where they disagree on a part, the part lists every value."""
    values: dict[str, set[Optional[str]]] = {}
    for identity in identities:
        for name, value in identity.parts.items():
            values.setdefault(name, set()).add(value)
    parts = {name: None if None in seen else ", ".join(sorted(map(str, seen))) for name, seen in values.items()}
    return Identity(parts, {name: env for identity in identities for name, env in identity.setup_env.items()})
