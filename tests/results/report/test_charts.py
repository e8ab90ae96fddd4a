"""The charts that need no browser: the Markdown's pictures and the notebook's plots."""

import re
import struct
from urllib.parse import unquote

import pytest

import slurm_bench as sb
from tests.helpers.made_up import curve, layouts, made_up, nights
from tests.helpers.reported import collapsing, rendered, sweep_with_a_regression
from tests.helpers.support import bench

pytestmark = pytest.mark.slow


@pytest.fixture
def drawn_axes(monkeypatch):
    """The axes of each picture that is saved."""
    from matplotlib.figure import Figure

    found, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda self, *a, **k: (found.append(self.axes[0]), save(self, *a, **k)))
    return found


def test_the_markdown_links_to_a_picture_of_each_workload_beside_it():
    path = sb.report(sweep_with_a_regression(lengths=(1024, 8192)), out="pull request/my (new) report.md")
    links = re.findall(r'<img src="([^"]+)"', rendered(path))
    assert [unquote(link) for link in links] == [f"my (new) report-chart-{number}.png" for number in (1, 2)]
    width, height = struct.unpack(">II", (path.parent / unquote(links[1])).read_bytes()[16:24])
    assert width > 1000 and height > 500


def test_the_picture_joins_only_the_frontier_and_takes_a_label_as_text(drawn_axes):
    name = r"_$\nonsense{$"
    run = made_up("sweep", bench({"load.concurrency": [8, 128, 512]}, variants={name: {}}), collapsing)
    sb.report(run, format="md")
    joined, apart = drawn_axes[0].lines
    assert list(joined.get_ydata()) == [row.total_tokens_per_s_per_gpu for row in run.results()[:2]]
    assert (len(apart.get_ydata()), apart.get_linestyle()) == (1, "None")
    assert [text.get_text().strip() for text in drawn_axes[0].get_legend().texts] == [f"{name}, 1 GPU"]


def test_a_history_comes_with_its_picture(drawn_axes):
    sb.report(nights("nights", 7, slower_from=4), history=True, format="md")
    assert drawn_axes[0].get_title("left") == "SIMULATED: Total throughput over 7 runs"
    assert any(re.fullmatch(r"-\d+\.\d%", text.get_text()) for text in drawn_axes[0].texts)


def test_the_notebooks_plot_joins_only_the_frontier():
    results = made_up("sweep", layouts(), collapsing).results().filter(label="TP4")
    line, apart = results.plot().data
    assert line.text == ("8", "32", "128")
    assert (apart.text, apart.mode, apart.marker.symbol) == (("512",), "markers+text", ("circle-open",))
    assert len(results.plot_latency().data[0].x) == 4


def test_the_notebooks_plot_draws_a_series_apart_for_each_workload():
    recipe = bench({"load.concurrency": [8, 32]}, sweep={"load.isl": [64, 128]})
    names = [trace.name for trace in made_up("sweep", recipe, curve).results().plot().data]
    assert len(names) == 2 and "ISL 64" in names[0] and "ISL 128" in names[1]


def test_a_file_that_ends_in_png_gets_the_chart_alone():
    path = sb.report(sweep_with_a_regression(lengths=(1024, 8192)), out="charts/frontier.png")
    assert sorted(file.name for file in path.parent.iterdir()) == ["frontier-chart-2.png", "frontier.png"]
    assert path.read_bytes().startswith(b"\x89PNG")
