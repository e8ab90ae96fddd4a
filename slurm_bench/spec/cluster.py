"""The cluster file: where jobs go, and how that site wants them."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BeforeValidator, PrivateAttr, WithJsonSchema, model_validator

from slurm_bench.errors import FieldError, InputError, suggest
from slurm_bench.spec.base import Spec, located
from slurm_bench.spec.deployment import HardwareName
from slurm_bench.spec.parsing import yamlio
from slurm_bench.spec.parsing.expressions import is_expression
from slurm_bench.spec.parsing.merge import flatten
from slurm_bench.spec.values import (
    EMPTY,
    Args,
    Count,
    Env,
    Frozen,
    Line,
    Lines,
    Positive,
    SlurmTime,
    Text,
    TimeLimit,
    Variable,
    Whole,
    listed,
)

C = TypeVar("C", bound="ClusterSpec")


class SSH(Spec):
    """How to reach the login node. Whatever is left out comes from ~/.ssh/config.

    Example:
        sb.Cluster(name="mi355x", ssh=sb.SSH(host="mi355x-login"))
    """

    host: Line
    user: Line | None = None
    port: Count | None = None
    identity_file: Line | None = None
    known_hosts: Line | None = None


class Hardware(Spec):
    """A GPU type, for the cluster file's `hardware_types`.

    Example:
        sb.Hardware(vendor="nvidia", architecture="sm_80", memory_gb=80, gpus_per_node=8)
    """

    vendor: Literal["amd", "nvidia", "none"]
    architecture: Line | None = None
    memory_gb: Positive | None = None
    gpus_per_node: Whole = 8
    cpu: Literal["amd64", "arm64"] = "amd64"


class Fabric(Spec):
    """RDMA settings. Whatever is left out is discovered on each node.

    Example:
        sb.Fabric(devices=["rdma0", "rdma1"], traffic_class=104, service_level=3)
    """

    devices: Lines = ()
    traffic_class: Whole | None = None
    service_level: Whole | None = None
    check: bool = True
    """False skips discovery. `fabric: none` is short for that."""


def _fabric(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if value.lower() not in ("none", "auto"):
        raise ValueError(f'must be none, auto or a mapping, not "{value}".')
    return {"check": value.lower() == "auto"}


def _mount(mount: str) -> str:
    if not re.fullmatch(r"/[^:,]*(:/[^:,]*(:r[ow])?)?", mount):
        raise ValueError(f'must be /host/path:/container/path, with :ro if read-only and no commas, not "{mount}".')
    return mount if ":" in mount else f"{mount}:{mount}"


def _either(model: type[Spec]) -> WithJsonSchema:
    return WithJsonSchema({"type": ["string", "object"], "propertyNames": {"enum": list(model.model_fields)}})


_Lower = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
_List = BeforeValidator(listed)
_Aliases = Annotated[Mapping[Line, Line], Frozen]


class ClusterSpec(Spec):
    name: Line = "cluster"
    scheduler: Literal["slurm", "local"] = "slurm"
    ssh: Annotated[SSH, BeforeValidator(lambda v: {"host": v} if isinstance(v, str) else v), _either(SSH)] | None = None
    workdir: Line = "~/slurm-bench"
    """On a file system that the login node and the nodes share."""
    partition: Line | None = None
    account: Line | None = None
    time: SlurmTime = TimeLimit(4 * 3600)
    """The time limit of a job whose recipe sets none. A bare number is minutes, as in Slurm; it is held in seconds."""
    hardware: HardwareName | None = None
    hardware_types: Annotated[Mapping[HardwareName, Hardware], Frozen] = EMPTY
    gpus_per_node: Whole | None = None
    nodes: Count | None = None
    """The most nodes that one job can have. A larger layout is refused at plan time."""
    gpu_request: Annotated[Literal["gres", "gpus-per-node", "none"], _Lower] = "gres"
    gpu_type: Line | None = None
    """Slurm's name for the GPUs, as in --gres=gpu:mi355x:8."""
    cpus_per_gpu: Count = 8
    memory_gb_per_gpu: Count | None = None
    exclusive: bool = False
    segment: bool = False
    """Keep each job's nodes in one NVLink domain, with --segment."""
    options: Args = EMPTY
    """More sbatch options."""
    prefetch_on: Annotated[Literal["job", "login", "none"], _Lower] = "job"
    """Where `submit` fetches missing images, weights and tools. With none, the GPU jobs do."""
    prefetch_options: Args = EMPTY
    """sbatch options for the job without GPUs that does so, laid over `options`."""
    runtime: Annotated[Literal["none", "pyxis", "docker", "podman", "apptainer"], _Lower] = "none"
    runtime_args: Lines = ()
    """More arguments for the container runtime."""
    container_root: bool = False
    """Run the workers as root in their containers."""
    sudo: bool = False
    """Run Docker or podman with `sudo -n`."""
    mounts: Annotated[tuple[Annotated[Line, AfterValidator(_mount)], ...], _List] = ()
    models: _Aliases = EMPTY
    """Model names, and their paths on the nodes."""
    images: _Aliases = EMPTY
    """Image names, and the image or file to use for each."""
    programs: _Aliases = EMPTY
    """Where a router, a service's program, aiperf or lm-eval is on the nodes, if not on PATH."""
    env: Env = EMPTY
    secrets: Annotated[tuple[Variable, ...], _List] = ()
    """Variables that are read from the submitter's environment and written nowhere."""
    setup: Annotated[tuple[Text, ...], _List] = ()
    """Shell lines that run at the start of the job."""
    python: Line | None = None
    """Python 3.9 or newer on the nodes. By default python3."""
    interface: Line | None = None
    """The network interface between nodes. By default that of the default route."""
    fabric: Annotated[Fabric, BeforeValidator(_fabric), _either(Fabric)] = Fabric()
    price_per_gpu_hour: Positive | None = None
    """In dollars."""
    template: Line | None = None
    """A file on this machine to use in place of the job script's body."""

    _source: yamlio.Source = PrivateAttr(default_factory=yamlio.Source)

    @property
    def is_local(self) -> bool:
        """Whether this machine is the whole cluster, and runs the jobs without Slurm."""
        return self.scheduler == "local"

    @model_validator(mode="after")
    def _check(self) -> ClusterSpec:
        for name in self.secrets:
            if name in self.env:
                raise FieldError(("env", name), "is also a secret. Remove it here; it comes from your environment.")
        if self.ssh and self.is_local:
            raise FieldError("ssh", "cannot be used with scheduler: local.")
        if self.sudo and self.runtime not in ("docker", "podman"):
            raise FieldError("sudo", f"is for docker and podman, and the runtime is {self.runtime}. Remove it.")
        if self.container_root and self.runtime == "none":
            raise FieldError("container_root", "needs a container `runtime`. Name one, or remove it.")
        for path, value in flatten(self.to_dict()).items():
            if is_expression(value):
                raise FieldError(path, "cannot be an expression: those belong in recipes.")
        return self

    @property
    def source(self) -> yamlio.Source:
        """The file and lines that this was read from, if any."""
        return self._source

    @classmethod
    def load(cls: type[C], name: str | Path) -> C:
        """Read a cluster file: a path, a name under ~/.config/slurm-bench/clusters, or `local`.

        Example:
            sb.Cluster.load("mi355x")
        """
        if str(name) == "local":
            return cls(name="local", scheduler="local")
        known = {path.stem: path for path in sorted(clusters_folder().glob("*.y*ml"))}
        path = Path(name).expanduser()
        if str(name) in known and not path.is_file():
            path = known[str(name)]
        elif not path.exists():
            raise InputError(
                f"{name}: no such cluster file, here or in {clusters_folder()}. "
                f"{suggest(name, [*known, 'local'])} `slurm-bench init` writes one."
            )
        data, source = yamlio.read(path)
        if isinstance(data, dict):
            data = {"name": path.stem, **data}
            if isinstance(data.get("template"), str):
                data["template"] = str(path.resolve().parent / Path(data["template"]).expanduser())
        try:
            cluster = cls.parse(data)
        except FieldError as error:
            raise located(error, source) from None
        cluster._source = source
        return cluster


def clusters_folder() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "slurm-bench" / "clusters"
