"""What the planner asks of a container runtime. The base is runtime `none`: programs come from PATH."""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass

from slurm_bench.contract.placeholders import CACHE, gpu_ids, is_path
from slurm_bench.contract.processes import AttachCommands, Image, Wrapper

HF_HOME = f"{CACHE}/huggingface"
"""Where a container finds weights, unless it is told another place."""


@dataclass(frozen=True)
class Container:
    name: str
    image: str
    vendor: str
    gpus: tuple[int, ...]
    variables: tuple[str, ...]
    """The names to pass in. Values, secrets among them, travel in the environment and on no command line."""
    mounts: tuple[str, ...]
    extra: tuple[str, ...]
    root: bool = False
    """It runs as root."""
    nodes: tuple[int, ...] = ()
    """With these, it is a PMIx task for each GPU on each of them."""


class RuntimeStack:
    program: str | None = None
    """What must be on the nodes' PATH."""
    starts_tasks = False
    """Its containers can be the tasks of a PMIx step."""

    def __init__(self, sudo: bool = False) -> None:
        self.sudo = sudo

    def prepare(self, image: str) -> Image:
        return Image(image)

    def wrap(self, container: Container) -> tuple[list[Wrapper], AttachCommands]:
        """Return the wrappers that run a process in the container, and the commands that open a shell beside it."""
        return [], AttachCommands()

    def gpu_view(self, vendor: str) -> str | None:
        """How its containers number the GPUs. None if the launcher shows them only their own."""
        return "visible"

    def gpu_env(self, vendor: str, gpus: tuple[int, ...], contained: bool) -> dict[str, str | None]:
        """Show a process its own GPUs. None removes a variable."""
        if vendor == "none":
            return {}
        view = self.gpu_view(vendor) if contained else "visible"
        ids = gpu_ids(gpus, view) if view else None
        if vendor == "amd":
            # HIP_ and CUDA_VISIBLE_DEVICES index into what ROCR_ left, so narrowing them too would hide GPUs.
            return {
                "ROCR_VISIBLE_DEVICES": ids,
                "HIP_VISIBLE_DEVICES": None,
                "CUDA_VISIBLE_DEVICES": None,
                "GPU_DEVICE_ORDINAL": None,
            }
        return {"CUDA_VISIBLE_DEVICES": ids}


def is_file(image: str) -> bool:
    return is_path(image) or image.endswith((".sqsh", ".sif"))


def cached(image: str, suffix: str) -> str:
    readable = re.sub(r"[^\w.-]+", "-", image)[-80:]
    return f"{CACHE}/images/{readable}-{hashlib.sha256(image.encode()).hexdigest()[:8]}{suffix}"


def split_registry(image: str) -> tuple[str | None, str]:
    """`nvcr.io/nvidia/x:1` and enroot's `nvcr.io#nvidia/x:1` are both (`nvcr.io`, `nvidia/x:1`)."""
    first, slash, rest = image.removeprefix("docker://").replace("#", "/", 1).partition("/")
    if slash and ("." in first or ":" in first or first == "localhost"):
        return first, rest
    return None, first + slash + rest


def reference(image: str, default_registry: str | None = None) -> str:
    registry, name = split_registry(image)
    return "/".join(part for part in (registry or default_registry, name) if part)


def split_version(image: str) -> tuple[str, str]:
    """The repository without its registry, and the digest or else the tag."""
    name, _, digest = split_registry(image)[1].partition("@")
    repository, _, tag = name.partition(":")
    return repository, digest or tag or "latest"


def at_digest(image: str, digest: str) -> str:
    return "/".join(filter(None, (split_registry(image)[0], split_version(image)[0]))) + f"@{digest}"
