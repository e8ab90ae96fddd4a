"""What a release wrote opens in every later one. The files in released/ are never changed."""

import shutil
from pathlib import Path

import pytest

import slurm_bench as sb

RELEASED = Path(__file__).with_name("released")


def test_a_run_of_format_1_reads_whole_and_can_be_rerun():
    run = sb.Run.open(shutil.copytree(RELEASED / "format-1", "moved"))
    attempts = run.results(attempts=True)
    assert [(row.concurrency, row.state) for row in attempts] == [(1, "succeeded"), (2, "failed"), (2, "succeeded")]
    assert attempts[1].error["kind"] == "out_of_memory"
    assert [(row.input_tokens, row.output_tokens) for row in run.results()] == [(32, 8), (32, 8)]
    assert len(run.results().requests()) == 4 and "first-c2" in sb.report(run).read_text()
    assert run.rerun("first-c1").wait(120, progress=False).points[0].attempts == 2
    assert run.results()[0].attempt == 2


def workers_flags(row):
    """Without the port, which each job chooses."""
    argv = row.provenance["commands"][0]["argv"]
    return [word for before, word in zip(["", *argv], argv, strict=False) if not before.endswith("port")]


def test_points_of_format_1_rerun_with_the_commands_that_they_had():
    """Since then false has a meaning on vLLM, and SGLang streams incrementally."""
    run = sb.Run.open(shutil.copytree(RELEASED / "format-1-flags", "moved"))
    before = {row.id: workers_flags(row) for row in run.results()}
    run.rerun("*").wait(120, progress=False)
    assert [(row.state, row.attempt) for row in run.results()] == [("succeeded", 2)] * 2
    assert {row.id: workers_flags(row) for row in run.results()} == before
    assert run.results()[0].kv_transfers is None


def test_a_setting_that_changes_nothing_makes_no_new_point_of_a_migrated_one():
    run = sb.Run.open(shutil.copytree(RELEASED / "format-1-flags", "moved"))
    run.rerun("*", set={"load.osl": 4}).wait(120, progress=False)
    assert [row.attempt for row in run.results()] == [2, 2]


def test_a_run_of_format_2_reads_whole_and_can_be_rerun():
    run = sb.Run.open(shutil.copytree(RELEASED / "format-2", "moved"))
    (first,) = run.results()
    assert (first.state, first.input_tokens, first.kv_transfers) == ("succeeded", 32, 2)
    run.rerun("*").wait(120, progress=False)
    (second,) = run.results()
    assert second.attempt == 2 and "--no-enable-prefix-caching" in workers_flags(second)


@pytest.mark.parametrize("number", [1, 2])
def test_its_recipe_still_gives_its_points(number):
    planned = sb.Cluster().plan(RELEASED / f"recipe-{number}.yaml").points
    assert {point.id for point in planned} == {path.name for path in (RELEASED / f"format-{number}/points").iterdir()}
