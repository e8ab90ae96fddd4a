"""This module lists the model families whose config.json `fit` understands, and reads such a file's values."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from slurm_bench.stack.model_limits import text_config


class NotUnderstood(Exception):
    """A model or a setting for which no figure can be given. The message is a whole sentence that says why."""


_LIKE_LLAMA = """
    baichuan deepseek deepseek_v2 deepseek_v3 deepseek_v32 dots1 ernie4_5_moe exaone exaone4 flex_olmo glm glm4 glm4_moe
    glm4_moe_lite glm4v_moe_text glm4v_text glm_moe_dsa gpt_oss granite granitemoe granitemoeshared helium
    hunyuan_v1_dense internlm2 internlm3 kimi_k2 kimi_vl llava_next mimo mimo_v2_flash minimax_m2 ministral ministral3
    mistral3 mistral4 mixtral olmo olmo2 olmo3 olmoe phi3 phimoe qwen2 qwen2_5_vl qwen2_5_vl_text qwen2_moe qwen2_vl
    qwen2_vl_text qwen3 qwen3_moe qwen3_vl_moe_text qwen3_vl_text seed_oss solar_open stablelm
    axk1 cwm exaone_moe hy_v3 hyperclovax iquestcoder mellum sarvam_mla sarvam_moe
    bamba falcon_h1 granitemoehybrid kimi_linear olmo_hybrid
"""
_UNGATED = {"gated_mlp": False}
_TIED = {"tie_word_embeddings": True}
_SEVEN_B = {"num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32, "vocab_size": 32000}
_GEMMA = {**_TIED, "head_dim": 256}
_GEMMA3 = {
    **_GEMMA,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "vocab_size": 262208,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
}
_LLAMA4 = {"n_shared_experts": 1, "no_rope_layer_interval": 4}
_QWEN_HYBRID = {"attn_output_gate": True, "full_attention_interval": 4, "mamba_ssm_dtype": "float32"}
FAMILIES: dict[str, dict[str, Any]] = {
    **{name: {} for name in _LIKE_LLAMA.split()},
    **dict.fromkeys(("apertus", "arcee", "gpt_neox", "gptj", "jais2", "nemotron", "nemotron_h", "phi"), _UNGATED),
    **dict.fromkeys(("bloom", "gpt2", "opt", "starcoder2"), _UNGATED | _TIED),
    **dict.fromkeys(("cohere", "ernie4_5", "minicpm3", "smollm3"), _TIED),
    **dict.fromkeys(("qwen3_next", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"), _QWEN_HYBRID),
    **dict.fromkeys(("llama4", "llama4_text"), _LLAMA4),
    **dict.fromkeys(("gemma3", "gemma3_text"), _GEMMA3),
    "llama": {**_SEVEN_B, "intermediate_size": 11008},
    "mistral": {**_SEVEN_B, "intermediate_size": 14336, "num_key_value_heads": 8},
    **dict.fromkeys(("falcon", "gpt_bigcode"), _UNGATED | _TIED | {"multi_query": True}),
    "cohere2": {**_TIED, "sliding_window_pattern": 4},
    "gemma": _GEMMA,
    "gemma2": {**_GEMMA, "sliding_window_pattern": 2},
    "gemma4_text": {**_GEMMA, "global_head_dim": 512},
}
"""The values that hold where a file is silent, by `model_type`. `gated_mlp` is our own key."""
_SYNONYMS = {
    "num_hidden_layers": ("n_layer", "num_layers"),
    "hidden_size": ("n_embd", "n_embed"),
    "num_attention_heads": ("n_head",),
    "num_key_value_heads": ("num_kv_heads",),
    "intermediate_size": ("n_inner", "ffn_dim", "ffn_hidden_size"),
    "max_position_embeddings": ("n_positions", "model_max_length"),
    "dtype": ("torch_dtype",),
    "num_experts": ("n_routed_experts", "num_local_experts", "moe_num_experts"),
    "n_shared_experts": ("num_shared_experts", "moe_num_shared_experts"),
    "shared_expert_intermediate_size": ("moe_shared_expert_intermediate_size", "shared_intermediate_size"),
    "first_k_dense_replace": ("moe_layer_start_index",),
    "decoder_sparse_step": ("interleave_moe_layer_step",),
    "moe_latent_size": ("routed_expert_hidden_size",),
    "num_nextn_predict_layers": ("mtp_num_hidden_layers", "num_mtp_modules"),
    "attn_output_gate": ("mla_use_output_gate",),
    "layer_types": ("layers_block_type",),
    "mamba_n_heads": ("mamba_num_heads",),
    "mamba_d_head": ("mamba_head_dim",),
    "mamba_d_state": ("ssm_state_size",),
    "mamba_n_groups": ("n_groups",),
    "mamba_d_conv": ("conv_kernel",),
    "mamba_ssm_dtype": ("mamba_ssm_cache_dtype",),
}
_INHERITED = ("dtype", "torch_dtype", "tie_word_embeddings", "quantization_config", "vision_config")
"""The keys that a multimodal model may have outside the section of its language model."""
_UNSUPPORTED = (
    *("num_kv_shared_layers", "hidden_size_per_layer_input", "compress_ratios", "sparse_attention_config"),
    *("block_configs", "is_encoder_decoder", "cross_attention_layers", "use_cla"),
)
"""Keys that, if set, change the layers of a known family in a way that is not modelled."""
_LARGEST = 1 << 31


def with_default_heads(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a language model's settings, with the heads that a known family has by default or under another name."""
    defaults = FAMILIES.get(str(settings.get("model_type")))
    if defaults is None:
        return dict(settings)
    heads = {key: defaults[key] for key in ("num_attention_heads", "num_key_value_heads") if key in defaults}
    if synonym := next(filter(settings.get, _SYNONYMS["num_attention_heads"]), None):
        heads["num_attention_heads"] = settings[synonym]
    return heads | dict(settings)


class Config:
    """The language model's part of a config.json, with its family's defaults and under one name for each value."""

    def __init__(self, raw: Mapping[str, Any], overrides: Mapping[str, Any], is_draft: bool = False) -> None:
        """Raise `NotUnderstood` for an unknown family. A draft model may have any `model_type`."""
        nested = text_config(raw, overrides)
        given = {key: raw[key] for key in _INHERITED if raw.get(key) is not None}
        given |= {key: value for key, value in nested.items() if value is not None}
        self.model_type = str(nested.get("model_type") or raw.get("model_type") or "")
        if not self.model_type and not is_draft:
            raise NotUnderstood("Its config.json has no model_type.")
        if self.model_type not in FAMILIES and not is_draft:
            raise NotUnderstood(f'fit does not know the architecture of its model_type, "{self.model_type:.80}".')
        if key := next(filter(given.get, _UNSUPPORTED), None):
            raise NotUnderstood(f"fit does not know how {key} in its config.json changes its memory.")
        for name, synonyms in _SYNONYMS.items():
            if name not in given and (synonym := next(filter(given.__contains__, synonyms), None)):
                given[name] = given[synonym]
        self.values = FAMILIES.get(self.model_type, {}) | given

    def get(self, key: str, default: Any = None) -> Any:
        return self.values.get(key, default)

    def count(self, key: str, default: int | None = None) -> int:
        """Return a whole number. Raise `NotUnderstood` if it is not one, or is missing and has no default."""
        value = self.values.get(key, default)
        if value is None:
            raise NotUnderstood(f"Its config.json has no {key}.")
        least = 1 if default is None else 0
        if isinstance(value, bool) or not isinstance(value, int) or not least <= value < _LARGEST:
            raise NotUnderstood(f"In its config.json, {key} is {value!r:.40}, and must be a positive whole number.")
        return value
