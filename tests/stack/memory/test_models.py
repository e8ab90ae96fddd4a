"""The weights that a config.json describes. The expected sizes are those of the published checkpoints, as recalled."""

import pytest
from hypothesis import given, strategies

from slurm_bench.contract.memory.facts import Checkpoint
from slurm_bench.stack.memory.families import NotUnderstood
from slurm_bench.stack.memory.model import read_model
from tests.helpers.memory.models import DEEPSEEK, GPT_OSS, LLAMA_8B, LLAMA_70B, QWEN_HYBRID

KIMI = DEEPSEEK | {"n_routed_experts": 384, "num_attention_heads": 64, "first_k_dense_replace": 1}
KIMI |= {"num_nextn_predict_layers": 0, "vocab_size": 163840}
INT4_EXPERTS = {
    "quant_method": "compressed-tensors",
    "config_groups": {"0": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32, "type": "int"}}},
    "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj.*"],
}
NEMOTRON_NANO = {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
    **{"hidden_size": 2688, "num_attention_heads": 32, "num_key_value_heads": 2, "head_dim": 128, "vocab_size": 131072},
    **{"mamba_num_heads": 64, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8, "conv_kernel": 4},
    **{"n_routed_experts": 128, "moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712},
}
GEMMA3_4B = {
    "model_type": "gemma3",
    "text_config": {
        "model_type": "gemma3_text",
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_hidden_layers": 34,
    },
    "vision_config": {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27},
}


def stored_gb(config, own_file=None):
    return read_model(Checkpoint(config, own_file or {}), {}).stored_size(2) / 1e9


@pytest.mark.parametrize(
    ("config", "gb"),
    [
        (LLAMA_8B, 16.06),
        (LLAMA_8B | {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}, 5.73),
        (GPT_OSS, 65.25),
        (NEMOTRON_NANO, 63.16),
        (GEMMA3_4B, 8.6),
        ({"text_config": KIMI | {"quantization_config": INT4_EXPERTS}}, 595.2),
    ],
)
def test_the_counted_size_is_that_of_the_checkpoint(config, gb):
    assert stored_gb(config) == pytest.approx(gb, rel=0.005)


def test_a_separate_file_gives_the_quantization_its_exceptions_and_the_kv_caches_type():
    nvfp4 = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    assert stored_gb(LLAMA_70B, {"quantization": nvfp4}) == pytest.approx(42.7, rel=0.005)
    assert read_model(Checkpoint(LLAMA_70B, {"quantization": nvfp4}), {}).quantization.kv_bits == 8
    nvfp4["exclude_modules"] = [f"model.layers.{index}.self_attn*" for index in range(80)]
    attention = 80 * 8192 * (2 * 8192 + 2 * 1024)
    assert stored_gb(LLAMA_70B, {"quantization": nvfp4}) == pytest.approx(42.7 + attention * 11.5 / 8e9, rel=0.005)


def test_mixed_precision_gives_each_named_module_its_own_bits():
    layers = {f"model.layers.{index}.mlp.down_proj": {"quant_algo": "FP8"} for index in range(32)}
    mixed = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    assert stored_gb(LLAMA_8B, mixed) == pytest.approx(16.06 - 32 * 3 * 4096 * 14336 / 1e9, rel=0.001)


def test_a_size_from_before_quantization_is_not_believed():
    model = read_model(Checkpoint(DEEPSEEK, size=1_369_062_772_000), {})
    assert model.scale == 1 and "counted from config.json" in model.note


@pytest.mark.parametrize(
    ("change", "size", "reason"),
    [
        ({"model_type": "rwkv7"}, None, '"rwkv7"'),
        ({"model_type": None}, None, "no model_type"),
        ({"num_hidden_layers": "many"}, None, "num_hidden_layers is 'many'"),
        ({"num_hidden_layers": 10**9}, None, "not plausible"),
        ({"hidden_size": -1}, None, "hidden_size is -1"),
        ({"layer_types": ["conv"] * 32}, None, '"conv"'),
        ({"num_kv_shared_layers": 10}, None, "num_kv_shared_layers"),
        ({"quantization_config": {"quant_method": "aqlm"}}, None, '"aqlm"'),
        ({"quantization_config": ["fp8"]}, None, "malformed"),
        ({}, 5 * 10**9, "has 5.0 GB, and its config.json describes 16.1 GB"),
    ],
)
def test_a_model_that_is_not_understood_says_why(change, size, reason):
    with pytest.raises(NotUnderstood, match=reason):
        read_model(Checkpoint(LLAMA_8B | change, size=size), {})


@given(strategies.data())
def test_any_wrong_value_is_read_or_is_not_understood(data):
    config = data.draw(strategies.sampled_from([DEEPSEEK, GPT_OSS, QWEN_HYBRID, NEMOTRON_NANO, GEMMA3_4B]))
    wrong = {
        data.draw(strategies.sampled_from(list(config))): data.draw(strategies.sampled_from([0, -1, "x", [], {"a": 1}]))
    }
    try:
        assert stored_gb(config | wrong) > 0
    except NotUnderstood as reason:
        assert str(reason).endswith(".")
