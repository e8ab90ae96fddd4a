"""Apply each engine's limits on a request's lengths. Some engines refuse a long request, and some cut its answer."""

from __future__ import annotations

import math

from slurm_bench.node.simulator.settings import Settings

_EAGLE_ALGORITHMS = ("EAGLE", "EAGLE3", "NEXTN")
_SGLANG_PROMPT_MARGIN = 6
"""SGLang keeps this many tokens of the context free of the prompt."""
_TRTLLM_STEP_TOKENS = 8192
"""TensorRT-LLM's default `max_num_tokens`."""


class TooLong(ValueError):
    """The engine refuses a request for its lengths."""


def _over_context(context: float, size: int) -> TooLong:
    return TooLong(f"This model's maximum context length is {context} tokens. However, you requested {size} tokens.")


def _sglang_reserved_tokens(settings: Settings) -> int:
    """Return the tokens of the context that hold EAGLE's drafts."""
    if settings.flags.get("speculative-algorithm", "").upper() not in _EAGLE_ALGORITHMS:
        return 0
    steps, branches = settings.draft_tokens(), settings.int_flag("speculative-eagle-topk") or 1
    if branches == 1:  # SGLang then sets the number of draft tokens itself.
        return steps + 1
    return max(steps * branches, settings.int_flag("speculative-num-draft-tokens"))


def _sglang(settings: Settings, context: float, capacity: int, prompt: int, wanted: int) -> float:
    if (size := prompt + wanted + _sglang_reserved_tokens(settings)) > context:
        if "allow-auto-truncate" not in settings.flags:
            raise _over_context(context, size)
        return context - (size - wanted)
    if prompt > (longest := min(context - _SGLANG_PROMPT_MARGIN, capacity - 1)):
        raise TooLong(f"Input length ({prompt} tokens) exceeds the maximum allowed length ({longest} tokens).")
    return wanted


def _trtllm(settings: Settings, context: float, prompt: int) -> float:
    step_tokens = settings.int_flag("max-num-tokens") or (0 if settings.dynamo else _TRTLLM_STEP_TOKENS)
    prefills_at_once = settings.role != "decode" and "enable-chunked-prefill" not in settings.flags
    if prefills_at_once and 0 < step_tokens < prompt:
        raise TooLong(f"The prompt length ({prompt}) should not exceed max_num_tokens ({step_tokens})")
    if prompt >= context:
        raise _over_context(context, prompt + 1)
    return context - prompt


def output_length(settings: Settings, capacity: int, prompt: int, wanted: int) -> int:
    """Return how many of the `wanted` tokens the engine generates, or raise `TooLong`. `capacity` is its KV cache."""
    context = settings.int_flag("max-model-len", "context-length", "max-seq-len") or math.inf
    if settings.engine == "sglang":
        room = _sglang(settings, context, capacity, prompt, wanted)
    elif settings.engine == "trtllm":
        room = _trtllm(settings, context, prompt)
    elif prompt + wanted > context:
        raise _over_context(context, prompt + wanted)
    else:
        room = wanted
    return int(max(1, min(wanted, room)))
