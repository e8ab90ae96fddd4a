"""`compare --by`, `--at` and `--fail-on`, on runs whose true changes are known."""

import pytest

import slurm_bench as sb
from tests.results.made_up import NEW, OLD, curve, layouts, made_up
from tests.support import bench, cli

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
    inside, outside = sb.compare(old, new, at=["interactivity_p50_tokens_per_s=60", "tpot_p50_ms=40"]).levels[:2]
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
    assert code == 1 and "1 regression: new DEP8 at concurrency 512" in said and "(out_of_memory)" in said
    assert cli("compare", "new", "old", "--fail-on", "3", *at).code == 0


@pytest.mark.parametrize(("speed", "code"), [(0.5, 1), (0.95, 1), (20, 0)])
def test_at_a_level_the_gate_fails_a_curve_that_falls_short_and_not_one_that_is_beyond(speed, code):
    arguments = ("--fail-on", "3%", "--at", "interactivity_p50_tokens_per_s=60")
    assert against_the_base(lambda point: curve(point, speed), *arguments)[0] == code


def test_a_regression_in_a_sweep_of_rates_names_its_rate():
    recipe = bench(sweep={"load.rate": [2, 4]})
    slower = made_up("new", recipe, lambda point: curve(point, 0.5 if point.point_load.rate == 4 else 1))
    (line,) = sb.compare(made_up("old", recipe), slower, fail_on="3%").regressions
    assert line.startswith("new TP1 (ISL 64, OSL 8, 4 requests/s)")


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
        ({"at": "tpot_p90_ms=25ms"}, "write METRIC=NUMBER"),
        ({"at": {"output_tokens_per_s_per_gpu": 5}}, "traded against"),
        ({"fail_on": 0.03}, "such as 3%"),
        ({"fail_on": "3%", "metric": "preemptions"}, "Neither more nor less"),
        ({"variants": ("TP4", "DEP4")}, "no variant or label"),
    ],
)
def test_a_mistake_is_named(arguments, said):
    with pytest.raises(sb.InputError, match=said):
        sb.compare(made_up("sweep", layouts()), **arguments)
