"""TensorRT-LLM's ways of starting, on real Slurm, PMIx and Open MPI. A small MPI program is the engine."""

import json

import pytest

from tests.helpers.sandbox.containers import use
from tests.helpers.sandbox.rig import SOURCE, assert_nothing_is_left
from tests.helpers.support import events, eventually, need

pytestmark = pytest.mark.needs("containers", "mpi")

RANK = """#!/usr/bin/python3
import json, os, socket, sys, time
from mpi4py import MPI
world = MPI.COMM_WORLD
seen = {name: os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "FROM_SETUP", "HOME")}
ranks = world.gather({"node": socket.gethostname(), "cpus": len(os.sched_getaffinity(0)), "pid": os.getpid(), **seen})
if world.rank:
    time.sleep(600)
argv = sys.argv[sys.argv.index("--host") :]
flags = dict(zip(argv[::2], argv[1::2]))
options = json.load(open(flags["--extra_llm_api_options"]))
with open(f"%(home)s/ranks-{socket.gethostname()}.json", "w") as file:
    json.dump({"ranks": ranks, "options": options}, file)
sys.path.insert(0, "%(source)s")
from slurm_bench.node.simulator.server import main
about = dict(engine="custom", role="worker", gpus=1, host=flags["--host"], port=flags["--port"], user_flags=[])
main([json.dumps(about)])
"""
PAIRS = {"hardware": "pairs", "hardware_types": {"pairs": {"vendor": "nvidia", "gpus_per_node": 2}}}
OFF_THE_FIRST_NODE = {"deployment.head_node": True}


def with_engine(user, runtime):
    need(user.run("/usr/bin/python3", "-c", "import mpi4py").code == 0, "mpi4py and Open MPI")
    for name in ("trtllm-llmapi-launch", "trtllm-serve"):
        user.program(name, RANK % {"home": user.home, "source": SOURCE})
    use(user, runtime, **PAIRS, prefetch_on="none")


def submit(user, workers, *changes):
    setup = [f'echo "$SLURMD_NODENAME" >>{user.home}/setups', "export FROM_SETUP=1"]
    engine = {"kind": "trtllm", "setup": setup, "args": {"max_seq_len": 200_000}}
    deployment = {"model": "/usr", "hardware": None, "engine": engine, "workers": workers}
    return user.submit({"deployment": deployment}, *changes, options=())


def seen(user):
    return [json.loads(path.read_text()) for path in sorted(user.home.glob("ranks-*.json"))]


@pytest.mark.both_slurms
@pytest.mark.parametrize("runtime", ["none", "pyxis"])
def test_a_worker_across_nodes_is_one_task_for_each_gpu_and_sets_up_once_on_each_node(login, runtime):
    with_engine(login, runtime)
    run = submit(login, {"dp": 4, "ep": 4}, OFF_THE_FIRST_NODE)
    (row,) = login.results(run)
    nodes = [[rank["node"] for rank in worker["ranks"]] for worker in seen(login)]
    assert nodes == [["n2", "n2", "n3", "n3"]] and row["state"] == "succeeded"
    ranks, options = seen(login)[0].values()
    assert {(rank["CUDA_VISIBLE_DEVICES"], rank["FROM_SETUP"]) for rank in ranks} == {("0,1", "1")}
    assert len({rank["HOME"] for rank in ranks}) == (2 if runtime == "pyxis" else 1)
    assert (options["tensor_parallel_size"], options["enable_attention_dp"]) == (4, True)
    assert sorted((login.home / "setups").read_text().split()) == ["n2", "n3"]
    assert_nothing_is_left()


@pytest.mark.current_slurm
def test_a_rank_that_dies_on_another_node_ends_the_worker_and_a_shell_runs_beside_the_first(login):
    with_engine(login, "pyxis")
    run = submit(login, {"tp": 4}, {"load.osl": 100_000})
    eventually(lambda: events(run, "point_started"))
    look = login.cli("shell", run, "worker-0", "--", "sh", "-c", "hostname; echo $FROM_SETUP").ok()
    assert look.out.split() == ["n1", "1"]
    login.run("kill", "-KILL", seen(login)[0]["ranks"][3]["pid"]).ok()
    (point,) = login.cli("wait", run, "--json").json["points"]
    assert (point["error"]["kind"], point["error"]["process"]) == ("server_crash", "worker-0")
    assert_nothing_is_left()


def test_mpirun_starts_a_worker_of_one_node_on_that_node_and_on_all_its_cpus(login):
    with_engine(login, "none")
    login.results(submit(login, {"tp": 2}, OFF_THE_FIRST_NODE))
    cpus = int(login.run("nproc").out)
    found = [(rank["node"], rank["cpus"] > 1) for worker in seen(login) for rank in worker["ranks"]]
    assert found == [("n2", cpus > 1)]
