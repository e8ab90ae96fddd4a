"""The report, in a real browser."""

import struct
from xml.etree import ElementTree

import pypdfium2
import pytest

import slurm_bench as sb
from slurm_bench.contract.results import show
from tests.helpers.browser import opened
from tests.helpers.made_up import NEW, OLD, curve, layouts, made_up, nights
from tests.helpers.reported import collapsing, error, rewrite, sweep_with_a_regression
from tests.helpers.support import bench, copies_of, rehearse, simulate

pytestmark = [pytest.mark.slow, pytest.mark.needs("chromium")]


def sorted_by(page, heading):
    table = page.locator("table.sortable").first
    column = table.locator("th").all_inner_texts().index(heading) + 1
    table.locator("th").nth(column - 1).click()
    return [
        float(cell.partition("±")[0].replace(",", ""))
        for cell in table.locator(f"td:nth-child({column})").all_inner_texts()
        if cell != "-"
    ]


def test_the_report_opens_offline_with_hover_and_sorting(ab):
    with opened(sb.report(ab)) as page:
        text = page.inner_text("body")
        assert all(
            part in text
            for part in ("SIMULATED", "HIP out of memory", "Crossover", "Telemetry", "Where the GPU time went")
        )
        point = page.locator("#results-chart-0 .scatterlayer .point").first
        point.scroll_into_view_if_needed()
        point.hover(force=True)
        assert "ISL 256, OSL 48, 1 GPU" in page.locator("#results-chart-0 .hovertext").text_content()
        rising = sorted_by(page, "Total throughput (tokens/s)")
        assert rising == sorted(rising) == sorted_by(page, "Total throughput (tokens/s)")[::-1]
        assert "vllm serve org/model" in page.locator("details").first.text_content()


def test_a_report_of_1000_points_stays_usable(tmp_path):
    with opened(sb.report(copies_of(rehearse(), 1000, tmp_path / "many"))) as page:
        assert page.locator("#results-chart-0 .scatterlayer .point").count() >= 1000
        assert len(values := sorted_by(page, "Concurrency")) == 1000 and values == sorted(values)


def test_an_all_failed_or_unfinished_run_still_gives_a_report():
    waiting = sb.Cluster.load("local").submit(bench(simulate("startup_s=300")), rehearse=True)
    try:
        with opened(sb.report(rehearse(simulate("fault=fabric")), waiting)) as page:
            assert "ibv_modify_qp" in page.inner_text("body") and "No point has succeeded yet" in page.inner_text(
                "body"
            )
    finally:
        waiting.cancel()


def drawn(page, chart="results-chart-0"):
    """The traces of a chart, by name."""
    return {trace["name"]: trace for trace in page.evaluate("id => document.getElementById(id).data", chart)}


def saved(page, form, title="against interactivity"):
    with page.expect_download() as download:
        page.locator("figure", has_text=title).first.get_by_role("button", name=form).click()
    return download.value.path().read_bytes()


def texts_in(svg, kind):
    """The texts within the groups of one class of a saved chart."""
    groups = ElementTree.fromstring(svg).iterfind(f".//*[@class='{kind}']")
    return [text for group in groups if (text := "".join(group.itertext()))]


def plot_sizes(page):
    sizes = "charts => charts.map(chart => [chart._fullLayout._size.w, chart._fullLayout._size.h])"
    return page.eval_on_selector_all(".chart", sizes)


@pytest.mark.parametrize("width", [1280, 800])
def test_the_answer_comes_first_and_no_legend_takes_a_plots_room(width):
    images = [f"registry.example/{name}/engine:{name * 8}" for name in ("alpha", "beta", "gamma", "delta")]
    with opened(sb.report(made_up("sweep", layouts(images))), width) as page:
        assert page.locator("#answer").bounding_box()["y"] < page.locator("#results").bounding_box()["y"] < 900
        assert "Most total throughput: TP4" in page.inner_text("#answer")
        assert page.locator("#results .legend button").count() == 12
        assert len(sizes := plot_sizes(page)) == 4 and all(w >= 450 and h >= 260 for w, h in sizes)
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_the_controls_choose_axes_percentile_lengths_and_series():
    recipe = layouts([OLD, NEW])
    run = made_up("sweep", recipe.with_(sweep={**recipe.sweep, "load.isl": [1024, 8192]}))
    rows, name = run.results().filter(label="TP8 nightly-36768d1"), "TP8 nightly-36768d1, 8 GPUs"
    short, long = rows.filter(isl=1024), rows.filter(isl=8192)
    with opened(sb.report(run)) as page:
        assert drawn(page)[name]["x"] == [row.interactivity_p90_tokens_per_s for row in short]
        assert drawn(page)["TP4 nightly-36768d1, 4 GPUs"]["text"] == ["8", "32", "128", "512"]
        page.select_option("[name=x]", "ttft_{p}_ms")
        page.select_option("[name=y]", "total_tokens_per_s")
        page.select_option("[name=p]", "p99")
        page.select_option("[name=view]", "ISL 8192, OSL 1024")
        line = drawn(page)[name]
        assert list(zip(line["x"], line["y"], strict=True)) == [(r.ttft_p99_ms, r.total_tokens_per_s) for r in long]
        assert drawn(page, "results-chart-2")[name]["y"] == [row.tpot_p99_ms for row in long]
        assert page.locator("#results-chart-0 .xtitle").text_content() == "TTFT p99 (ms)"
        best = run.results().filter(isl=8192).frontier("ttft_p99_ms", "total_tokens_per_s")
        assert drawn(page)["Pareto frontier"]["x"] == [row.ttft_p99_ms for row in best]
        page.get_by_role("button", name=name).click()
        assert name not in drawn(page) and len(drawn(page, "results-chart-1")) == 5


def test_a_layout_has_one_colour_across_runs_and_a_run_one_line_style():
    runs = [made_up(name, layouts([image])) for name, image in (("monday", OLD), ("tuesday", NEW))]
    with opened(sb.report(*runs)) as page:
        lines = {name: trace["line"] for name, trace in drawn(page, "results-chart-1").items()}
    old, new, other = (lines[f"{name}, 8 GPUs"] for name in ("TP8, monday", "TP8, tuesday", "DEP8, tuesday"))
    assert old["color"] == new["color"] != other["color"] and old["dash"] != new["dash"] == other["dash"]


def test_a_chart_is_saved_at_slide_size_with_its_title_and_legend():
    def figures(point):
        return curve(point) | {"goodput_requests_per_s": point.concurrency / 10}

    with opened(sb.report(made_up("sweep", layouts([OLD, NEW]), figures))) as page:
        png, svg = (saved(page, form, "Goodput against") for form in ("PNG", "SVG"))
    assert struct.unpack(">II", png[16:24]) == (1920, 1080)
    parts = ('width="1280" height="720"', "SIMULATED: Goodput against", "ISL 1024", "DEP8 nightly-36768d1")
    assert all(part in svg.decode() for part in parts)


def test_the_report_of_30_nights_opens_with_the_change():
    with opened(sb.report(nights("nights", 30, slower_from=18), history=True), 800) as page:
        assert "began with nightly-018" in page.inner_text("#answer") and '"6.14"' in page.inner_text("#answer")
        assert drawn(page, "history-chart-0")["TP8, concurrency 128"]["text"][18].startswith("-")
        page.select_option("#history [name=view]", "Concurrency 32")
        assert list(drawn(page, "history-chart-0")) == [f"{name}, concurrency 32" for name in ("TP4", "TP8", "DEP8")]
        assert len(drawn(page, "results-chart-1")) == 6 and all(w >= 450 and h >= 260 for w, h in plot_sizes(page))


def test_markup_in_a_label_stays_text_in_the_legend_and_on_the_slide():
    name = "</script><b onclick=alert(1)>x</b> & y"
    with opened(sb.report(made_up("odd", bench(variants={name: {}, "plain": {"load.seed": 3}})))) as page:
        assert page.locator("#results .legend button").first.inner_text().strip() == f"{name}, 1 GPU"
        with page.expect_download() as download:
            page.get_by_role("button", name="SVG").first.click()
        assert "&lt;b onclick" in download.value.path().read_text().replace("&#60;", "&lt;")


def test_the_pdf_has_every_row_and_every_workloads_charts_each_on_one_page():
    run = sweep_with_a_regression()
    with opened(sb.report(run)) as page:
        assert page.input_value("[name=view]") == "ISL 8192, OSL 1024"  # It has the regression.
        pdf = pypdfium2.PdfDocument(page.pdf(format="A4"))
    pages = [" ".join(one.get_textpage().get_text_bounded().split()) for one in pdf]
    text = " ".join(pages)
    for row in run.results():
        start = f"{row.label} {row.concurrency} {row.gpus} {show(row.output_tokens_per_s)} ± 0.5%"
        assert f"{start} {show(row.total_tokens_per_s)}" in text
    assert text.count(f"{show(run.results()[-1].tpot_p90_ms)} ± 0.5%") >= 1  # The last column is not cut off.
    titles, axes = (
        [one.count(words) for one in pages]
        for words in ("Total throughput against interactivity", "Interactivity p90 (output tokens/s/user) Total thr")
    )
    assert titles == axes and sum(titles) == 3


def test_the_chart_joins_only_the_frontier_and_marks_the_level():
    run = made_up("sweep", layouts(), collapsing)
    with opened(sb.report(run, at="tpot_p50_ms=20")) as page:
        traces = drawn(page)
        assert traces["TP4, 4 GPUs"]["x"] == [row.tpot_p50_ms for row in run.results().filter(label="TP4")[:3]]
        assert traces["TP4, 4 GPUs, dominated"]["marker"]["symbol"] == ["circle-open"]
        assert page.locator("#results-chart-0 .shapelayer path").count() == 1
        assert len(drawn(page, "results-chart-1")["TP4, 4 GPUs"]["x"]) == 4


def test_what_is_saved_has_the_zoom_and_the_series_that_are_on_the_screen():
    with opened(sb.report(made_up("sweep", layouts()))) as page:
        button = page.get_by_role("button", name="DEP8, 8 GPUs")
        button.press("Enter")
        assert button.evaluate("button => button === document.activeElement")
        numbers = page.locator("#results-chart-0 .textpoint").all_text_contents()
        assert numbers.count("512") == 2
        whole = saved(page, "SVG")
        assert texts_in(whole, "legendtext") == ["TP4, 4 GPUs", "TP8, 8 GPUs"]
        assert texts_in(whole, "textpoint").count("512") == 2
        area = page.locator("#results-chart-0 .nsewdrag")
        area.drag_to(area, source_position={"x": 300, "y": 20}, target_position={"x": 700, "y": 200}, force=True)
        page.wait_for_function("document.querySelector('figcaption small').textContent.includes('zoomed in')")
        low, high = page.evaluate("document.getElementById('results-chart-0').layout.xaxis.range")
        ticks = list(map(float, texts_in(saved(page, "SVG"), "xtick")))
    assert low <= min(ticks) < max(ticks) <= high < max(map(float, texts_in(whole, "xtick")))


def test_a_legend_of_42_series_is_saved_whole():
    images = 14
    recipe = layouts([f"registry.example/engine:build-{number}" for number in range(images)], concurrency=(8, 32))
    with opened(sb.report(made_up("sweep", recipe))) as page:
        page.set_content(saved(page, "SVG").decode())
        picture, entries = page.locator("svg").bounding_box(), page.locator(".legendtext")
        last, frame = entries.last.bounding_box(), page.locator(".legend .bg").bounding_box()
        assert entries.count() == 3 * images + 1
        assert last["y"] + last["height"] <= frame["y"] + frame["height"] <= picture["y"] + picture["height"]
        assert last["x"] + last["width"] <= picture["x"] + picture["width"]


def test_a_search_with_two_clauses_reads_at_390_pixels():
    load = {"isl": 32, "osl": 8, "concurrency": None, "requests": "${{ 3 * concurrency }}"}
    search = {"where": "tpot_p50_ms <= 500 and ttft_p50_ms <= 5000", "concurrency": {"max": 4}}
    with opened(sb.report(rehearse({"load": load, "search": search})), 390) as page:
        assert page.locator("#search-0 .chart").count() == 3
        assert all(width >= 270 and height >= 200 for width, height in plot_sizes(page))
        assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_an_invalid_row_sorts_last_in_both_directions():
    run = made_up("sweep", layouts())
    rewrite(run.results().best(), state="invalid", error=error("short", "Responses were short."))
    with opened(sb.report(run.path)) as page:
        for _ in ("ascending", "descending"):
            sorted_by(page, "Total throughput (tokens/s/GPU)")
            assert "(invalid)" in page.locator("table.sortable").first.locator("tr").last.inner_text()


def test_the_numbers_beside_the_points_come_back_with_a_series_that_was_hidden():
    with opened(sb.report(made_up("sweep", layouts([OLD, NEW])))) as page:
        numbers = page.locator("#results-chart-0 .textpoint text")
        at_first = numbers.all_text_contents()
        for _ in ("hide", "show"):
            page.locator("#results .legend button").last.click()
        assert numbers.all_text_contents() == at_first
