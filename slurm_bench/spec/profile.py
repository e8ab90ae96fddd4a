"""A profile: a window of a point's load, in which the workers' kernels are recorded."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, WithJsonSchema

from slurm_bench.spec.base import Spec
from slurm_bench.spec.values import Count, Seconds, listed

_SPELLINGS = {"worker": "workers", "rocprofv3": "rocprof"}
_Spelled = BeforeValidator(lambda name: _SPELLINGS.get(name, name) if isinstance(name, str) else name)


class Profile(Spec):
    """Record the workers' kernels for some steps of steady load. The point is marked, as its figures are slowed.

    Example:
        bench.with_(profile=sb.Profile(kind="torch", roles=["decode"], steps=20))
    """

    kind: Annotated[Literal["torch", "nsys", "rocprof"], _Spelled] = "torch"
    roles: Annotated[
        tuple[Annotated[Literal["workers", "prefill", "decode"], _Spelled], ...],
        BeforeValidator(listed),
        AfterValidator(lambda roles: tuple(sorted(set(roles), reverse=True))),
        WithJsonSchema({"type": ["array", "string"]}),
    ] = ()
    """By default all. The first worker of each is recorded."""
    steps: Count = 20
    """Of the engine: each is one batch."""
    first_step: Count | None = None
    """For TensorRT-LLM, whose window is set at its launch. By default 100, and for prefill 10."""
    timeout: Seconds = 1800
    """How long the workers get to write their traces."""


def _mapping(given: Any) -> Any:
    return {"kind": given} if isinstance(given, str) else given


ProfileField = Annotated[Profile, BeforeValidator(_mapping)]
"""`torch` is short for `{kind: torch}`."""
