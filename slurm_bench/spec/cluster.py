"""Define the cluster file, which says where jobs run and how the site wants them submitted."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BeforeValidator, WithJsonSchema, model_validator

from slurm_bench.errors import FieldError, InputError, suggest
from slurm_bench.spec import signatures
from slurm_bench.spec.base import FileSpec, Spec
from slurm_bench.spec.deployment import HardwareName
from slurm_bench.spec.parsing import yamlio
from slurm_bench.spec.parsing.expressions import is_expression
from slurm_bench.spec.parsing.merge import flatten
from slurm_bench.spec.values import (
    EMPTY,
    Accepts,
    Args,
    Count,
    Env,
    Frozen,
    Line,
    Lines,
    Location,
    Names,
    NonNegative,
    Positive,
    SlurmTime,
    SplitNames,
    Text,
    TimeLimit,
    Variable,
    wrap_in_list,
)

C = TypeVar("C", bound="ClusterSpec")
CLUSTER_VARIABLE = "SLURM_BENCH_CLUSTER"
"""The environment variable that names the default cluster."""


class SSH(signatures.SSH, Spec, init=False):
    """How to reach the login node. Settings that are omitted come from ~/.ssh/config.

    Example:
        sb.Cluster(name="mi355x", ssh=sb.SSH(host="mi355x-login"))
    """

    host: Line
    """The login node's host name, or a `Host` alias from ~/.ssh/config."""
    user: Line | None = None
    """The user name on the login node. The default comes from ~/.ssh/config, or is your own user name."""
    port: Count | None = None
    """The SSH port of the login node. The default comes from ~/.ssh/config, or is 22."""
    identity_file: Location | None = None
    """The path of a private key on this machine. By default the SSH agent and the keys in ~/.ssh/config are used."""
    known_hosts: Location | None = None
    """The path of a known_hosts file on this machine, against which the login node's key is checked. The default is the
    file that `ssh` would use.
    """


class Hardware(signatures.Hardware, Spec, init=False):
    """A GPU type, for the cluster file's `hardware_types`.

    Example:
        sb.Hardware(vendor="nvidia", architecture="sm_80", memory_gb=80, gpus_per_node=8)
    """

    vendor: Literal["amd", "nvidia", "none"]
    """The GPU's vendor, or `none` for nodes without GPUs."""
    architecture: Line | None = None
    """The GPU's architecture, such as gfx950 or sm_90."""
    memory_gb: Positive | None = None
    """The memory of one GPU, in GB."""
    gpus_per_node: NonNegative = 8
    """The number of GPUs in one node."""
    cpu: Literal["amd64", "arm64"] = "amd64"
    """The CPU architecture of the nodes."""


class Fabric(signatures.Fabric, Spec, init=False):
    """The settings of the RDMA network. Settings that are omitted are discovered on each node.

    Example:
        sb.Fabric(devices=["rdma0", "rdma1"], traffic_class=104, service_level=3)
    """

    devices: Names = ()
    """The RDMA devices to use, as `ibv_devinfo` names them. The default is each node's active devices."""
    traffic_class: NonNegative | None = None
    """The traffic class of MoRI's RDMA traffic. By default it is read from `nicctl`, with `sudo -n` if necessary. If
    none is found, each result says so.
    """
    service_level: NonNegative | None = None
    """The service level of MoRI's RDMA traffic. By default it is read from `nicctl`."""
    check: bool = True
    """Whether to discover and check the RDMA devices. `fabric: none` is short for `fabric: {check: false}`."""


def _parse_fabric(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if value.lower() not in ("none", "auto"):
        raise ValueError(f'must be none, auto or a mapping, not "{value}".')
    return {"check": value.lower() == "auto"}


def _parse_mount(mount: str) -> str:
    if not re.fullmatch(r"/[^:,]*(:/[^:,]*(:r[ow])?)?", mount):
        raise ValueError(f'must be /host/path:/container/path, with :ro if read-only and no commas, not "{mount}".')
    return mount if ":" in mount else f"{mount}:{mount}"


def _split_arguments(value: Any) -> Any:
    """Split text that holds several arguments. `--env=A=b c` stays one argument."""
    has_several = isinstance(value, str) and re.search(r"^-[^\s=]*\s|\s--?[a-z]", value)
    return shlex.split(value) if has_several else value


def _check_mail(address: Any) -> Any:
    text = str(address)
    if text.lower() in ("true", "false", "yes", "no") or not re.fullmatch(r"[^\s-]\S*", text):
        raise ValueError(f'must be the address to mail, such as you@example.com, not "{text}".')
    return address


def _text_or_mapping_schema(model: type[Spec]) -> WithJsonSchema:
    return WithJsonSchema({"type": ["string", "object"], "propertyNames": {"enum": list(model.model_fields)}})


_Lower = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
_List = BeforeValidator(wrap_in_list)
_BareHost = BeforeValidator(lambda value: {"host": value} if isinstance(value, str) else value)
_Aliases = Annotated[Mapping[Line, Location], Frozen]


class ClusterSpec(signatures.ClusterSpec, FileSpec, init=False):
    """The settings of a cluster file: how to reach the cluster, what to ask of Slurm, and how to run containers."""

    name: Line = "cluster"
    """The name of the cluster. In a cluster file, the default is the file's name."""
    scheduler: Literal["slurm", "local"] = "slurm"
    """`slurm`, or `local` to run the jobs on this machine without Slurm."""
    ssh: Annotated[SSH, _BareHost, _text_or_mapping_schema(SSH), Accepts("SSH | str | Mapping[str, Any]")] | None = None
    """How to reach the login node: a host name, or a mapping with `host` and other settings. Without it, Slurm's
    commands run on this machine, as they do on a login node.
    """
    workdir: Location = "~/slurm-bench"
    """The folder on the cluster for runs, and for the cache of images, weights, tools and kernels.

    It must be on a file system that the login node and the nodes share. `~` and `$USER` are expanded on the cluster.
    The path cannot hold a backslash.
    """
    partition: Line | None = None
    """The Slurm partition to submit to. By default Slurm chooses."""
    account: Line | None = None
    """The Slurm account to charge. By default Slurm chooses."""
    time: SlurmTime = TimeLimit(4 * 3600)
    """The time limit of a job whose recipe sets no `timeouts.job`. The default is 4 hours.

    Give a time such as 90m or 4h, or any of Slurm's forms, such as 4:00:00 or 1-12. A bare number is minutes, as in
    Slurm. In Python, the attribute holds seconds.
    """
    hardware: HardwareName | None = None
    """The cluster's GPU type, such as mi355x. A recipe that names no type gets this one, and a recipe for another type
    is refused.
    """
    hardware_types: Annotated[Mapping[HardwareName, Hardware], Frozen] = EMPTY
    """GPU types that are not built in, by name, such as `{a100: {vendor: nvidia, memory_gb: 80}}`."""
    gpus_per_node: NonNegative | None = None
    """The number of GPUs in one node. The default comes from the GPU type."""
    nodes: Count | None = None
    """The most nodes that one job can have. `plan` refuses a larger layout. By default there is no limit."""
    gpu_request: Annotated[Literal["gres", "gpus-per-node", "none"], _Lower] = "gres"
    """The sbatch option that requests GPUs: `gres` for --gres, `gpus-per-node` for --gpus-per-node, or `none` at a site
    where Slurm does not manage the GPUs.
    """
    gpu_type: Line | None = None
    """Slurm's name for the GPUs: `mi355x` gives --gres=gpu:mi355x:8. By default the request names no type."""
    cpus_per_gpu: Count = 8
    """The number of CPUs that a job requests for each GPU. The value that `init` writes leaves out the cores that the
    site reserves.
    """
    memory_gb_per_gpu: Count | None = None
    """The host memory, in GB, that a job requests for each GPU. By default Slurm decides, and `plan` warns when a GPU
    job requests no memory. The value that `init` writes leaves out the memory that the site reserves.
    """
    exclusive: bool = False
    """Request whole nodes, with all their CPUs and memory. Otherwise a job requests, on each node, as many GPUs as its
    fullest node needs.
    """
    segment: bool = False
    """Keep each job's nodes in one NVLink domain on GB200 and GB300, by passing --segment with the job's node count to
    sbatch. It needs Slurm 24.05 or newer.
    """
    options: Args = EMPTY
    """Extra sbatch options by their long names, such as `{qos: high}`. `plan` refuses options that would break the job,
    such as `nodes` and `output`.
    """
    prefetch_on: Annotated[Literal["job", "login", "none"], _Lower] = "job"
    """Where `submit` downloads the images, weights and tools that the cache lacks.

    `job` uses a job without GPUs, for which the GPU jobs wait. `login` uses the login node while `submit` waits, for
    sites where only that node reaches the internet. With `none`, each GPU job downloads what it needs.
    """
    prefetch_options: Args = EMPTY
    """sbatch options for the prefetch job, such as `{partition: cpu}`. They are merged over `options`."""
    read_ahead: bool = True
    """Whether each node reads the weights into its page cache while the engine starts, if its memory allows."""
    runtime: Annotated[Literal["none", "pyxis", "docker", "podman", "apptainer"], _Lower] = "none"
    """The container runtime. With `none`, programs come from PATH and images are ignored."""
    runtime_args: Annotated[Lines, BeforeValidator(_split_arguments)] = ()
    """Extra arguments for the container runtime's command, as a list or as one string, such as `--shm-size 8g`."""
    container_root: bool = False
    """Run the workers as root in their containers."""
    sudo: bool = False
    """Run Docker or podman with `sudo -n`."""
    mounts: Annotated[tuple[Annotated[Location, AfterValidator(_parse_mount)], ...], _List] = ()
    """Paths to mount into the containers, each as /host/path:/container/path, with :ro at the end if it is read-only. A
    model's path and `HF_HOME` are mounted without being listed here.
    """
    models: _Aliases = EMPTY
    """Model aliases: each maps a model's name in a recipe to its path on the nodes."""
    images: _Aliases = EMPTY
    """Image aliases: each maps an image's name in a recipe to the image or image file to use."""
    programs: _Aliases = EMPTY
    """The paths on the nodes of programs that are not on PATH, by the program's name.

    The names are `vllm-router`, `sglang-router` (the Python that has it), `etcd`, `nats-server`, `aiperf`, `lm-eval`,
    and a service's program. For rehearsals, `ai-dynamo` names a Python that has Dynamo.
    """
    env: Env = EMPTY
    """Environment variables for every process of a job."""
    secrets: Annotated[tuple[Variable, ...], SplitNames] = ()
    """The names of environment variables, such as HF_TOKEN, to pass from your environment to the job. Their values are
    on no command line and in no file of the run, and are masked in logs and results. See
    docs/topics/secrets.md#how-a-secret-reaches-its-process.
    """
    setup: Annotated[tuple[Text, ...], _List] = ()
    """Shell lines that run at the start of each job, such as `module load rocm`."""
    python: Location | None = None
    """The Python interpreter on the nodes, version 3.9 or newer. The default is python3."""
    interface: Line | None = None
    """The network interface between nodes. The default is the interface of the default route."""
    fabric: Annotated[
        Fabric,
        BeforeValidator(_parse_fabric),
        _text_or_mapping_schema(Fabric),
        Accepts("Fabric | Literal['none', 'auto'] | Mapping[str, Any]"),
    ] = Fabric()
    """The settings of the RDMA network. By default they are discovered on each node. `none` skips the discovery and the
    check of the RDMA devices.
    """
    price_per_gpu_hour: Positive | None = None
    """The price of one GPU for one hour, in dollars. Without it, results have no cost metrics."""
    mail: Annotated[Line, BeforeValidator(_check_mail)] | None = None
    """The address to which Slurm sends one mail when all jobs of a submission have ended. A user name also works where
    Slurm can mail it. By default no mail is sent.
    """
    template: Location | None = None
    """A file on this machine that replaces the body of the job script, which by default is the shipped
    `templates/job.sh`. It must contain `{{ supervisor }}`. A relative path starts at the cluster file's folder.
    """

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

    @classmethod
    def load(cls: type[C], name: str | Path | None = None) -> C:
        """Read a cluster file.

        Args:
            name: The file's path, its name under ~/.config/slurm-bench/clusters, or `local` for this machine without
                Slurm. The default is the value of `SLURM_BENCH_CLUSTER`, or else your only cluster file.

        Returns:
            The cluster.

        Raises:
            InputError: The file is missing or not valid, or no name is given and there is no default.

        Example:
            sb.Cluster.load("mi355x")
        """
        origin = ""
        if name is None and (name := os.environ.get(CLUSTER_VARIABLE) or None):
            origin = f"{CLUSTER_VARIABLE}="
        if name is None:
            name = _only_cluster_file()
        if name == "":
            raise InputError("The cluster's name is empty. Give a cluster file, the name of one, or local.")
        if str(name) == "local":
            return cls(name="local", scheduler="local")
        saved = saved_clusters()
        path = Path(name).expanduser()
        if str(name) in saved and not path.is_file():
            path = saved[str(name)]
        elif not path.exists():
            raise InputError(
                f"{origin}{name}: no such cluster file, here or in {clusters_folder()}. "
                f"{suggest(name, [*saved, 'local'])} `slurm-bench init` writes one."
            )
        data, source = yamlio.read(path)
        if isinstance(data, dict):
            data = {"name": path.stem, **data}
            if isinstance(data.get("template"), str):
                data["template"] = str(path.resolve().parent / Path(data["template"]).expanduser())
        return cls._from_file(data, source)


def clusters_folder() -> Path:
    """Return the folder in which cluster files are looked up by name."""
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "slurm-bench" / "clusters"


def saved_clusters() -> dict[str, Path]:
    """Return the user's cluster files, keyed by the names that `--cluster` takes."""
    return {path.stem: path for path in sorted(clusters_folder().glob("*.y*ml"))}


def _only_cluster_file() -> Path:
    """Return the user's only cluster file. Raises `InputError` if there are several, or none."""
    saved = saved_clusters()
    if not saved:
        raise InputError(
            f"No cluster is named, and {clusters_folder()} has no cluster file. Write one with `slurm-bench init`, "
            "or give --cluster a file, or `local` for this machine without Slurm."
        )
    if len(saved) > 1:
        raise InputError(f"Choose a cluster with --cluster or {CLUSTER_VARIABLE}. You have: {', '.join(saved)}.")
    return next(iter(saved.values()))
