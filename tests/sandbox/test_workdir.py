"""A workdir that caches missing names, and whose `flock` is local or fails, for the commands and for the supervisor.

The test machine's kernel has no NFS, so a stand-in plays its client.
"""

from pathlib import Path

import pytest

from tests.helpers.sandbox.rig import ENDLESS, assert_nothing_is_left, finish
from tests.helpers.stand_ins import nfs
from tests.helpers.support import events, eventually

NODE_PYTHON = """#!/usr/bin/python3
import os, runpy, sys
if sys.argv[-1] != "supervise":
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
runpy.run_path({mount!r})
sys.argv = sys.argv[-2:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def on_nfs(user, flock_error):
    code = f"{Path(nfs.__file__).read_text()}\nmount({str(user.home)!r}, {flock_error})\n"
    mount = user.write("nfs/sitecustomize.py", code)
    user.env["PYTHONPATH"] = f"{mount.parent}:{user.env['PYTHONPATH']}"
    user.cluster(python=str(user.program("python", NODE_PYTHON.format(mount=str(mount)))))


@pytest.mark.parametrize("flock_error", [0, 524], ids=["flock-is-local", "flock-fails"])
def test_wait_finds_every_result_although_it_looked_before_they_were_there(login, flock_error):
    on_nfs(login, flock_error)
    recipe = login.recipe({"load.concurrency": [1, 2]}, sweep={"deployment.workers.tp": [1, 2]})
    status = login.cli("submit", recipe, "--cluster=site", "--rehearse", "--wait", "--json").ok().json
    assert [point["state"] for point in status["points"]] == ["succeeded"] * 4


def test_a_serving_job_finds_the_load_that_it_is_sent(login):
    on_nfs(login, 524)
    states = login.python(f"""
deployment = sb.Benchmark.from_yaml({str(login.recipe())!r}).deployment
with sb.Cluster.load("site").serve(deployment, rehearse=True, idle=30) as endpoint:
    print(json.dumps([row.state for row in endpoint.measure(sb.Load(isl=64, osl=4))]))""")
    assert states == ["succeeded"]


def test_a_job_in_an_allocation_finds_that_it_was_cancelled(login):
    on_nfs(login, 524)
    login.recipe(ENDLESS)
    here = "slurm-bench submit recipe.yaml --cluster=site --rehearse --here --wait --json --out=run"
    waiting = login.start("salloc", "sh", "-c", here)
    run = eventually(lambda: next(login.home.glob("slurm-bench/runs/*"), None))
    eventually(lambda: events(run, "point_started"))
    login.cli("cancel", "run").ok()
    assert finish(waiting, 60).json["state"] == "cancelled"
    assert events(run, "terminated")
    assert_nothing_is_left()
