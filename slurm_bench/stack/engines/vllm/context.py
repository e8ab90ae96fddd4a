"""This module derives a model's longest context as vLLM does."""

from __future__ import annotations

from slurm_bench.stack.model_limits import Config, largest_factor, lengths, number, rope_settings, rope_type
from slurm_bench.stack.releases import Release

_LENGTH_KEYS = (
    *("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_target_positions"),
    *("max_sequence_length", "max_seq_length", "seq_len"),
)
_ALREADY_SCALED = ("su", "longrope", "llama3", "yarn")
"""The types of RoPE whose factor is already included in the configured length."""
_YARN = ("yarn", "deepseek_yarn", "deepseek_llama_scaling")
_YARN_UNSCALED_SINCE = (0, 31)
"""The earliest release that was seen to leave YaRN's factor out. 0.27 applies it to the original length."""


def longest(config: Config, release: Release) -> int | None:
    """Return the longest context. Where releases differ and this one is unknown, return the most that any allows."""
    length = number(config, "model_max_length") or min(lengths(config, _LENGTH_KEYS), default=None)
    if not length:
        return None
    ropes = [] if "gemma3" in str(config.get("model_type")) else rope_settings(config)
    if release >= _YARN_UNSCALED_SINCE:
        ropes = [rope for rope in ropes if rope_type(rope) not in _YARN]
    positions = number(config, "max_position_embeddings") or length
    yarn_lengths = [
        (number(rope, "original_max_position_embeddings") or positions) * largest_factor([rope])
        for rope in ropes
        if rope_type(rope) == "yarn"
    ]
    factor = largest_factor(rope for rope in ropes if rope_type(rope) not in _ALREADY_SCALED)
    return int(max([length * factor, *yarn_lengths]))
