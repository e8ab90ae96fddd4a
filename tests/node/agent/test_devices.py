"""AMD's GPUs by their addresses, and what Docker is given. The topology is written as amdkfd documents it."""

from itertools import pairwise

import pytest

from slurm_bench.contract.agents import Node, NodeGpus
from slurm_bench.contract.processes import Tool, ToolSearch
from slurm_bench.node.agent.gpus import accessible_amd_devices, locate_amd_devices
from slurm_bench.node.prefetch import tools
from slurm_bench.node.supervisor.servers.placeholders import Placeholders
from tests.helpers.support import plan, program


@pytest.fixture
def devices(tmp_path):
    """A CPU, and four GPUs of which the job's cgroup closes the first."""
    (tmp_path / "dev/dri").mkdir(parents=True)
    for number, (simd, minor, bus) in {
        0: (0, 0, 0),
        2: (8, 128, 5),
        3: (8, 152, 0xE5),
        9: (8, 136, 0x15),
        10: (8, 144, 0x75),
    }.items():
        (node := tmp_path / f"sys/class/kfd/kfd/topology/nodes/{number}").mkdir(parents=True)
        (node / "properties").write_text(
            f"simd_count {simd}\nlocation_id {bus << 8}\ndomain 0\ndrm_render_minor {minor}\n"
        )
        if minor > 128:
            (tmp_path / f"dev/dri/renderD{minor}").touch()
    return accessible_amd_devices(tmp_path)


def launched(node, *changes, **cluster):
    process = plan(*changes, runtime="docker", **cluster).jobs[0].task.processes[0]
    fill = Placeholders([node], {"worker-0.http": 1}, {"<<node:job>>": 7})
    return fill.process(process)


def values_of(flag, words):
    return [value for before, value in pairwise(words) if before == flag]


def test_docker_gets_only_the_jobs_render_nodes_cpus_and_groups_and_counts_from_those(devices):
    gpus, render_nodes = locate_amd_devices(NodeGpus(["2", "1"], ["7", "6"]), devices)
    assert gpus.pci == ["0000:75:00.0", "0000:15:00.0"]
    process = launched(Node("n1", gpus=gpus, render_nodes=render_nodes, cpus="4,5", groups=[20, 30]))
    assert values_of("--device", process.launcher) == ["/dev/kfd", "/dev/dri/renderD144", "/dev/dri/renderD136"]
    assert values_of("--group-add", process.launcher) == ["20", "30", "video"]
    assert (values_of("--cpuset-cpus", process.launcher), process.env["ROCR_VISIBLE_DEVICES"]) == (["4,5"], "1")


def test_without_a_topology_docker_gets_every_render_node_and_the_machines_numbers():
    gpus, render_nodes = locate_amd_devices(NodeGpus(["0"], ["6"]), [])
    process = launched(Node("n1", gpus=gpus, render_nodes=render_nodes))
    assert "/dev/dri" in process.launcher and process.env["ROCR_VISIBLE_DEVICES"] == "6"


def test_docker_gets_the_imex_channels_where_a_node_has_them():
    for imex in (None, "/dev/nvidia-caps-imex-channels"):
        process = launched(Node("n1", imex=imex), {"deployment.hardware": "gb300"})
        assert values_of("--device", process.launcher) == ([imex] if imex else [])


def test_a_tool_is_installed_with_a_python_that_it_supports_or_says_which(tmp_path):
    search = ToolSearch(Tool("x", "x==1", pythons="3.99 3.98"), "x", {"PATH": str(tmp_path / "bin")}, True)
    with pytest.raises(tools.ToolError, match=r"needs Python 3\.98 to 3\.99"):
        tools.find(search, str(tmp_path), {})
    program(tmp_path / "bin", "python3.98", 'echo "the other Python ran" >&2; exit 1')
    with pytest.raises(tools.ToolError, match="the other Python ran"):
        tools.find(search, str(tmp_path), {})
