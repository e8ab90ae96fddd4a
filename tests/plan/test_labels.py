import re
from pathlib import Path

import pytest

import slurm_bench as sb
from slurm_bench.run.rerunning.superseding import series_membership
from tests.helpers import interleaving
from tests.helpers.made_up import NEW, OLD, SIX_FLAGS, made_up, six_flags
from tests.helpers.support import SPLIT, bench, cli

IMAGE = "deployment.engine.image"


def labels(*changes, **fields):
    return list(dict.fromkeys(point.label for point in sb.Cluster().plan(bench(*changes, **fields)).points))


@pytest.mark.parametrize(
    ("workers", "label"),
    [
        ({"tp": 8}, "TP8"),
        ({"dp": 8, "ep": 8}, "DEP8"),
        ({"tp": 8, "ep": 8}, "TEP8"),
        ({"dp": 4}, "DP4"),
        ({"tp": 2, "dp": 4, "ep": 8}, "TP2DP4EP8"),
        ({"tp": 4, "pp": 2}, "TP4PP2"),
        ({"tp": 4, "count": 2}, "2xTP4"),
    ],
)
def test_a_lone_series_is_called_by_its_layout(workers, label):
    assert labels({"deployment.workers": workers}) == [label]


@pytest.mark.parametrize(
    ("sweep", "expected"),
    [
        ({}, ["1P2D TP8"]),
        ({"deployment.prefill.count": [1, 2], "load.isl": [64, 128]}, ["1P2D", "2P2D"]),
        ({"deployment.decode": [{"tp": 8}, {"tp": 1, "dp": 8, "ep": 8}]}, ["TP8", "TP8/DEP8"]),
        ({IMAGE: [OLD, NEW], "deployment.decode.tp": [8]}, ["nightly-2afa3f7", "nightly-36768d1"]),
        ({IMAGE: [f"a/b:v0.5.12-rocm720-mi35x-{day}" for day in (20260519, 20260601)]}, ["20260519", "20260601"]),
        ({IMAGE: ["a/stock:1", "a/patched:1"]}, ["stock:1", "patched:1"]),
        ({IMAGE: ["one/engine:1", "two/engine:1"]}, ["one/engine:1", "two/engine:1"]),
        ({"deployment.transfer": ["mori", "mooncake"]}, ["mori", "mooncake"]),
        ({"deployment.decode.args.stream-interval": [1, 9]}, ["decode.stream-interval=1", "decode.stream-interval=9"]),
        ({"deployment.engine.args.x": ["y" * 40 + end for end in "12"]}, [f"x={'y' * 29}...{n}" for n in ("", " #2")]),
    ],
)
def test_a_label_holds_only_what_differs(sweep, expected):
    assert labels(SPLIT, sweep=sweep) == expected


def test_a_variant_keeps_its_name_and_gets_what_the_name_does_not_say():
    found = dict.fromkeys(point.label for point in sb.Cluster().plan("dsr1-fp4-mi355x-disagg").points)
    assert list(found) == ["1P2D tp8", "1P2D tp8-mtp", "1P1D dep8", "1P1D dep8-mtp"]
    assert labels(variants={"small": {}, "large": {"deployment.workers.tp": 8}}) == ["small TP1", "large TP8"]


@pytest.mark.slow
def test_only_takes_a_label_which_stays_as_in_the_whole_sweep():
    bench(SPLIT, sweep={"deployment.prefill.count": [1, 2]}).to_yaml("splits.yaml")
    assert [point["label"] for point in cli("plan", "splits.yaml", "--only", "2P*", "--json").json["points"]] == [
        "2P2D"
    ]
    assert 'Did you mean "1P2D"' in cli("plan", "splits.yaml", "--only", "1P2").err


def test_many_swept_flags_are_labelled_by_their_values_with_one_key():
    points = sb.Cluster().plan(six_flags()).points
    assert len({point.label for point in points}) == 64 and points[0].label == "128/8192/0.85/auto/16/true"
    assert {point.label_key for point in points} == {f"Each series is named by its {' / '.join(SIX_FLAGS)}."}


def test_values_that_are_too_long_together_are_numbered():
    sweep = {f"deployment.engine.args.{name}": [f"{name * 19}{end}" for end in "12"] for name in "xyz"}
    last = sb.Cluster().plan(bench(sweep=sweep)).points[-1]
    assert (last.label, last.label_key) == ("cfg8", f"cfg8 means x={'x' * 19}2 y={'y' * 19}2 z={'z' * 19}2.")


def test_a_shortened_label_selects_in_both_its_forms():
    assert len(sb.Cluster().plan(six_flags(), only="128/*").points) == 32
    assert len(sb.Cluster().plan(six_flags(), only="*block-size=16*").points) == 32
    run = made_up("run", six_flags(varied=4))
    assert len(run.directory.find_points("*kv-cache-dtype=fp8")) == len(run.directory.find_points("*/fp8")) == 8
    assert len(run.results().filter(label="max-num-seqs=128 *")) == 8


def test_plots_comparisons_and_the_report_have_the_key():
    run = made_up("run", six_flags(varied=4))
    shown = [run.results().plot().layout.title.text, repr(sb.compare(run)), run.results()._repr_html_()]
    shown.append(sb.report(run, out="report.md").read_text())
    assert all("max-num-seqs / max-num-batched-tokens" in text for text in shown)


def test_a_swept_null_is_called_the_default():
    assert labels(sweep={"deployment.engine.args.block-size": [None, 32]}) == ["block-size=default", "block-size=32"]


@pytest.mark.parametrize(
    ("settings", "label"),
    [
        ({"deployment.workers.tp": 1}, r"TP2 tp=1"),
        (
            {"deployment.workers.count": 2, "deployment.workers.tp": 1},
            r"TP2( tp=1| workers.count=2){2}",
        ),
        ({"deployment.engine.args.block-size": None}, r"TP2 block-size=default"),
        ({f"deployment.engine.args.{name}": values[0] for name, values in SIX_FLAGS.items()}, r"TP2 set-\w{6}"),
    ],
)
def test_a_reruns_label_names_what_it_changed(settings, label, monkeypatch):
    interleaving.install(monkeypatch)
    recipe = bench({"deployment.workers.tp": 2, "deployment.engine.args.block-size": 64})
    run = sb.Cluster(workdir=str(Path("workdir").resolve())).submit(recipe, rehearse=True)
    copy = run.rerun(run.cancel().points[0].id, set=settings).resubmitted[0]
    assert re.fullmatch(label, series_membership(run.directory, copy).label)
