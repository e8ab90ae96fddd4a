"""A first submit, on a cluster that has no router or client on its PATH."""

import re
import shutil
from pathlib import Path

import pytest

from slurm_bench import shipped
from tests.helpers.sandbox.rig import SHORT, STATE, slurm
from tests.helpers.support import SPLIT, events, tool

pytestmark = pytest.mark.needs("wheels")

TWO_WORKERS = {"deployment.workers.count": 2}


def bare_cluster(user, wheels, **settings):
    """pip finds what is in the folder `wheels`, and nothing else."""
    user.cluster(env={"PATH": "/usr/bin:/bin", "PIP_NO_INDEX": 1, "PIP_FIND_LINKS": str(wheels)}, **settings)


@pytest.fixture(scope="module")
def workdir(sandbox):
    """One for all recipes, so that each router is installed once."""
    path = STATE / "home" / "sbench" / "first-submit"
    shutil.rmtree(path, ignore_errors=True)
    return path


def routers_of(run):
    commands = (command for ready in events(run, "ready") for command in ready["commands"])
    return [command["argv"][0] for command in commands if command["role"] == "router"]


# The one behind Dynamo needs more nodes than the sandbox has, and is rehearsed in test_dynamo.py.
@pytest.mark.parametrize("name", [name for name in shipped.recipes() if "dynamo" not in name])
def test_a_shipped_recipe_reaches_every_worker_and_dp_rank_through_its_real_router(login, workdir, name):
    bare_cluster(login, tool("wheels/.complete").parent, workdir=str(workdir))
    options = (name, "--cluster=site", "--rehearse", "--json", *SHORT)
    if name == "dsv41flash-gb300":  # AgentX takes no lengths, and its stand-in is brief as it is.
        options = (name, "--cluster=site", "--rehearse", "--json", "--set=load.concurrency=32")
    jobs = {job["name"]: job["processes"] for job in login.cli("plan", *options).ok().json["jobs"]}
    run = Path(login.cli("submit", *options).ok().json["run"])
    for row in login.results(run):
        wanted = {}
        for process in (process for process in jobs[row["job"]] if process["role"] not in ("router", "client")):
            width = re.search(r"--(?:dp|data-parallel)-size (\d+)", " ".join(process["argv"]))
            wanted[process["name"]] = int(width[1]) if width else 1
        assert {worker: sum(map(bool, ranks.values())) for worker, ranks in row["requests_by_rank"].items()} == wanted
    assert all(program.startswith(f"{workdir}/cache/tools/") for program in routers_of(run))


def test_a_router_that_is_only_in_the_cache_serves_a_later_run(login, workdir):
    bare_cluster(login, tool("wheels/.complete").parent, workdir=str(workdir))
    login.results(login.submit(TWO_WORKERS))
    bare_cluster(login, login.home, workdir=str(workdir))
    login.results(run := login.submit(TWO_WORKERS, {"load.osl": 4}))
    (router,) = routers_of(run)
    assert router.startswith(f"{workdir}/cache/tools/vllm-router-0.1.15")
    assert not (run / "cache").exists()


@pytest.mark.parametrize(
    ("changes", "missing"),
    [
        (SPLIT, "sglang-router 0.3.2"),
        (TWO_WORKERS, "vllm-router 0.1.15"),
        ({"load.client": "aiperf"}, "aiperf 0.13.0"),
        ({"accuracy.task": "gsm8k"}, "lm-eval 0.4.13"),
        ({"load.client": "vllm-bench"}, "vllm was not found"),
    ],
)
def test_a_tool_that_can_be_neither_found_nor_installed_is_named_before_the_queue(login, changes, missing):
    bare_cluster(login, login.home)
    done = login.cli("submit", login.recipe(changes), "--cluster=site")
    assert done.code and missing in done.err and "`programs` in the cluster file" in " ".join(done.err.split())
    assert not slurm("squeue", "--noheader")
