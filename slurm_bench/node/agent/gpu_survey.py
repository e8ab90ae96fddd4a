"""Read whether the node's GPUs are there, how full they are, and whether their clocks are held down."""

from __future__ import annotations

import contextlib
import platform
import re
from dataclasses import replace
from pathlib import Path

from slurm_bench.common import shell
from slurm_bench.contract.startup import GpuState, GpuSurvey
from slurm_bench.node.agent import gpus

_TIMEOUT_S = 30
_NVIDIA_FIELDS = (
    "index,uuid,memory.used,memory.total,utilization.gpu,power.draw,power.limit,temperature.gpu,"
    "clocks_throttle_reasons.active"  # Newer drivers call it clocks_event_reasons, and accept both names.
)
_CSV = "--format=csv,noheader,nounits"
_NVIDIA_LOSS = re.compile(r".*(Unable to determine the device handle|No devices were found|couldn't communicate).*")
_NVIDIA_FAILURE = re.compile(r"GPU requires reset|GPU is lost")
_HARDWARE_THROTTLES = {0x40: "hardware thermal slowdown", 0x80: "hardware power brake", 0x08: "hardware slowdown"}
"""NVML's reasons that cut the clocks by half or more. The last accompanies the other two."""
_SOFTWARE_THERMAL = 0x20
_HOT_CELSIUS = 80
"""The software thermal slowdown counts only at this temperature, so that a stale flag never refuses a cool GPU."""


def survey(vendor: str, root: Path = Path("/")) -> GpuSurvey:
    if vendor == "amd":
        devices = gpus.accessible_amd_devices(root)
        return GpuSurvey([_amd_state(str(number), device.folder(root)) for number, device in enumerate(devices)])
    return _survey_nvidia() if vendor == "nvidia" else GpuSurvey()


def _survey_nvidia() -> GpuSurvey:
    done = shell.run(["nvidia-smi", f"--query-gpu={_NVIDIA_FIELDS}", _CSV], _TIMEOUT_S)
    rows = ([cell.strip() for cell in line.split(",")] for line in done.out.splitlines())
    states = [_nvidia_state(row) for row in rows if len(row) == _NVIDIA_FIELDS.count(",") + 1 and row[0].isdigit()]
    if states and platform.machine() == "aarch64":
        states = _with_memory_of_processes(states)
    loss = _NVIDIA_LOSS.search(done.out + done.err)
    return GpuSurvey(states, loss[0].strip()[:200] if loss else None)


def _nvidia_state(row: list[str]) -> GpuState:
    used, total, use, power, limit, celsius = map(gpus.parse_number, row[2:-1])
    reasons = int(row[-1], 16) if re.fullmatch(r"0x[0-9A-Fa-f]+", row[-1]) else 0
    throttle = next((name for bit, name in _HARDWARE_THROTTLES.items() if reasons & bit), None)
    if not throttle and reasons & _SOFTWARE_THERMAL and celsius and celsius >= _HOT_CELSIUS:
        throttle = f"thermal slowdown at {celsius:.0f} C"
    failure = _NVIDIA_FAILURE.search(",".join(row))
    return GpuState(row[0], row[1], used, total, use, power, limit, throttle, failure[0] if failure else None)


def _with_memory_of_processes(states: list[GpuState]) -> list[GpuState]:
    """Count only the memory that processes hold. On Grace a GPU is a NUMA node, and its use includes the page cache."""
    held: dict[str | None, float] = {}
    listed = shell.run(["nvidia-smi", "--query-compute-apps=gpu_uuid,used_memory", _CSV], _TIMEOUT_S)
    for line in listed.out.splitlines():
        uuid, _, used = line.partition(",")
        held[uuid] = held.get(uuid, 0) + (gpus.parse_number(used) or 0)
    return [replace(state, used_mib=held.get(state.uuid, 0)) for state in states]


def _amd_state(number: str, folder: Path) -> GpuState:
    reading = gpus.read_amd_sysfs(number, folder)
    return GpuState(
        number,
        used_mib=reading.memory_mib,
        total_mib=gpus.sysfs_number(folder, "mem_info_vram_total", 2**20),
        use_percent=reading.use_percent,
        power_w=reading.power_w,
        power_limit_w=gpus.sysfs_number(folder, "hwmon/hwmon*/power1_cap", 1e6),
        throttle=_amd_throttle(folder),
    )


def _amd_throttle(folder: Path) -> str | None:
    for sensor in (1, 2, 3):
        celsius = gpus.sysfs_number(folder, f"hwmon/hwmon*/temp{sensor}_input", 1000)
        critical = gpus.sysfs_number(folder, f"hwmon/hwmon*/temp{sensor}_crit", 1000)
        if celsius and critical and celsius >= max(critical, _HOT_CELSIUS):
            return f"{celsius:.0f} C, and its critical temperature is {critical:.0f} C"
    with contextlib.suppress(OSError):
        if (folder / "power_dpm_force_performance_level").read_text().strip() == "low":
            return "its performance level is forced to low"
    return None
