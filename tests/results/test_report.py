"""The report, in a real browser."""

import contextlib
import shutil

import pytest
from playwright.sync_api import sync_playwright

import slurm_bench as sb
from tests.support import bench, copies_of, need, rehearse, simulate

pytestmark = pytest.mark.xdist_group("ab")


@contextlib.contextmanager
def opened(path):
    need(shutil.which("chromium"), "chromium")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        ).new_page()
        trouble = []
        page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
        page.on("pageerror", lambda error: trouble.append(str(error)))
        page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        page.on(
            "request",
            lambda request: (
                request.url != path.as_uri()
                and not request.url.startswith(("data:", "blob:"))
                and trouble.append(request.url)
            ),
        )
        page.goto(path.as_uri())
        yield page
        assert trouble == []


def sorted_by(page, heading):
    table = page.locator("table.sortable").first
    column = table.locator("th").all_inner_texts().index(heading) + 1
    table.locator("th").nth(column - 1).click()
    return [
        float(cell.partition(" ±")[0].replace(",", ""))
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
        point = page.locator("#chart-0 .scatterlayer .point").first
        point.scroll_into_view_if_needed()
        point.hover(force=True)
        assert "ISL 256, OSL 48, 1 GPU" in page.locator("#chart-0 .hovertext").text_content()
        rising = sorted_by(page, "Total throughput (tokens/s)")
        assert rising == sorted(rising) == sorted_by(page, "Total throughput (tokens/s)")[::-1]
        assert "vllm serve org/model" in page.locator("details").first.text_content()


def test_a_report_of_1000_points_stays_usable(tmp_path):
    with opened(sb.report(copies_of(rehearse(), 1000, tmp_path / "many"))) as page:
        assert page.locator("#chart-0 .scatterlayer .point").count() >= 1000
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
