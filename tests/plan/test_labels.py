import pytest

import slurm_bench as sb
from tests.helpers.made_up import NEW, OLD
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
