"""Check the values of a recipe's own flags as the engine's parser would.

The tables have long-lived flags only, and tests/engines holds them to the installed engines. A flag that they lack may
be new, and is let through.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple


def _converts(convert: Callable[[str], object]) -> Callable[[str], bool]:
    def accepts(value: str) -> bool:
        try:
            convert(value)
        except ValueError:
            return False
        return True

    return accepts


class Kind(NamedTuple):
    problem: str
    accepts: Callable[[str], object]


_SIZE = re.compile(r"(\d+(?:\.\d+)?)([kmgt]i?)", re.IGNORECASE)
_INTEGER = Kind("invalid int value", _converts(int))
_TOKENS = Kind("invalid int value", lambda value: _INTEGER.accepts(value) or _SIZE.fullmatch(value))
_VLLM_TOKENS = Kind("invalid int value", lambda value: _TOKENS.accepts(value) and not value.endswith("i"))
_VLLM_CONTEXT = Kind("invalid int value", lambda value: _VLLM_TOKENS.accepts(value) or value == "auto")
_NUMBER = Kind("invalid float value", _converts(float))
_JSON = Kind("not valid JSON", _converts(json.loads))
_OBJECT = Kind("not a JSON object", lambda value: _JSON.accepts(value) and isinstance(json.loads(value), dict))
_SWITCH = Kind("takes no value, and was given", lambda value: not value)


def _of(kind: Kind, flags: str) -> dict[str, Kind]:
    return dict.fromkeys(flags.split(), kind)


KINDS = {
    "vllm": {
        **_of(_VLLM_CONTEXT, "max-model-len"),
        **_of(_VLLM_TOKENS, "max-num-batched-tokens kv-cache-memory-bytes"),
        **_of(_INTEGER, "max-num-seqs block-size num-gpu-blocks-override max-cudagraph-capture-size"),
        **_of(_INTEGER, "stream-interval api-server-count decode-context-parallel-size seed"),
        **_of(_NUMBER, "gpu-memory-utilization cpu-offload-gb"),
        **_of(_JSON, "speculative-config"),
        **_of(_OBJECT, "attention-config kv-events-config eplb-config"),
    },
    "sglang": {
        **_of(_TOKENS, "context-length max-total-tokens max-prefill-tokens"),
        **_of(_INTEGER, "chunked-prefill-size"),
        **_of(_INTEGER, "max-running-requests page-size stream-interval tokenizer-worker-num moe-dense-tp-size"),
        **_of(_INTEGER, "speculative-num-steps speculative-eagle-topk speculative-num-draft-tokens"),
        **_of(_INTEGER, "scheduler-recv-interval decode-log-interval ep-num-redundant-experts random-seed"),
        **_of(_NUMBER, "mem-fraction-static schedule-conservativeness watchdog-timeout hicache-ratio"),
        **_of(_SWITCH, "disable-radix-cache trust-remote-code disable-overlap-schedule enable-dp-lm-head"),
        **_of(_SWITCH, "enable-hierarchical-cache enable-mixed-chunk enable-two-batch-overlap enable-eplb"),
    },
    "atom": {
        **_of(_INTEGER, "max-model-len max-num-seqs max-num-batched-tokens block-size num-speculative-tokens"),
        **_of(_NUMBER, "gpu-memory-utilization"),
        **_of(_SWITCH, "enforce-eager trust-remote-code"),
    },
}
_ONLY_SGLANG = """context-length mem-fraction-static max-running-requests max-total-tokens chunked-prefill-size
    page-size disable-radix-cache disable-cuda-graph cuda-graph-max-bs speculative-algorithm"""
_ONLY_VLLM = """max-model-len gpu-memory-utilization max-num-seqs max-num-batched-tokens enforce-eager
    enable-prefix-caching no-enable-prefix-caching speculative-config compilation-config"""
FOREIGN = {"vllm": _ONLY_SGLANG.split(), "sglang": _ONLY_VLLM.split(), "atom": _ONLY_SGLANG.split()}
"""For each engine, another engine's flags for settings that this one has under other names."""


def find_problem(engine: str, flags: Mapping[str, str]) -> str | None:
    """Return what the engine's parser has against the flags, in argparse's words, or None if that is not known."""
    for name, value in flags.items():
        if name in FOREIGN.get(engine, ()):
            return f"unrecognized arguments: --{name}"
        if (kind := KINDS.get(engine, {}).get(name)) and not kind.accepts(value):
            return f"argument --{name}: {kind.problem}: {value!r}"
    return None


def as_count(value: str) -> int:
    """Return a flag's value as a whole number, or 0 if it is none. `8k` is 8,000, and `8K` and `8Ki` are 8,192."""
    if size := _SIZE.fullmatch(value):
        base = 1000 if size[2] in "kmgt" else 1024
        return int(float(size[1]) * base ** ("kmgt".index(size[2][0].lower()) + 1))
    return int(value) if value.isdigit() else 0
