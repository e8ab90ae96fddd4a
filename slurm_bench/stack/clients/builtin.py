"""The built-in client, whose code is `node/client/`."""

from __future__ import annotations

from slurm_bench.errors import FieldError
from slurm_bench.spec.load import PointLoad
from slurm_bench.stack.base import PYTHON
from slurm_bench.stack.clients.base import ClientStack, Target, is_given

_SET_BY_A_TRACE = (
    *("prompts", "isl", "osl", "rate", "arrival", "burstiness"),
    *("range_ratio", "shared_prefix", "turns", "precision", "content"),
)


def _check_trace(load: PointLoad) -> None:
    for name in _SET_BY_A_TRACE if load.trace else ():
        if is_given(load, name):
            raise FieldError(("load", name), "cannot stand beside a trace, which has its own lengths and times.")
    for name in () if load.trace else ("speed", "block_size", "time_unit"):
        if is_given(load, name):
            raise FieldError(("load", name), "is a trace's. Add load.trace, or remove it.")
    if load.trace and load.window == "steady":
        raise FieldError("load.window", "cannot be steady for a trace, which is replayed whole. Remove it.")
    if load.trace and load.concurrency == 1:
        raise FieldError("load.concurrency", "is the most in flight, and at 1 no trace keeps its times. Remove it.")


class BuiltinStack(ClientStack):
    lacks_unless_ours = ()
    ignores = ()

    def program(self, load: PointLoad, target: Target) -> list[str]:
        return [*PYTHON, "load"]

    def validate(self, load: PointLoad) -> None:
        super().validate(load)
        _check_trace(load)
        for name in ("isl", "shared_prefix") if load.prompts else ():
            if getattr(load, name):
                raise FieldError(
                    ("load", name), "cannot stand beside prompts, which have their own lengths. Remove it."
                )
        if load.content == "tasks" and load.prompts:
            raise FieldError("load.content", "describes synthetic prompts, and has no effect on a file's. Remove it.")
        if load.turns > 1 and (load.prompts or load.rate):
            raise FieldError("load.turns", "needs synthetic prompts at a fixed concurrency. Remove prompts and rate.")
