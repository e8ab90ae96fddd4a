"""The real vLLM as Dynamo's worker, which the run installs itself."""

import json

from tests.helpers.engines import rig
from tests.helpers.engines.traces import STEPS, assert_the_profile_is_that_of_its_traces
from tests.helpers.sandbox.rig import assert_nothing_is_left
from tests.helpers.sandbox.stranger import assert_dynamo_is_closed
from tests.helpers.support import commands_of

PREFIX = {"isl": 300, "osl": 16, "shared_prefix": 256, "requests": 6}
"""Between two requests the decode worker makes empty steps, so a response must outlast the profile's window."""


def test_prefill_and_decode_are_served_across_nodes_and_profiled_and_nothing_is_left(user):
    recipe = rig.recipe(user, "vllm-nixl", rig.behind_dynamo(user), {"load": PREFIX}, profile={"steps": STEPS})
    done, visit = rig.watched(user, "submit", recipe, "--cluster=site", "--wait", "--out=run")
    done.ok()
    assert_dynamo_is_closed(visit)
    run = user.home / "run"
    (row,) = rig.rows_of(user, run)
    assert (row["input_tokens"], row["output_tokens"], row["prefix_hit_rate"]) == (1800, 96, 5 * 256 / 1800)
    assert (row["kv_transfers"], row["decode_prefill_share"]) == (6, 0)
    assert_the_profile_is_that_of_its_traces(user, run, row["profile"])
    commands = commands_of(run)
    assert commands["prefill-0"]["node"] != commands["decode-0"]["node"] and "etcd-0" in commands
    (result,) = run.glob("points/*/attempt-1/result.json")
    assert json.loads(result.read_text())["provenance"]["tools"]["ai-dynamo"] == "1.6.1"
    installers = [path for path, text in rig.logs(run).items() if "slurm-bench: installed ai-dynamo" in text]
    assert ["prefetch" in str(path.relative_to(run)) for path in installers] == [True]
    assert rig.tracebacks(run) == []
    assert_nothing_is_left()
