"""The built-in client, whose code is `node/client/`."""

from __future__ import annotations

from slurm_bench.errors import FieldError
from slurm_bench.spec.load import PointLoad
from slurm_bench.stack.base import PYTHON
from slurm_bench.stack.clients.base import ClientStack, Target


class BuiltinStack(ClientStack):
    lacks_unless_ours = ()

    def program(self, load: PointLoad, target: Target) -> list[str]:
        return [*PYTHON, "load"]

    def check(self, load: PointLoad) -> None:
        super().check(load)
        for name in ("isl", "shared_prefix") if load.prompts else ():
            if getattr(load, name):
                raise FieldError(
                    ("load", name), "cannot stand beside prompts, which have their own lengths. Remove it."
                )
        if load.turns > 1 and (load.prompts or load.rate):
            raise FieldError("load.turns", "needs synthetic prompts at a fixed concurrency. Remove prompts and rate.")
