"""`compare --by`, `--at` and `--fail-on`, on runs whose true changes are known."""

import json
from pathlib import Path

import pytest

import slurm_bench as sb
from tests.helpers.made_up import NEW, OLD, curve, layouts, made_up, paced
from tests.helpers.support import bench, cli

pytestmark = pytest.mark.slow

IMAGE = "deployment.engine.image"
SPEEDS = {"TP4": 1.2, "TP8": 0.9, "DEP8": 1}


def by_image(point):
    return curve(point, SPEEDS[point.label.split()[0]] if point.deployment.engine.image == NEW else 1)


def against_the_base(figures, *arguments, noise=0.005, **recipe):
    made_up("old", layouts(), noise=noise)
    made_up("new", layouts(**recipe), figures, noise=noise)
    done = cli("compare", "old", "new", *arguments)
    return done.code, " ".join((done.out + done.err).split())


def changes(found):
    return {(c.a, c.b): round(c.pairs[0].changes[c.metric].change, 6) for c in found.contests}


def test_by_holds_old_against_new_for_each_layout_and_so_do_two_globs():
    run = made_up("sweep", layouts([OLD, NEW]), by_image)
    expected = {(f"{name} nightly-2afa3f7", f"{name} nightly-36768d1"): round(s - 1, 6) for name, s in SPEEDS.items()}
    assert changes(sb.compare(run, by=IMAGE)) == expected == changes(sb.compare(run, variants=("*2afa*", "*3676*")))
    assert list(changes(sb.compare(run, variants=("TP8 *2afa*", "DEP8 nightly-2afa3f7")))) == [
        ("TP8 nightly-2afa3f7", "DEP8 nightly-2afa3f7")
    ]
    found = cli("compare", run.path, "--by", IMAGE, "--fail-on", "3%", "--json")
    assert found.code == 1 and [line.split()[0] for line in found.json["regressions"]] == ["TP8"] * 4


def test_by_pairs_variants_by_their_settings_and_takes_a_field_of_the_load():
    variants = {
        f"{age}-{size}": {IMAGE: image, "deployment.engine.args.block-size": size}
        for age, image in (("old", OLD), ("new", NEW))
        for size in (16, 32)
    }
    run = made_up("four", bench(variants=variants))
    assert list(changes(sb.compare(run, by="image"))) == [("old-16", "new-16"), ("old-32", "new-32")]
    run = made_up("lengths", bench(sweep={"load.isl": [8, 24]}))
    assert changes(sb.compare(run, by="load.isl", metric="total_tokens_per_s")) == {("TP1 isl=8", "TP1 isl=24"): 1}


def test_at_reads_each_frontier_between_its_points_and_never_beyond():
    old, new = made_up("old", layouts()), made_up("new", layouts(concurrency=(16, 64)), lambda p: curve(p, 1.2))
    # On these curves, output for each GPU is 1000 * speed - 10 * interactivity.
    inside, outside = sb.compare(
        old, new, metric="output_tokens_per_s_per_gpu", at=["interactivity_p50_tokens_per_s=60", "tpot_p50_ms=40"]
    ).levels[:2]
    assert (inside.change.a, inside.change.b, inside.winner) == (pytest.approx(400), pytest.approx(600), "b")
    assert inside.readings[1].note == "read between concurrency 16 and 64."
    assert outside.change.a and (outside.change.b, outside.winner) == (None, None)
    assert "from 11.7 to 21.7, and is not extrapolated" in outside.readings[1].note
    done = cli("compare", "old", "new", "--at", "interactivity_p50_tokens_per_s=500")
    assert done.code == 2 and "not extrapolated" in done.err


@pytest.mark.parametrize(
    ("speed", "noise", "metric", "code"),
    [
        (0.9, 0.005, "output_tokens_per_s", 1),
        (0.9, 0.005, "ttft_p90_ms", 1),
        (1.2, 0.005, "ttft_p90_ms", 0),
        (1.2, 0.005, "output_tokens_per_s", 0),
        (0.98, 0.005, "output_tokens_per_s", 0),
        (0.9, 0.1, "output_tokens_per_s", 0),
        (0.9, None, "output_tokens_per_s", 1),
    ],
)
def test_fail_on_takes_a_loss_beyond_the_allowance_unless_it_is_known_to_be_noise(speed, noise, metric, code):
    found, said = against_the_base(lambda p: curve(p, speed), "--fail-on", "3%", "--metric", metric, noise=noise)
    assert (found, "No regression." in said) == (code, not code)
    assert cli("compare", "old", "new").code == 0


@pytest.mark.parametrize("at", [(), ("--at", "tpot_p50_ms=15")])
def test_a_point_that_no_longer_succeeds_fails_the_gate(at):
    def figures(point):
        return None if (point.label, point.concurrency) == ("DEP8", 512) else curve(point)

    code, said = against_the_base(figures, "--fail-on", "3", *at)
    assert code == 1 and "1 regression: new DEP8 (ISL 1024, OSL 1024) at concurrency 512" in said
    assert "failed (out_of_memory)" in said
    assert cli("compare", "new", "old", "--fail-on", "3", *at).code == 0


@pytest.mark.parametrize(("speed", "code"), [(0.5, 1), (0.85, 1), (1, 0), (20, 0)])
def test_at_a_level_the_gate_fails_a_curve_that_falls_short_and_not_one_that_is_beyond(speed, code):
    arguments = ("--fail-on", "3%", "--at", "interactivity_p50_tokens_per_s=60")
    assert against_the_base(lambda point: curve(point, speed), *arguments)[0] == code


@pytest.mark.parametrize("metric", [None, "output_tokens_per_s"])
def test_at_a_rate_the_gate_judges_latency_as_throughput_is_only_the_offered_load(metric):
    recipe = bench(sweep={"load.rate": [2, 4]})
    old = made_up("old", recipe, paced)
    slower = made_up("new", recipe, lambda point: paced(point, 0.2 if point.load.rate == 4 else 1))
    lines = sb.compare(old, slower, fail_on="3%", metric=metric).regressions
    assert all(line.startswith("new TP1 (ISL 64, OSL 8) at 4 requests/s") for line in lines)
    assert [line.split(": ")[1].split()[0] for line in lines] == ["ttft_p90_ms", "tpot_p90_ms"]
    assert sb.compare(old, made_up("same", recipe, paced), fail_on="3%", metric=metric).regressions == []


def test_under_a_trace_the_gate_judges_latency():
    lines = [{"timestamp": 500 * n, "input_length": 64, "output_length": 8, "hash_ids": [n]} for n in range(40)]
    Path("trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    recipe = bench().with_(load=sb.Load(trace="trace.jsonl"))
    found = sb.compare(made_up("old", recipe, paced), made_up("new", recipe, lambda p: paced(p, 0.2)), fail_on="3%")
    assert [(contest.metric, contest.pairs[0].winner) for contest in found.contests] == [
        ("ttft_p90_ms", "a"),
        ("tpot_p90_ms", "a"),
    ]
    assert len(found.regressions) == 2 and "at trace speed 1" in found.regressions[0]


def test_a_rate_that_is_no_longer_sustained_fails_the_gate_and_two_overloaded_points_go_by_throughput():
    recipe = bench({"load.rate": 4})
    behind = made_up("behind", recipe, overloaded=lambda point: True)
    (line,) = sb.compare(made_up("old", recipe, paced), behind, fail_on="3%").regressions
    assert line.endswith("it is overloaded.")
    further = made_up("further", recipe, lambda point: curve(point, 0.5), overloaded=lambda point: True)
    (line,) = sb.compare(behind, further, fail_on="3%").regressions
    assert "total_tokens_per_s_per_gpu went from" in line


def test_points_and_series_that_b_lacks_fail_the_gate_by_name():
    code, said = against_the_base(curve, "--fail-on", "3%", concurrency=[8])
    assert code == 1 and "new TP4 (ISL 1024, OSL 1024) at concurrency 32, 128, 512: it cannot be judged" in said
    assert cli("compare", "new", "old", "--fail-on", "3%").code == 0
    fewer = made_up("fewer", layouts().with_(sweep={**layouts().sweep, "deployment.workers": [{"tp": 4}, {"tp": 8}]}))
    for at in ((), "tpot_p50_ms=15"):
        assert sb.compare("old", fewer, fail_on="3%", at=at).regressions == [
            "old DEP8: it cannot be judged, as B has no such series."
        ]


def test_a_series_that_does_not_reach_the_level_on_either_side_fails_the_gate():
    def figures(point, slower=1):
        return curve(point, 0.1 / slower if point.label == "TP8" else 1)

    old, new = made_up("old", layouts(), figures), made_up("new", layouts(), lambda point: figures(point, slower=3))
    (line,) = sb.compare(old, new, at="interactivity_p90_tokens_per_s=40", fail_on="3%").regressions
    assert line.startswith("new TP8") and "it cannot be judged, as old TP8 has no value there" in line


def test_a_point_that_lacks_the_metric_or_fakes_its_output_fails_the_gate():
    def without_ttft(point):
        return {name: value for name, value in curve(point).items() if not name.startswith("ttft")}

    old = made_up("old", bench())
    (line,) = sb.compare(old, made_up("new", bench(), without_ttft), metric="ttft_p90_ms", fail_on="3%").regressions
    assert line.endswith("it cannot be judged, as one side lacks the metric.")
    dummy = made_up("dummy", bench({"deployment.engine.args.load-format": "dummy"}), lambda point: curve(point, 2))
    (line,) = sb.compare(old, dummy, fail_on="3%").regressions
    assert line.endswith("it cannot be judged, as only B is faked by --load-format dummy.")


def test_a_gate_that_passes_says_how_large_a_loss_it_could_have_missed():
    code, said = against_the_base(curve, "--fail-on", "3%")
    assert code == 0 and "No regression. With 12 values tested, a loss of up to 7% at one load counts as noise." in said


def test_runs_that_share_no_point_say_what_differs():
    code, said = against_the_base(curve, "--fail-on", "3%", concurrency=(4, 16))
    assert code == 2 and "load.concurrency: 8, 32, 128, 512 in A; 4, 16 in B. --at compares" in said
    other = made_up("other", layouts().with_({"load.isl": 8192}))
    assert "load.isl: 1,024 in A; 8,192 in B." in repr(sb.compare("old", other))


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"by": "deployment.engine.imge"}, 'Did you mean "deployment.engine.image"'),
        ({"by": "deployment.model"}, "is org/model at every point.*These differ: deployment.workers.tp"),
        ({"by": IMAGE, "variants": ("TP4", "TP8")}, "Give one of them"),
        ({"at": "tpot_p90=25"}, 'Did you mean "tpot_p90_ms"'),
        ({"at": "tpot_p90_ms=fast"}, "write METRIC=NUMBER"),
        ({"at": {"total_tokens_per_s_per_gpu": 5}}, "traded against"),
        ({"fail_on": 0.03}, "such as 3%"),
        ({"fail_on": "3%", "metric": "preemptions"}, "Neither more nor less"),
        ({"variants": ("TP4", "DEP4")}, "no variant or label"),
    ],
)
def test_a_mistake_is_named(arguments, said):
    with pytest.raises(sb.InputError, match=said):
        sb.compare(made_up("sweep", layouts()), **arguments)
