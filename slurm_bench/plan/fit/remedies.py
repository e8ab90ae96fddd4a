"""This module finds a change of flags with which a role would fit the GPUs that it has."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from slurm_bench.plan.fit.estimate import engine_memory
from slurm_bench.plan.fit.layouts import with_workers
from slurm_bench.stack.base import Role
from slurm_bench.stack.memory.engine import EngineMemory
from slurm_bench.stack.memory.model import Model
from slurm_bench.stack.routers import engine_stack

_SHARES = (0.8, 0.85, 0.9, 0.92, 0.95)
Flags = dict[str, Any]
"""New values of flags. None removes a flag."""


def with_args(role: Role, args: Flags) -> Role:
    """Return the role with these flags and no others."""
    engine = role.deployment.engine.model_copy(update={"args": {}})
    bare = replace(role, deployment=role.deployment.model_copy(update={"engine": engine}))
    return with_workers(bare, args=args)


def _candidates(memory: EngineMemory, model: Model, context: int) -> Iterator[Flags]:
    """Yield changes of flags, the least risky first. A higher share comes last, as it takes from the activations."""
    unfixed: Flags = {flag: None for flag in memory.size_flags if memory.args.get(flag)}
    context_flag = engine_stack(memory.role.deployment).context_flag
    shorter = {context_flag: context} if context_flag and 0 < context < memory.required_context(model) else {}
    changes = [shorter, unfixed, unfixed | shorter]
    yield from filter(None, changes)
    if share := memory.share(model):
        yield from (change | {memory.share_flag: higher} for higher in _SHARES if higher > share for change in changes)


def fitting_flags(memory: EngineMemory, model: Model, context: int, fits: Callable[[EngineMemory], bool]) -> Flags:
    """Return the first change that `fits`, or none. `context` is the length that the loads need, or 0 if unknown."""
    for change in _candidates(memory, model, context):
        args = {flag: value for flag, value in (memory.args | change).items() if value is not None}
        if fits(engine_memory(with_args(memory.role, args))):
            return change
    return {}
