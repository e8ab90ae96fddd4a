import json

import pytest

from slurm_bench.contract.memory.logged import LoggedMemory
from slurm_bench.node.supervisor.servers.memory import parse
from slurm_bench.stack.engines import ENGINES
from tests.helpers.support import events, rehearse, simulate


def logged(engine, text):
    return parse(text.splitlines(), ENGINES[engine].diagnostics.memory[0])


def test_vllms_fullest_gpu_and_smallest_cache_count():
    log = """(Worker_PP0 pid=7) INFO Model loading took 4.26 GiB memory and 3.1 seconds
    (Worker_PP1 pid=8) INFO Model loading took 3.28 GiB memory and 3.0 seconds
    (Worker_PP0 pid=7) INFO Available KV cache memory: 69.80 GiB
    (EngineCore_DP0 pid=5) INFO GPU KV cache size: 2,257,264 tokens, Maximum concurrency for 8,192 tokens per request: 275.54x
    (EngineCore_DP1 pid=6) INFO GPU KV cache size: 2,260,000 tokens, Maximum concurrency for 8,192 tokens per request: 275.88x"""  # noqa: E501
    assert logged("vllm", log) == LoggedMemory(4.26, 2_257_264, 69.8)


def test_the_tokens_of_an_older_vllm_give_way_to_its_concurrency():
    log = "GPU KV cache size: 1,448 tokens\nMaximum concurrency for 9,472 tokens per request: 7.33x"
    assert logged("vllm", log).kv_tokens == int(7.33 * 9472)


def test_sglangs_draft_is_added_to_its_model():
    log = """[TP0] Load weight end. elapsed=9.1 s, type=DeepseekV3ForCausalLM, avail mem=57.1 GB, mem usage=79.50 GB.
    [TP1] Load weight end. elapsed=9.2 s, type=DeepseekV3ForCausalLM, avail mem=57.1 GB, mem usage=79.25 GB.
    [TP0] Load weight end. elapsed=1.0 s, type=DeepseekV3ForCausalLMNextN, avail mem=55.0 GB, mem usage=2.00 GB.
    [TP0] max_total_num_tokens=161488, chunked_prefill_size=8192, max_prefill_tokens=16384"""
    assert logged("sglang", log) == LoggedMemory(81.5, 161_488)


@pytest.mark.slow
def test_a_job_records_the_capacity_and_its_search_starts_from_it():
    search = {"load.concurrency": None, "search": {"where": "ttft_p90_ms <= 0.001", "concurrency": {"max": 1024}}}
    run = rehearse({"deployment.engine.kind": "sglang"}, simulate("kv_tokens=288"), search)
    (record,) = run.path.glob("points/*/attempt-1/search.json")
    assert events(run.path, "worker_memory")[0]["workers"]["worker-0"]["kv_tokens"] == 288
    assert json.loads(record.read_text())["trials"][0]["level"] == 288 / (64 + 8)
