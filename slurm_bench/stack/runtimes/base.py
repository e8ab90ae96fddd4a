"""This module defines the interface of a container runtime, and helpers that parse image names."""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass

from slurm_bench.contract.placeholders import CACHE, IMAGE_FILES, gpu_ids, is_path
from slurm_bench.contract.processes import AttachCommands, Image, Wrapper

HF_HOME = f"{CACHE}/huggingface"
"""The Hugging Face cache that a container uses, unless the user sets another."""


@dataclass(frozen=True)
class Container:
    name: str
    image: str
    vendor: str
    gpus: tuple[int, ...]
    variables: tuple[str, ...]
    """The names of the variables to pass in. Their values, which include secrets, are on no command line."""
    mounts: tuple[str, ...]
    extra: tuple[str, ...]
    """The cluster file's `runtime_args`."""
    root: bool = False
    """True if the process runs as root."""
    nodes: tuple[int, ...] = ()
    """The nodes of a multi-node MPI worker, which runs one PMIx task per GPU on each. Otherwise empty."""
    shares_pids: bool = False
    """True if the container must be in the node's PID namespace, which CUDA and HIP IPC between workers need."""


def kills_by_name(script: str) -> bool:
    """Return whether shell text ends processes by their names, which is only safe in a PID namespace of its own."""
    return bool(re.search(r"\b(pkill|killall|pgrep|pidof)\b|\bps\b.*\bkill\b|\bkill\b.*\bps\b", script))


class RuntimeStack:
    """A container runtime. This base class is the runtime `none`, under which programs come from PATH."""

    program: str | None = None
    """The program that must be on the nodes' PATH."""
    starts_tasks = False
    """True if the runtime's containers can be the tasks of a PMIx step."""
    has_daemon = False
    """True if root starts each container, outside the job's cgroup and without the user's rights, as sudo does."""

    def __init__(self, sudo: bool = False) -> None:
        self.sudo = sudo

    def prepare(self, image: str) -> Image:
        """Return how a node fetches this image, and where it keeps it."""
        return Image(image)

    def wrap(self, container: Container) -> tuple[list[Wrapper], AttachCommands]:
        """Return the wrappers that run a process in the container, and the commands that open a shell beside it."""
        return [], AttachCommands()

    def default_env(self) -> dict[str, str]:
        """Return the variables that the runtime itself needs to start a container."""
        return {}

    def gpu_view(self, vendor: str) -> str:
        """Return the field of `NodeGpus` that numbers a container's GPUs."""
        return "visible"

    def gpu_env(self, vendor: str, gpus: tuple[int, ...], contained: bool) -> dict[str, str | None]:
        """Return the variables that restrict a process to its GPUs. A value of None removes the variable."""
        if vendor == "none":
            return {}
        ids = gpu_ids(gpus, self.gpu_view(vendor) if contained else "visible")
        if vendor == "amd":
            # HIP_VISIBLE_DEVICES indexes into what ROCR_ left. Ray cannot be imported if only ROCR_ is set.
            return {
                "ROCR_VISIBLE_DEVICES": ids,
                "HIP_VISIBLE_DEVICES": ",".join(map(str, range(len(gpus)))),
                "CUDA_VISIBLE_DEVICES": None,
                "GPU_DEVICE_ORDINAL": None,
            }
        return {"CUDA_VISIBLE_DEVICES": ids}


def is_file(image: str) -> bool:
    """Return whether an image is a file, and not a name in a registry."""
    return is_path(image) or image.endswith((".sqsh", ".sif"))


def image_file(image: str, suffix: str) -> str:
    """Return the file that holds an image: the image itself if it is a file, or else its copy in the cache."""
    if is_file(image):
        return image
    readable = re.sub(r"[^\w.-]+", "-", image)[-80:]
    return f"{IMAGE_FILES}/{readable}-{hashlib.sha256(image.encode()).hexdigest()[:8]}{suffix}"


def split_registry(image: str) -> tuple[str | None, str]:
    """Split an image into its registry, if it names one, and the rest.

    Both `nvcr.io/nvidia/x:1` and enroot's `nvcr.io#nvidia/x:1` give (`nvcr.io`, `nvidia/x:1`).
    """
    first, slash, rest = image.removeprefix("docker://").replace("#", "/", 1).partition("/")
    if slash and ("." in first or ":" in first or first == "localhost"):
        return first, rest
    return None, first + slash + rest


def reference(image: str, default_registry: str | None = None) -> str:
    """Return an image's name as Docker spells it."""
    registry, name = split_registry(image)
    return "/".join(part for part in (registry or default_registry, name) if part)


def split_version(image: str) -> tuple[str, str]:
    """Return an image's repository without the registry, and its digest or else its tag."""
    name, _, digest = split_registry(image)[1].partition("@")
    repository, _, tag = name.partition(":")
    return repository, digest or tag or "latest"


def at_digest(image: str, digest: str) -> str:
    """Return the name of an image with this digest in place of its tag."""
    return "/".join(filter(None, (split_registry(image)[0], split_version(image)[0]))) + f"@{digest}"
