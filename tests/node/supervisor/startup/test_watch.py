"""Whole jobs on the local cluster, with a planted hang and a planted slow start."""

import re
import sys

import pytest

import slurm_bench as sb
from tests.helpers.support import STAND_INS, bench, eventually, processes_in

pytestmark = pytest.mark.slow


def start(plan):
    command = [sys.executable, str(STAND_INS / "ranked_engine.py"), plan, "{host}", "{port}"]
    recipe = bench({"deployment.engine": {"kind": "custom", "command": command}, "timeouts.startup_stall": 1})
    run = sb.Cluster.load("local").submit(recipe)
    return run, run.wait(120, progress=False).points[0]


def test_a_start_that_hangs_ends_with_the_rank_that_is_behind_and_its_stack():
    run, point = start("hang")
    headline, last_progress, behind, waiting = point.error["message"].split("\n  ")[:4]
    assert point.error["kind"] == "startup_timeout"
    assert re.search(r"the start hangs: nothing has moved for \d+ s", headline)
    assert last_progress.startswith("The last progress was")
    assert re.match(r"Behind in worker-0: [^,]+, asleep in wait_for_a_lock \(stand_ins/ranked_engine.py:\d+\)", behind)
    assert re.match(r"Waiting in worker-0: [^,]+, [^,]+, busy in barrier ", waiting)
    assert "wait_for_a_lock" in (run.path / "jobs/small/diagnostics/stacks-1.txt").read_text()
    eventually(lambda: not processes_in(run.path), 10)


def test_a_silent_start_that_reads_files_outlasts_the_limit_of_a_stall():
    assert start("3")[1].state == "succeeded"
