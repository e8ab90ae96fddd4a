"""What the model's config.json rules out, by each engine's own rules."""

import re
from dataclasses import replace

import pytest

import slurm_bench as sb
from slurm_bench.plan.validation import model_config
from tests.helpers.support import SPLIT, plan

MODEL = {"num_attention_heads": 64, "num_key_value_heads": 8, "max_position_embeddings": 40960}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
LINEAR = {"rope_type": "linear", "factor": 2}
KINDS = ("vllm", "sglang", "trtllm", "atom")


def engine(kind, args=None, **fields):
    hardware = "mi355x" if kind == "atom" else "h200"
    return {"deployment": {"hardware": hardware, "engine": {"kind": kind, "args": args or {}, **fields}}}


def check(*changes, config=MODEL, **cluster):
    return model_config.check(plan(*changes, **cluster), lambda role: config, {})


def longest_context(*changes, config=MODEL):
    with pytest.raises(sb.InputError, match=r"load\.osl is 4,000,000") as refusal:
        check(*changes, {"load.osl": 4_000_000}, config=config)
    return int(re.search(r"holds ([\d,]+)", str(refusal.value))[1].replace(",", ""))


@pytest.mark.parametrize("kind", KINDS)
def test_a_tp_that_does_not_divide_the_heads_is_refused_with_those_that_do(kind):
    with pytest.raises(sb.InputError, match=r"workers\.tp is 3, and the 64 attention heads .* 1, 2, 4, 8, 16, 32, 64,"):
        check(engine(kind), {"deployment.workers.tp": 3})


@pytest.mark.parametrize("kind", KINDS)
def test_dp_attention_and_pp_do_not_split_the_heads(kind):
    assert check(engine(kind), {"deployment.workers.dp": 3}) == check(engine(kind), {"deployment.workers.pp": 3}) == []


def test_kv_heads_are_split_or_copied_evenly():
    assert check({"deployment.workers.tp": 16}) == []
    with pytest.raises(sb.InputError, match=r"decode\.tp is 7, and the 4 KV heads"):
        uneven = {"deployment.prefill.tp": 4, "deployment.decode.tp": 7}
        check(SPLIT, uneven, config={"text_config": {"num_attention_heads": 28, "num_key_value_heads": 4}})


@pytest.mark.parametrize(
    "changes",
    [
        [engine("sglang", {"attn-cp-size": 3})],
        [engine("sglang"), {"deployment.hardware": "cpu"}],
        [engine("vllm", {"hf-overrides": {"num_attention_heads": 48, "num_key_value_heads": 3}})],
        [engine("vllm", {"hf-config-path": "/models/other"})],
        [engine("custom", command="serve {model} {port}")],
    ],
)
def test_heads_are_not_judged_where_the_engine_may_split_them_otherwise(changes):
    assert check(*changes, {"deployment.workers.tp": 3}) == []


@pytest.mark.parametrize("config", [None, {}, {"num_attention_heads": [8, 8], "max_position_embeddings": "long"}])
def test_a_config_that_lacks_the_settings_stops_nothing(config):
    assert check({"deployment.workers.tp": 3, "load.osl": 400_000}, config=config) == []


@pytest.mark.parametrize(
    ("change", "rope", "longest"),
    [
        *((engine(kind), None, 40960) for kind in KINDS),
        *((engine(kind), LINEAR, 81920) for kind in KINDS[:3]),
        *((engine(kind), {"rope_type": "llama3", "factor": 8}, 40960) for kind in KINDS),
        (engine("atom"), LINEAR, 40960),
        (engine("sglang"), YARN, 40960),
        (engine("vllm", version="0.27.1"), YARN, 131072),
        (engine("vllm", version="0.31.0"), YARN, 40960),
        (engine("vllm"), YARN, 131072),
        (engine("vllm", {"hf-overrides.rope_parameters": LINEAR}), None, 81920),
        (engine("sglang", {"json-model-override-args": {"max_position_embeddings": 99_000}}), None, 99_000),
        (engine("trtllm", {"model_kwargs": {"rope_scaling": LINEAR}}), None, 81920),
    ],
)
def test_a_load_past_the_context_is_refused_at_the_length_that_the_engine_derives(change, rope, longest):
    assert longest_context(change, config={**MODEL, "rope_scaling": rope}) == longest


def test_a_load_that_just_fits_passes_and_one_token_more_does_not():
    assert check({"load.isl": 40000, "load.osl": 960}) == []
    with pytest.raises(sb.InputError, match=r"load\.isl is 40,001, which makes requests of up to 40,961 tokens"):
        check({"load.isl": 40001, "load.osl": 960})


def test_a_load_of_which_only_the_longest_requests_do_not_fit_gets_a_warning():
    (warning,) = check({"load.isl": 41000, "load.range_ratio": 0.5})
    assert "holds 40,960" in warning


@pytest.mark.parametrize(
    ("kind", "flag", "variable"),
    [
        ("vllm", "max-model-len", "VLLM_ALLOW_LONG_MAX_MODEL_LEN"),
        ("sglang", "context-length", "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"),
    ],
)
def test_a_context_flag_past_the_models_needs_the_engines_variable(kind, flag, variable):
    with pytest.raises(sb.InputError, match=f"{flag} is 65,536, above the 40,960 .* set {variable}=1"):
        check(engine(kind, {flag: 65536}))
    for allowed in ({"env": {variable: 1}}, {"setup": f"export {variable}=1"}):
        assert check(engine(kind, {flag: 65536}, **allowed), {"load.isl": 60000}) == []


def test_sglangs_rocm_images_allow_any_context_length():
    assert check(engine("sglang", {"context-length": 65536}), {"deployment.hardware": "mi355x"}) == []


def test_trtllm_lowers_its_context_flag_and_ends_a_response_at_the_limit():
    assert check(engine("trtllm", {"max_seq_len": 65536})) == []
    assert longest_context(engine("trtllm", {"max_seq_len": 5_000_000})) == 40960
    assert check(engine("trtllm"), {"load": {"osl": 400_000, "ignore_eos": False}}) == []


def test_a_point_that_is_rerun_unchanged_only_gets_a_warning():
    planned = plan({"deployment.workers.tp": 3})
    rerun = replace(planned, site=replace(planned.site, is_unchanged_rerun=True))
    (warning,) = model_config.check(rerun, lambda role: MODEL, {})
    assert "cannot be split evenly" in warning


@pytest.mark.parametrize(
    "config", [{"text_config": {"model_type": "gemma3_text"}}, {"model_type": "gpt2", "n_head": 8}]
)
def test_heads_that_a_family_has_by_default_or_under_another_name_are_checked(config):
    with pytest.raises(sb.InputError, match="8 attention heads"):
        check({"deployment.workers.tp": 3}, config=config)


def test_ep_needs_experts_on_vllm_and_must_divide_them_on_sglang():
    ep, moe = {"deployment.workers": {"dp": 6, "ep": 6}}, {"model_type": "deepseek_v3", "n_routed_experts": 256}
    with pytest.raises(sb.InputError, match=r"workers\.ep is 6, .* has no experts"):
        check(ep, config={"model_type": "llama"})
    with pytest.raises(sb.InputError, match="256 experts"):
        check(ep, engine("sglang"), config=moe)
    assert check(ep, config=moe) == check(ep, config={"model_type": "novel"}) == []
    assert check(ep, engine("sglang", {"ep-num-redundant-experts": 32}), config=moe) == []


def test_more_stages_than_layers_get_a_warning():
    (warning,) = check({"deployment.workers.pp": 4}, config={"num_hidden_layers": 3})
    assert "only 3 layers" in warning


@pytest.mark.parametrize("flag", ["hf-overrides", "hf-over"])
def test_yarn_whose_factor_does_not_count_is_named_with_the_override_that_works(flag):
    def with_overrides(**more):
        return engine("vllm", {"max-model-len": 131072, flag: {"rope_parameters": YARN, **more}}, version="0.31.0")

    with pytest.raises(sb.InputError, match=r"factor, 4\. .* max_position_embeddings with 131072"):
        check(with_overrides())
    assert check(with_overrides(max_position_embeddings=131072)) == []
