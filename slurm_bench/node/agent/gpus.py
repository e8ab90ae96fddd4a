"""Which GPUs the job has on this node, and their power, memory and use."""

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
from typing import Any

from slurm_bench.common import shell
from slurm_bench.contract.agents import GpuReading, NodeGpus
from slurm_bench.node.agent import amd

_NVIDIA = [
    "nvidia-smi",
    "--query-gpu=index,uuid,power.draw,memory.used,utilization.gpu",
    "--format=csv,noheader,nounits",
]
_AMD_SMI = ["amd-smi", "metric", "--power", "--usage", "--mem-usage", "--json"]
_ROCM_SMI = ["rocm-smi", "--showpower", "--showuse", "--showbus", "--showmeminfo", "vram", "--json"]
_CPU_SHARE = 0.007


def allocated(vendor: str) -> tuple[NodeGpus, list[str]]:
    """The job's GPUs, and for AMD's their render nodes."""

    def first_set(*names: str) -> list[str]:
        value = next(filter(None, map(os.environ.get, names)), "")
        return [] if value in ("", "NoDevFiles") else value.split(",")

    names = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES") if vendor == "amd" else ()
    visible = first_set(*names, "CUDA_VISIBLE_DEVICES")
    held = NodeGpus(visible, physical=first_set("SLURM_STEP_GPUS") or visible)
    return amd.locate(held, amd.within_reach()) if vendor == "amd" else (held, [])


def _number(value: Any) -> float | None:
    found = re.match(r"\s*\d+(\.\d+)?", str(value.get("value") if isinstance(value, dict) else value))
    return float(found[0]) if found else None


def parse_nvidia(line: str) -> list[GpuReading]:
    cells = [cell.strip() for cell in line.split(",")]
    if len(cells) != 5 or not cells[0].isdigit():
        return []
    index, uuid, power, memory, use = cells
    return [GpuReading(index, _number(power), _number(memory), _number(use), uuid)]


def parse_amd_smi(text: str) -> list[GpuReading]:
    def find(gpu: dict[str, Any], section: str, *keys: str) -> float | None:
        values = gpu[section] if isinstance(gpu.get(section), dict) else {}
        return next((number for key in keys if (number := _number(values.get(key))) is not None), None)

    data = json.loads(text)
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
        return next((number for key in card if part in key and (number := _number(card[key])) is not None), None)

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
    """By amd-smi's number. Its metrics do not say them."""
    listed = shell.run(["amd-smi", "list", "--json"], 20).out
    try:
        return {str(gpu["gpu"]): gpu["bdf"].lower() for gpu in json.loads(listed)}
    except (ValueError, KeyError, TypeError, AttributeError):
        return {}


def _read_amd_smi(text: str) -> list[GpuReading]:
    return [replace(reading, pci=_amd_smi_addresses().get(reading.gpu)) for reading in parse_amd_smi(text)]


class Sampler:
    """Reports readings about once a second, or as often as a tool allows within 1% of a core."""

    def __init__(self, vendor: str, report: Callable[[list[GpuReading]], None]) -> None:
        self._report, self._stopped, self._wanted = report, threading.Event(), threading.Event()
        if vendor == "nvidia" and shutil.which("nvidia-smi"):
            threading.Thread(target=self._follow_nvidia, daemon=True).start()
        elif vendor == "amd":
            threading.Thread(target=self._poll_amd, daemon=True).start()

    def _follow_nvidia(self) -> None:
        while not self._stopped.is_set():
            command = [*_NVIDIA, "--loop-ms=1000"]
            with subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
            ) as smi:
                for line in smi.stdout or ():
                    self._report(parse_nvidia(line))
            self._stopped.wait(1)

    def _poll_amd(self) -> None:
        tools = [tool for tool in ((_AMD_SMI, _read_amd_smi), (_ROCM_SMI, parse_rocm_smi)) if shutil.which(tool[0][0])]
        while tools and not self._stopped.is_set():
            command, parse = tools[0]
            before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            try:
                self._report(parse(shell.run(command, 20).out))
            except (ValueError, KeyError, TypeError, AttributeError):
                tools.append(tools.pop(0))
            cost = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
            if self._wanted.wait(min(max(1.0, cost / _CPU_SHARE), 120)):
                self._wanted.clear()
                self._stopped.wait(0.5)

    def soon(self) -> None:
        """A load has just begun: do not let it pass without a reading."""
        self._wanted.set()

    def stop(self) -> None:
        self._stopped.set()


def driver(vendor: str) -> str | None:
    source = {"amd": "/sys/module/amdgpu/version", "nvidia": "/sys/module/nvidia/version"}.get(vendor, "")
    with contextlib.suppress(OSError):
        return Path(source).read_text().strip()
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    found = re.match(r"[\d.]+$", shell.run(query).out, re.MULTILINE) if vendor == "nvidia" else None
    return found[0] if found else None


def state(vendor: str, timeout: float) -> str:
    """What a person would look at after a fault."""
    tool = next(filter(shutil.which, {"amd": ("rocm-smi",), "nvidia": ("nvidia-smi",)}.get(vendor, ())), None)
    return "".join(shell.run([tool], timeout)[1:]) if tool else "No GPU tool is on PATH.\n"
