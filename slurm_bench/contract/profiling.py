"""Profiles: how a worker is told to record, and what its traces are reduced to."""

from dataclasses import dataclass, field
from typing import Any, Optional

TRACES = "traces"
"""The folder that they are written to, in the worker's own."""
END_MARK = ".end"
"""In that folder, it tells a worker under a profiler's program to end."""
KEPT_KERNELS = 200


@dataclass(frozen=True)
class Routes:
    """An engine's side of it."""

    start: str = ""
    stop: str = ""
    body: dict[str, Any] = field(default_factory=dict)
    """Sent to `start`."""
    stops_twice: bool = False
    """It takes `stop` well, though it has stopped by itself."""
    counts_requests: bool = False
    """It does not stop by itself, and is told to once it has served as many requests as there are steps."""
    first_step: Optional[int] = None
    """It has no routes, and was told at its launch to begin at this step."""


@dataclass(frozen=True)
class Capture:
    kind: str
    steps: int
    timeout_s: float
    files: str
    """The pattern of those that are reduced."""
    routes: Routes
    program: Optional[str] = None
    """The profiler's own, which stands in the launcher. It writes as the worker ends."""


@dataclass(frozen=True)
class Kernel:
    name: str
    calls: float
    ms: float


@dataclass(frozen=True)
class RankProfile:
    on_gpu: bool
    """Otherwise the trace holds no kernel, and these are PyTorch's operators, each without those that it calls."""
    kernels: list[Kernel]


@dataclass(frozen=True)
class RoleProfile:
    """Counts and times are the means over its ranks."""

    role: str
    worker: str
    on_gpu: bool
    ranks: int
    total_ms: float
    kernels: list[Kernel]
    """Those that took longest, in that order."""
    by_requests: bool = False
    """Its window was counted in requests, and not in steps."""


@dataclass(frozen=True)
class ProfileSummary:
    kind: str
    steps: int
    roles: list[RoleProfile]
