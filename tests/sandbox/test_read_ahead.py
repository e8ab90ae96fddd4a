"""Reading the weights ahead on a real Slurm, and where the job's time is then said to have gone."""

import re

from tests.helpers import weights
from tests.helpers.sandbox.rig import SOURCE, assert_nothing_is_left
from tests.helpers.support import STAND_INS, events

SIZE = 4 * 2**24


def submit(user, model):
    script = user.write("loading_engine.py", (STAND_INS / "loading_engine.py").read_text())
    program = user.program("vllm", weights.loading_engine(SOURCE, script))
    weights.evict(model)
    logs = f"{user.home}/slurm-bench/runs/*/jobs/*/events.jsonl"
    env = {"PATH": f"{program.parent}:/usr/bin:/bin", "WAITS_FOR": logs}
    changes = {"deployment": {"model": str(model), "hardware": "cpu", "head_node": True, "engine": {"env": env}}}
    user.cluster(hardware=None)
    run = user.submit(changes, options=())
    user.results(run)
    return run


def test_the_workers_node_reads_the_weights_before_the_engine_which_then_needs_no_disk(login):
    model = weights.write_checkpoint(login.home / "model", 4, SIZE // 4)
    run = submit(login, model)
    (read,), (nodes,) = events(run, "weights_read_ahead"), events(run, "nodes")
    assert read["node"] == nodes["nodes"][1]["name"]
    assert (read["outcome"]["ending"], read["outcome"]["read_bytes"]) == ("finished", SIZE)
    log = next(run.glob("jobs/*/logs/worker-0.log")).read_text()
    assert int(re.search(r"(\d+) bytes came from the disk", log)[1]) < SIZE / 100
    status = login.cli("status", run, "--json").json
    (timed,) = events(run, "step_timed")
    assert status["time_s"] == status["jobs"][0]["time_s"]
    assert (status["time_s"]["weights"], status["time_s"]["compile"]) == (timed["seconds"], None)
    assert_nothing_is_left()


def test_weights_that_cannot_be_listed_fail_no_job(login):
    model = weights.write_checkpoint(login.home / "model", 1, 4096)
    (model / "model.safetensors.index.json").write_text("{")
    assert [event["outcome"]["ending"] for event in events(submit(login, model), "weights_read_ahead")] == ["failed"]
