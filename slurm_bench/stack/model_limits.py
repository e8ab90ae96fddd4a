"""This module has what the engines share in reading a model's heads and context length from its config.json."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from slurm_bench.stack.base import as_mapping

Config = Mapping[str, Any]
_TEXT_SECTIONS = ("text_config", "llm_config", "language_config")
"""The sections in which a multimodal model's config.json describes its language model."""
_DENSE = re.compile(r"llama|mistral|qwen[23]|phi3|gemma[23]?(_text)?")
_SHARING_EXPERTS = re.compile(r"deepseek_v(2|3|32)|kimi_k2|qwen[23]_moe|glm4_moe|gpt_oss|minimax_m2")
"""The values of `model_type` that are known to have no experts, and those whose experts are known to be shared out."""


@dataclass(frozen=True)
class ContextRule:
    """How an engine limits the length of a request to what the model allows."""

    longest: int
    """The longest context that the engine derives from the model's configuration."""
    variable: str | None = None
    """The environment variable with which the engine accepts a longer value of its context flag."""
    refuses_longer: bool = False
    """True if a longer value of the flag stops the engine. Otherwise the engine lowers it to `longest`."""
    shortens_output: bool = False
    """True if the engine ends a response at the limit, and refuses a request only if its prompt does not fit."""


def text_config(config: Config, overrides: Config) -> Config:
    """Return the language model's settings. An override applies whether it names the model's section or not."""
    section = next((name for name in _TEXT_SECTIONS if as_mapping(config.get(name))), None)
    if not section:
        return {**config, **overrides}
    return {**config[section], **overrides, **as_mapping(overrides.get(section))}


def number(config: Config, key: str) -> float | None:
    """Return a setting if it is a positive number."""
    value = config.get(key)
    return value if type(value) in (int, float) and 0 < (value or 0) < float("inf") else None


def is_dense(config: Config) -> bool:
    """Return whether the model certainly has no experts."""
    mentions_experts = any("expert" in key or key == "block_configs" for key in config)
    return bool(_DENSE.fullmatch(str(config.get("model_type")))) and not mentions_experts


def routed_experts(config: Config) -> int:
    """Return the number of experts that expert parallelism shares out in each layer, or 0 if that is unknown."""
    counts = lengths(config, ("n_routed_experts", "num_experts", "num_local_experts"))
    return int(counts[0]) if counts and _SHARING_EXPERTS.fullmatch(str(config.get("model_type"))) else 0


def lengths(config: Config, keys: Iterable[str]) -> list[float]:
    """Return the values of those `keys` that the configuration has, in the order of the keys."""
    return [length for key in keys if (length := number(config, key))]


def rope_settings(config: Config) -> list[Config]:
    """Return every set of RoPE parameters. Transformers 5 renamed the key, and allows one set per type of layer."""
    sections = [as_mapping(config.get(key)) for key in ("rope_scaling", "rope_parameters")]
    per_layer = [as_mapping(value) for section in sections for value in section.values()]
    return [rope for rope in (*sections, *per_layer) if rope]


def rope_type(rope: Config) -> str:
    return str(rope.get("rope_type") or rope.get("type"))


def largest_factor(ropes: Iterable[Config]) -> float:
    """Return the largest scaling factor among these RoPE parameters, and at least 1."""
    return max([1, *(number(rope, "factor") or 1 for rope in ropes)])


def splits_heads(heads: int, kv_heads: int, gpus: int) -> bool:
    """Return whether the GPUs can share the heads evenly. KV heads are copied where there are fewer than GPUs."""
    return heads % gpus == 0 and (kv_heads % gpus == 0 or gpus % kv_heads == 0)
