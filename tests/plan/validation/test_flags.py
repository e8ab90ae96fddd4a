"""How `args` reach each engine, and what `plan` refuses because the engine would."""

import json
import re

import pytest

import slurm_bench as sb
from tests.helpers.support import SPLIT, by_name, flag, plan

SGLANG = {"deployment.engine": {"kind": "sglang", "image": "lmsysorg/sglang:v1.0.1-rocm720-mi35x"}}
DRAFTS = {"speculative-config": {"method": "eagle", "num_speculative_tokens": 3}}


def with_args(args, *changes, **cluster):
    return plan(*changes, {"deployment": {"engine": {"args": args}}}, **cluster)


def worker(planned):
    return planned.jobs[0].processes[0]


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ({"enable-prefix-caching": False}, ["--no-enable-prefix-caching"]),
        ({"enable_prefix_caching": False}, ["--no-enable-prefix-caching"]),
        ({"enable-prefix-caching": True}, ["--enable-prefix-caching"]),
        ({"enable-prefix-caching": None}, []),
        ({"no-enable-prefix-caching": False}, []),
        ({"disable-log-stats": False}, []),
        ({"compilation-config.use_inductor": False}, ["--compilation-config.use_inductor", "false"]),
    ],
)
def test_on_vllm_false_turns_a_switch_off_and_null_leaves_it_out(args, words):
    planned = with_args(args)
    assert worker(planned)["argv"] == worker(plan())["argv"] + words and not planned.warnings
    assert (planned.points[0].id == plan().points[0].id) == (not words)


def test_false_for_a_switch_that_vllm_is_not_known_to_have_is_a_warning():
    assert "no-enable-warp-drive: true" in with_args({"enable-warp-drive": False}).warnings[0]


def test_on_sglang_false_leaves_a_flag_out():
    assert worker(with_args({"disable-radix-cache": False}, SGLANG))["argv"] == worker(plan(SGLANG))["argv"]


def test_a_dotted_flag_joins_the_json_flag_that_it_would_replace_and_hides_no_fake():
    planned = with_args({**DRAFTS, "speculative-config.rejection_sample_method": "synthetic"})
    merged = json.loads(flag(worker(planned), "--speculative-config"))
    assert merged == {**DRAFTS["speculative-config"], "rejection_sample_method": "synthetic"}
    for args in ({"-sc.rejection_sample_method": "synthetic"}, {"speculative-config": json.dumps(merged)}):
        assert with_args(args).jobs[0].sessions[0].fakes == ["rejection_sample_method synthetic"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"deployment.engine.args.maxModelLen": 4096}, 'engine.args.maxModelLen .* Did you mean "max-model-len"'),
        ({"deployment.workers.args.enableEPLB": True}, 'workers.args.enableEPLB .* "enable-eplb"'),
        ({**SGLANG, "deployment.engine.args.memFractionStatic": 0.8}, '"mem-fraction-static"'),
        ({"deployment.router": {"kind": "vllm-router", "args": {"logLevel": "info"}}}, '"log-level"'),
        ({"load.client": {"kind": "aiperf", "args": {"randomSeed": 1}}}, '"random-seed"'),
        (
            {
                "deployment.engine.args": {
                    "enable-chunked-prefill": False,
                    "max-num-batched-tokens": 32768,
                    "max-model-len": 131072,
                }
            },
            r"max-num-batched-tokens is 32768, below max-model-len \(131072\)",
        ),
        ({"deployment.engine.args": {"max-num-seqs": 512, "max-num-batched-tokens": 256}}, "max-num-seqs is 512"),
        ({"deployment.engine.args.enable-prefix-caching": "no"}, "is 'no', and takes no value"),
        ({"deployment.engine.args.enable-auto-tool-choice": True}, "needs tool-call-parser"),
        ({**SGLANG, "deployment.engine.args": {"page-size": 64, "chunked-prefill-size": 100}}, "not a multiple"),
        ({**SGLANG, "deployment.engine.args.max-total-tokens": 64}, "cannot hold one prompt of 64"),
        ({"deployment.engine.env.VLLM_API_KEY": "abc"}, "give `api-key`"),
        ({"deployment.engine.args.max-model-len": 2048, "accuracy.task": "gsm8k"}, "no room for a question"),
        ({"load": {"client": {"kind": "aiperf", "scenario": "agentx"}, "api": "chat", "duration": 60}}, "under 900 s"),
    ],
)
def test_what_is_certain_to_be_refused_is_refused_by_plan(changes, message):
    with pytest.raises(sb.InputError, match=message):
        plan(changes)


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({"deployment.engine.args": DRAFTS}, "random prompts.*content: tasks"),
        ({**SGLANG, "deployment.engine.args.speculative-algorithm": "NEXTN"}, "random prompts"),
        ({"deployment.engine.kind": "sglang", "load.osl": 8192}, "repeats the answer so far"),
    ],
)
def test_a_caveat_stands_in_the_plan_and_goes_with_the_point(changes, warning):
    planned = plan(changes)
    (point,) = planned.jobs[0].for_node().task.sessions[0].points
    assert point.notes == planned.warnings
    assert [bool(re.search(warning, note)) for note in point.notes] == [True]


def test_speculative_decoding_on_real_prompts_needs_no_warning(tmp_path):
    (tmp_path / "p.jsonl").write_text('{"prompt": "Why is the sky blue?"}\n')
    assert with_args(DRAFTS, {"load.prompts": "p.jsonl", "load.isl": None}).warnings == []


def test_the_stock_gsm8k_floor_on_a_reasoning_model_is_a_warning():
    changes = {"deployment.model": "deepseek-ai/DeepSeek-R1", "accuracy": {"task": "gsm8k", "min": 0.9}}
    assert "gsm8k_reasoning" in plan(changes).warnings[0]
    assert plan(changes, {"accuracy.task": "gsm8k_reasoning"}).warnings == []


def test_the_engines_wait_as_long_as_the_job_and_keep_connections_longer_than_aiperf():
    vllm, client = plan({"timeouts.startup": "4h", "load.client": "aiperf"}).jobs[0].processes
    assert vllm["env"]["VLLM_ENGINE_READY_TIMEOUT_S"] == "14400"
    assert int(vllm["env"]["VLLM_HTTP_TIMEOUT_KEEP_ALIVE"]) > 300
    assert int(worker(plan(SGLANG))["env"]["SGLANG_TIMEOUT_KEEP_ALIVE"]) > 300
    assert int(client["env"]["AIPERF_DATASET_CONFIGURATION_TIMEOUT"]) > 14 * 60


def test_sglang_streams_incrementally_unless_it_is_told_not_to():
    assert "--incremental-streaming-output" in worker(plan(SGLANG))["argv"]
    told = with_args({"incremental-streaming-output": False}, SGLANG)
    assert "--incremental-streaming-output" not in worker(told)["argv"]
    assert told.points[0].id != plan(SGLANG).points[0].id


def test_sglangs_release_is_that_of_the_image_behind_an_alias():
    changes = {"deployment.engine": {"kind": "sglang", "image": "engine"}, "deployment.workers.dp": 2}
    job = plan(
        changes, {"load.client": "sglang-bench"}, images={"engine": "lmsysorg/sglang:v1.1.0-rocm720-mi35x"}
    ).jobs[0]
    assert flag(job.processes[0], "--attn-dp-size") == "2"
    assert job.processes[-1]["argv"][2] == "sglang.benchmark.server_traffic"


def test_a_vllm_mori_worker_across_nodes_has_one_set_of_ports_and_a_warning():
    planned = plan(SPLIT, {"deployment": {"engine": {"kind": "vllm"}, "prefill": {"tp": 16}}})
    members = [process for name, process in by_name(planned.jobs[0]).items() if name.startswith("prefill")]
    assert len(members) == 2 and len({flag(member, "--kv-transfer-config") for member in members}) == 1
    assert "spans nodes" in planned.warnings[0]
