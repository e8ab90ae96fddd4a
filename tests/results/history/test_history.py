import random
from pathlib import Path

import pytest

import slurm_bench as sb
from slurm_bench.results.comparison import noise
from slurm_bench.results.history import changepoints
from tests.helpers.made_up import NEW, OLD, curve, layouts, made_up, nights, paced
from tests.helpers.support import bench, cli, rehearse

pytestmark = pytest.mark.slow


def found_in(values):
    return [
        (step.at, step.is_lasting) for step in changepoints.find(values, noise.from_gaps(noise.relative_gaps(values)))
    ]


def test_it_names_the_first_run_of_a_lasting_change_and_what_differed_but_no_bad_night():
    found = cli("history", nights("nights", 30, slower_from=18, spike_at=7), "--json").ok().json
    assert [run["run"] for run in found["runs"]] == [f"nightly-{night:03}" for night in range(30)]
    changed = [(track["label"], change) for track in found["series"] for change in track["changes"]]
    assert [(label, change["run"], change["lasting"]) for label, change in changed] == [
        ("TP8", "nightly-018", True)
    ] * 2
    assert changed[0][1]["change"] == pytest.approx(-0.1, abs=0.01)
    assert changed[0][1]["differs"] == {"deployment.engine.image": [OLD, NEW], "driver": ["6.12", "6.14"]}
    out = cli("history", "nights/nightly-003", "--metric", "ttft_p90_ms").ok().out
    assert "began with nightly-018" in out and "TP8 at concurrency 32: +1" in out
    history = sb.history("nights")
    assert "nightly-018" in history._repr_html_() and len(history.plot().data) == 6


def test_steps_in_seeded_noise_are_found_where_they_are_and_noise_alone_seldom_makes_one():
    draw = random.Random(1)
    quiet = [[draw.gauss(100, 2) for _ in range(60)] for _ in range(200)]
    assert sum(any(lasting for _, lasting in found_in(values)) for values in quiet) <= 10
    stepped = [[value * (0.85 if 20 <= at < 40 else 1) for at, value in enumerate(values)] for values in quiet]
    assert sum([at for at, lasting in found_in(values) if lasting] == [20, 40] for values in stepped) >= 190


def test_a_slow_drift_is_found_and_last_nights_drop_is_not_yet_lasting():
    assert found_in([100 - night / 10 for night in range(40)])[0][1]
    assert found_in([100, 101, 100, 99, 100, 90]) == [(5, False)]


def test_a_point_that_stops_succeeding_is_a_change_and_a_new_digest_under_one_tag_is_named():
    recipe = layouts(concurrency=[8], name="nightly")
    for night in range(6):
        provenance = {"images": {OLD: {"digest": f"engine@sha256:{'ab'[night >= 3] * 64}"}}}
        figures = curve if night < 3 else lambda point: None if point.label == "TP8" else curve(point, 1.1)
        made_up(f"runs/n{night}", recipe, figures, night, provenance=provenance, real=True)
    made_up("runs/rehearsal", recipe, night=7)
    (event,) = sb.history("nightly").events
    assert sb.history("nightly").notes == ["Left out: 1 rehearsal."]
    assert "began with n3" in event.headline and "TP8 at concurrency 8: fails." in event.moves
    assert event.differs == [f'images.{OLD}.digest: "sha256:{"a" * 64}" -> "sha256:{"b" * 64}"']


def test_at_a_rate_it_follows_latency_and_tells_when_the_rate_is_no_longer_sustained():
    recipe = bench(sweep={"load.rate": [2, 4]}, name="nightly")
    for night in range(6):
        speed = 0.2 if night >= 3 else 1
        made_up(
            f"runs/n{night}",
            recipe,
            lambda point, speed=speed: paced(point, speed),
            night,
            overloaded=lambda point, speed=speed: speed < 1 and point.load.rate == 4,
        )
    found = sb.history("nightly")
    (event,) = found.events
    assert "A lasting change began with n3" in event.headline and found.metrics == ["ttft_p90_ms", "tpot_p90_ms"]
    assert event.moves[0].startswith("TP1 at 2 requests/s (TTFT p90): +400.0%")
    assert event.moves[2] == "TP1 at 4 requests/s (TTFT p90): is overloaded."
    assert "only follows the offered load" in repr(sb.history("nightly", "output_tokens_per_s"))


def test_a_run_with_dummy_weights_is_no_part_of_a_real_points_history():
    for night in range(5):
        settings = {"deployment.engine.args.load-format": "dummy"} if night == 4 else {}
        made_up(
            f"runs/n{night}", bench(settings), lambda point, night=night: curve(point, 2 if night == 4 else 1), night
        )
    (track,) = sb.history("small").series
    assert (track.values[-1], track.states[-1], track.changes) == (None, "faked", [])


def test_real_submissions_are_found_by_name_and_a_damaged_run_is_left_out():
    first, second, third = (rehearse() for _ in range(3))
    (second.path / "manifest.json").write_text("{")
    done = cli("history", "small", "--json").ok()
    assert [run["run"] for run in done.json["runs"]] == [first.name, third.name] and "Left out" in done.err
    assert done.json["series"][0]["values"] == [run.results()[0].total_tokens_per_s_per_gpu for run in (first, third)]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["nigthly"], 'Did you mean "nightly"'),
        (["runs"], "holds runs of nightly, small"),
        (["nightly", "--metric", "ttft"], "is not a metric"),
        (["nightly", "--metric", "goodput_requests_per_s"], "It needs load.goodput"),
    ],
)
def test_a_mistake_is_named(arguments, said):
    made_up(Path(nights("runs", 2), "other"), bench())
    done = cli("history", *arguments)
    assert done.code == 2 and said in done.err
