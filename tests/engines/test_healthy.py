"""The three deployments under every load, held to what the engines say of themselves."""

import json
import math
import os
import re

import pytest

from slurm_bench.common.diagnosis import causes, log_errors
from slurm_bench.common.diagnosis.signatures import GENERAL
from slurm_bench.node.supervisor.measuring import engine_metrics
from slurm_bench.stack.engines import all_diagnostics
from tests.helpers.engines import recorder, recordings, rig
from tests.helpers.engines.recordings import grown
from tests.helpers.sandbox.stranger import BOOTSTRAP_PORT
from tests.helpers.support import ENVS, events

VLLM_BLOCK = 128


@pytest.fixture(params=recordings.NAMES)
def run(request, finished):
    return finished(request.param)


def test_every_load_succeeds_on_one_server_start(run):
    assert {load: row["error"] for load, row in run.rows.items() if row["state"] != "succeeded"} == {}
    assert run.code == 0 and len(run.rows) == 11
    assert len(events(run.path, "servers_starting")) == 1
    assert not any(row["simulated"] for row in run.rows.values())
    assert {path.owner() for path in run.path.rglob("*")} == {"sbench"}


@pytest.mark.parametrize("name", recordings.NAMES[:2])
def test_a_search_cuts_its_probes_short_and_the_servers_then_measure_its_answer(finished, name):
    run = finished(name)
    (path,) = run.path.glob("points/search-search-*/attempt-1/search.json")
    trials = json.loads(path.read_text())["trials"]
    probes = [trial for trial in trials if trial["purpose"] != "answer"]
    assert probes and not any(probe["reading"]["is_whole"] or probe["problem"] for probe in probes)
    (whole,) = (trial for trial in trials if trial["purpose"] == "answer")
    answer = run.rows["search"]
    assert (answer["id"], answer["concurrency"], answer["output_tokens"]) == (whole["id"], 3, 48)
    assert answer["kv_transfers"] == 6 and not answer["kv_transfer_failures"]


def test_the_commit_of_the_weights_is_recorded_and_an_unchanged_point_is_reused_without_a_job(run):
    result = json.loads(next(run.path.glob(f"points/{run.rows['ids']['id']}/*/result.json")).read_text())
    commit = next((ENVS / "hf/hub").glob("models--*SmolLM2*/refs/main")).read_text()
    assert result["provenance"]["identity"]["parts"][f"weights.{rig.MODEL}"] == commit
    again = run.user.cli("submit", run.recipe, "--cluster=site", "--only=ids", "--reuse", run.path, "--json")
    assert ([point["reused"] for point in again.json["points"]], again.json["jobs"]) == ([True], []), again.err


def test_the_weights_are_read_ahead_and_the_engines_own_line_times_their_loading(run):
    outcomes = [event["outcome"] for event in events(run.path, "weights_read_ahead")]
    assert outcomes and {outcome["ending"] for outcome in outcomes}.isdisjoint({"failed", "no_weights"})
    assert run.user.cli("status", run.path, "--json").json["time_s"]["weights"] > 0


def test_no_log_has_a_traceback(run):
    workers = {"worker-0"} if run.name == "vllm-dp2" else {"prefill-0", "decode-0"}
    assert {path.stem for path in rig.logs(run.path)} >= workers | {"router-0", "client-0"}
    assert rig.tracebacks(run.path) == []


def test_no_line_of_a_healthy_log_would_be_taken_for_the_cause_of_a_fault(run):
    for path, text in rig.logs(run.path).items():
        lines = [(0, path.stem, line) for line in text.splitlines()]
        assert causes.first_cause(lines, all_diagnostics().signatures, path.stem) is None


def test_a_healthy_log_names_no_cause_at_whichever_line_its_process_hangs(run):
    signatures = all_diagnostics().signatures
    for path, text in rig.logs(run.path).items():
        lines = [(0, path.stem, line) for line in text.splitlines()]
        errors = [
            entry for entry in log_errors.entries(text.splitlines(), [*signatures, *GENERAL]) if not entry.is_progress
        ]
        found = [causes.first_cause(lines[: error.position + 1], signatures, path.stem) for error in errors]
        assert [cause.line for cause in found if cause and cause.is_known] == []


@pytest.mark.parametrize("name", recordings.NAMES[:2])
def test_prefill_and_decode_ran_on_different_nodes(finished, name):
    (ready,) = events(finished(name).path, "ready")
    assert len({command["node"] for command in ready["commands"] if command["role"] != "router"}) == 2


def test_a_second_user_gets_no_completion_and_no_administrative_route_from_any_port(run):
    visit = run.visit
    called_from_afar = {"vllm-nixl": ["decode-0"], "sglang-mooncake": ["prefill-0", "decode-0"], "vllm-dp2": []}
    assert visit.served == {} and visit.port_of("router-0") not in visit.reachable
    assert visit.asking_for_a_key == set(map(visit.port_of, called_from_afar[run.name]))
    for address in visit.asking_for_a_key:
        assert set(visit.answers[address].values()) <= {401, 403}  # SGLang answers 403 on its administrative routes.
    is_sglang = run.name == "sglang-mooncake"
    keyless = {visit.port_of("prefill-0", BOOTSTRAP_PORT)} if is_sglang else set()
    assert visit.speaking_http - visit.asking_for_a_key == keyless


def test_the_token_counts_are_those_asked_for(run):
    counts = {load: (row["input_tokens"], row["output_tokens"]) for load, row in run.rows.items()}
    assert (counts["ids"], counts["prefix"], counts["rate"]) == ((800, 32), (1200, 16), (128, 16))
    assert counts["chat"] == (pytest.approx(192, abs=2), 12)


@pytest.mark.parametrize("name", recordings.NAMES[:2])
def test_aiperf_measures_and_lm_eval_scores_the_same_servers(finished, name):
    rows = finished(name).rows
    assert (rows["aiperf"]["input_tokens"], rows["aiperf"]["output_tokens"]) == (pytest.approx(256, abs=4), 24)
    assert (rows["ids"]["accuracy"]["samples"], rows["ids"]["accuracy"]["problem"]) == (2, None)


def test_the_token_counts_are_those_of_the_engines_own_counters(run):
    engine, row = run.name.partition("-")[0], run.rows["record"]
    reader, writer = ("worker", "worker") if run.name == "vllm-dp2" else ("prefill", "decode")
    assert row["input_tokens"] == grown(run.recording, f"{engine}:prompt_tokens_total", reader)
    assert row["output_tokens"] == grown(run.recording, f"{engine}:generation_tokens_total", writer)
    assert row["output_tokens"] == recorder.TOKENS * row["requests"]


def test_the_kv_capacity_is_the_one_in_the_engines_log(run):
    (log,) = (text for path, text in rig.logs(run.path).items() if path.stem in ("decode-0", "worker-0"))
    said = re.findall(r"(?:KV cache size: |max_total_num_tokens=)([\d,]+)", log)
    assert len(said) == (2 if run.name == "vllm-dp2" else 1)
    assert run.rows["ids"]["kv_capacity_tokens"] == sum(int(size.replace(",", "")) for size in said)


def logged_tokens(run, role):
    (log,) = (text for path, text in rig.logs(run.path).items() if path.stem == f"{role}-0")
    return int(re.search(r"(?:KV cache size: |max_total_num_tokens=)([\d,]+)", log)[1].replace(",", ""))


def test_fit_foretells_the_kv_capacity_that_the_engine_logs(run):
    foretold = {role["role"]: (role["kv_tokens"], role["source"]) for role in run.estimate}
    roles = ["worker"] if run.name == "vllm-dp2" else ["prefill", "decode"]
    assert foretold == {role: (logged_tokens(run, role), "estimate") for role in roles}


def test_after_a_start_fit_gives_what_the_engine_logged(run):
    roles = run.user.cli("fit", run.recipe, "--cluster=site", "--only=ids", "--json").json["roles"]
    assert [(role["kv_tokens"], role["source"]) for role in roles] == [
        (logged_tokens(run, role["role"]), "log") for role in run.estimate
    ]


def test_cache_hits_are_the_engines_own_and_none_outlasts_a_point(run):
    hits = {load: row["prefix_hit_rate"] * row["input_tokens"] for load, row in run.rows.items()}
    series = "sglang:cached_tokens_total" if "sglang" in run.name else "vllm:prefix_cache_hits_total"
    reader = "worker" if run.name == "vllm-dp2" else "prefill"
    assert hits["record"] == pytest.approx(grown(run.recording, series, reader))
    ranks_used = sum(map(bool, run.rows["prefix"]["requests_by_rank"][f"{reader}-0"].values()))
    assert hits["prefix"] == pytest.approx((4 - ranks_used) * 256, abs=4)
    assert hits["turns"] >= 2 * VLLM_BLOCK and hits["ids"] <= 4


@pytest.mark.parametrize("name", recordings.NAMES[:2])
def test_the_engines_cache_finds_the_prefixes_that_a_traces_hashes_say(finished, name):
    row = finished(name).rows["trace"]
    assert row["input_tokens"] == 900 and row["prefix_hit_rate"] * 900 == pytest.approx(256 + 128, abs=4)


def test_a_default_point_is_steady_and_has_no_warning(run):
    row = run.rows["defaults"]
    assert (row["window"], row["requests"], row["output_tokens"]) == ("steady", 20, 120)
    assert row["concurrency_mean"] > 1.9 and len(row["warnings"]) == len(row["disturbances"])


def test_prompts_that_run_out_hit_no_cache(finished):
    row = finished("vllm-dp2").rows["wrapped"]
    assert row["input_tokens"] > 6 * VLLM_BLOCK and row["prefix_hit_rate"] == 0


def test_a_second_turn_finds_the_servers_own_answer_in_the_cache(finished):
    row = finished("vllm-dp2").rows["own-answer"]
    assert row["input_tokens"] == 240 + (240 + 24 + 240)
    assert row["prefix_hit_rate"] * row["input_tokens"] == pytest.approx(2 * VLLM_BLOCK)


def test_a_consistent_hash_spreads_sessions_over_both_ranks(finished):
    ranks = finished("vllm-dp2").rows["sessions"]["requests_by_rank"]["worker-0"]
    assert len(ranks) == 2 and all(ranks.values()) and sum(ranks.values()) == 16


@pytest.mark.parametrize(("name", "block"), [("vllm-nixl", VLLM_BLOCK), ("sglang-mooncake", 1)])
def test_the_kv_transfer_is_as_large_as_the_prompts_caches(finished, name, block):
    row = finished(name).rows["ids"]
    assert (row["kv_transfers"], row["kv_transfer_failures"]) == (4, 0)
    assert row["kv_transfer_bytes"] == pytest.approx(4 * math.ceil(200 / block) * block * rig.KV_BYTES_PER_TOKEN)
    assert 0 < row["kv_transfer_time_s"] < 4 * row["duration_s"]
    assert not row["decode_prefill_share"]


def test_an_aggregated_point_reports_no_transfer(finished):
    row = finished("vllm-dp2").rows["ids"]
    assert [row[name] for name in row if name.startswith("kv_transfer")] == [None] * 4


def test_vllm_answers_through_prefill_and_decode_as_one_worker_does(finished):
    split, whole = (recordings.answers(finished(name).recording) for name in ("vllm-nixl", "vllm-dp2"))
    assert split == whole and all(len(text) > recorder.TOKENS for text in whole.values())


def test_the_recordings_of_the_quick_tests_are_still_what_the_engines_send(run):
    if os.environ.get("RECORD"):
        recordings.write(run.name, run.recording)
    kept, fresh = recordings.read(run.name), run.recording
    for name, stream in kept["streams"].items():
        assert recordings.outline(fresh["streams"][name]) == recordings.outline(stream), name
    for name, page in kept["after"].items():
        now, then = (
            engine_metrics.parse(text, all_diagnostics().metric_names) for text in (fresh["after"][name], page)
        )
        assert now.keys() == then.keys(), name
    assert fresh["replies"]["flush"] == kept["replies"]["flush"]
