"""What each container runtime is told, and how a container's end is awaited."""

import subprocess
from itertools import pairwise

import pytest

import slurm_bench as sb
from slurm_bench.contract.agents import Node, NodeGpus
from slurm_bench.contract.placeholders import SCRATCH
from slurm_bench.node.agent.gpus import locate_nvidia_devices
from slurm_bench.node.supervisor.servers.placeholders import Placeholders
from slurm_bench.plan.prefetch import list_needs
from tests.helpers.support import SPLIT, plan, program

TWO_WORKERS = {"deployment.workers": {"tp": 2, "count": 2}, "deployment.router": {"kind": "sglang-router"}}
NVIDIA = {"deployment.hardware": "h100"}


def processes(*changes, **cluster):
    return {process.name: process for process in plan(TWO_WORKERS, *changes, **cluster).jobs[0].task.processes}


def filled(process, node, scratch="/scratch"):
    ports = {f"{process.name}.{purpose}": 1 for purpose in process.ports}
    return Placeholders([node, node], ports, {"<<node:job>>": 7, SCRATCH: scratch}).process(process)


@pytest.mark.parametrize("runtime", ["none", "docker", "podman", "pyxis", "apptainer"])
def test_hip_counts_from_zero_among_the_gpus_that_rocr_leaves(runtime):
    worker = filled(processes(runtime=runtime)["worker-1"], Node("n1"))
    assert (worker.env["ROCR_VISIBLE_DEVICES"], worker.env["HIP_VISIBLE_DEVICES"]) == ("2,3", "0,1")
    assert "CUDA_VISIBLE_DEVICES" in worker.unset


@pytest.mark.parametrize("runtime", ["none", "pyxis"])
def test_an_engines_client_does_not_get_the_variable_that_ray_refuses(runtime):
    client = processes({"load.client": "vllm-bench"}, runtime=runtime)["client-0"]
    assert "ROCR_VISIBLE_DEVICES" in client.unset


@pytest.mark.parametrize("runtime", ["docker", "podman"])
def test_workers_share_the_nodes_pids_and_a_router_does_not(runtime):
    found = processes({"deployment.router.image": "org/router:1"}, runtime=runtime)
    sharing = [name for name, process in found.items() if ("--pid", "host") in pairwise(process.launcher)]
    assert sharing == ["worker-0", "worker-1"]


@pytest.mark.parametrize("line", ["pkill -f sglang", "kill $(pgrep python)", "ps aux | grep vllm | xargs kill"])
def test_a_setup_that_kills_by_name_cannot_reach_the_nodes_other_processes(line):
    setup = {"deployment.engine.setup": [line]}
    assert "--pid" not in processes(setup, runtime="docker")["worker-0"].launcher
    one_node = {"deployment": {"prefill": {"tp": 2}, "decode": {"count": 1, "tp": 2}}}
    assert "cannot use NVLink" in str(plan(SPLIT, one_node, setup, runtime="docker").warnings)
    assert "cannot use NVLink" not in str(plan(SPLIT, setup, runtime="docker").warnings)


def test_a_service_on_each_node_has_that_nodes_scratch_folder_mounted():
    store = {"command": ["store", "{scratch}/data"], "per_node": True}
    second = processes({"deployment.workers.tp": 8, "deployment.services.store": store}, runtime="docker")["store-1"]
    service = filled(second, Node("n1"))
    assert service.argv == ["store", "/scratch/data"]
    assert ("--volume", "/scratch:/scratch") in pairwise(service.launcher)


def test_rootless_podman_cannot_move_itself_into_the_users_systemd_session():
    worker = processes(runtime="podman")["worker-0"]
    assert "--cgroup-manager=cgroupfs" in worker.launcher
    assert worker.env["DBUS_SESSION_BUS_ADDRESS"] == "disabled:"


@pytest.fixture
def reversed_gpus(tmp_path, monkeypatch):
    """A job with Slurm's GPUs 0 to 3, on a machine where NVML counts those as 4 to 7."""
    for bus in range(8):
        (tmp_path / f"proc/driver/nvidia/gpus/0000:{bus}b:00.0").mkdir(parents=True)
    rows = "\n".join(f"{index}, GPU-{index}f, 00000000:{index + 4}B:00.0" for index in range(4))
    program(tmp_path / "bin", "nvidia-smi", f"echo '{rows}'")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    return locate_nvidia_devices(NodeGpus(list("0123"), list("0123")), tmp_path)


def test_docker_gets_all_the_jobs_nvidia_gpus_by_uuid_and_a_worker_uses_its_own(reversed_gpus):
    worker = filled(processes(NVIDIA, runtime="docker")["worker-1"], Node("n1", gpus=reversed_gpus))
    assert ("--gpus", '"device=GPU-0f,GPU-1f,GPU-2f,GPU-3f"') in pairwise(worker.launcher)
    assert worker.env["CUDA_VISIBLE_DEVICES"] == "2,3"


def test_podman_under_sudo_sees_the_whole_machine_and_gets_nvmls_numbers(reversed_gpus):
    worker = filled(processes(NVIDIA, runtime="podman", sudo=True)["worker-1"], Node("n1", gpus=reversed_gpus))
    assert worker.env["CUDA_VISIBLE_DEVICES"] == "6,7"


def test_without_nvidia_smi_docker_gets_slurms_numbers(monkeypatch):
    monkeypatch.setenv("PATH", "")
    gpus = locate_nvidia_devices(NodeGpus(list("0123"), ["8", "9", "10", "11"]))
    worker = filled(processes(NVIDIA, runtime="docker")["worker-1"], Node("n1", gpus=gpus))
    assert ("--gpus", '"device=8,9,10,11"') in pairwise(worker.launcher)
    assert worker.env["CUDA_VISIBLE_DEVICES"] == "2,3"


def test_a_removed_container_counts_as_there_until_its_processes_are_gone(tmp_path):
    teardown = filled(processes(runtime="docker")["worker-0"], Node("n1"), tmp_path).wrapper("container").teardown
    env = {"PATH": f"{program(tmp_path / 'bin', 'docker', 'echo $LISTED').parent}:/usr/bin:/bin"}
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as rank:
        (tmp_path / "worker-0.session").write_text(f"{rank.pid}\n")
        assert subprocess.check_output(teardown.list_remaining, env=env | {"LISTED": "id"}) == b"id\n"
        assert subprocess.check_output(teardown.list_remaining, env=env)
    assert not subprocess.check_output(teardown.list_remaining, env=env)


@pytest.mark.parametrize(
    ("cluster", "is_tried"),
    [
        ({"runtime": "docker"}, True),
        ({"runtime": "podman"}, False),
        ({"runtime": "podman", "sudo": True}, True),
        ({"runtime": "pyxis", "container_root": True}, True),
    ],
)
def test_a_container_that_involves_root_is_tried_first_and_asks_for_no_gpu(cluster, is_tried):
    trial = list_needs(plan(**cluster).jobs[0], []).container_check
    assert (trial and trial.env["NVIDIA_VISIBLE_DEVICES"]) == ("void" if is_tried else None)


def test_docker_is_not_given_an_image_file():
    with pytest.raises(sb.InputError, match="which docker cannot run"):
        plan({"deployment.engine.image": "/shared/vllm.sqsh"}, runtime="docker")
