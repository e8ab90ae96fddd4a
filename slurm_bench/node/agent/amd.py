"""Which devices an AMD GPU's number stands for. Slurm, ROCr and the tools may each count in another order."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

from slurm_bench.contract.agents import NodeGpus

EVERY_RENDER_NODE = ["/dev/dri"]


class Device(NamedTuple):
    render_node: str
    pci: str


def within_reach(root: Path = Path("/")) -> list[Device]:
    """The GPUs that this process may open, in the order in which ROCr numbers them."""
    found = []
    for node in sorted(root.glob("sys/class/kfd/kfd/topology/nodes/[0-9]*"), key=lambda node: int(node.name)):
        with contextlib.suppress(OSError, KeyError, ValueError):
            about = {name: int(value) for name, value in map(str.split, (node / "properties").read_text().splitlines())}
            if not about["simd_count"]:  # A CPU.
                continue
            render_node = f"/dev/dri/renderD{about['drm_render_minor']}"
            os.close(os.open(f"{root}{render_node}", os.O_RDWR))
            place = about["location_id"]
            pci = f"{about.get('domain', 0):04x}:{place >> 8:02x}:{(place >> 3) & 0x1F:02x}.{place & 7}"
            found.append(Device(render_node, pci))
    return found


def locate(gpus: NodeGpus, devices: list[Device]) -> tuple[NodeGpus, list[str]]:
    """The job's GPUs with their addresses, and their render nodes."""
    if not gpus.visible or not all(number.isdigit() and int(number) < len(devices) for number in gpus.visible):
        return NodeGpus(gpus.visible, gpus.physical, contained=gpus.physical), EVERY_RENDER_NODE
    numbers = [int(number) for number in gpus.visible]
    contained = [str(sorted(numbers).index(number)) for number in numbers]
    ours = [devices[number] for number in numbers]
    located = NodeGpus(gpus.visible, gpus.physical, contained, [device.pci for device in ours])
    return located, [device.render_node for device in ours]
