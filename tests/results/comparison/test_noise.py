"""The gate and the history on seeded nights, in which each server start is a little faster or slower."""

import random
from dataclasses import replace

import pytest

import slurm_bench as sb
from slurm_bench.results import reading
from slurm_bench.results.comparison import differences, noise
from slurm_bench.results.comparison.compare import compare
from slurm_bench.results.history import history
from slurm_bench.results.result import Result
from slurm_bench.results.table import Results
from tests.helpers.made_up import curve, made_up
from tests.helpers.support import bench, cli

LOADS = [8, 16, 32, 64, 128]
RECIPE = {"sweep": {"deployment.workers.tp": [1, 2, 4, 8]}, "name": "nightly"}


class Nights:
    """Runs of 4 layouts and 5 loads. Two are on disk, and each night's figures are drawn in memory."""

    def __init__(self, seed, drift, interval=0.01, server_starts=1):
        recipe = bench({"load.concurrency": LOADS, "load.starts": server_starts}, **RECIPE)
        self.sides = [made_up(name, recipe, noise=interval).results() for name in ("old", "new")]
        self.draw, self.drift, self.interval = random.Random(seed), drift, interval

    def night(self, side=0, slow_layout=None):
        speeds = {}

        def drawn(row):
            start = speeds.setdefault(row["job"], self.draw.gauss(1, self.drift))
            factor = start * self.draw.gauss(1, self.interval / 2) * (0.9 if row["label"] == slow_layout else 1)
            result = row.stored_attempt.result
            scaled = {name: value * factor for name, value in result.metrics.items()}
            return Result(
                row.directory, replace(row.stored_attempt, result=replace(result, metrics=scaled)), row.membership
            )

        return Results(reading.merge_starts([drawn(start) for row in self.sides[side] for start in row.each_start]))

    def share_that_fails(self, trials, slow_layout=None, earlier=0):
        failed = 0
        past = [self.night() for _ in range(earlier + trials)] if earlier else []
        for trial in range(trials):
            known = past[trial : trial + earlier]
            found = compare(self.night(0), self.night(1, slow_layout), fail_on="3%", earlier=known)
            failed += any(f" {slow_layout} " in line if slow_layout else True for line in found.regressions)
        return failed / trials


@pytest.fixture(autouse=True)
def without_reading_files(monkeypatch):
    """What differs between two points is read from disk, and plays no part in these verdicts."""
    for name in ("differing_settings", "over_time"):
        monkeypatch.setattr(differences, name, lambda a, b: {})


@pytest.mark.parametrize(
    ("chance", "freedom", "expected"),
    [(0.025, 1, 12.706), (0.025, 2, 4.303), (0.025, 5, 2.571), (0.001, 10, 4.144), (0.025, None, 1.960)],
)
def test_deviations_are_those_of_the_tables(chance, freedom, expected):
    assert noise.critical_value(chance, freedom) == pytest.approx(expected, abs=0.001)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("drift", "more", "earlier"),
    [(0.015, {}, 0), (0.02, {}, 0), (0.015, {"interval": 0.03}, 0), (0.015, {"server_starts": 3}, 0), (0.015, {}, 10)],
)
def test_at_most_1_unchanged_night_in_20_fails_the_gate(drift, more, earlier):
    assert Nights(1, drift, **more).share_that_fails(100, earlier=earlier) <= 0.05


@pytest.mark.slow
@pytest.mark.parametrize(("more", "earlier"), [({}, 0), ({"interval": 0.03}, 0), ({"server_starts": 2}, 0), ({}, 10)])
def test_the_gate_finds_a_drop_of_a_tenth_in_one_layout_9_times_in_10(more, earlier):
    assert Nights(2, 0.015, **more).share_that_fails(100, "TP4", earlier) >= 0.9


@pytest.mark.slow
def test_starts_that_differ_by_more_than_the_default_are_measured_and_raise_no_false_alarms():
    assert Nights(3, 0.05, server_starts=3).share_that_fails(60) <= 0.05


@pytest.mark.slow
def test_repeats_on_one_start_name_no_winner_between_equal_servers():
    nights = Nights(4, 0.02, interval=0.004)
    pairs = [
        pair for _ in range(150) for one in compare(nights.night(0), nights.night(1)).contests for pair in one.pairs
    ]
    assert sum(pair.winner is not None for pair in pairs) / len(pairs) <= 0.05


def changes_in(nights, slow_from=None):
    run = nights.sides[0][0].directory
    runs = [(run, nights.night(0, "TP4" if slow_from and night >= slow_from else None)) for night in range(30)]
    return [(track.label, shift) for track in history.history("nightly", runs, None).series for shift in track.changes]


@pytest.mark.slow
@pytest.mark.parametrize("drift", [0.01, 0.015, 0.02])
def test_at_most_1_history_of_30_nights_in_20_shows_a_false_change(drift):
    nights = Nights(5, drift)
    assert sum(bool(changes_in(nights)) for _ in range(40)) <= 2


@pytest.mark.slow
@pytest.mark.parametrize("night", [3, 27])
def test_a_history_finds_a_drop_of_a_tenth_in_one_layout_9_times_in_10(night):
    nights = Nights(6, 0.015)
    found = [
        [label for label, shift in changes_in(nights, night) if shift.lasting and shift.change < 0] for _ in range(10)
    ]
    assert sum(labels == ["TP4"] * 5 for labels in found) >= 9


def verdict_of(*runs):
    return " ".join(cli("compare", *runs).ok().out.split())


@pytest.mark.slow
def test_the_verdict_names_where_the_noise_between_starts_comes_from():
    draw = random.Random(7)

    def night(name, number, **settings):
        recipe = bench(settings, name="nightly")
        return made_up(name, recipe, lambda point: curve(point, draw.gauss(1, 0.04)), number).path

    runs = [night(f"runs/n{number}", number) for number in range(25)]
    assert "is assumed to be 2.0% (the default; set load.starts" in verdict_of(runs[0], runs[1])
    assert "from the benchmark's earlier runs" in verdict_of(runs[0], runs[-1])
    (pair,) = sb.compare(runs[0], runs[-1]).contests[0].pairs
    assert 0.025 < pair.changes["total_tokens_per_s_per_gpu"].spread.starts.deviation < 0.06
    repeated = [night(f"repeated/{name}", 0, **{"load.starts": 3}) for name in "ab"]
    assert "over load.starts" in verdict_of(*repeated)
    assert "measured on one server start" in verdict_of(runs[0], runs[0])


@pytest.mark.slow
def test_the_changes_of_a_tuning_session_are_not_taken_for_noise():
    speeds = [1, 2, 0.8, 1.4, 0.7, 1.6, 1.1, 0.8]
    for number, speed in enumerate(speeds):
        recipe = bench({"deployment.engine.env.SPEED": str(number)}, name="tuning")
        made_up(f"runs/t{number}", recipe, lambda point, speed=speed: curve(point, speed), number)
    assert len(sb.compare("runs/t6", "runs/t7", fail_on="3%").regressions) == 1
    assert sb.history("tuning").series[0].noise == pytest.approx(0.02, abs=0.001)
