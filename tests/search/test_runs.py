"""Whole searches on the local cluster, with the simulator replaying a curve."""

import re

import pytest

import slurm_bench as sb
from tests.helpers.browser import opened
from tests.helpers.support import bench, cli, events, eventually, rehearse, simulate

pytestmark = pytest.mark.slow

CLIFF = "curve=1:20:4/12:20:5/13:20:40/64:20:60"
LIMIT = "tpot_p50_ms <= 20"
SEARCH = {
    "load": {"isl": 32, "osl": 24, "concurrency": None, "requests": "${{ 3 * concurrency }}"},
    "search": {"where": LIMIT, "concurrency": {"max": 32}},
}


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    variants = {
        "<b>wide": simulate(CLIFF),
        "narrow": simulate("curve=1:20:4/3:20:5/4:20:40/64:20:60"),
        "slow": simulate("curve=1:20:30/64:20:60"),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home := tmp_path_factory.mktemp("layouts")))
        patch.chdir(home)
        return rehearse(SEARCH, {"variants": variants})


def test_the_answer_is_the_last_load_within_the_limit_and_the_other_layouts_say_why_they_stopped(layouts):
    status = layouts.status()
    wide, narrow, slow = status.searches
    best = layouts.results().best()
    assert status.state == "succeeded" and (best.id, best.concurrency, best.requests) == (wide.answer, 12, 36)
    assert (wide.ending, wide.over) == ("limit", 13) and "At concurrency 13, tpot_p50_ms is" in wide.message
    assert narrow.ending == "outdone" and "<b>wide has shown more" in narrow.message and not slow.answer
    assert len(events(layouts.path, "servers_starting")) == 3


def test_probes_are_kept_marked_and_left_out_unless_asked_for(layouts):
    plain, everything = (cli("results", layouts.path, "--json", *more).json for more in ([], ["--probes"]))
    assert [row["concurrency"] for row in plain if row["state"] == "succeeded"] == [12]
    probes = [row for row in everything if row["probe"]]
    assert len(probes) == len(everything) - len(plain) == sum(search.probes for search in layouts.status().searches)
    assert layouts.status().searches[0].evidence in {row["id"] for row in probes}
    assert layouts.results(probes=True).best("concurrency > 0").concurrency == 12
    assert "(probe)" in cli("results", layouts.path, "--probes").out


def test_best_answers_for_any_condition_and_exits_1_if_nothing_meets_it(layouts):
    found = cli("best", layouts.path, "--json").ok().json
    assert found["best"]["concurrency"] == 12 and found["by_series"] == [found["best"]]
    missed = cli("best", layouts.path, "--where", "tpot_p50_ms <= 1")
    assert missed.code == 1 and "The nearest is <b>wide at concurrency 12" in missed.out
    assert cli("best", layouts.path, "--where", "tpot_p50_ms <= 1", "--json").json["best"] is None
    assert cli("best", layouts.path, "--where", "tpot_p5_ms <= 1").code == 2
    assert cli("best", layouts.path, "--maximize", "ttft_p50_ms").code == 2


def test_the_report_shows_the_answer_first_with_the_probes_and_the_limit(layouts):
    with opened(sb.report(layouts)) as page:
        assert page.locator("h3").first.inner_text() == f"The best within {LIMIT}"
        assert page.locator(".answer").inner_text().startswith("<b>wide at concurrency 12")
        assert page.locator("#search-0 .point").count() >= 8 and "limit 20" in page.locator("#search-0").text_content()
    assert "It cannot win" in sb.report(layouts, format="md").read_text()


def test_a_losing_layout_that_was_answered_one_night_and_outdone_the_next_does_not_fail_the_gate(layouts):
    variants = {"narrow": simulate("curve=1:20:4/3:20:5/4:20:40/64:20:60"), "<b>wide": simulate(CLIFF)}
    loser_first = rehearse(SEARCH, {"variants": variants})
    assert all(search.answer for search in loser_first.status().searches)
    assert sb.compare(loser_first, layouts, fail_on="3%").not_judged == []


def test_a_later_search_is_held_to_the_earlier_answer_and_a_looser_limit_supersedes_one_that_found_none(layouts):
    worse = rehearse(SEARCH, {"variants": {"<b>wide": simulate("curve=1:20:4/3:20:5/4:20:40/64:20:60")}})
    found = sb.compare(layouts, worse, fail_on="3%")
    assert len(found.regressions) == 1 and "concurrency 12 in A, concurrency 3 in B" in repr(found)
    track = sb.history(worse.path.parent).series[0]
    assert (track.load, track.values) == (f"the best within {LIMIT}", [worse.results()[0].total_tokens_per_s_per_gpu])
    none = rehearse(SEARCH, {"variants": {"<b>wide": simulate("curve=1:20:30/64:20:30")}, "search.concurrency.max": 2})
    assert sb.compare(layouts, none, fail_on="3%").regressions[0].endswith("it failed (limit).")
    assert sb.compare(none, layouts).contests[0].pairs[0].winner == "b"
    assert none.rerun(set={"search.where": "tpot_p50_ms <= 200"}).wait(progress=False).state == "succeeded"
    assert [(row.label, row.changed) for row in none.results()] == [
        ("<b>wide", {"search.where": ["tpot_p50_ms <= 200"]})
    ]


def test_an_unsettled_search_is_rerun_and_a_widened_one_does_not_tie_with_itself():
    run = rehearse(
        SEARCH, simulate(CLIFF), {"search.concurrency": {"min": 12, "max": 13}, "search.where": "tpot_p50_ms <= 1"}
    )
    (file,) = run.path.glob("points/*/*/search.json")
    file.write_text(file.read_text().replace('"unmet"', '"unsettled"'))
    again = sb.Run.open(run.path).rerun()
    assert len(again.resubmitted) == 1 and [point.shown_concurrency for point in again.status().points] == ["-"]
    (search,) = again.resubmitted
    again.wait(progress=False)
    for most in (13, 14):
        again.rerun(search, set={"search.where": LIMIT, "search.concurrency.max": most}).wait(progress=False)
    said = sb.report(again, format="md").read_text()
    assert "at concurrency 12" in said and "Too close to call" not in said


def test_a_finished_search_is_reused_whole(layouts):
    recipe = layouts.recipe(layouts.status().searches[0].id)
    again = sb.Cluster.load("local").submit(recipe, rehearse=True, reuse=layouts)
    assert not again.status().jobs and again.results().best().id == layouts.results().best().id


def test_an_answer_that_ended_early_is_an_ordinary_point_that_is_sent_the_same_again():
    run = rehearse(SEARCH, simulate(CLIFF), {"load.requests": None, "search.concurrency.max": 12})
    (answer,) = run.results()
    assert answer.concurrency == 12 and 24 <= answer.requests < 120 and "upper bound" in str(run.status().searches)
    (point,) = sb.Cluster.load("local").plan(run.recipe(answer.id), rehearse=True).points
    assert (point.id, point.load.requests) == (answer.id, answer.requests)
    run.rerun(answer.id).wait(120, progress=False)
    (again,) = run.results()
    assert (again.attempt, again.requests, again.input_tokens) == (2, answer.requests, answer.input_tokens)


def test_a_probe_that_crashes_the_server_is_an_upper_bound():
    fault = simulate("curve=1:20:14/64:20:15,fault=oom,at=7")
    run = rehearse(SEARCH, fault, {"search.concurrency": {"min": 4, "max": 12}, "fail_fast": True})
    status = run.status()
    assert (status.state, run.results().best().concurrency) == ("succeeded", 6)
    assert re.match("At concurrency 7: .* ran out of memory", status.searches[0].message)
    assert not run.rerun().resubmitted


def test_workers_that_hold_on_to_closed_requests_are_started_again_before_they_spoil_a_metric():
    """The simulator lets a request go at its next chunk, which with six in flight is up to 6 s away."""
    clogs = simulate("curve=1:20:4/5:20:5/6:20:100,tokens_per_chunk=1000")
    run = rehearse(SEARCH, clogs, {"load.osl": 64, "search.concurrency": {"min": 5, "max": 6}, "timeouts.stall": 3})
    assert run.results().best().concurrency == 5
    assert any("held on to the requests" in warning for row in run.results(probes=True) for warning in row.warnings)


def test_a_limit_that_the_lowest_load_breaks_says_so_with_the_metric(tmp_path):
    recipe = sb.Benchmark.from_yaml("dsr1-fp4-mi355x-search").with_(
        {"search": {"where": "tpot_p50_ms <= 1", "gpus": 16}, "load": {"isl": 32, "osl": 8}}
    )
    recipe.to_yaml(tmp_path / "recipe.yaml")
    done = cli("submit", "recipe.yaml", "--cluster=local", "--rehearse", "--wait", "--out=run")
    assert done.code == 1
    assert re.search(
        r"lowest load breaks it\. At concurrency 4, tpot_p50_ms is (at least )?\d", " ".join(done.out.split())
    )
    assert cli("best", "run").code == 1 and not sb.Run.open("run").rerun().resubmitted


def test_a_cancelled_search_keeps_its_probes_and_a_rerun_goes_on_from_them():
    run = sb.Cluster.load("local").submit(bench(SEARCH, simulate(f"{CLIFF},speed=0.5")), rehearse=True)
    eventually(lambda: sum(search.probes for search in run.status().searches) >= 2)
    assert run.cancel().state == "cancelled"
    before = [row.id for row in run.results(probes=True).filter(probe=True)]
    cli("rerun", run.path, "--wait").ok()
    run = sb.Run.open(run.path)
    assert re.search(r"concurrency within at \d+, over at \d+", run.status().searches[0].bracket)
    probes = run.results(probes=True).filter(probe=True)
    trials = next(iter(run.directory.search_records.values())).trials
    assert {trial.id for trial in trials[: len(before)]} == set(before) and run.results().best().concurrency == 12
    assert len(probes.filter(concurrency=int(trials[0].level))) == 1
    assert [(row.attempt, row.state) for row in run.results(attempts=True) if row.is_search] == [(1, "cancelled")]


def test_precision_ends_a_point_early_and_says_when_the_cap_came_first():
    steady = {"load": {"precision": "10%", "requests": 100_000}}
    capped = {"load": {"precision": "0.1%", "requests": 32}}
    load = {"load": {"isl": 32, "osl": 24, "concurrency": 8}}
    early, late = rehearse(load, simulate(CLIFF), variants={"steady": steady, "capped": capped}).results()
    assert early.state == "succeeded" and 16 <= early.requests < 5000  # An interval needs two waves.
    assert early.ci95["output_tokens_per_s"] < 0.2 * early.output_tokens_per_s
    assert late.requests == 32 and any("load.precision is 0.1%" in warning for warning in late.warnings)
