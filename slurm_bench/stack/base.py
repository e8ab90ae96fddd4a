"""The words that the stack shares: flags, launches, roles and their members."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from slurm_bench.contract import placeholders
from slurm_bench.contract.placeholders import LOOPBACK, port
from slurm_bench.errors import FieldError, FieldPath
from slurm_bench.spec.cluster import Hardware
from slurm_bench.spec.deployment import Aggregated, Disaggregated, Workers
from slurm_bench.spec.parsing import merge

AnyDeployment = Aggregated | Disaggregated
PYTHON = (placeholders.PYTHON, "-I", "-S", placeholders.CODE)
"""Runs `node/` on the node."""
KEY_FLAGS = ("api-key", "admin-api-key")


class KeyUse(Enum):
    """Where a deployment asks for the job's API key."""

    REQUIRED = auto()
    """On every route but health and metrics."""
    NOT_BY_SERVERS = auto()
    """The engine or the router cannot carry a key with inference requests. Whatever else can ask for it does."""
    NOT_BY_CLIENT = auto()
    """A custom client may send no key with any request. Whatever can tell that client from others asks for it."""
    OFF = auto()
    """The recipe says `api-key: false`."""


@dataclass
class Launch:
    """The flags, variables and ports of one process, as the parts of the stack add to them."""

    args: dict[str, Any] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    ports: dict[str, int] = field(default_factory=dict)
    """How many consecutive ports it needs, by purpose."""
    files: dict[str, str] = field(default_factory=dict)
    """Texts to write for it, by their names in the folder `placeholders.OUT`."""

    def __or__(self, other: Launch) -> Launch:
        return Launch(
            overlay(self.args, other.args), self.env | other.env, self.ports | other.ports, self.files | other.files
        )


@dataclass(frozen=True)
class Role:
    """One role of a deployment, with the engine's settings laid under its own."""

    deployment: AnyDeployment
    key: str
    """workers, prefill or decode."""
    hardware: Hardware
    aliases: Mapping[str, str] = field(default_factory=dict, compare=False)
    """The cluster's `images`."""
    cluster_env: Mapping[str, str | None] = field(default_factory=dict, compare=False)

    @property
    def name(self) -> str:
        return "worker" if self.key == "workers" else self.key

    @property
    def workers(self) -> Workers:
        return self.deployment.roles[self.key]

    @property
    def args(self) -> dict[str, Any]:
        return overlay(self.deployment.engine.args, self.workers.args)

    @property
    def env(self) -> dict[str, str | None]:
        return {**self.deployment.engine.env, **self.workers.env}

    @property
    def image(self) -> str | None:
        return self.workers.image or self.deployment.engine.image

    @property
    def mounts(self) -> list[str]:
        """The role's own replaces the engine's at the same place in the container."""
        return list(
            {mount.split(":")[1]: mount for mount in (*self.deployment.engine.mounts, *self.workers.mounts)}.values()
        )

    @property
    def setup(self) -> list[str]:
        return [*self.deployment.engine.setup, *self.workers.setup]

    @property
    def wrapper(self) -> list[str]:
        return list(self.workers.wrapper or self.deployment.engine.wrapper or ())

    @property
    def key_flags(self) -> list[str]:
        """The flags with which the recipe asks for an API key."""
        return [flag for flag in KEY_FLAGS if self.args.get(flag)]

    def has_variable(self, name: str) -> bool:
        """Whether the recipe or the cluster file turns this variable on."""
        return str({**self.cluster_env, **self.env}.get(name) or "0").lower() not in ("0", "false")

    @property
    def spans_nodes(self) -> bool:
        return 0 < self.hardware.gpus_per_node < self.workers.gpus

    def path(self, *inner: str) -> FieldPath:
        return ("deployment", self.key, *inner)

    def arg_path(self, flag: str) -> FieldPath:
        return self.path("args", flag) if flag in self.workers.args else ("deployment", "engine", "args", flag)

    def env_path(self, name: str) -> FieldPath:
        return self.path("env", name) if name in self.workers.env else ("deployment", "engine", "env", name)


@dataclass(frozen=True)
class Member:
    """One process of a worker. A worker that spans nodes has one on each, and the first serves requests."""

    role: Role
    worker: str
    rank: int
    nodes: tuple[int, ...]
    gpus: tuple[int, ...]
    address: str = LOOPBACK
    """Where its other ranks, and the workers with which it exchanges KV cache, reach it."""
    http_host: str = LOOPBACK
    """Where its HTTP server listens."""
    key: KeyUse = KeyUse.OFF

    @property
    def name(self) -> str:
        return f"{self.worker}.{self.rank}" if self.rank else self.worker

    @property
    def node(self) -> int:
        return self.nodes[self.rank]

    @property
    def spans_nodes(self) -> bool:
        return len(self.nodes) > 1

    @property
    def url(self) -> str:
        return f"http://{self.http_host}:{port(self.name, 'http')}"


def overlay(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Flags over flags. JSON arguments merge, whether they were written as mappings or as text."""
    result = dict(base)
    for name, value in over.items():
        under, above = as_mapping(result.get(name)), as_mapping(value)
        result[name] = merge.merge(under, above, free=True) if under and above else value
    return result


def as_mapping(value: Any) -> dict[str, Any]:
    if isinstance(value, str) and value.lstrip().startswith("{"):
        try:
            value = json.loads(value)
        except ValueError:
            return {}
    return value if isinstance(value, dict) else {}


def render(args: Mapping[str, Any]) -> list[str]:
    argv: list[str] = []
    for name, value in args.items():
        if value is None or value is False or value == []:
            continue
        flag = name if name.startswith("-") else f"--{name}"
        values = value if isinstance(value, list) else [value]
        if value is True:
            values = []
        words = [v if isinstance(v, str) else json.dumps(v, separators=(",", ":"), ensure_ascii=False) for v in values]
        # argparse would read a value that starts with a dash as the next flag.
        attached = len(words) == 1 and re.match(r"-[^\d.]", words[0])
        argv += [f"{flag}={words[0]}"] if attached else [flag, *words]
    return argv


def ports_as_numbers(text: str) -> str:
    """JSON in which a port, once it is filled in, is a number."""
    return re.sub(r'"(<<port:[^<>]*>>)"', r"\1", text)


def as_file(options: Any) -> str:
    """JSON, which is YAML too, and which the simulator can read."""
    return ports_as_numbers(json.dumps(options, indent=2, ensure_ascii=False)) + "\n"


def refuse_camel_case(args: Mapping[str, Any], at: FieldPath) -> None:
    """No flag of the programs that we know has a capital. A short option may, and so may a key inside JSON."""
    for flag, value in args.items():
        name, dot, keys = flag.partition(".")
        if value is None or name.startswith("-") or name == name.lower():
            continue
        meant = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "-", name).lower()
        raise FieldError((*at, "args", flag), f'is not how flags are spelled. Did you mean "{meant}{dot}{keys}"?')


def refuse_owned(args: Iterable[str], owned: Mapping[str, str], at: FieldPath) -> None:
    for flag in args:
        if flag in owned:
            raise FieldError((*at, "args", flag), f"is set by the planner. {owned[flag]}")


def use(field: str, *flags: str) -> dict[str, str]:
    """The entries of an `owned` table for flags that have a field of their own."""
    return dict.fromkeys(flags, f"Use the field `{field}` instead.")


def chosen_on_node(*flags: str) -> dict[str, str]:
    return dict.fromkeys(flags, "Remove it: addresses, ranks and free ports are chosen when the job starts.")


def fill(command: Sequence[str], values: Mapping[str, object]) -> list[str]:
    """A user's command with its `{name}`s filled in. Other braces are left alone."""
    slot = re.compile(r"\{(" + "|".join(map(re.escape, values)) + r")\}")
    return [slot.sub(lambda match: str(values[match[1]]), word) for word in command]


def whole(value: object) -> int | None:
    """A flag's value as a number, reading vLLM's 32k and 32K too."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM]?)", str(value))
    scale = {"": 1, "k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}
    return int(float(found[1]) * scale[found[2]]) if found else None


def version_key(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version)[:3])
