"""What the planner asks of a client."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from slurm_bench.contract.processes import Tool
from slurm_bench.errors import FieldError
from slurm_bench.spec.load import PointLoad
from slurm_bench.stack.base import AnyDeployment, Launch


@dataclass(frozen=True)
class Target:
    """What a client is pointed at."""

    deployment: AnyDeployment
    url: str
    tokenizer: str
    aliases: Mapping[str, str] = field(default_factory=dict)
    """The cluster's `images`."""
    protected: bool = False
    """The servers ask for an API key."""

    @property
    def engine_image(self) -> str | None:
        return self.deployment.engine.image or next(iter(self.deployment.roles.values())).image


def is_given(load: PointLoad, name: str) -> bool:
    return bool(getattr(load, name) != PointLoad.model_fields[name].default)


class ClientStack(ABC):
    lacks: tuple[str, ...] = ()
    """The fields of a load that it cannot honour."""
    lacks_unless_ours: tuple[str, ...] = ("precision", "trace", "speed", "block_size", "time_unit", "content")
    ignores: tuple[str, ...] = ("session_header",)
    """The fields of a load that would change nothing that it sends."""
    owned: Mapping[str, str] = {}
    engine: str | None = None
    """The engine whose image holds it."""
    reads_key_variable = True
    """It sends OPENAI_API_KEY. Otherwise it takes the key as --api-key."""

    @abstractmethod
    def program(self, load: PointLoad, target: Target) -> list[str]: ...

    def launch(self, load: PointLoad, target: Target) -> Launch:
        return Launch()

    def unset(self, launch: Launch) -> tuple[str, ...]:
        """The cluster's variables that it must not get."""
        return ()

    def tool(self, client: Any) -> Tool | None:
        return None

    def stand_in(self, load: PointLoad) -> PointLoad | None:
        """What the built-in client sends in a rehearsal, where this one needs weights or a data set."""
        return None

    def sets_lengths(self, load: PointLoad) -> bool:
        """False where the lengths come from a data set, so that there is nothing to hold them against."""
        return not (load.prompts or load.trace)

    def synthetic(self, load: PointLoad) -> bool:
        """Whether the prompts are random tokens or words."""
        return self.sets_lengths(load) or bool(load.trace)

    def varies_prompts(self, load: PointLoad) -> bool:
        """Whether it can be made to send prompts that the servers have not seen."""
        return True

    def ignored(self, load: PointLoad) -> Sequence[str]:
        return self.ignores

    def predict_rejection(self, load: PointLoad) -> None:
        """Raise `FieldError` for what the client itself is certain to refuse, or would ignore."""
        for name in self.ignored(load):
            if is_given(load, name):
                raise FieldError(("load", name), f"has no effect with this {load.client.kind} client. Remove it.")

    def validate(self, load: PointLoad) -> None:
        if load.window == "steady" and load.client.kind != "builtin":
            problem = (
                f"is steady, and {load.client.kind} can only measure a whole load. Remove it, or use client: builtin."
            )
            raise FieldError("load.window", problem)
        for name in (*self.lacks, *self.lacks_unless_ours):
            if is_given(load, name):
                raise FieldError(
                    ("load", name), f"cannot be given to {load.client.kind}. Remove it, or use client: builtin."
                )
        for name in ("isl", "osl") if self.sets_lengths(load) else ():
            if getattr(load, name) is None:
                raise FieldError(("load", name), "is missing. Add the length in tokens.")


def goodput_limits(load: PointLoad, names: Mapping[str, str]) -> list[str]:
    limits = load.goodput.to_dict() if load.goodput else {}
    return [f"{names[limit]}:{value:g}" for limit, value in limits.items()]
