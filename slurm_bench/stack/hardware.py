"""This module lists the GPU types that are known without an entry in the cluster file."""

from __future__ import annotations

from slurm_bench.errors import FieldError, suggest
from slurm_bench.spec.cluster import ClusterSpec, Hardware

HARDWARE = {
    "mi300x": Hardware(vendor="amd", architecture="gfx942", memory_gb=192, gpus_per_node=8, cpu="amd64"),
    "mi325x": Hardware(vendor="amd", architecture="gfx942", memory_gb=256, gpus_per_node=8, cpu="amd64"),
    "mi355x": Hardware(vendor="amd", architecture="gfx950", memory_gb=288, gpus_per_node=8, cpu="amd64"),
    "h100": Hardware(vendor="nvidia", architecture="sm_90", memory_gb=80, gpus_per_node=8, cpu="amd64"),
    "h200": Hardware(vendor="nvidia", architecture="sm_90", memory_gb=141, gpus_per_node=8, cpu="amd64"),
    "gh200": Hardware(vendor="nvidia", architecture="sm_90", memory_gb=96, gpus_per_node=4, cpu="arm64"),
    "b200": Hardware(vendor="nvidia", architecture="sm_100", memory_gb=180, gpus_per_node=8, cpu="amd64"),
    "b300": Hardware(vendor="nvidia", architecture="sm_103", memory_gb=288, gpus_per_node=8, cpu="amd64"),
    "rtx6000pro": Hardware(vendor="nvidia", architecture="sm_120", memory_gb=96, gpus_per_node=8, cpu="amd64"),
    "gb200": Hardware(vendor="nvidia", architecture="sm_100", memory_gb=186, gpus_per_node=4, cpu="arm64"),
    "gb300": Hardware(vendor="nvidia", architecture="sm_103", memory_gb=288, gpus_per_node=4, cpu="arm64"),
    "cpu": Hardware(vendor="none", gpus_per_node=0),
}
_USABLE_GIB = {
    "mi300x": 191.98,
    "mi325x": 255.98,
    "mi355x": 287.98,
    "h100": 79.19,
    "h200": 139.8,
    "b200": 178.35,
    "b300": 267.7,
    "gb200": 184.0,
    "gb300": 276.5,
}
"""The memory that PyTorch reports for one GPU. For other types it is taken to be 99% of `memory_gb`."""
_LARGEST_GIB = {"gh200": 144}
"""The memory of the largest GPU that is sold under a name, where that is more than `memory_gb`."""


def usable_memory_gib(name: str, hardware: Hardware) -> float | None:
    """Return the memory that an engine sees on one GPU. A `memory_gb` that is no whole number is taken as exact."""
    if hardware.vendor == "none" or not (nominal := hardware.memory_gb):
        return None
    if name in _USABLE_GIB and nominal == HARDWARE[name].memory_gb:
        return _USABLE_GIB[name]
    return nominal * 0.99 if nominal == int(nominal) else nominal


def largest_memory_gib(name: str, hardware: Hardware) -> float | None:
    """Return a size that one GPU's memory certainly does not exceed, or None if it is unknown."""
    if hardware.vendor == "none":
        return None
    is_built_in = name in _LARGEST_GIB and hardware.memory_gb == HARDWARE[name].memory_gb
    return _LARGEST_GIB[name] if is_built_in else hardware.memory_gb


def find_hardware(name: str, cluster: ClusterSpec) -> Hardware:
    """Return a GPU type with the cluster's number of GPUs per node. Raise `FieldError` if the name is unknown."""
    known = {**HARDWARE, **cluster.hardware_types}
    if name not in known:
        hint = f"{suggest(name, known)} A cluster file can add one under hardware_types."
        raise FieldError("deployment.hardware", f'cannot be "{name}". {hint}')
    hardware = known[name]
    if cluster.gpus_per_node and cluster.hardware in (None, name) and hardware.vendor != "none":
        return hardware.model_copy(update={"gpus_per_node": cluster.gpus_per_node})
    return hardware


def cpu_architecture(hardware: Hardware) -> str | None:
    """Return the nodes' architecture as `uname -m` prints it, or None for nodes without GPUs, which may have any."""
    return None if hardware.vendor == "none" else {"amd64": "x86_64", "arm64": "aarch64"}[hardware.cpu]
