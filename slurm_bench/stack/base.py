"""This module has the types that all stacks share (`Role`, `Member`, `Launch`), and helpers for command-line flags."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache
from typing import Any

from slurm_bench import shipped
from slurm_bench.contract import placeholders
from slurm_bench.contract.placeholders import LOOPBACK, port
from slurm_bench.errors import FieldError, FieldPath
from slurm_bench.spec.cluster import ClusterSpec, Hardware
from slurm_bench.spec.deployment import Aggregated, Disaggregated, Workers
from slurm_bench.spec.parsing import merge

AnyDeployment = Aggregated | Disaggregated
PYTHON = (placeholders.PYTHON, "-I", "-S", placeholders.CODE)
"""The command that runs slurm-bench's own `node/` code on a compute node."""
KEY_FLAGS = ("api-key", "admin-api-key")
"""The flags whose value is an API key."""
read_template = cache(shipped.template)


class KeyUse(Enum):
    """Whether, and where, a deployment requires the job's API key."""

    REQUIRED = auto()
    """Every route requires the key, except health and metrics."""
    NOT_BY_SERVERS = auto()
    """The engine or the router cannot pass a key with inference requests. Other routes require it where they can."""
    NOT_BY_CLIENT = auto()
    """A custom client may send no key at all. Servers that can distinguish that client require it of other callers."""
    OFF = auto()
    """The recipe says `api-key: false`."""


class Route(Enum):
    """The part of a server's API to which a load is sent."""

    GENERATE = auto()
    """SGLang's own /generate, which takes token ids."""
    COMPLETIONS = auto()
    CHAT = auto()
    ANY = auto()
    """It is not known when the servers are planned, as with a custom client or `serve`."""


@dataclass
class Launch:
    """The flags, environment variables, ports and files of one process. In `a | b`, the settings of `b` win."""

    args: dict[str, Any] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    ports: dict[str, int] = field(default_factory=dict)
    """The number of consecutive ports that the process needs, by purpose."""
    files: dict[str, str] = field(default_factory=dict)
    """The contents of the files that are written for the process, by their names in `placeholders.OUT`."""

    def __or__(self, other: Launch) -> Launch:
        return Launch(
            overlay(self.args, other.args), self.env | other.env, self.ports | other.ports, self.files | other.files
        )


@dataclass(frozen=True)
class Role:
    """One role of a deployment. Its properties combine the engine's settings with the role's, which take precedence."""

    deployment: AnyDeployment
    key: str
    """The role's key in the recipe: `workers`, `prefill` or `decode`."""
    hardware: Hardware
    cluster: ClusterSpec = field(default_factory=ClusterSpec, compare=False)

    @property
    def aliases(self) -> Mapping[str, str]:
        """The image aliases from the cluster file's `images`."""
        return self.cluster.images

    @property
    def name(self) -> str:
        """The role's name in process names and results: `worker`, `prefill` or `decode`."""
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
        """The engine's and the role's mounts. The role's wins where both have the same path in the container."""
        by_target = {mount.split(":")[1]: mount for mount in (*self.deployment.engine.mounts, *self.workers.mounts)}
        return list(by_target.values())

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
        """Return whether the recipe or the cluster file turns this environment variable on."""
        return str({**self.cluster.env, **self.env}.get(name) or "0").lower() not in ("0", "false")

    @property
    def spans_nodes(self) -> bool:
        """True if one worker needs more GPUs than a node has."""
        return 0 < self.hardware.gpus_per_node < self.workers.gpus

    def path(self, *inner: str) -> FieldPath:
        """Return the path of one of the role's fields in the recipe, for a `FieldError`."""
        return ("deployment", self.key, *inner)

    def arg_path(self, flag: str) -> FieldPath:
        """Return where the recipe gives a flag: in the role's `args`, or else in the engine's."""
        return self.path("args", flag) if flag in self.workers.args else ("deployment", "engine", "args", flag)

    def env_path(self, name: str) -> FieldPath:
        """Return where the recipe gives a variable: in the role's `env`, or else in the engine's."""
        return self.path("env", name) if name in self.workers.env else ("deployment", "engine", "env", name)


@dataclass(frozen=True)
class Member:
    """One process of a worker. A multi-node worker has one member per node, and its first member serves requests."""

    role: Role
    worker: str
    """The worker's name, such as `prefill-0`."""
    rank: int
    """The index of this member's node among the worker's `nodes`."""
    nodes: tuple[int, ...]
    gpus: tuple[int, ...]
    """The member's GPUs, as positions among those that the job has on its node."""
    address: str = LOOPBACK
    """The address at which the worker's other ranks, and its KV transfer peers, reach this member."""
    http_host: str = LOOPBACK
    """The address on which the member's HTTP server listens."""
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
    """Return `base` with the flags of `over` applied. JSON values are merged, whether they are mappings or text."""
    result = dict(base)
    for name, value in over.items():
        old_json, new_json = as_mapping(result.get(name)), as_mapping(value)
        result[name] = merge.merge(old_json, new_json, free=True) if old_json and new_json else value
    return result


def as_mapping(value: Any) -> dict[str, Any]:
    """Return a flag's value as a dict, parsing it if it is JSON text. Any other value gives an empty dict."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        try:
            value = json.loads(value)
        except ValueError:
            return {}
    return value if isinstance(value, dict) else {}


def render(args: Mapping[str, Any]) -> list[str]:
    """Turn flags into command-line words. True gives a bare flag, and None, False or an empty list gives nothing."""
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
    """Remove the quotes around port placeholders in JSON, so that each port becomes a number once it is filled in."""
    return re.sub(r'"(<<port:[^<>]*>>)"', r"\1", text)


def as_file(options: Any) -> str:
    """Return the text of a configuration file.

    It is JSON, which is valid YAML too, and which the simulator can read.
    """
    return ports_as_numbers(json.dumps(options, indent=2, ensure_ascii=False)) + "\n"


def reject_camel_case(args: Mapping[str, Any], at: FieldPath) -> None:
    """Raise `FieldError` for a flag with a capital letter, which none of the known programs has.

    Short options and keys inside JSON may have capitals. `at` is the recipe section that holds `args`.
    """
    for flag, value in args.items():
        name, dot, keys = flag.partition(".")
        if value is None or name.startswith("-") or name == name.lower():
            continue
        kebab_case = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "-", name).lower()
        raise FieldError((*at, "args", flag), f'is not how flags are spelled. Did you mean "{kebab_case}{dot}{keys}"?')


def reject_owned_flags(args: Iterable[str], owned: Mapping[str, str], at: FieldPath) -> None:
    """Raise `FieldError` if the recipe gives a flag that only the planner may set."""
    for flag in args:
        if flag in owned:
            raise FieldError((*at, "args", flag), f"is set by the planner. {owned[flag]}")


def owned_flags(on_node: Sequence[str] = (), **by_field: Sequence[str]) -> dict[str, str]:
    """Build a stack's `owned` table, which maps each flag that only the planner may set to advice for the user.

    Each keyword names a recipe field, and lists the flags that follow from that field. `on_node` lists the flags for
    addresses, ranks and ports, which are chosen when the job starts.
    """
    advice = {flag: f"Use the field `{name}` instead." for name, flags in by_field.items() for flag in flags}
    return advice | dict.fromkeys(on_node, "Remove it: addresses, ranks and free ports are chosen when the job starts.")


def fill(command: Sequence[str], values: Mapping[str, object]) -> list[str]:
    """Return a user's command with each `{name}` replaced by its value. Other braces are left alone."""
    variable = re.compile(r"\{(" + "|".join(map(re.escape, values)) + r")\}")
    return [variable.sub(lambda match: str(values[match[1]]), word) for word in command]


def as_int(value: object) -> int | None:
    """Return a flag's value as an integer, or None if it is not a number. vLLM's suffixes, as in 32k, are accepted."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM]?)", str(value))
    scale = {"": 1, "k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}
    return int(float(match[1]) * scale[match[2]]) if match else None


def version_key(version: str) -> tuple[int, ...]:
    """Return the first three numbers of a version, for comparing versions."""
    return tuple(int(part) for part in re.findall(r"\d+", version)[:3])
