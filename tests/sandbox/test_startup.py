"""Bad nodes that are found before a start, and starts that hang where the agent is not the parent."""

import re
import shutil
import subprocess

import pytest

from tests.helpers.sandbox.containers import IMAGE, use
from tests.helpers.sandbox.rig import NODES, NUMBER, SOURCE, assert_nothing_is_left
from tests.helpers.support import STAND_INS, events

NVIDIA_SMI = """case $1 in *memory.total*) ;; *) exit 2;; esac
used=4; [ "$SLURMD_NODENAME" != n1 ] || used=71680
echo "0, GPU-0, $used, 81920, 0, 70.00, 700.00, 30, 0x0000000000000001"
"""


@pytest.fixture
def impatient(login):
    """A user whose jobs do not wait 10 s for a node's problem to pass."""
    login.env["PYTHONPATH"] = copy = shutil.copytree(SOURCE, login.home / "impatient")
    for name in ("gpus.py", "reachability.py"):
        module = copy / "slurm_bench/node/supervisor/startup" / name
        module.write_text(module.read_text().replace("PATIENCE_S = 10\n", "PATIENCE_S = 0\n"))
    return login


@pytest.fixture
def interface_on_which_n2_is_cut_off(sandbox):
    def ip(node, command):
        subprocess.run(["ip", "-n", f"sbench{NUMBER}-{node}", *command.split()], check=True)

    for number, node in enumerate(NODES, 1):
        ip(node, f"address add 10.79.0.{number}/24 dev eth0 label eth0:fast")
    ip("n2", "route del 10.79.0.0/24")
    ip("n2", "route add blackhole 10.79.0.0/24")
    yield "eth0:fast"
    ip("n2", "route del 10.79.0.0/24")
    for number, node in enumerate(NODES, 1):
        ip(node, f"address del 10.79.0.{number}/24 dev eth0")


def ranked_engine(user, plan):
    script = user.write("ranked_engine.py", (STAND_INS / "ranked_engine.py").read_text())
    command = ["/usr/bin/python3", str(script), plan, "{host}", "{port}", str(SOURCE)]
    return {"deployment.engine": {"kind": "custom", "command": command, "image": IMAGE}}


def error_of(user, run):
    return user.cli("wait", run, "--json").json["points"][0]["error"]


def test_a_node_whose_gpu_is_taken_is_named_before_the_start_and_a_rerun_avoids_it(impatient):
    impatient.program("nvidia-smi", NVIDIA_SMI)
    impatient.cluster(hardware="h100", setup=[f"export PATH={impatient.home}/bin:$PATH"])
    run = impatient.submit(ranked_engine(impatient, "0"), {"deployment.hardware": "h100"}, options=())
    error = error_of(impatient, run)
    assert (error["kind"], error["node"]) == ("node_failure", "n1")
    assert "GPU 0 is not empty (70 of 80 GiB are in use)" in error["message"] and not events(run, "servers_starting")
    impatient.cli("rerun", run).ok()
    impatient.cli("wait", run).ok()
    assert sorted(met["nodes"][0]["name"] for met in events(run, "nodes")) == ["n1", "n2"]


def test_a_node_that_is_cut_off_on_the_interface_is_named_before_the_start(impatient, interface_on_which_n2_is_cut_off):
    impatient.cluster(interface=interface_on_which_n2_is_cut_off)
    run = impatient.submit({"deployment.workers": {"count": 3, "tp": 8}})
    error = error_of(impatient, run)
    assert (error["kind"], error["node"], error["blames_node"]) == ("fabric", "n2", True)
    assert "n1 cannot connect to n2 at 10.79.0.2" in error["message"] and not events(run, "servers_starting")


@pytest.mark.needs("containers")
@pytest.mark.parametrize("runtime", ["podman", "pyxis"])
def test_a_hang_is_found_in_a_container_and_in_a_step(login, registry, runtime):
    use(login, runtime, prefetch_on="none")
    changes = {"deployment.hardware": None, "timeouts.startup_stall": 1}
    error = error_of(login, login.submit(ranked_engine(login, "hang"), changes, options=()))
    assert re.search(r"the start hangs.*Behind in worker-0: [^,]+, asleep in wait_for_a_lock", error["message"], re.S)
    assert_nothing_is_left()
