"""Our readers and the simulator, held to what the real engines sent."""

import json
import sys

import pytest

from slurm_bench.common import web
from slurm_bench.contract.evidence import QUEUES
from slurm_bench.node.client.stream import Stream
from slurm_bench.node.supervisor.measuring import engine_metrics, validity
from slurm_bench.node.supervisor.measuring.readings import Readings
from slurm_bench.node.supervisor.servers import lifecycle
from slurm_bench.stack.engines import all_diagnostics
from tests.helpers.engines import recorder, recordings, rig
from tests.helpers.support import planned_load, rehearse

KV_BYTES = rig.KV_BYTES_PER_TOKEN
WHEN = ("before", "after")
PROMPTS = {"completions": 166, "chat": 196, "generate": 200, "again": 166}
SIMULATED = {
    "vllm-nixl": {"engine": {"kind": "vllm"}, "prefill": {}, "decode": {}, "transfer": "nixl"},
    "sglang-mooncake": {
        "engine": {"kind": "sglang", "version": "1.0.1"},
        "prefill": {},
        "decode": {},
        "transfer": "mooncake",
    },
    "vllm-dp2": {"engine": {"kind": "vllm"}, "workers": {"dp": 2}, "router": rig.DEPLOYMENTS["vllm-dp2"]["router"]},
}


def parse(page):
    return engine_metrics.parse(page, all_diagnostics().metric_names)


def replay(stream):
    """The stream as the client reads it, with the nth event at time n."""
    reader = Stream()
    reader.feed(b"HTTP/1.1 200 OK\r\n\r\n", 0)
    for number, event in enumerate(stream["text"].split("\n\n")):
        reader.feed(event.encode() + b"\n\n", number)
    reader.conclude(1000)
    return reader


def readings(recording):
    first, last = ({name: parse(page) for name, page in recording[when].items()} for when in WHEN)
    return Readings({name: name.partition("-")[0] for name in last}, first, last, during=[], gpus=0)


@pytest.mark.parametrize("name", recordings.NAMES)
def test_a_real_stream_gives_its_counts_and_ends_with_its_last_token(name):
    for question, stream in recordings.read(name)["streams"].items():
        read = replay(stream)
        assert (read.error, read.input_tokens, read.output_tokens) == (None, PROMPTS[question], recorder.TOKENS)
        events = recordings.events_of(stream)
        last = next(number for number, event in enumerate(events) if '"length"' in json.dumps(event))
        assert (read.times[0], read.last_token_at) == (question == "chat", last), question


def test_tokens_without_text_at_the_end_of_a_chat_answer_count_in_its_latency():
    """SGLang sent no event for the three tokens that ignore_eos forced, and vLLM sent empty ones."""
    sglang, vllm = (replay(recordings.read(name)["streams"]["chat"]) for name in ("sglang-mooncake", "vllm-nixl"))
    assert sglang.last_token_at > sglang.times[-1]
    assert list(vllm.times) == list(range(1, 12)) and vllm.last_token_at == 12


@pytest.mark.parametrize(("name", "tokens"), [("vllm-nixl", 23_296), ("vllm-dp2", 46_592), ("sglang-mooncake", 8192)])
def test_kv_capacity_counts_each_rank_once(name, tokens):
    assert readings(recordings.read(name)).all_metrics()["kv_capacity_tokens"] == tokens


def test_a_vllm_that_does_not_give_its_capacity_in_tokens_counts_the_blocks_of_all_ranks():
    page = recordings.read("vllm-dp2")["after"]["worker-0"]
    assert parse(page.replace("kv_cache_size_tokens=", "other="))["kv_capacity"] == 46_592


def test_a_hybrid_models_capacity_is_vllms_own_metric_and_not_its_blocks():
    page = recordings.read("vllm-nixl")["after"]["decode-0"]
    assert parse(page.replace('num_gpu_blocks="182"', 'num_gpu_blocks="364"'))["kv_capacity"] == 23_296


@pytest.mark.parametrize(
    ("name", "transfers", "tokens"),
    [("vllm-nixl", 3, 2 * 256 + 128), ("sglang-mooncake", 4, sum(PROMPTS.values()))],
)
def test_kv_transfer_is_read_from_the_side_that_counts_it(name, transfers, tokens):
    """vLLM moves whole blocks, and not those that decode has cached. SGLang moves every token."""
    found = readings(recordings.read(name)).all_metrics()
    assert (found["kv_transfers"], found["kv_transfer_failures"]) == (transfers, 0)
    assert found["kv_transfer_bytes"] == pytest.approx(tokens * KV_BYTES)
    assert 0.001 < found["kv_transfer_time_s"] < 10 and not found["decode_prefill_share"]


@pytest.mark.parametrize("name", recordings.NAMES[:2])
def test_a_worker_that_computed_its_prompts_does_not_pass_for_a_decode_worker(name):
    recording = recordings.read(name)
    found = readings({when: {"decode-0": recording[when]["prefill-0"]} for when in WHEN}).all_metrics()
    fault = validity.check_kv_transfer(found, planned_load())
    assert found["decode_prefill_share"] > 0.7 and fault.kind == "kv_transfer"


def test_sglangs_queues_of_prefill_and_decode_count_as_queued_and_are_also_kept_apart():
    page = recordings.read("sglang-mooncake")["after"]["decode-0"]
    queues = ("prefill_bootstrap", "prefill_inflight", "decode_prealloc", "decode_transfer")
    lines = [line for line in page.splitlines() if line.startswith(tuple(f"sglang:num_{q}_queue" for q in queues))]
    sample = parse("\n".join(line.replace("} 0.0", "} 2.0") for line in lines))
    assert sample["gauges_by_rank"] == {"0": {"queued": 8, **dict.fromkeys(QUEUES, 2)}} and sample["queued"] == 8


def test_sglangs_report_of_its_load_is_read():
    report = json.loads(recordings.read("sglang-mooncake")["replies"]["loads"]["text"])
    report["loads"][0] |= {"num_running_reqs": 3, "num_waiting_reqs": 2, "token_usage": 0.5}
    report["loads"][0]["disaggregation"] |= {"prefill_bootstrap_queue_reqs": 1, "prefill_inflight_queue_reqs": 4}
    gauges = {"running": 3, "queued": 6, "kv_use": 0.5, **dict(zip(QUEUES, (1, 4, 0, 0), strict=True))}
    assert engine_metrics.parse_loads(report, all_diagnostics().metric_names) == {
        **gauges,
        "gauges_by_rank": {"0": {**gauges, "batch_limit": 4096}},
    }


@pytest.mark.parametrize("name", recordings.NAMES)
def test_a_real_answer_to_a_flush_counts_as_one(name, monkeypatch):
    monkeypatch.setattr(web, "request", lambda *_, **__: web.Response(**recordings.read(name)["replies"]["flush"]))
    assert lifecycle.flush_cache("http://worker/flush", patience_s=0.1)


def shape_of(reply):
    """Its status, and the keys of its JSON or else the first line of its text."""
    return reply["status"], list(web.Response(**reply).json()) or reply["text"].partition("\n")[0]


@pytest.mark.parametrize("name", recordings.NAMES)
@pytest.mark.slow
def test_the_simulator_answers_the_same_questions_in_the_same_form(name):
    command = [sys.executable, recorder.__file__, "record", "{url}", "{model}", "{out}"]
    deployment = {"model": "org/model", "hardware": "b200", **SIMULATED[name]}
    run = rehearse(deployment=deployment, load={"client": {"kind": "custom", "command": command}})
    (row,) = run.results()
    assert row.state == "succeeded", row.error
    real, simulated = recordings.read(name), rig.recording(run.path, row)
    for question, stream in real["streams"].items():
        assert recordings.outline(simulated["streams"][question]) == recordings.outline(stream), question
    for page in ("health", "flush"):
        assert shape_of(simulated["replies"][page]) == shape_of(real["replies"][page])
    for worker, page in real["after"].items():
        assert recordings.series_of(simulated["after"][worker]).keys() <= recordings.series_of(page).keys(), worker
    figures = [readings(recording).all_metrics() for recording in (real, simulated)]
    assert {key: value is None for key, value in figures[0].items()} == {
        key: value is None for key, value in figures[1].items()
    }
    assert figures[0]["kv_transfers"] == figures[1]["kv_transfers"]
