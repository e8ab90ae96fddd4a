"""What `explain` says of stored runs."""

import json
import shlex
from dataclasses import replace
from functools import cache

import pytest

import slurm_bench as sb
from slurm_bench.contract import wire
from slurm_bench.contract.evidence import RankEvidence
from slurm_bench.results.explaining import remedies
from slurm_bench.spec.parsing.merge import parse_settings
from tests.helpers import made_up
from tests.helpers.bottlenecks.virtual import Setup, Trial
from tests.helpers.reported import rewrite
from tests.helpers.support import MARKUP, SPLIT, bench, cli, rehearse

SMALL = Setup(isl=256, osl=32, concurrency=32, speed=0.05)
BATCH, CACHE = replace(SMALL, batch_limit=8), replace(SMALL, kv_tokens=2000)
PREFILL = replace(SMALL, prefills=1, isl=8000, osl=8, concurrency=16)
SGLANG = {"deployment.engine.kind": "sglang"}


@cache
def judgement_of(setup):
    return Trial(setup).judgement


def judged(tmp_path, recipe, *setups):
    """A finished run whose points have the judgements of these setups."""
    run = made_up.made_up(tmp_path / "run", recipe)
    for path, setup in zip(sorted(run.path.glob("points/*/*/result.json")), setups, strict=True):
        judgement = judgement_of(setup)
        more = {"bottleneck": judgement.verdict.bottleneck, "judgement": wire.encode(judgement)}
        path.write_text(json.dumps(json.loads(path.read_text()) | more))
    return sb.Run.open(run.path)


@pytest.mark.parametrize(
    ("changes", "setup", "remedy"),
    [
        ({}, BATCH, "Raise deployment.engine.args.max-num-seqs from 8 to 32 or more."),
        (SGLANG, replace(BATCH, engine="sglang", dp=2), "deployment.engine.args.max-running-requests from 16 to 32"),
        (SPLIT, replace(BATCH, engine="sglang", prefills=1), "Raise deployment.decode.args.max-running-requests"),
        ({"deployment.engine.args.max-num-seqs": 64}, BATCH, "at most 8 requests although max-num-seqs is 64"),
        ({}, CACHE, "set deployment.engine.args.kv-cache-dtype to fp8."),
        ({"deployment.engine.args.kv-cache-dtype": "fp8"}, CACHE, "raise deployment.engine.args.gpu-memory-util"),
        (SGLANG | {"deployment.engine.args.max-total-tokens": 2000}, CACHE, "max-total-tokens from 2000 to"),
        (SPLIT, PREFILL, "Add a prefill worker: set deployment.prefill.count to 2."),
        (SPLIT, replace(SMALL, prefills=1, isl=32, concurrency=64, gpus=2), "set deployment.decode.count to 3."),
        ({}, replace(SMALL, router_s=1), "set deployment.router.count to 2."),
        ({"load.rate": 1, "load.concurrency": 64}, replace(SMALL, rate=1), "Raise load.rate."),
    ],
)
def test_the_remedy_names_the_recipes_field_or_the_engines_flag(tmp_path, changes, setup, remedy):
    (explanation,) = judged(tmp_path, bench(changes), setup).results().explain()
    assert remedy in explanation.remedy


@pytest.mark.parametrize(
    ("changes", "setup", "settings"),
    [
        ({}, BATCH, {"deployment.engine.args.max-num-seqs": 32}),
        ({}, CACHE, {"deployment.engine.args.kv-cache-dtype": "fp8"}),
        (SPLIT, PREFILL, {"deployment.prefill.count": 2}),
        (
            {"load.concurrency": 2, "load.requests": 8},
            replace(SMALL, concurrency=2),
            {"load.concurrency": 4, "load.requests": 16},
        ),
        ({"deployment.engine.args.kv-cache-dtype": "fp8"}, CACHE, {}),
    ],
)
def test_a_remedy_with_a_value_comes_with_a_command_to_paste(tmp_path, changes, setup, settings):
    run = judged(tmp_path / "my runs", bench(changes), setup)
    (explanation,) = run.results().explain()
    words = shlex.split(explanation.command)
    assert explanation.settings == parse_settings(words[5::2]) == settings
    assert not settings or (sb.Run.open(words[2]).path, words[3]) == (run.path, explanation.result.id)
    assert explanation.command in cli("explain", run.path).ok().out


@pytest.mark.parametrize(("size", "unit"), [(2000, ""), ("2000k", "k")])
def test_the_remedys_kv_cache_is_large_enough(tmp_path, size, unit):
    flag = "deployment.engine.args.kv-cache-memory-bytes"
    (explanation,) = judged(tmp_path, bench({flag: size}), CACHE).results().explain()
    tokens = int(str(explanation.settings[flag]).removesuffix(unit))
    assert tokens < 1.5 * CACHE.concurrency * (CACHE.isl + CACHE.osl)
    assert not judgement_of(replace(CACHE, kv_tokens=tokens)).evidence.workers[0].total("held_by_kv")


def test_a_prefill_worker_with_idle_time_gets_more_load_before_more_gpus(tmp_path):
    (row,) = judged(tmp_path, bench(SPLIT | {"load.concurrency": 4}), PREFILL).results()
    judgement = judgement_of(PREFILL)
    idle = {"ranks": {"0": RankEvidence(0.6, 0, 0, 0)}, "queue_s": 0, "prefill_s": 0.6}
    workers = [replace(each, **idle) if each.role == "prefill" else each for each in judgement.evidence.workers]
    evidence = replace(judgement.evidence, workers=workers, requests_per_s=1)
    remedy = remedies.remedy(row, replace(judgement, evidence=evidence))
    assert "raise load.concurrency first" in remedy.text and remedy.settings["load.concurrency"] == 8


def test_the_preemptions_are_those_of_the_tables(tmp_path):
    run = judged(tmp_path, bench(), CACHE)
    (row,) = run.results()
    rewrite(row, metrics=dict(row.metrics, preemptions=50))
    text = repr(sb.Run.open(run.path).results().explain())
    assert "50 preemptions" in text and text.count("preemption") == 1


def test_each_dp_rank_has_its_own_line(tmp_path):
    (explanation,) = judged(tmp_path, bench(SPLIT), replace(BATCH, prefills=1, dp=2)).results().explain()
    assert [row[0] for row in explanation.queues()[1]] == ["prefill-0", "decode-0 rank 0", "decode-0 rank 1"]


def test_server_starts_give_the_verdict_of_their_majority(tmp_path):
    results = judged(tmp_path, bench({"load.starts": 3}), BATCH, CACHE, BATCH).results()
    (explanation,) = results.explain()
    assert results[0].bottleneck == explanation.bottleneck == "batch_limit"
    assert "2 of 3 server starts" in explanation.notes[-1]


def test_server_starts_that_disagree_give_unknown(tmp_path):
    results = judged(tmp_path, bench({"load.starts": 2}), BATCH, CACHE).results()
    assert results[0].bottleneck == "unknown" and "the server starts disagree" in results.explain()[0].summary


def test_a_result_without_evidence_is_unknown_and_has_no_column(tmp_path):
    results = made_up.made_up(tmp_path / "run", bench()).results()
    assert results.to_list()[0]["bottleneck"] == "unknown" and "Bottleneck" not in results._repr_html_()
    assert "recorded no evidence" in results.explain()[0].summary


def test_a_failed_point_is_unknown_and_has_its_error(tmp_path):
    (explanation,) = made_up.made_up(tmp_path / "run", bench(), lambda point: None).results().explain()
    assert explanation.bottleneck == "unknown" and "worker-0 ran out of memory." in explanation.summary


def test_a_point_is_selected_as_elsewhere_and_an_unknown_one_is_refused(tmp_path):
    results = judged(tmp_path, bench({"load.concurrency": [1, 16]}), BATCH, CACHE).results()
    assert [each.result.concurrency for each in results.explain("small-c1")] == [1]
    with pytest.raises(sb.InputError, match='no point "nowhere"'):
        results.explain("nowhere")


def test_rows_can_be_chosen_by_their_bottleneck(tmp_path):
    results = judged(tmp_path, bench({"load.concurrency": [1, 2]}), BATCH, CACHE).results()
    assert [row.concurrency for row in results.where('bottleneck == "kv_cache"')] == [2]
    assert list(results.to_pandas()["bottleneck"]) == ["batch_limit", "kv_cache"]


def test_a_notebook_shows_the_verdict_as_simulated_and_a_recipes_text_as_text(tmp_path):
    recipe = bench({"deployment.engine.args.kv-cache-memory-bytes": MARKUP})
    explanations = judged(tmp_path, recipe, CACHE).results().explain()
    page = explanations._repr_html_()
    assert "KV-cache-bound" in page and "SIMULATED" in page and "&lt;img" in page and "<img" not in page
    assert "(simulated)" in repr(explanations)


@pytest.mark.parametrize("form", ["html", "md"])
def test_the_report_explains_each_point(tmp_path, form):
    text = sb.report(judged(tmp_path, bench(SPLIT), PREFILL), format=form).read_text()
    assert "What limits each point" in text and "--set deployment.prefill.count=2" in text
    assert ("<strong>" if form == "html" else "\n**") + "Add a prefill worker" in text


@pytest.mark.slow
def test_a_rehearsal_is_explained_by_the_command_the_table_and_the_plot():
    load = {"isl": 4096, "osl": 8, "concurrency": 8, "requests": 16}
    decode = {"tp": 1, "args": {"max-total-tokens": 34_000}}
    run = rehearse(SPLIT, {"load": load, "deployment.prefill.tp": 1, "deployment.decode": decode | {"count": 1}})
    (point,) = cli("explain", run.path, "--json").ok().json
    assert (point["bottleneck"], point["worker"], point["simulated"]) == ("prefill", "prefill-0", True)
    assert point["ttft_ms"]["queue"] + point["ttft_ms"]["prefill"] > 0.7 * sum(point["ttft_ms"].values())
    text = cli("explain", run.path, point["id"]).ok().out
    assert "SIMULATED" in text and "Prefill-bound" in text and "receiving" in text
    assert "prefill" in cli("results", run.path).ok().out.partition("Bottleneck")[2]
    layout = run.results().plot_point().layout
    tints = [shape for shape in layout.shapes if shape.type == "rect"]
    tinted = [layout[shape.yref.split()[0].replace("y", "yaxis")].title.text for shape in tints]
    assert tinted == ["TTFT (ms)", "Waiting"] and "Prefill-bound" in layout.annotations[-1].text
    start, end = (shape.x0 for shape in layout.shapes if shape.type == "line")
    sends = run.results().plot_point().data[0].x
    assert start == min(sends) and end > max(sends)


@pytest.mark.slow
def test_a_label_still_selects_its_point_once_that_has_a_copy(tmp_path):
    run = made_up.made_up(tmp_path / "run", bench(variants={"kv": {}, "other": {"load": {"osl": 4}}}))
    (original,) = run.results().filter(label="kv")
    run.rerun("kv", set={"deployment.engine.args.block-size": 32}).wait(60, progress=False)
    results = run.results()
    assert [each.result.id for each in results.explain("kv")] == [original.id]
    assert [each.result.parent for each in results.explain("kv block-size=32")] == [original.id]
    assert original.id in results.plot_point("kv").layout.title.text
