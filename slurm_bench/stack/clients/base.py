"""This module defines the interface through which the planner starts and checks a load generator."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from slurm_bench.contract.processes import Tool
from slurm_bench.errors import FieldError
from slurm_bench.spec.load import PointLoad
from slurm_bench.stack.base import AnyDeployment, Launch, Route


@dataclass(frozen=True)
class Target:
    """The deployment to which a client sends its requests."""

    deployment: AnyDeployment
    url: str
    model: str
    """The name that requests must give as their `model`."""
    tokenizer: str
    """The folder or repository from which the client loads the model's tokenizer."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """The image aliases from the cluster file's `images`."""
    requires_key: bool = False
    """True if the servers require the API key."""
    urls: Sequence[str] = ()
    """The URL of each front end. The first is `url`, which is the only one if this is empty."""

    @property
    def front_ends(self) -> list[str]:
        return list(self.urls) or [self.url]

    @property
    def engine_image(self) -> str | None:
        return self.deployment.engine.image or next(iter(self.deployment.roles.values())).image


def is_set(load: PointLoad, name: str) -> bool:
    """Return whether a field of the load differs from its default."""
    return bool(getattr(load, name) != PointLoad.model_fields[name].default)


class ClientStack(ABC):
    unsupported_fields: tuple[str, ...] = ()
    """The fields of a load that this client cannot honour."""
    builtin_only_fields: tuple[str, ...] = ("precision", "trace", "speed", "block_size", "time_unit", "content")
    """Further unsupported fields, which only the built-in client has."""
    always_ignored: tuple[str, ...] = ("session_header",)
    """The fields of a load that never change what this client sends."""
    owned: Mapping[str, str] = {}
    """The flags that only the planner may set, each with advice for a recipe that gives it."""
    engine: str | None = None
    """The engine whose package and image contain this client."""
    reads_key_variable = True
    """True if the client takes the API key from OPENAI_API_KEY. Otherwise it is given --api-key."""
    takes_several_urls = False
    """True if the client can spread its load over several front ends."""

    @abstractmethod
    def program(self, load: PointLoad, target: Target) -> list[str]:
        """Return the words of the command that come before the flags."""

    def launch(self, load: PointLoad, target: Target) -> Launch:
        """Return the flags and variables that make the client send this load."""
        return Launch()

    def route(self, load: PointLoad, deployment: AnyDeployment) -> Route:
        """Return the part of the deployment's API to which the client sends this load."""
        return Route.CHAT if load.api == "chat" else Route.COMPLETIONS

    def unset_variables(self, launch: Launch) -> tuple[str, ...]:
        """Return the variables that must be removed from the client's environment."""
        return ()

    def tool(self, client: Any) -> Tool | None:
        """Return the program that the node must find or install if the client runs outside a container."""
        return Tool(self.engine, self.engine) if self.engine else None

    def rehearsal_load(self, load: PointLoad) -> PointLoad | None:
        """Return the load that the built-in client sends in a rehearsal, or None if this client can run in one.

        A client cannot run in a rehearsal if it needs the model's files or a data set.
        """
        return load.with_(client="builtin") if self.engine else None

    def sets_lengths(self, load: PointLoad) -> bool:
        """Return whether the load sets the token counts. Lengths from a data set have no target to check against."""
        return not (load.prompts or load.trace)

    def has_synthetic_prompts(self, load: PointLoad) -> bool:
        """Return whether the prompts are random tokens or words."""
        return self.sets_lengths(load) or bool(load.trace)

    def varies_prompts(self, load: PointLoad) -> bool:
        """Return whether the client can be made to send prompts that the servers have not seen."""
        return True

    def check_front_ends(self, load: PointLoad, count: int) -> None:
        """Raise `FieldError` if the client cannot spread its load over this many front ends."""
        if count > 1 and not self.takes_several_urls:
            problem = f"is {load.client.kind}, which sends to one URL, and deployment.router.count is {count}."
            raise FieldError("load.client", f"{problem} Use client: builtin or aiperf, or count: 1.")

    def ignored_fields(self, load: PointLoad) -> Sequence[str]:
        """Return the fields that would have no effect on this load."""
        return self.always_ignored

    def predict_rejection(self, load: PointLoad) -> None:
        """Raise `FieldError` for what the client would reject or ignore. An unchanged rerun only warns of it."""
        for name in self.ignored_fields(load):
            if is_set(load, name):
                raise FieldError(("load", name), f"has no effect with this {load.client.kind} client. Remove it.")

    def validate(self, load: PointLoad) -> None:
        """Raise `FieldError` if the load cannot be planned for this client, which is always an error."""
        kind = load.client.kind
        if load.window == "steady" and kind != "builtin":
            problem = f"is steady, and {kind} can only measure a whole load. Remove it, or use client: builtin."
            raise FieldError("load.window", problem)
        for name in (*self.unsupported_fields, *self.builtin_only_fields):
            if is_set(load, name):
                raise FieldError(("load", name), f"cannot be given to {kind}. Remove it, or use client: builtin.")
        for name in ("isl", "osl"):
            if getattr(load, name) is None and self.sets_lengths(load):
                raise FieldError(("load", name), "is missing. Add the length in tokens.")


def goodput_slos(load: PointLoad, names: Mapping[str, str]) -> list[str]:
    """Return the load's goodput SLOs as `name:value` words. `names` has the client's name for each metric."""
    slos = load.goodput.to_dict() if load.goodput else {}
    return [f"{names[metric]}:{value:g}" for metric, value in slos.items()]
