"""The GPU types that need no entry in a cluster file."""

from __future__ import annotations

from typing import Literal

from slurm_bench.errors import FieldError, suggest
from slurm_bench.spec.cluster import ClusterSpec, Hardware

_TABLE: dict[str, tuple[Literal["amd", "nvidia"], str, int, int, Literal["amd64", "arm64"]]] = {
    "mi300x": ("amd", "gfx942", 192, 8, "amd64"),
    "mi325x": ("amd", "gfx942", 256, 8, "amd64"),
    "mi355x": ("amd", "gfx950", 288, 8, "amd64"),
    "h100": ("nvidia", "sm_90", 80, 8, "amd64"),
    "h200": ("nvidia", "sm_90", 141, 8, "amd64"),
    "b200": ("nvidia", "sm_100", 180, 8, "amd64"),
    "b300": ("nvidia", "sm_103", 288, 8, "amd64"),
    "rtx6000pro": ("nvidia", "sm_120", 96, 8, "amd64"),
    "gb200": ("nvidia", "sm_100", 186, 4, "arm64"),
    "gb300": ("nvidia", "sm_103", 288, 4, "arm64"),
}
HARDWARE = {
    name: Hardware(vendor=vendor, architecture=architecture, memory_gb=memory, gpus_per_node=gpus, cpu=cpu)
    for name, (vendor, architecture, memory, gpus, cpu) in _TABLE.items()
} | {"cpu": Hardware(vendor="none", gpus_per_node=0)}


def find_hardware(name: str, cluster: ClusterSpec) -> Hardware:
    """The GPU type as this cluster has it."""
    known = {**HARDWARE, **cluster.hardware_types}
    if name not in known:
        hint = f"{suggest(name, known)} A cluster file can add one under hardware_types."
        raise FieldError("deployment.hardware", f'cannot be "{name}". {hint}')
    hardware = known[name]
    if cluster.gpus_per_node and cluster.hardware in (None, name) and hardware.vendor != "none":
        return hardware.model_copy(update={"gpus_per_node": cluster.gpus_per_node})
    return hardware


def machine_of(hardware: Hardware) -> str | None:
    """As `uname -m` names it. A node without GPUs may be of any kind."""
    return None if hardware.vendor == "none" else {"amd64": "x86_64", "arm64": "aarch64"}[hardware.cpu]
