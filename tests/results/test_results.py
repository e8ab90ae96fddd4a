import csv
import io
import json
import sys

import pytest

import slurm_bench as sb
from slurm_bench.metrics.table import METRICS
from tests.helpers.support import MARKUP, bench, cli, rehearse, simulate

pytestmark = pytest.mark.slow


def test_compare_finds_the_crossover_and_points_to_the_cache(ab):
    contest, _ = sb.compare(ab).contests
    assert [pair.winner for pair in contest.pairs] == ["b", "b", "a"]
    (crossover,) = contest.crossovers
    assert (crossover["concurrency"], crossover["winner"]) == (32, "base")
    assert "draft has the smaller KV cache" in crossover["cause"] and "short of it" in crossover["cause"]
    assert "deployment.engine.args.speculative-config.num_speculative_tokens" in contest.settings
    assert "Crossover" in cli("compare", ab.path).ok().out
    assert {pair.winner for contest in sb.compare(ab, ab).contests for pair in contest.pairs} == {None}


def test_a_failed_point_is_a_loss_and_caveats_go_wherever_the_verdict_goes(ab):
    found = sb.compare(ab, variants=("base", MARKUP))
    assert [(pair.winner, pair.forfeit) for pair in found.contests[0].pairs] == [("a", "failed (out_of_memory)")] * 3
    page = sb.report(ab, out="report.md", format="md").read_text()
    for text in (repr(found), found._repr_html_(), cli("compare", ab.path).ok().out, page):
        assert "which counts as a loss" in " ".join(text.split()) and "SIMULATED" in text


def test_goodput_that_falls_to_zero_is_a_loss_and_a_points_warning_is_a_caveat():
    load = {"load": {"goodput": {"ttft_ms": 400}, "concurrency": 4, "requests": 5, "warmup": 0}}
    variants = {"quick": simulate("ttft_ms=20,tpot_ms=1"), "slow": simulate("ttft_ms=500,tpot_ms=1")}
    run = rehearse(load, max_parallel=2, variants=variants)
    (contest,) = sb.compare(run, metric="goodput_requests_per_s").contests
    assert "slow fell to zero at concurrency 4, which counts as a loss." in contest.findings
    (contest,) = sb.compare(run, metric="ttft_p99_ms").contests
    assert any("Too few requests" in caveat for caveat in contest.caveats)
    (contest,) = sb.compare(run, metric="ttft_p50_ms").contests
    assert contest.pairs[0].winner is None and "the noise is not known" in contest.findings[0]


def test_a_run_that_stored_no_intervals_gets_them_from_its_requests():
    run = rehearse({"load.requests": 20})
    stored = sb.compare(run, run).contests[0].pairs[0].changes["ttft_p50_ms"].noise
    path = run.results()[0].folder / "result.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"ci95": {}}))
    assert sb.compare(run.path, run.path).contests[0].pairs[0].changes["ttft_p50_ms"].noise == pytest.approx(stored)


def test_a_rehearsals_curves_have_the_usual_shape(ab):
    low, _, high = ab.results().filter(variant="base")
    assert high.output_tokens_per_s > 3 * low.output_tokens_per_s and high.tpot_p50_ms > low.tpot_p50_ms
    assert set(METRICS) == set(json.loads((low.folder / "result.json").read_text())["metrics"])


def test_check_tests_claims_and_explains_a_mix_up_of_kinds(ab, tmp_path):
    row = ab.results().filter(variant="base", concurrency=32)[0]

    def check(**claim):
        (tmp_path / "claims.yaml").write_text(
            json.dumps({"claims": [{"isl": 256, "osl": 48, "variant": "base", "concurrency": 32, **claim}]})
        )
        done = cli("check", ab.path, "claims.yaml")
        return done.code, " ".join((done.out + done.err).split())

    assert check(metric="total_tokens_per_s", value=row.total_tokens_per_s * 1.04, tolerance="5%")[0] == 0
    code, said = check(metric="output_tokens_per_s", value=row.total_tokens_per_s)
    assert code == 1 and "would hold for total_tokens_per_s" in said
    code, said = check(metric="tokens/s", value=5000)
    assert code == 2 and "ambiguous" in said
    assert check(metric="ttft_p50_ms", max=1e6, isl=999)[0] == 1


def test_a_claim_with_a_condition_needs_one_point_that_meets_both(ab, tmp_path):
    rows = ab.results().filter(variant="base")
    quick, busy = rows[0], rows[-1]
    claim = {"metric": "total_tokens_per_s", "variant": "base", "min": busy.total_tokens_per_s}
    claims = [
        claim,
        {**claim, "where": f"tpot_p50_ms <= {quick.tpot_p50_ms}"},
        {**claim, "where": f"tpot_p50_ms <= {busy.tpot_p50_ms}"},
        {**claim, "every": True},
        {**claim, "every": True, "min": quick.total_tokens_per_s},
        {"metric": "total_tokens_per_s", "every": True, "min": 1},
    ]
    (tmp_path / "claims.yaml").write_text(json.dumps(claims))
    assert [verdict.ok for verdict in ab.check("claims.yaml")] == [True, False, True, False, True, False]


def test_where_and_best_take_metrics_and_settings_on_any_run(ab):
    rows = ab.results()
    kept = rows.where("deployment.workers.tp == 1 and load.osl == 48 and variant == 'base' and ttft_p50_ms > 0")
    assert [row.concurrency for row in kept] == [1, 2, 32]
    assert (
        rows.best("concurrency <= 2").id
        == max(rows.succeeded().filter(concurrency=2), key=lambda row: row.total_tokens_per_s).id
    )
    assert sorted(row.variant for row in rows.best_by_series()) == ["base", "draft"] and not rows.best(
        "concurrency > 99"
    )
    assert len(cli("results", ab.path, "--json", "--where", "concurrency == 32 and tpot_p50_ms > 0").json) == 2
    with pytest.raises(sb.InputError, match="which no point has"):
        rows.where("deployment.decode.tp == 8")
    with pytest.raises(sb.InputError, match="takes text for a number"):
        rows.where("variant > 3")


def test_frames_are_tidy_with_the_settings_that_vary(ab):
    results = ab.results()
    frame = (results + results.filter(variant="base")).to_pandas()
    assert len(frame) == 12 and frame.simulated.all()
    assert "deployment.engine.env.SLURM_BENCH_SIMULATE" in frame and "deployment.model" not in frame
    assert len(results.requests()) == results.to_pandas().requests.sum()
    assert sb.Results().to_pandas().empty


def test_the_frontier_holds_exactly_the_rows_that_nothing_beats(ab):
    rows, x, y = ab.results().succeeded(), "interactivity_p90_tokens_per_s", "total_tokens_per_s_per_gpu"
    unbeaten = {row.id for row in rows if not any(other[x] > row[x] and other[y] > row[y] for other in rows)}
    assert {row.id for row in ab.results().frontier()} == unbeaten != {row.id for row in rows}


def test_plots_have_one_line_per_variant_and_say_simulated(ab):
    results = ab.results()
    assert [trace.name for trace in results.plot().data] == ["base, 1 GPU", "draft, 1 GPU"]
    for figure in (results.plot(), results.plot_latency(), results.plot_point("base-c32")):
        assert "SIMULATED" in figure.layout.title.text and "ISL 256" in figure.layout.title.text


def test_without_the_extra_it_says_what_to_install(ab, monkeypatch):
    for module in ("pandas", "plotly.graph_objects"):
        monkeypatch.setitem(sys.modules, module, None)
    for method in (ab.results().to_pandas, ab.results().plot):
        with pytest.raises(sb.SlurmBenchError, match=r"slurm-bench\[analysis\]"):
            method()
    assert "The charts are left out" in sb.report(ab, out="plain.html").read_text()


def test_markup_and_formulas_stay_text(ab):
    rows = list(csv.DictReader(io.StringIO(cli("results", ab.path, "--csv").ok().out)))
    assert rows[-1]["variant"].startswith("'=<img") and rows[-1]["ttft_p50_ms"] == ""
    assert "onerror=alert(1)>[red]" in cli("results", ab.path).out
    named = bench(name="<img src=x>")
    shown = [ab, ab.results(), sb.compare(ab), named, sb.Cluster().plan(named)]
    assert not any("<img" in each._repr_html_() for each in shown)
    summary = cli("report", ab.path, "--format", "md").ok().out
    assert "<img" not in summary and "SIMULATED" in summary and "Crossover" in summary


@pytest.mark.parametrize("command", ["results", "status", "compare"])
def test_terminal_output_fits_80_columns_and_has_no_colour_in_a_pipe(ab, command):
    out = cli(command, ab.path).out
    assert "SIMULATED" in out and "\x1b" not in out
    assert all(len(line) <= 80 for line in out.splitlines() if str(ab.path) not in line)


def test_an_exported_recipe_reproduces_its_point(ab):
    point = ab.results().filter(variant="draft")[1]
    cli("export", "--recipe", ab.path, point.id, "--out", "one.yaml").ok()
    assert [p.id for p in sb.Cluster().plan("one.yaml").points] == [point.id]
    assert (
        point.provenance["commands"][0]["argv"][:2] == ["vllm", "serve"]
        and point.provenance["slurm_bench"] == sb.__version__
    )


def test_a_setting_that_fakes_the_output_is_flagged_wherever_metrics_are():
    run = rehearse({"deployment.engine.kind": "sglang", "deployment.engine.args.ep-dispatch-algorithm": "fake"})
    assert run.results()[0].fakes == ["--ep-dispatch-algorithm fake"]
    assert all("fakes the output" in text for text in (cli("results", run.path).out, sb.report(run).read_text()))


def test_diff_shows_recipes_variants_and_runs(ab):
    assert sb.diff(bench(), bench({"deployment.workers.tp": 2})) == {"deployment.workers.tp": [1, 2]}
    assert sb.diff("dsr1-fp8-mi300x:long-prompts", "dsr1-fp8-mi300x:long-answers")["load.isl"] == [8192, 1024]
    assert "No setting differs" in cli("diff", ab.path, ab.path).ok().out
    assert "load.concurrency: 1 -> 32" in cli("diff", f"{ab.path}:base-c1", f"{ab.path}:base-c32").ok().out
