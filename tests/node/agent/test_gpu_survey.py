"""The GPUs' state, from stand-ins that follow nvidia-smi's and amdgpu's documented output."""

import json
import os
import platform
import queue

import pytest

from slurm_bench.contract.agents import GpuReading
from slurm_bench.contract.startup import GpuState, GpuSurvey
from slurm_bench.node.agent import gpus
from slurm_bench.node.agent.gpu_survey import survey
from slurm_bench.node.supervisor.measuring.readings import Readings
from tests.helpers.support import program

AMD_BANNER = """Permission needed to access required GPU device node(s):
  - /dev/dri/card0: Permission denied; owner=root(0):video(39);

"""


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")

    def answer(rows, processes="", machine="x86_64"):
        monkeypatch.setattr(platform, "machine", lambda: machine)
        program(tmp_path / "bin", "nvidia-smi", f'case $1 in *apps*) echo "{processes}";; *) echo "{rows}";; esac')
        return survey("nvidia")

    return answer


@pytest.mark.parametrize(
    ("celsius", "reasons", "throttle"),
    [
        (30, "0x0000000000000001", None),
        (60, "0x0000000000000006", None),
        (35, "0x0000000000000020", None),
        (35, "[N/A]", None),
        (88, "0x0000000000000020", "thermal slowdown at 88 C"),
        (95, "0x0000000000000048", "hardware thermal slowdown"),
        (35, "0x0000000000000088", "hardware power brake"),
    ],
)
def test_idleness_a_power_cap_and_application_clocks_are_no_throttling(nvidia_smi, celsius, reasons, throttle):
    found = nvidia_smi(f"3, GPU-ab, 4, 81559, 0, 71.50, 700.00, {celsius}, {reasons}")
    assert found == GpuSurvey([GpuState("3", "GPU-ab", 4, 81559, 0, 71.5, 700, throttle)])


def test_a_gpu_that_is_lost_or_needs_a_reset_is_reported_in_the_drivers_words(nvidia_smi):
    lost = "Unable to determine the device handle for GPU1: 0000:3B:00.0: Unknown Error"
    found = nvidia_smi(f"{lost}\n0, GPU-ab, 4, 81559, [N/A], [GPU requires reset], 700.00, [GPU requires reset], [N/A]")
    assert (found.loss, found.gpus[0].failure) == (lost, "GPU requires reset")


def test_a_tool_that_does_not_know_a_field_is_no_evidence(nvidia_smi):
    assert nvidia_smi("Field clocks_throttle_reasons.active is not a valid field to query.") == GpuSurvey()


def test_on_grace_the_page_cache_in_a_gpus_memory_is_not_counted(nvidia_smi):
    rows = "\n".join(f"{n}, GPU-{n}, 90000, 189471, 0, 150.00, 1200.00, 35, 0x0000000000000000" for n in (0, 1))
    assert [gpu.used_mib for gpu in nvidia_smi(rows, "GPU-1, 500\nGPU-1, 700", "aarch64").gpus] == [0, 1200]


def amd_machine(root, **hwmon):
    device = "sys/class/drm/renderD128/device"
    files = {
        "sys/class/kfd/kfd/topology/nodes/2/properties": "simd_count 8\nlocation_id 1280\ndrm_render_minor 128",
        "dev/dri/renderD128": "",
        f"{device}/mem_info_vram_used": 283 * 2**20,
        f"{device}/mem_info_vram_total": 288 * 2**30,
        f"{device}/gpu_busy_percent": 7,
        **{f"{device}/hwmon/hwmon4/{name}": value for name, value in hwmon.items()},
    }
    for name, value in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{value}\n")
    return root


@pytest.mark.parametrize(("celsius", "throttle"), [(45, None), (101, "101 C, and its critical temperature is 100 C")])
def test_an_amd_gpu_is_read_from_sysfs(tmp_path, celsius, throttle):
    root = amd_machine(tmp_path, power1_input=240_000_000, temp2_input=celsius * 1000, temp2_crit=100_000)
    assert survey("amd", root).gpus == [GpuState("0", None, 283, 288 * 1024, 7, 240, None, throttle)]


@pytest.mark.parametrize(
    "hwmon",
    [
        {"power1_average": 900_000_000},
        {"power1_input": 900_000_000},
        {"power1_average": 2**32 - 95, "power1_input": 900_000_000},
    ],
)
def test_amds_power_is_sampled_from_sysfs_without_a_tool(tmp_path, hwmon):
    reports = queue.SimpleQueue()
    gpus.Sampler("amd", reports.put, amd_machine(tmp_path, **hwmon)).stop()
    assert reports.get(timeout=60) == [GpuReading("0", 900, 283, 7, pci="0000:05:00.0")]


@pytest.mark.parametrize("indent", [None, 4])
def test_amd_smis_json_is_found_below_its_banner(indent):
    data = {"gpu_data": [{"gpu": 1, "power": {"socket_power": {"value": 700, "unit": "W"}}}]}
    assert gpus.parse_amd_smi(AMD_BANNER + json.dumps(data, indent=indent))[0].power_w == 700


@pytest.mark.parametrize(("readings", "expected"), [(1, (None, None)), (2, (None, None)), (3, (1000, 50))])
def test_a_mean_of_power_or_use_needs_three_readings_of_each_gpu(readings, expected):
    during = [{"source": gpu, "power_w": 500, "use_percent": 50} for gpu in ("n1/gpu0", "n1/gpu1")] * readings
    metrics = Readings({}, {}, {}, during, gpus=2).all_metrics()
    assert (metrics["gpu_power_w"], metrics["gpu_use_percent"]) == expected
