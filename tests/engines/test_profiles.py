"""The torch profiler on the real SGLang, in prefill and decode at once. test_dynamo.py profiles vLLM."""

from tests.helpers.engines import rig
from tests.helpers.engines.traces import STEPS, assert_the_profile_is_that_of_its_traces

LOAD = {"isl": 64, "osl": 8, "concurrency": 2, "requests": 10, "warmup": 1}


def test_each_role_records_its_steps_and_its_trace_is_reduced_on_the_cluster(user):
    recipe = rig.recipe(user, "sglang-mooncake", {"load": LOAD}, profile={"steps": STEPS})
    done = user.cli("submit", recipe, "--cluster=site", "--wait", "--out=run").ok()
    run = user.home / "run"
    (row,) = rig.rows_of(user, run)
    assert "decode-0: " in done.out and "aten::mm" in done.out and rig.tracebacks(run) == []
    assert_the_profile_is_that_of_its_traces(user, run, row["profile"])
