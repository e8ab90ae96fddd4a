"""An engine is one file and one line."""

import json
import subprocess
import sys

import pytest

import slurm_bench as sb
from slurm_bench.spec.engines import ENGINE_MODELS
from slurm_bench.stack import engines
from tests.helpers.stand_ins.toy_engine import ToyStack
from tests.helpers.support import bench, plan, rehearse, simulate

TOY = {"deployment.engine.kind": "toy"}
CUSTOM = {"deployment.engine": {"kind": "custom", "command": "serve {port}"}}


@pytest.fixture
def toy():
    engines.add(stack := ToyStack())
    yield stack
    del engines.ENGINES["toy"], ENGINE_MODELS["toy"]


@pytest.mark.slow
def test_a_toy_engine_rehearses_behind_a_router_and_reruns(toy):
    run = rehearse(TOY, {"deployment.workers.count": 2}, simulate("startup_s=1"))
    (row,) = run.rerun("*").wait(60, progress=False).points
    assert (row.state, row.attempts, run.results()[0].engine) == ("succeeded", 2, "toy")


@pytest.mark.slow
def test_a_toy_engine_gets_its_file_and_is_read_by_its_own_signs(toy):
    recipe = bench(TOY, variants={"fits": {}, "tight": {"deployment.engine.springs": 10}})
    run = sb.Cluster.load("local").submit(recipe)
    run.wait(60, progress=False)
    fits, tight = run.results()
    assert (fits.state, fits.kv_capacity_tokens) == ("succeeded", 1234)
    assert (tight.error["kind"], tight.error["hint"]) == ("out_of_memory", "Use fewer springs.")


def test_an_engine_that_the_simulator_does_not_know_is_an_error(toy):
    toy.simulated_as = None
    with pytest.raises(sb.InputError, match="is toy, which the simulator does not know"):
        sb.Cluster().plan(bench(TOY), rehearse=True)
    about = json.dumps({"engine": "toy", "role": "worker", "gpus": 1, "user_flags": [], "host": "127.0.0.1", "port": 0})
    command = [sys.executable, "-m", "slurm_bench.node.main", "simulate", about, "toy"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert done.returncode == 2 and "and not toy" in done.stderr


def test_a_custom_engine_gets_every_engines_signs_and_the_others_their_own():
    def fatal(*changes):
        return " ".join(plan(*changes).jobs[0].for_node().task.sessions[0].diagnostics.fatal)

    assert "EngineCore" in fatal() and "Scheduler" not in fatal()
    assert "EngineCore" in fatal(CUSTOM) and "Scheduler" in fatal(CUSTOM)
