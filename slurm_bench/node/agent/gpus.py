"""Find the job's GPUs on this node, and sample their power, memory and utilization.

Slurm, ROCr and AMD's tools may number GPUs differently, so an AMD GPU is also found by its PCI address.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import resource
import shutil
import subprocess
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from slurm_bench.common import shell
from slurm_bench.contract.agents import GpuReading, NodeGpus

_ALL_RENDER_NODES = ["/dev/dri"]
_ERRNO_W = ((2**32 - 4095) / 1e6, 2**32 / 1e6)
"""Some releases of amdgpu print a negative error code as an unsigned number of microwatts, which is in this range."""


class AmdDevice(NamedTuple):
    render_node: str
    pci: str

    def folder(self, root: Path) -> Path:
        """Return the device's folder in sysfs."""
        return root / "sys/class/drm" / Path(self.render_node).name / "device"


def accessible_amd_devices(root: Path = Path("/")) -> list[AmdDevice]:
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
            devices.append(AmdDevice(render_node, pci))
    return devices


def locate_amd_devices(gpus: NodeGpus, devices: list[AmdDevice]) -> tuple[NodeGpus, list[str]]:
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


def locate_nvidia_devices(gpus: NodeGpus, root: Path = Path("/")) -> NodeGpus:
    """Return the job's GPUs with their UUIDs, and with NVML's numbers on the machine and in a container.

    NVML numbers the GPUs that a process may open by their PCI addresses. Without nvidia-smi, Slurm's numbers are kept.
    """
    query = ["nvidia-smi", "--query-gpu=index,uuid,pci.bus_id", "--format=csv,noheader"]
    rows = re.findall(r"(?m)^(\d+), (\S+), \w*(\w{4}:\w\w:\S+)$", shell.run(query, 60).out) if gpus.visible else []
    by_id = {key: (uuid, pci.lower()) for index, uuid, pci in rows for key in (index, uuid)}
    if by_id.keys() >= set(gpus.visible):
        addresses = [by_id[gpu][1] for gpu in gpus.visible]
        on_machine = sorted(path.name for path in root.glob("proc/driver/nvidia/gpus/*"))
        if set(addresses) <= set(on_machine):
            gpus = replace(gpus, physical=[str(on_machine.index(address)) for address in addresses])
        contained = [str(sorted(addresses).index(address)) for address in addresses]
        return replace(gpus, contained=contained, uuids=[by_id[gpu][0] for gpu in gpus.visible])
    in_order = sorted(gpus.physical, key=lambda number: number.zfill(4))
    return replace(gpus, contained=[str(in_order.index(number)) for number in gpus.physical])


_NVIDIA_FIELDS = "index,uuid,power.draw,memory.used,utilization.gpu"
_NVIDIA_SMI = ["nvidia-smi", f"--query-gpu={_NVIDIA_FIELDS}", "--format=csv,noheader,nounits", "--loop-ms=1000"]
_AMD_SMI = ["amd-smi", "metric", "--power", "--usage", "--mem-usage", "--json"]
_ROCM_SMI = ["rocm-smi", "--showpower", "--showuse", "--showbus", "--showmeminfo", "vram", "--json"]
_CPU_SHARE = 0.007
"""The share of one core that polling AMD's tools may use."""


def allocated(vendor: str) -> tuple[NodeGpus, list[str]]:
    """Return the job's GPUs, and on AMD also the paths of their render nodes."""

    def first_set(*names: str) -> list[str]:
        value = next(filter(None, map(os.environ.get, names)), "")
        return [] if value in ("", "NoDevFiles") else value.split(",")

    names = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES") if vendor == "amd" else ()
    visible = first_set(*names, "CUDA_VISIBLE_DEVICES")
    job_gpus = NodeGpus(visible, physical=first_set("SLURM_STEP_GPUS") or visible)
    if vendor == "nvidia":
        return locate_nvidia_devices(job_gpus), []
    return locate_amd_devices(job_gpus, accessible_amd_devices()) if vendor == "amd" else (job_gpus, [])


def parse_number(value: Any) -> float | None:
    """Return the number that a tool's value starts with, or None for a value such as "N/A"."""
    match = re.match(r"\s*\d+(\.\d+)?", str(value.get("value") if isinstance(value, dict) else value))
    return float(match[0]) if match else None


def parse_nvidia(line: str) -> list[GpuReading]:
    """Return the reading in one line of nvidia-smi's output, or an empty list if the line is not a reading."""
    cells = [cell.strip() for cell in line.split(",")]
    if len(cells) != 5 or not cells[0].isdigit():
        return []
    index, uuid, power, memory, use = cells
    return [GpuReading(index, parse_number(power), parse_number(memory), parse_number(use), uuid)]


def sysfs_number(folder: Path, pattern: str, unit: float = 1) -> float | None:
    """Return the number in the file that matches `pattern`, in multiples of `unit`, or None if it cannot be read."""
    with contextlib.suppress(OSError, ValueError, StopIteration):
        return int(next(folder.glob(pattern)).read_text()) / unit
    return None


def read_amd_sysfs(gpu: str, folder: Path, pci: str | None = None) -> GpuReading:
    """Return a reading from amdgpu's files. Some GPUs report their average power, and others their current power."""
    powers = (sysfs_number(folder, f"hwmon/hwmon*/power1_{kind}", 1e6) for kind in ("average", "input"))
    power_w = next((watts for watts in powers if watts and not _ERRNO_W[0] <= watts < _ERRNO_W[1]), None)
    memory_mib = sysfs_number(folder, "mem_info_vram_used", 2**20)
    return GpuReading(gpu, power_w, memory_mib, sysfs_number(folder, "gpu_busy_percent"), pci=pci)


def _json_after_banner(text: str) -> Any:
    """Return the JSON in a tool's output. amd-smi first prints a warning if it may not open some device."""
    start = re.search(r'(?m)^(\[\s*[{\]]|\{\s*["}])', text)
    return json.JSONDecoder().raw_decode(text, start.start() if start else 0)[0]


def parse_amd_smi(text: str) -> list[GpuReading]:
    def find(gpu: dict[str, Any], section: str, *keys: str) -> float | None:
        """Return the first number that the GPU's `section` has under one of `keys`."""
        values = gpu[section] if isinstance(gpu.get(section), dict) else {}
        return next((number for key in keys if (number := parse_number(values.get(key))) is not None), None)

    data = _json_after_banner(text)
    return [
        GpuReading(
            gpu=str(gpu["gpu"]),
            power_w=find(gpu, "power", "socket_power", "average_socket_power"),
            memory_mib=find(gpu, "mem_usage", "used_vram"),
            use_percent=find(gpu, "usage", "gfx_activity"),
        )
        for gpu in (data["gpu_data"] if isinstance(data, dict) else data)
    ]


def parse_rocm_smi(text: str) -> list[GpuReading]:
    def find(card: dict[str, Any], part: str) -> float | None:
        """Return the card's first number whose key contains `part`."""
        return next((number for key in card if part in key and (number := parse_number(card[key])) is not None), None)

    readings = []
    for name, card in json.loads(text[text.index("{") :]).items():
        if name.startswith("card"):
            used = find(card, "Total Used Memory")
            memory_mib = None if used is None else used / 2**20
            power_w, pci = find(card, "Graphics Package Power"), card.get("PCI Bus", "").lower() or None
            readings.append(GpuReading(name[4:], power_w, memory_mib, find(card, "GPU use"), pci=pci))
    return readings


@cache
def _amd_smi_addresses() -> dict[str, str]:
    """Return each GPU's PCI address by its amd-smi index. The output of `amd-smi metric` does not have them."""
    listed = shell.run(["amd-smi", "list", "--json"], 20).out
    try:
        return {str(gpu["gpu"]): gpu["bdf"].lower() for gpu in _json_after_banner(listed)}
    except (ValueError, KeyError, TypeError, AttributeError):
        return {}


def _read_amd_smi(text: str) -> list[GpuReading]:
    return [replace(reading, pci=_amd_smi_addresses().get(reading.gpu)) for reading in parse_amd_smi(text)]


class Sampler:
    """Reports GPU readings once a second.

    Only where sysfs lacks the power of an AMD GPU are AMD's tools polled, as often as 1% of a core allows.
    """

    def __init__(self, vendor: str, report: Callable[[list[GpuReading]], None], root: Path = Path("/")) -> None:
        self._report, self._stopped, self._requested = report, threading.Event(), threading.Event()
        if vendor == "nvidia" and shutil.which("nvidia-smi"):
            threading.Thread(target=self._follow_nvidia, daemon=True).start()
        elif vendor == "amd":
            threading.Thread(target=self._follow_amd, args=(root,), daemon=True).start()

    def _follow_nvidia(self) -> None:
        while not self._stopped.is_set():
            with subprocess.Popen(
                _NVIDIA_SMI, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
            ) as smi:
                for line in smi.stdout or ():
                    self._report(parse_nvidia(line))
            self._stopped.wait(1)

    def _follow_amd(self, root: Path) -> None:
        devices = accessible_amd_devices(root)

        def read() -> list[GpuReading]:
            return [read_amd_sysfs(str(at), device.folder(root), device.pci) for at, device in enumerate(devices)]

        readings = read()
        if not readings or not all(reading.power_w for reading in readings):
            return self._poll_amd_tools()
        self._report(readings)
        while not self._stopped.wait(1):
            self._report(read())

    def _poll_amd_tools(self) -> None:
        """Poll amd-smi or rocm-smi, and switch to the other tool whenever the output cannot be parsed."""
        candidates = ((_AMD_SMI, _read_amd_smi), (_ROCM_SMI, parse_rocm_smi))
        tools = [(command, parse) for command, parse in candidates if shutil.which(command[0])]
        while tools and not self._stopped.is_set():
            command, parse = tools[0]
            before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            try:
                self._report(parse(shell.run(command, 20).out))
            except (ValueError, KeyError, TypeError, AttributeError):
                tools.append(tools.pop(0))
            cpu_s = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
            if self._requested.wait(min(max(1.0, cpu_s / _CPU_SHARE), 120)):
                self._requested.clear()
                self._stopped.wait(0.5)

    def sample_soon(self) -> None:
        """Take the next reading early, so that a load which has just begun gets at least one."""
        self._requested.set()

    def stop(self) -> None:
        self._stopped.set()


def driver_version(vendor: str) -> str | None:
    """Return the version of the GPU driver, or None if it cannot be read."""
    source = {"amd": "/sys/module/amdgpu/version", "nvidia": "/sys/module/nvidia/version"}.get(vendor, "")
    with contextlib.suppress(OSError):
        return Path(source).read_text().strip()
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    match = re.match(r"[\d.]+$", shell.run(query).out, re.MULTILINE) if vendor == "nvidia" else None
    return match[0] if match else None


def describe_state(vendor: str, timeout: float) -> str:
    """Return the output of nvidia-smi or rocm-smi, for the diagnostics of a fault."""
    tool = {"amd": "rocm-smi", "nvidia": "nvidia-smi"}.get(vendor)
    if not (tool and shutil.which(tool)):
        return "No GPU tool is on PATH.\n"
    done = shell.run([tool], timeout)
    return done.out + done.err
