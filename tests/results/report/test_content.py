"""What a report says, in both of its forms. These tests draw no chart, so they need no extra."""

import sys

import pytest

import slurm_bench as sb
from slurm_bench.contract.results import show
from tests.helpers.made_up import NEW, OLD, curve, layouts, made_up, nights, paced
from tests.helpers.reported import (
    LAST,
    collapsing,
    error,
    line_with,
    rewrite,
    said,
    sweep_with_a_regression,
    tags_of,
    texts_of,
)
from tests.helpers.support import bench, cli, simulate

LEVEL = "interactivity_p90_tokens_per_s=40"


@pytest.fixture(autouse=True)
def without_charts(monkeypatch):
    for module in ("matplotlib", "plotly.graph_objects"):
        monkeypatch.setitem(sys.modules, module, None)


def test_a_regression_in_the_last_of_15_comparisons_comes_first_and_none_is_dropped():
    texts = said(sweep_with_a_regression(more_layouts=[{"tp": 1}, {"tp": 2}]))
    assert texts[0].startswith(f"Regression: {LAST} against DEP8 nightly-2afa3f7 (ISL 8192, OSL 1024)")
    assert "-25.0%; worse at 4 of 4 loads" in texts[0]
    assert 'And 10 more comparisons, under "Comparison".' in texts
    tables = [text for text in texts if text.startswith("Total throughput. A: ")]
    assert len(tables) == 15
    assert LAST in tables[0] and "ISL 8192" in tables[0]


def test_a_load_that_the_new_run_lacks_is_named_before_any_good_news():
    texts = said(made_up("old", layouts()), made_up("new", layouts(concurrency=(8, 32, 128))))
    assert (
        texts[0].startswith("A regression cannot be ruled out") and "TP4" in texts[1] and "concurrency 512" in texts[1]
    )


def test_at_a_rate_the_answer_goes_by_latency():
    recipe = bench(sweep={"deployment.workers.tp": [1, 2], "load.rate": [2, 4]})
    texts = said(made_up("run", recipe, lambda point: paced(point, point.deployment.workers.tp)))
    assert texts[1].startswith("Lowest TTFT p90 at 4 requests/s: TP2") and not any(
        "Most total" in text for text in texts
    )


def test_regressions_are_ranked_by_their_size_and_a_lost_point_is_the_worst():
    def figures(point):
        if (point.label, point.concurrency) == ("TP8 nightly-36768d1", 512):
            return None
        return curve(point, {"TP4 nightly-36768d1": 0.85, LAST: 0.6}.get(point.label, 1))

    texts = said(made_up("sweep", layouts([OLD, NEW]), figures))
    assert texts[0].startswith("The worst of 3 regressions: TP8") and "failed (out_of_memory)" in texts[0]
    assert [text.split()[0] for text in texts[1:3]] == ["DEP8", "TP4"]
    assert texts[3] == "TP8 nightly-36768d1 at concurrency 512: failed, out_of_memory."


def test_the_page_and_the_markdown_say_the_same_in_the_same_order():
    run = sweep_with_a_regression(lengths=(1024, 8192))
    rewrite(run.results()[1], state="invalid", error=error("short", "Responses were short."), warnings=["Mind 1."])
    page, markdown = (
        texts_of(sb.report(run, out=name, where="concurrency < 512", at=LEVEL, price=2)) for name in ("r.html", "r.md")
    )
    commands = page.count("No command was recorded.")
    page = [text for text in page if text != "No command was recorded." and "left out. This needs" not in text]
    markdown = [text for text in markdown if "left out. This needs" not in text]
    assert commands == 36
    assert page == [text for text in markdown if not text.startswith("SIMULATED")]  # The page has a banner instead.


def test_without_matplotlib_the_markdown_says_that_its_chart_is_left_out():
    assert "slurm-bench[analysis]" in line_with("The chart is left out", said(made_up("sweep", layouts())))


def test_a_lasting_loss_leads_a_history_with_its_worst_point():
    texts = said(nights("nights", 8, slower_from=4), history=True)
    assert "began with nightly-004" in texts[0]
    assert texts[1].startswith("TP8 at concurrency")


def test_another_workload_is_never_ranked_against_the_first():
    recipe = bench({"load.concurrency": [8, 32]}, variants={"plain": {}, "chat": {"load.turns": 4}})
    texts = said(made_up("mixed", recipe, lambda point: curve(point, 2 if point.label == "chat" else 1)))
    winners = [text.split()[3] for text in texts if text.startswith("Most total throughput")]
    assert winners == ["plain", "chat"]
    assert "ISL 64, OSL 8, turns=1: 2 points" in texts and "ISL 64, OSL 8, turns=4: 2 points" in texts


def test_a_layout_with_one_image_does_not_turn_old_against_new_into_all_against_the_first():
    texts = said(made_up("sweep", layouts([OLD, NEW])), where=f'label != "{LAST}"')
    assert [text.split()[0] for text in texts if " against " in text and "no clear change" in text] == ["TP4", "TP8"]
    assert "The comparisons leave out 4 points." in texts


@pytest.mark.slow
def test_an_experiment_is_held_against_its_own_point_takes_no_headline_and_can_be_left_out():
    run = made_up("sweep", layouts([OLD, NEW], concurrency=(2, 4)).with_({"load.isl": 32, "load.osl": 8}))
    point = run.results().filter(label="TP8 nightly-36768d1", concurrency=4)[0]
    run.rerun(point.id, set={"deployment.engine.args.block-size": 32}).wait(60, progress=False)
    (copy,) = run.results().filter(lambda row: row.changed)
    faster = {name: 3 * point[name] for name in ("total_tokens_per_s_per_gpu", "interactivity_p90_tokens_per_s")}
    rewrite(copy, state="succeeded", error=None, metrics=faster, ci95=point.ci95, warnings=[])
    texts = said(run.path)
    assert texts[1].startswith("Most total throughput: TP4 nightly")
    assert "block-size=32 at concurrency 4 does better" in texts[1] and texts[1].endswith("from rerun --set.")
    assert [item.a for item in sb.compare(run).contests if item.b == copy.label] == [point.label]
    assert len([text for text in texts if text.endswith("no clear change.")]) == 3
    assert "+200.0%" in line_with("block-size=32 against TP8 nightly-36768d1", texts)
    rewrite(copy, state="failed", error=error("crash", "worker-0 exited."), metrics={})
    texts = said(run.path)
    assert texts[1].startswith("Most total throughput") and line_with("The experiment", texts).endswith("crash.")
    assert not any(text.startswith(copy.label) for text in said(run.path, where=f'label != "{copy.label}"'))


@pytest.mark.slow
def test_the_failure_of_a_superseded_point_is_shown():
    run = made_up("lost", bench(), lambda _: None)
    run.rerun(set=simulate("speed=2")).wait(60, progress=False)
    texts = said(run)
    assert "failed, out_of_memory. A rerun with other settings superseded it" in texts[0]
    assert any("worker-0 ran out of memory." in text for text in texts)


@pytest.mark.slow
def test_a_rerun_that_failed_after_a_success_is_shown():
    run = made_up("sweep", bench({"load.concurrency": [2]}))
    row = run.results()[0]
    run.rerun(row.id).wait(60, progress=False)
    rewrite(row, attempt=2, state="failed", error=error("crash", "worker-0 exited with 9."))
    texts = said(run.path)
    assert texts[0].startswith("TP1 at concurrency 2: a rerun ended as failed, crash.")
    assert f"{row.id}: worker-0 exited with 9." in texts


def test_an_invalid_point_is_called_invalid_and_its_metrics_are_struck_out():
    run = made_up("sweep", layouts([OLD, NEW]))
    row = run.results().filter(label=LAST)[0]
    rewrite(row, state="invalid", error=error("short", "Responses were short."))
    texts = said(run.path)
    assert "failed" not in " ".join(texts) and "invalid" in texts
    assert f"~~{show(row.total_tokens_per_s)}~~" in sb.report(run.path, format="md").read_text()


def test_a_search_that_failed_is_not_listed_at_its_upper_bound():
    search = {"where": "ttft_p90_ms <= 100", "concurrency": {"max": 777}}
    texts = said(
        made_up("search", bench({"load.concurrency": None, "load.requests": None}, search=search), lambda _: None)
    )
    assert texts[0] == "TP1 in its search: failed, out_of_memory."
    assert "777" not in texts and not any("concurrency 777" in text for text in texts)


def test_two_runs_with_different_engines_get_different_labels_and_no_regression():
    vllm = made_up("monday", bench())
    sglang = made_up("tuesday", bench({"deployment.engine.kind": "sglang"}), lambda point: curve(point, 0.5))
    texts = said(vllm, sglang)
    assert "TP1 vllm" in texts and "TP1 sglang" in texts
    assert "worse at" in line_with("tuesday TP1 sglang against monday TP1 vllm", texts)
    assert not any("egression" in text for text in texts)


@pytest.mark.parametrize(
    ("change", "reason"),
    [({"load.concurrency": [16]}, "load.concurrency: 8 in A; 16 in B."), ({"load.isl": 999}, "999 in B.")],
)
def test_runs_that_share_no_point_say_how_they_differ(change, reason):
    first = bench({"load.concurrency": [8]})
    texts = said(made_up("monday", first), made_up("tuesday", first.with_(change)))
    assert texts[0].startswith("Nothing to compare") and texts[1].endswith(reason)


def test_a_rehearsal_and_a_real_run_say_why_they_are_not_compared():
    assert "one is a rehearsal" in said(made_up("real", layouts(), real=True), made_up("mock", layouts()))[0]


def test_a_limit_gives_the_best_point_within_it_and_hides_no_regression():
    run = sweep_with_a_regression(lengths=(1024,))
    limit = "tpot_p90_ms <= 14"
    best, texts = run.results().best(limit), texts_of(sb.report(run, format="md", where=limit))
    assert f"leaves out {24 - len(run.results().where(limit))} of 24 points" in texts[2]
    assert texts[3].startswith(f"Regression: {LAST}")
    assert f"{best.label} at {best.load_label}" in line_with("Most total throughput", texts)
    assert LAST not in texts  # None of its points is a row of the results.


def test_a_level_names_the_winner_and_the_metric_that_compare_reads():
    run = made_up("sweep", layouts(), collapsing)
    (level, _) = sb.compare(run, at=LEVEL).levels
    assert f"TP4 gives the most: {show(level.change.a)} tokens/s/GPU" in said(run, at=LEVEL)[1]


def test_a_loss_at_a_level_is_a_regression_also_where_the_runs_share_no_load():
    old = made_up("monday", layouts(concurrency=(8, 128)))
    new = made_up(
        "tuesday", layouts(concurrency=(4, 256)), lambda point: curve(point, 0.7 if point.label == "TP8" else 1)
    )
    first = said(old, new, at=LEVEL)[0]
    assert first.startswith("Regression: tuesday TP8 against monday TP8") and "At interactivity p90 = 40" in first


def test_at_a_rate_a_longer_latency_is_a_regression():
    recipe = bench({"load.rate": 5, "load.concurrency": [64]})
    texts = said(made_up("monday", recipe), made_up("tuesday", recipe, lambda point: curve(point, 0.5)))
    assert "TTFT p90 +100.0%; worse" in texts[0] and "TPOT p90 +100.0%; worse" in texts[1]


def test_a_price_counts_the_gpus_that_the_job_held():
    run = made_up("sweep", bench({"deployment.workers.tp": 4}))
    row = run.results()[0]
    rewrite(row, gpus_held=8)
    texts = said(run.path, price=2.5)
    dollars = 8 * 2.5 / 3600 / row.output_tokens_per_s * 1e6
    assert f"a million output tokens for ${show(dollars)}" in line_with("Cheapest", texts)
    assert "the 8 GPUs that the job held" in " ".join(texts)
    assert said(run.path, price=2.5, where=f"dollars_per_million_output_tokens < {dollars * 1.01}")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"where": "tpot_p90_ms < 1"}, "The nearest is TP8 at concurrency 8"),
        ({"where": "isl == 5"}, "The points have isl 1,024"),
        ({"where": "total_tokens_per_dollar > 1"}, "was not measured"),
        ({"where": "tpot_p9_ms < 1"}, "Did you mean"),
        ({"where": ""}, "The condition"),
        ({"at": "tpot_p90_ms=5000"}, "TP4: its frontier has tpot_p90_ms from"),
        ({"at": "itl_p90_ms=5"}, "itl_p90_ms was not measured"),
        ({"at": "fast"}, "write METRIC=NUMBER"),
        ({"price": 0}, "a number above 0"),
        ({"price": float("nan")}, "a number above 0"),
        ({"format": "pdf"}, '"html" or "md"'),
    ],
)
def test_an_option_that_can_give_nothing_says_why_and_writes_no_file(options, reason):
    run = made_up("sweep", layouts(concurrency=(8, 32)))
    with pytest.raises(sb.InputError, match=reason):
        sb.report(run, **options)
    assert not list(run.path.glob("report*"))


def test_a_price_for_a_run_without_results_says_why():
    with pytest.raises(sb.InputError, match="No point has succeeded"):
        sb.report(made_up("lost", bench(), lambda _: None), price=2)


@pytest.mark.parametrize("name", ["<img src=x> | *a* `b` ![c](d)", "1. _one_ & ~~two~~", "- $x$ <b>"])
def test_a_users_text_stays_text_in_both_forms(name):
    run = made_up("odd", bench(variants={"plain": {}, name: {"load.seed": 3}}))
    rewrite(run.results()[1], state="failed", metrics={}, error=error("crash", "```\n<img src=y>\n# boom"))
    for path in (sb.report(run.path, out="r.html"), sb.report(run.path, out="r.md")):
        assert f"{name} (failed)" in texts_of(path)
        assert line_with(f"{name} against plain", texts_of(path)).startswith(name)
        assert not tags_of(path) & {"img", "em", "b", "s", "ol"}


@pytest.mark.slow
def test_the_command_takes_its_format_from_the_files_name_and_has_the_options():
    run = made_up("sweep", layouts())
    cli("report", run.path, "-o", "pr/x.md", "--where", "concurrency < 512", "--at", LEVEL, "--price", "2").ok()
    text = (run.path.parent / "pr/x.md").read_text()
    assert text.startswith("## sweep") and all(
        words in text for words in ("leaves out 3", "gives the most", "Cheapest")
    )
