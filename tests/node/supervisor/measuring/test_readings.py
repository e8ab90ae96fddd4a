"""What the workers' own counters say of a point."""

import json

import pytest

from slurm_bench.common.diagnosis import causes
from slurm_bench.common.faults import Fault
from slurm_bench.metrics.tally import Tally
from slurm_bench.node.client import readers
from slurm_bench.node.supervisor.measuring import disturbances, validity
from slurm_bench.node.supervisor.measuring.readings import Readings
from tests.helpers.support import SPLIT, cli, planned_load, rehearse, simulate

NIXL = {**SPLIT, "deployment.engine.kind": "vllm", "deployment.transfer": "nixl"}


@pytest.mark.parametrize("deployment", [SPLIT, NIXL])
@pytest.mark.slow
def test_a_disaggregated_point_reports_its_kv_transfer_without_the_warm_up(deployment):
    run = rehearse(deployment)
    (row,) = run.results()
    assert (row.state, row.kv_transfers, row.kv_transfer_failures) == ("succeeded", 4, 0)
    assert row.kv_transfer_bytes == 4 * 64 * 2**16 and row.kv_transfer_time_s > 0
    table = cli("results", run.path).ok().out.partition("KV transfer")[2]
    assert f"{row.id} 4 0 16.8 " in " ".join(table.split())


@pytest.mark.parametrize("deployment", [SPLIT, NIXL])
@pytest.mark.slow
def test_a_point_whose_decode_workers_computed_the_prompts_is_invalid_unless_that_is_allowed(deployment):
    variants = {"strict": {}, "lenient": {"load.tolerance.decode_prefill": 1}}
    strict, lenient = rehearse(deployment, simulate("recompute"), variants=variants).results()
    assert (strict.state, strict.error["kind"]) == ("invalid", "fabric")
    assert "computed 97% of the prompts' tokens" in strict.error["message"]
    assert lenient.state == "succeeded" and any("KV transfers failed." in text for text in lenient.warnings)


@pytest.mark.slow
def test_a_prompt_larger_than_sglangs_kv_cache_is_named_so_and_the_next_point_runs():
    variants = {"long": {"load.isl": 300}, "short": {}}
    long, short = rehearse({"deployment.engine.kind": "sglang"}, simulate("kv_tokens=256"), variants=variants).results()
    assert (long.error["kind"], long.error["process"], short.state) == ("out_of_memory", "worker-0", "succeeded")
    assert "holds 256 tokens" in long.error["message"]


def test_hits_of_an_offloaded_cache_count_and_those_of_a_decode_worker_do_not():
    zero = {"prefix_hits": 0, "external_hits": 0, "prefix_queries": 0}
    last = {
        "prefill-0": {"prefix_hits": 10, "external_hits": 30, "prefix_queries": 100},
        "decode-0": {"prefix_hits": 0, "external_hits": 100, "prefix_queries": 100},
    }
    roles = {"prefill-0": "prefill", "decode-0": "decode"}
    assert Readings(roles, dict.fromkeys(roles, zero), last, [], 0).all_metrics()["prefix_hit_rate"] == 0.4


@pytest.mark.parametrize(("logged", "acceptance"), [([7, 7, 7], None), ([7, 8, 8], None), ([8, 9, 10], 0.25)])
def test_sglangs_draft_acceptance_counts_only_once_it_is_of_this_load(logged, acceptance):
    before = {"draft_rate": 0.9, "logged_throughput": 7}
    rates = {7: 0.9, 8: 0.6, 9: 0.3, 10: 0.2}
    during = [{"source": "worker-0", "logged_throughput": mark, "draft_rate": rates[mark]} for mark in logged]
    found = Readings({"worker-0": "worker"}, {"worker-0": before}, {"worker-0": during[-1]}, during, 0).all_metrics()
    assert found["draft_acceptance"] == acceptance


def aiperf_verdict(folder, summary):
    metrics = {"time_to_first_token": 10, "request_latency": 80, "input_sequence_length": 64}
    metrics |= {"output_sequence_length": 8, "usage_prompt_tokens": 64, "usage_completion_tokens": 8}
    line = {
        "metadata": {"request_start_ns": 10**9, "request_end_ns": 10**9 + 8 * 10**7, "benchmark_phase": "profiling"},
        "metrics": {name: {"value": value, "unit": "ms"} for name, value in metrics.items()},
    }
    (folder / "profile_export.jsonl").write_text(json.dumps(line) + "\n")
    (folder / "profile_export_aiperf.json").write_text(json.dumps(summary))
    asked = planned_load(client="aiperf", concurrency=1, requests=1)
    tally = readers.read_client_output(folder, asked, 0, 0, folder / "requests.jsonl", (0, 2))
    return validity.check_request_counts(tally, asked), tally.notes


def test_aiperfs_own_verdict_and_the_requests_that_it_dropped_count(tmp_path):
    def refused(reason):
        return {"metadata": {"submission_valid": False, "submission_invalid_reasons": [reason]}}

    assert aiperf_verdict(tmp_path, {"metadata": {"submission_valid": True}}) == (None, [])
    assert "run_cancelled" in aiperf_verdict(tmp_path, refused("run_cancelled"))[0].headline
    fault, notes = aiperf_verdict(tmp_path, refused("unsafe_override"))
    assert fault is None and "unsafe_override" in notes[0]
    fault, _ = aiperf_verdict(tmp_path, {"skipped_context_overflow_count": {"avg": 3}})
    assert "3 of 4 requests failed" in fault.headline and "overflowed the context" in fault.headline


def test_a_clients_exception_is_quoted_though_a_boxed_report_follows_it():
    output = ["ValueError: the data set is empty", "╭──────╮", *(f"│ advice {n} │" for n in range(8)), "╰──────╯"]
    message = causes.explain_from_output(Fault("client", "aiperf exited with code 1."), output).to_error().message
    assert "the data set is empty" in message and "╰" not in message


def test_a_configuration_that_pydantic_refuses_is_quoted_with_its_reason():
    lines = [
        "(APIServer pid=7) pydantic_core._pydantic_core.ValidationError: 1 validation error for ModelConfig",
        "(APIServer pid=7)   Value error, max_model_len (100000) is too long. [type=value_error, input_value=...]",
        "(APIServer pid=7)     For further information visit https://errors.pydantic.dev/2/v/value_error",
    ]
    cause = causes.first_cause([(0, "worker-0", line) for line in lines])
    assert cause.signature.kind == "bad_argument" and cause.line.endswith("max_model_len (100000) is too long.")


def test_a_load_without_requests_was_not_disturbed_and_is_left_to_the_validity_checks():
    assert disturbances.find_disturbances(Tally(), planned_load(), Readings({}, {}, {}, [], 0), []) == []
