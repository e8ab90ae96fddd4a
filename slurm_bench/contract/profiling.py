"""This module describes how a worker is told to record a profile, and the summary that its traces are reduced to."""

from dataclasses import dataclass, field
from typing import Any, Optional

TRACES = "traces"
"""The name of the folder, inside a worker's folder, to which traces are written."""
END_MARK = ".end"
"""A file of this name in the traces folder tells a worker that runs under a profiler's program to exit."""
KEPT_KERNELS = 200
"""The number of kernels that a role's summary lists."""


@dataclass(frozen=True)
class ProfilerRoutes:
    """How an engine's profiler is started and stopped. `start` and `stop` are HTTP paths."""

    start: str = ""
    stop: str = ""
    body: dict[str, Any] = field(default_factory=dict)
    """The JSON body of the request to `start`."""
    stops_twice: bool = False
    """True if the engine tolerates a request to `stop` after the profiler has stopped by itself."""
    counts_requests: bool = False
    """True if the profiler does not stop by itself. It is stopped after `Capture.steps` requests have been served."""
    first_step: Optional[int] = None
    """For an engine without these routes: the step at which it was told, at launch, to begin recording."""


@dataclass(frozen=True)
class Capture:
    """What one worker is to record. `kind` names the profiler."""

    kind: str
    steps: int
    timeout_s: float
    files: str
    """The glob pattern of the trace files to reduce."""
    routes: ProfilerRoutes
    program: Optional[str] = None
    """The profiler's executable, if one wraps the worker. Such a profiler writes its trace when the worker exits."""


@dataclass(frozen=True)
class Kernel:
    name: str
    calls: float
    ms: float


@dataclass(frozen=True)
class RankProfile:
    on_gpu: bool
    """False if the trace has no GPU kernel. `kernels` then holds PyTorch's operators, each with only its self time."""
    kernels: list[Kernel]


@dataclass(frozen=True)
class RoleProfile:
    """The profile of one worker of a role. Counts and times are means over the worker's ranks."""

    role: str
    worker: str
    on_gpu: bool
    ranks: int
    total_ms: float
    kernels: list[Kernel]
    """The kernels that took the most time, longest first."""
    by_requests: bool = False
    """True if the profile's window was counted in requests instead of steps."""


@dataclass(frozen=True)
class ProfileSummary:
    kind: str
    steps: int
    roles: list[RoleProfile]
