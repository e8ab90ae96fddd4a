"""The values in which the shipped recipes follow their published sources."""

import pytest

import slurm_bench as sb
from tests.helpers.support import by_name, flag


def job_of(recipe, variant, concurrency):
    points = ((job, point) for job in sb.Cluster().plan(recipe, only=[variant]).jobs for point in job.points)
    return next((by_name(job), point) for job, point in points if point.concurrency == concurrency)


@pytest.mark.parametrize(("concurrency", "steps"), [(16, "3"), (64, "2")])
def test_dsr1_drafts_fewer_steps_from_concurrency_64_and_on_the_chat_template(concurrency, steps):
    processes, point = job_of("dsr1-fp4-mi355x-disagg", "tp8-mtp", concurrency)
    assert flag(processes["decode-0"], "--speculative-num-steps") == steps
    assert (point.load.api, point.load.extra_body["temperature"]) == ("chat", 0)
    assert (point.load.range_ratio, point.load.warmup) == (0.8, 2 * concurrency)


@pytest.mark.parametrize("variant", ["dep8", "dep8-mtp"])
def test_dsr1_with_dp_attention_has_its_sources_settings(variant):
    processes, point = job_of("dsr1-fp4-mi355x-disagg", variant, 512)
    prefill, decode = processes["prefill-0"], processes["decode-0"]
    for worker in (prefill, decode):
        names = ("--stream-interval", "--tokenizer-worker-num", "--context-length")
        assert [flag(worker, name) for name in names] == ["100", "32", "9220"]
        assert "SGLANG_MORI_MOE_MAX_INPUT_TOKENS" not in worker["env"]
    assert (flag(prefill, "--max-total-tokens"), flag(prefill, "--max-running-requests")) == ("131072", "512")
    assert "--enable-two-batch-overlap" in prefill["argv"] and prefill["env"]["MORI_ENABLE_SDMA"] == "true"
    assert (point.accuracy.task, point.accuracy.tries) == ("gsm8k_reasoning", 5)


def test_gpt_oss_leaves_chunked_prefill_on_and_lets_answers_end():
    processes, point = job_of("gpt-oss-120b-h100-dflash", "base", 10)
    assert not [word for word in processes["worker-0"]["argv"] if "chunked-prefill" in word]
    assert not point.load.ignore_eos and "ignore_eos" not in " ".join(processes["client-0"]["argv"])


def test_kimi_has_workers_of_four_gpus():
    processes, _ = job_of("kimi-k2.5-fp4-mi355x-disagg", "*", 8)
    assert {flag(processes[name], "--tensor-parallel-size") for name in ("prefill-0", "decode-1")} == {"4"}
