import csv
import io
import shutil

import pytest

import slurm_bench as sb
from tests.helpers.made_up import NEW, OLD, curve, layouts, made_up
from tests.helpers.support import RELEASED, cli

pytestmark = pytest.mark.slow


@pytest.fixture
def run():
    return made_up("sweep", layouts(), lambda point: None if point.concurrency == 512 else curve(point))


def test_a_row_says_what_it_is_and_when_and_where_it_ran(run):
    row = cli("results", run.path, "--json").json[0]
    about = [row[key] for key in ("label", "started", "cluster", "image")]
    assert about == ["TP4", "2026-09-21T14:23:20+00:00", "local", OLD]
    assert "Interactivity p90" in run.results()[0]._repr_html_() and "SIMULATED" in run.results()[0]._repr_html_()


def test_a_run_of_the_first_format_gets_its_labels_when_it_is_read():
    shutil.copytree(RELEASED / "format-1", "old")
    assert [row.label for row in sb.Run.open("old").results()] == ["TP1", "TP1"]


def test_the_default_columns_follow_what_was_measured(run):
    extra = {"goodput_requests_per_s": 77.7, "total_tokens_per_dollar": 1234567.0}
    plain, priced = (
        cli("results", each.path).out for each in (run, made_up("b", layouts(), lambda p: curve(p) | extra))
    )
    assert "tok/s/user" in plain and "Goodput" not in plain and "tok/$" not in plain
    assert "77.7" in priced and "1,234,567" in priced and max(map(len, priced.splitlines())) <= 80


def test_chosen_columns_are_the_same_in_every_form(run):
    names = "label, concurrency,deployment.workers.ep,tpot_p90_ms"
    arguments = ("results", run.path, "--columns", names, "--where", "label == 'DEP8' and concurrency >= 128")
    rows = [["DEP8", 128, 8, 32.5], ["DEP8", 512, 8, None]]
    assert [list(row.values()) for row in cli(*arguments, "--json").json] == rows
    done = cli(*arguments, "--csv")
    assert list(csv.reader(io.StringIO(done.out)))[1:] == [["DEP8", "128", "8", "32.5"], ["DEP8", "512", "8", ""]]
    assert "SIMULATED" in done.err and "32.5" in cli(*arguments).out and "TTFT" not in cli(*arguments).out
    assert list(run.results().to_pandas(["label", "gpus"])) == ["label", "gpus"]


def test_more_columns_than_fit_follow_in_a_second_table(run):
    names = [f"{name}_{statistic}_ms" for name in ("ttft", "tpot", "e2e", "itl") for statistic in ("p50", "p90", "p99")]
    out = cli("results", run.path, "--columns", ",".join(names)).ok().out
    assert max(map(len, out.splitlines())) <= 80 and "ITL p99" in out and "TTFT p50" in out


@pytest.mark.parametrize(
    ("columns", "said"),
    [
        ("ttft_p95_ms", 'Did you mean "ttft_p9'),
        ("tp", "Did you mean deployment.workers.tp?"),
        ("deployment.engine.imag", 'Did you mean "deployment.engine.image"'),
        ("tokens/s", "ambiguous"),
        (",", "at least one column"),
    ],
)
def test_an_unknown_column_gets_the_near_names(run, columns, said):
    done = cli("results", run.path, "--columns", columns)
    assert done.code == 2 and said in done.err


def test_a_filter_or_a_plot_that_gives_nothing_says_why(run):
    rows = run.results()
    with pytest.raises(sb.InputError, match=r'Use where\("ttft_p99_ms <100"\)'):
        rows.filter(ttft_p99_ms="<100")
    assert "They have TP4, TP8, DEP8" in repr(rows.filter(label="TP2").succeeded())
    assert "They have " + OLD in rows.filter(image=NEW)._repr_html_()
    assert "The nearest is TP8 at concurrency 8, with tpot_p50_ms 11." in rows.where("tpot_p50_ms < 5").why_empty
    assert "It needs load.goodput" in cli("results", run.path, "--where", "goodput_requests_per_s > 1").out.replace(
        "\n ", ""
    )
    assert "price_per_gpu_hour" in rows.plot(y="total_tokens_per_dollar").layout.title.text
    assert "No point has succeeded" in rows.filter(concurrency=512).plot_latency().layout.title.text
