"""What a release wrote opens in every later one. The files in released/ are never changed."""

import json
import shutil
from pathlib import Path

import pytest

import slurm_bench as sb
from tests.helpers.support import RELEASED

WHOLE = {"load.window": "whole"}
"""The upgrade step that gives a recipe the points that it had before format 6."""


@pytest.mark.slow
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
    """Without the port, which each job chooses, and the flags of the API key, which every job now has."""
    argv, guards = row.provenance["commands"][0]["argv"], ("--api-key", "--middleware")
    pairs = zip(["", *argv], argv, strict=False)
    return [word for before, word in pairs if not before.endswith(("port", *guards)) and word not in guards]


@pytest.mark.slow
def test_points_of_format_1_rerun_with_the_commands_that_they_had():
    """Since then false has a meaning on vLLM, and SGLang streams incrementally."""
    run = sb.Run.open(shutil.copytree(RELEASED / "format-1-flags", "moved"))
    before = {row.id: workers_flags(row) for row in run.results()}
    run.rerun("*").wait(120, progress=False)
    assert [(row.state, row.attempt) for row in run.results()] == [("succeeded", 2)] * 2
    assert {row.id: workers_flags(row) for row in run.results()} == before
    assert run.results()[0].kv_transfers is None


@pytest.mark.slow
def test_a_setting_that_changes_nothing_makes_no_new_point_of_a_migrated_one():
    run = sb.Run.open(shutil.copytree(RELEASED / "format-1-flags", "moved"))
    run.rerun("*", set={"load.osl": 4}).wait(120, progress=False)
    assert [row.attempt for row in run.results()] == [2, 2]


@pytest.mark.slow
def test_a_run_of_format_2_reads_whole_and_can_be_rerun():
    run = sb.Run.open(shutil.copytree(RELEASED / "format-2", "moved"))
    (first,) = run.results()
    assert (first.state, first.input_tokens, first.kv_transfers) == ("succeeded", 32, 2)
    run.rerun("*").wait(120, progress=False)
    (second,) = run.results()
    assert second.attempt == 2 and "--no-enable-prefix-caching" in workers_flags(second)


@pytest.mark.slow
def test_a_run_of_format_3_reads_with_its_probes_and_both_its_answer_and_its_search_can_be_rerun():
    run = sb.Run.open(shutil.copytree(RELEASED / "format-3", "moved"))
    (search,) = run.status().searches
    assert (search.ending, search.over, search.probes, len(run.results(probes=True))) == ("limit", 3, 4, 5)
    assert run.results().best().id == search.answer == "third-c2-b5086e61f5"
    assert [point.id for point in sb.Cluster().plan(RELEASED / "recipe-3.yaml", set=WHOLE).points] == [search.id]
    assert "The best within" in sb.report(run).read_text()
    run.rerun(search.answer).wait(120, progress=False)
    assert (run.results().best().attempt, run.results().best().requests) == (2, 4)
    assert run.rerun(search.id).wait(120, progress=False).state == "succeeded"
    assert run.results().best().concurrency == 2


@pytest.mark.slow
def test_a_run_of_format_4_reads_with_its_profile_and_reruns_its_trace():
    run = sb.Run.open(shutil.copytree(RELEASED / "format-4", "moved"))
    (first,) = run.results()
    assert (first.profiled, first.requests, first.profile["roles"][0]["total_ms"]) == (True, 4, pytest.approx(2))
    run.rerun("*").wait(120, progress=False)
    (second,) = run.results()
    assert (second.attempt, second.input_tokens, second.profile) == (2, 128, first.profile)


@pytest.mark.slow
def test_a_run_of_format_5_reruns_with_its_service_and_its_files():
    run = sb.Run.open(shutil.copytree(RELEASED / "format-5", "moved"))
    assert [(row.state, row.gpus, row.input_tokens) for row in run.results()] == [("succeeded", 12, 32)]
    run.rerun("*").wait(120, progress=False)
    (second,) = run.results()
    assert second.attempt == 2 and "store-0" in {command["name"] for command in second.provenance["commands"]}
    assert list(run.path.glob("jobs/fifth-2/files/decode-0/**/store.json"))


@pytest.mark.slow
def test_a_run_of_format_6_reruns_with_its_window_and_its_time_limit():
    run = sb.Run.open(shutil.copytree(RELEASED / "format-6", "moved"))
    before = [(row.window, row.concurrency, row.input_tokens) for row in run.results()]
    assert sorted(before) == [("steady", 2, 104), ("steady", 2048, 160), ("whole", 2, 64)]
    run.rerun("*").wait(120, progress=False)
    assert [(row.window, row.concurrency, row.input_tokens) for row in run.results()] == before
    assert {row.attempt for row in run.results()} == {2}
    assert json.loads((run.path / "jobs/sessions-2/plan.json").read_text())["time_s"] == 90 * 60


@pytest.mark.slow
def test_a_point_of_an_earlier_format_reruns_whole_and_with_its_time_limit_in_seconds():
    run = sb.Run.open(shutil.copytree(RELEASED / "format-2", "moved"))
    run.rerun("*").wait(120, progress=False)
    plan = json.loads((run.path / "jobs/second-2/plan.json").read_text())
    assert (plan["task"]["sessions"][0]["points"][0]["load"]["window"], plan["time_s"]) == ("whole", 4 * 3600)
    assert [(row.window, row.attempt) for row in run.results()] == [("whole", 2)]


@pytest.mark.parametrize("number", [1, 2, 4, 5, 6])
def test_its_recipe_still_gives_its_points(number):
    planned = sb.Cluster().plan(RELEASED / f"recipe-{number}.yaml", set=WHOLE if number < 6 else {}).points
    assert {point.id for point in planned} == {path.name for path in (RELEASED / f"format-{number}/points").iterdir()}


def test_the_recipes_that_the_release_shipped_keep_their_point_ids():
    for name, ids in json.loads((RELEASED / "shipped-1/ids.json").read_text()).items():
        planned = sb.Cluster().plan(RELEASED / "shipped-1" / name, set=WHOLE, rehearse=True)
        assert [point.id for point in planned.points] == ids, name


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("points.0.load.seed", 7),
        ("points.0.timeouts.stall", 99),
        ("deployments.*.decode.count", 2),
        ("cluster.time", 600),
    ],
)
@pytest.mark.slow
def test_a_rerun_takes_the_defaults_that_its_run_recorded_and_not_todays(field, value):
    folder = Path(shutil.copytree(RELEASED / "format-2", "moved"))
    manifest = json.loads((folder / "manifest.json").read_text())
    *before, name = field.split(".")
    defaults = manifest["defaults"]
    for key in before:
        if key in ("0", "*"):
            (defaults,) = defaults if key == "0" else defaults.values()
        else:
            defaults = defaults[key]
    assert defaults[name] != value
    defaults[name] = value
    (folder / "manifest.json").write_text(json.dumps(manifest))
    assert sb.Run.open(folder).rerun("*").wait(120, progress=False).state == "succeeded"
    plan = json.loads((folder / "jobs/second-2/plan.json").read_text())
    (session,) = plan["task"]["sessions"]
    decodes = [process for process in session["servers"] if process["role"] == "decode"]
    ran = {
        "seed": session["points"][0]["load"]["seed"],
        "stall": session["stall_s"],
        "count": len(decodes),
        "time": plan["time_s"],
    }
    assert ran[name] == value


@pytest.mark.parametrize("number", [1, 2, 3, 4, 5])
def test_the_warnings_of_an_earlier_format_get_their_codes(number):
    rows = sb.Run.open(shutil.copytree(RELEASED / f"format-{number}", "moved")).results()
    codes = {text: code for row in rows for text, code in zip(row.warnings, row.warning_codes, strict=True)}
    assert codes["Too few requests for p90 and p99: under 10."] == "few_requests"
