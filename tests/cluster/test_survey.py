"""What `init` derives from Slurm's description of the nodes. Stand-ins play Slurm's commands."""

import os

import pytest
import yaml

import slurm_bench as sb
from slurm_bench.cluster import survey
from tests.helpers.support import program


@pytest.fixture
def detected(tmp_path, monkeypatch):
    """The cluster file for a partition of nodes with 128 CPUs, 1000 GB and 4 GPUs, beside a partition without GPUs."""
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")

    def detect(gpu, fields):
        program(tmp_path / "bin", "sinfo", f"echo 'gpu*|2|128|1024000|gpu:{gpu}:4(S:0-1)|infinite|(null)'")
        nodes = [
            f"NodeName=n1 {fields} CPUTot=128 RealMemory=1024000 Partitions=debug,gpu",
            "NodeName=c1 Arch=x86_64 CPUEfctv=8 CPUTot=128 RealMemory=1024000 Partitions=cpu",
        ]
        program(tmp_path / "bin", "scontrol", "\n".join(f"echo {node}" for node in nodes))
        return yaml.safe_load(survey.render_cluster_file(sb.Cluster()))

    return detect


@pytest.mark.parametrize(
    ("fields", "cpus", "memory_gb"),
    [("CPUEfctv=120 CoreSpecCount=8 MemSpecLimit=204800", 30, 180), ("CPUEfctv=128", 32, 225), ("", 32, 225)],
)
def test_a_job_of_all_the_gpus_asks_for_none_of_the_cores_and_memory_that_the_site_reserves(
    detected, fields, cpus, memory_gb
):
    settings = detected("h200", fields)
    assert (settings["cpus_per_gpu"], settings["memory_gb_per_gpu"]) == (cpus, memory_gb)


@pytest.mark.parametrize(
    ("gpu", "fields", "hardware"),
    [
        ("nvidia_gh200_120gb", "Arch=aarch64", "gh200"),
        ("gh200", "", "gh200"),
        ("h200", "Arch=x86_64", "h200"),
        ("h100", "Arch=aarch64", None),
    ],
)
def test_a_gpu_type_is_not_taken_for_one_with_another_cpu(detected, gpu, fields, hardware):
    assert detected(gpu, fields).get("hardware") == hardware


def test_the_partitions_size_is_written_so_that_plan_refuses_a_job_that_could_never_start(detected):
    assert detected("h200", "")["nodes"] == 2


def test_init_warns_of_a_workdir_that_cannot_be_used(detected, tmp_path, caplog):
    (tmp_path / "home/slurm-bench").write_text("a file in the way")
    detected("h200", "")
    assert "Cannot write to the workdir" in caplog.text
