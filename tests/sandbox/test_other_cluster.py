"""A site whose login node belongs to one cluster, and whose GPUs belong to another."""

import re

import pytest

from tests.helpers.sandbox.rig import ENDLESS, STATE, assert_nothing_is_left, slurm
from tests.helpers.support import SPLIT, events, eventually

pytestmark = pytest.mark.both_slurms


@pytest.fixture
def front(login):
    """A second controller, with no usable nodes, becomes the one that the user's Slurm commands ask by default."""
    folder = STATE / "spool/front"
    folder.mkdir(exist_ok=True)
    shared = re.findall(
        r"^(?:Slurm(?:ctldHost|User)|Auth|Accounting|MailProg).*", (STATE / "slurm.conf").read_text(), re.M
    )
    own = ["ClusterName=front", "SlurmctldPort=6827", f"StateSaveLocation={folder}", f"SlurmctldPidFile={folder}/pid"]
    own += [f"SlurmctldLogFile={STATE}/log/front.log", "NodeName=none State=FUTURE", "PartitionName=cpu Nodes=none"]
    conf = folder / "slurm.conf"
    conf.write_text("\n".join([*shared, *own, ""]))
    conf.chmod(0o644)
    folder.chmod(0o755)
    slurm("env", f"SLURM_CONF={conf}", "/usr/sbin/slurmctld")
    login.env["SLURM_CONF"] = conf
    eventually(lambda: " UP" in login.run("scontrol", "ping").out)
    yield
    slurm("env", f"SLURM_CONF={conf}", "scontrol", "shutdown", "slurmctld")


def test_a_job_on_the_cluster_that_the_options_name_is_followed_entered_and_cancelled(login, front):
    assert login.run("sbatch", "--partition=gpu", "--test-only", "--wrap=true").code
    login.cluster(options={"clusters": "sandbox"})
    run = login.submit(SPLIT, ENDLESS, {"deployment.decode.count": 1})
    eventually(lambda: events(run, "point_started"))
    assert login.cli("status", run, "--json").json["state"] == "running"
    inside = login.cli("shell", run, "decode-0", "--", "hostname").ok()
    assert inside.out.split() == [events(run, "nodes")[0]["nodes"][1]["name"]]
    assert login.cli("cancel", run, "--json").ok().json["state"] == "cancelled"
    assert_nothing_is_left()


def test_over_ssh_the_named_cluster_is_asked_too(laptop, front):
    laptop.cluster(partition="gpu", options={"clusters": "front"})
    checks = laptop.cli("doctor", "--cluster=site", "--json").json["checks"]
    assert "cpu" in str(next(check for check in checks if check["name"] == "partition"))
