import json
import time
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, strategies as st

from slurm_bench.common import files
from slurm_bench.contract.results import Caveat
from slurm_bench.metrics import compute
from slurm_bench.metrics.records import record
from slurm_bench.metrics.tally import Tally
from slurm_bench.node.client import readers
from slurm_bench.node.client.stream import Stream
from slurm_bench.node.supervisor.measuring import caveats, validity
from tests.helpers.support import planned_load, rehearse, simulate

EVENTS = [
    {"choices": [{"delta": {"role": "assistant", "content": ""}}]},
    *({"choices": [{"delta": {"content": f"data: {n}\n"}}]} for n in range(9)),
    {"choices": [{"delta": {}, "finish_reason": "length"}]},
    {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 27}},
]


def records(result):
    return list(files.read_lines(result.folder / "requests.jsonl"))


@given(st.integers(1, 200), st.integers(1, 300), st.sampled_from([b"\n\n", b"\r\n\r\n"]))
def test_a_stream_reads_alike_however_it_is_cut(chunk, read, end):
    body = (
        b": ping\n\n"
        + b"".join(b"data: " + json.dumps(event).encode() + end for event in EVENTS)
        + b"data: [DONE]"
        + end
    )
    chunks = b"".join(
        b"%x\r\n%s\r\n" % (len(body[at : at + chunk]), body[at : at + chunk]) for at in range(0, len(body), chunk)
    )
    wire = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n" + chunks + b"0\r\n\r\n"
    stream = Stream()
    whole = [stream.feed(wire[at : at + read], at) for at in range(0, len(wire), read)]
    stream.conclude(0)
    assert whole[-1] and not any(whole[:-1])
    assert (len(stream.times), stream.input_tokens, stream.output_tokens, stream.error) == (9, 7, 27, None)


def test_an_answer_that_breaks_off_is_an_error():
    stream = Stream()
    stream.feed(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n", 0)
    stream.closed()
    assert "closed before" in stream.error


def test_4000_input_and_780_output_tokens_a_second_are_4780_in_total():
    tally = Tally()
    for start in (0, 15):
        tally.add(record(start, 1, 15, 60_000, 11_700))
    found = compute.add_derived({**compute.compute_metrics(tally, 1), "gpu_power_w": 2000}, gpus=8, dollars_per_hour=36)
    assert [found[f"{kind}_tokens_per_s"] for kind in ("input", "output", "total")] == [4000, 780, 4780]
    assert found["total_tokens_per_s_per_gpu"] == 597.5
    assert (found["output_tokens_per_joule"], found["output_tokens_per_dollar"]) == (0.39, 78_000)


@given(st.lists(st.integers(1, 5000), min_size=1, max_size=50))
def test_percentiles_are_numpys(values):
    import numpy

    tally = Tally()
    for value in values:
        tally.add(record(0, value / 1000, 10, 1, 2))
    assert [compute.compute_metrics(tally, 1)[f"ttft_p{p}_ms"] for p in (50, 90, 99)] == pytest.approx(
        numpy.percentile(values, [50, 90, 99])
    )


@pytest.mark.parametrize("api", ["completions", "chat"])
@pytest.mark.slow
def test_lengths_are_exact_and_no_prefix_is_shared(api):
    (result,) = rehearse(
        {"load": {"api": api, "isl": 333, "osl": 5, "concurrency": 8, "requests": 50, "warmup": 3}}
    ).results()
    assert {(r["input_tokens"], r["output_tokens"]) for r in records(result)} == {(333, 5)}
    assert (result.state, result.requests, result.concurrency_peak, result.prefix_hit_rate) == ("succeeded", 50, 8, 0)
    assert result.gpu_power_w is None and result.output_tokens_per_dollar is None


@pytest.mark.slow
def test_tokens_are_counted_and_not_chunks():
    (result,) = rehearse(simulate("ttft_ms=50,tpot_ms=20,tokens_per_chunk=4"), {"load.osl": 21}).results()
    assert (result.output_tokens, result.chunks) == (4 * 21, 4 * 6)
    assert result.itl_mean_ms == pytest.approx(result.tpot_mean_ms, rel=0.01)
    assert all(r["ttft_ms"] >= 50 and r["e2e_ms"] >= 450 for r in records(result))


@pytest.mark.slow
def test_at_a_rate_latency_counts_from_the_scheduled_send():
    changes = {
        "load": {
            "window": "whole",
            "rate": 50,
            "arrival": "constant",
            "concurrency": 1,
            "requests": 10,
            "osl": 2,
            "goodput": {"ttft_ms": 300},
        }
    }
    (result,) = rehearse(simulate("ttft_ms=100,tpot_ms=1"), changes).results()
    first, *_, last = records(result)
    assert last["start"] - first["start"] == pytest.approx(0.18, abs=1e-4)
    assert last["ttft_ms"] >= 10 * 100 - 180
    assert 0 < result.goodput_requests_per_s < result.requests_per_s
    assert any("waited in the client" in warning for warning in result.warnings)


@pytest.mark.slow
def test_ranges_prefixes_sessions_durations_repeats_and_processes():
    variants = {
        "range": {"load": {"range_ratio": 0.5, "requests": 30}},
        "prefix": {"load": {"isl": 320, "shared_prefix": 160}},
        "turns": {"load": {"turns": 3, "requests": 6, "api": "chat"}},
        "duration": {"load": {"duration": 0.5, "requests": None}},
        "repeats": {"load": {"repeats": 3}},
        "processes": {"load": {"concurrency": 7, "requests": 23, "client": {"kind": "builtin", "processes": 3}}},
    }
    found = {result.variant: result for result in rehearse(variants=variants).results().succeeded()}
    lengths = {r["input_tokens"] for r in records(found["range"])}
    assert len(lengths) > 5 and min(lengths) >= 32 and max(lengths) <= 64
    assert found["prefix"].prefix_hit_rate == 0.5 and not any(
        "prefix" in warning for warning in found["prefix"].warnings
    )
    assert Counter(r["input_tokens"] for r in records(found["turns"])) == {64: 2, 136: 2, 208: 2}
    starts = [r["start"] for r in records(found["duration"])]
    assert len(starts) > 2 and max(starts) - min(starts) < 0.55
    assert found["repeats"].requests == 12 and found["repeats"].ci95["output_tokens_per_s"] > 0
    assert len({r["session"] for r in records(found["processes"])}) == 23


@pytest.mark.slow
def test_prompts_come_from_a_file_and_rerun_without_it(tmp_path):
    (tmp_path / "p.jsonl").write_bytes(
        b"\xef\xbb\xbf" + json.dumps({"prompt": "a b c d " * 25, "osl": 3}).encode() + b"\r\n\r\n"
    )
    run = rehearse({"load.prompts": "p.jsonl", "load.isl": None})
    (tmp_path / "p.jsonl").unlink()
    run.rerun("*").wait(progress=False)
    (result,) = run.results()
    assert (result.attempt, result.input_tokens, result.output_tokens) == (2, 100 + 3 * 104, 12)
    assert result.prefix_hit_rate == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("input_factor=5", "counted 320 input tokens a request where 64"),
        ("stop_after=3", "counted 3 output tokens a request where 8"),
        ("stop_after=0", "4 of 4 answers had 0 tokens"),
    ],
)
@pytest.mark.slow
def test_a_server_that_miscounts_makes_the_point_invalid(options, message):
    results = rehearse(simulate(options)).results()
    assert (results[0].state, results[0].error["kind"]) == ("invalid", "token_mismatch")
    assert message in results[0].error["message"]
    assert not results.frontier() and not results.succeeded()


def test_failed_requests_make_a_point_invalid_unless_they_are_allowed():
    tally, asked = Tally(), planned_load(concurrency=8, requests=4)
    for start in range(4):
        tally.add(record(start, 0.1, 0.5, 64, 8, error="HTTP 500" if start == 3 else None))
    assert "1 of 4 requests failed" in validity.check_request_counts(tally, asked).headline
    assert (
        validity.check_request_counts(tally, replace(asked, tolerance=replace(asked.tolerance, failed_requests=0.25)))
        is None
    )
    assert Caveat("failures", "1 requests failed, and are in no latency.") in caveats.metric_caveats(
        compute.compute_metrics(tally, 1), asked
    )


@pytest.mark.parametrize(
    ("client", "apart_s", "hits", "kind"),
    [("aiperf", 0, 0, None), ("aiperf", 1, 0, "client"), ("builtin", 0, 0.4, "cache_hits"), ("builtin", 0, 0.05, None)],
)
def test_a_load_that_was_not_the_one_asked_for_is_invalid(client, apart_s, hits, kind):
    tally = Tally()
    for number in range(8):
        tally.add(record(number * apart_s, 0.1, 0.5, 64, 8))
    asked = planned_load(client=client, concurrency=8, requests=8)
    fault = validity.check_applied_load(tally, asked, {"prefix_hit_rate": hits, "preemptions": 0}, 0)
    assert (fault and fault.kind) == kind


@pytest.mark.parametrize(
    ("client", "file"), [("vllm-bench", "vllm-bench.json"), ("sglang-bench", "sglang-bench.jsonl")]
)
def test_the_engines_own_benchmarks_map_to_our_definitions(client, file, tmp_path):
    result = {
        "duration": 2.0,
        "input_lens": [64, 64],
        "output_lens": [8, 8],
        "ttfts": [0.3, 0.3],
        "itls": [[0.1] * 7] * 2,
        "errors": ["", ""],
    }
    (tmp_path / file).write_text(
        json.dumps({**result, **({"start_times": [50.0, 51.0]} if client == "vllm-bench" else {})})
    )
    asked = planned_load(client=client, concurrency=1, requests=2, warmup=0)
    tally = readers.read_client_output(tmp_path, asked, 0, 0, tmp_path / "requests.jsonl", (0, time.time()))
    found = compute.compute_metrics(tally, 1)
    assert [
        found[name] for name in ("total_tokens_per_s", "ttft_p50_ms", "tpot_p50_ms", "itl_p99_ms")
    ] == pytest.approx([72, 300, 100, 100])
    assert validity.check_request_counts(tally, asked, 128) is None
    assert validity.check_request_counts(tally, asked, 5 * 128).kind == "token_mismatch"
