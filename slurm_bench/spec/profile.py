"""Define a profile, which records the workers' kernels during a part of a point's load."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator

from slurm_bench.spec import signatures
from slurm_bench.spec.base import Spec
from slurm_bench.spec.values import LIST_OR_TEXT, Count, Seconds, SplitNames

_ALIASES = {"worker": "workers", "rocprofv3": "rocprof"}
_ResolveAlias = BeforeValidator(lambda name: _ALIASES.get(name, name) if isinstance(name, str) else name)


class Profile(signatures.Profile, Spec, init=False):
    """Record the workers' kernels for a number of engine steps under steady load.

    The profiler slows the servers, so the point is marked as profiled.

    Example:
        bench.with_(profile=sb.Profile(kind="torch", roles=["decode"], steps=20))
    """

    kind: Annotated[Literal["torch", "nsys", "rocprof"], _ResolveAlias] = "torch"
    """The profiler: PyTorch's, NVIDIA's Nsight Systems (`nsys`), or AMD's rocprofv3 (`rocprof`)."""
    roles: Annotated[
        tuple[Annotated[Literal["workers", "prefill", "decode"], _ResolveAlias], ...],
        SplitNames,
        AfterValidator(lambda roles: tuple(sorted(set(roles), reverse=True))),
        LIST_OR_TEXT,
    ] = ()
    """The roles to profile: `workers`, `prefill` or `decode`, or a list of them. The default is all roles. Only the
    first worker of each role is recorded.
    """
    steps: Count = 20
    """The number of engine steps to record. Each step is one batch."""
    first_step: Count | None = None
    """For TensorRT-LLM, which needs it at launch: the first step to record. The default is 100, or 10 for prefill."""
    timeout: Seconds = 1800
    """How long the workers may take to write their profiler traces. The default is 30 minutes.

    Give seconds, or a time such as 90s, 20m, 2h or 1:30:00.
    """


ProfileField = Annotated[Profile, BeforeValidator(lambda given: {"kind": given} if isinstance(given, str) else given)]
"""The type of a benchmark's `profile`, where `torch` is short for `{kind: torch}`."""
