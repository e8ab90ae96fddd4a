"""Map an AMD GPU's index to its render node and PCI address.

Slurm, ROCr and AMD's tools may number GPUs differently.
"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

from slurm_bench.contract.agents import NodeGpus

_ALL_RENDER_NODES = ["/dev/dri"]


class Device(NamedTuple):
    render_node: str
    pci: str


def accessible_devices(root: Path = Path("/")) -> list[Device]:
    """Return the GPUs that this process may open, in the order in which ROCr numbers them."""
    devices = []
    for node in sorted(root.glob("sys/class/kfd/kfd/topology/nodes/[0-9]*"), key=lambda node: int(node.name)):
        with contextlib.suppress(OSError, KeyError, ValueError):
            lines = (node / "properties").read_text().splitlines()
            properties = {name: int(value) for name, value in map(str.split, lines)}
            if not properties["simd_count"]:  # A CPU.
                continue
            render_node = f"/dev/dri/renderD{properties['drm_render_minor']}"
            os.close(os.open(f"{root}{render_node}", os.O_RDWR))
            bdf = properties["location_id"]
            pci = f"{properties.get('domain', 0):04x}:{bdf >> 8:02x}:{(bdf >> 3) & 0x1F:02x}.{bdf & 7}"
            devices.append(Device(render_node, pci))
    return devices


def locate(gpus: NodeGpus, devices: list[Device]) -> tuple[NodeGpus, list[str]]:
    """Return the job's GPUs with their PCI addresses and container indices, and the paths of their render nodes.

    If the visible GPUs cannot be matched to `devices`, the folder of all render nodes is returned instead.
    """
    if not gpus.visible or not all(number.isdigit() and int(number) < len(devices) for number in gpus.visible):
        return NodeGpus(gpus.visible, gpus.physical, contained=gpus.physical), _ALL_RENDER_NODES
    numbers = [int(number) for number in gpus.visible]
    contained = [str(sorted(numbers).index(number)) for number in numbers]
    job_devices = [devices[number] for number in numbers]
    located = NodeGpus(gpus.visible, gpus.physical, contained, [device.pci for device in job_devices])
    return located, [device.render_node for device in job_devices]
