"""This check finds values that an engine's parser would reject, in the flags that are known to take one number.

The value of any other flag passes as it is written, because many flags take a list or a text with commas.
"""

from __future__ import annotations

import re

from slurm_bench.errors import FieldError
from slurm_bench.spec.base import NeedsSweep
from slurm_bench.spec.parsing import quantities
from slurm_bench.stack.base import Role
from slurm_bench.stack.routers import engine_stack

_WITHOUT_SUFFIX = """
    chunked-prefill-size cuda-graph-max-bs cuda-graph-max-bs-decode cuda-graph-max-bs-prefill max-queued-requests
    max-running-requests num-reserved-decode-tokens page-size torch-compile-max-bs
"""
"""The flags that SGLang reads as a plain integer, although it accepts `8k` for others, such as `context-length`."""
_OTHERS = """
    block-size context-length cpu-offload-gb gpu-memory-utilization hicache-ratio hicache-size kv-cache-memory-bytes
    long-prefill-token-threshold max-cudagraph-capture-size max-model-len max-num-batched-tokens max-num-seqs
    max-prefill-tokens max-total-tokens mem-fraction-static num-continuous-decode-steps num-gpu-blocks-override
    schedule-conservativeness scheduler-recv-interval speculative-eagle-topk speculative-num-draft-tokens
    speculative-num-steps stream-interval tokenizer-worker-num watchdog-timeout
"""
_PLAIN_INTEGER = frozenset(_WITHOUT_SUFFIX.split())
_ONE_NUMBER = _PLAIN_INTEGER | frozenset(_OTHERS.split())


def check(role: Role) -> None:
    """Raise `FieldError`, with the form to type, if a flag that takes one number has several or a wrong suffix."""
    known = engine_stack(role.deployment).flag_names
    for flag, value in role.args.items():
        if flag not in _ONE_NUMBER or flag not in known:
            continue
        try:
            quantities.refuse_several(value)
        except quantities.SeveralValues as several:
            raise NeedsSweep(role.arg_path(flag), several.values, "") from None
        except ValueError as error:
            raise FieldError(role.arg_path(flag), str(error)) from None
        if flag in _PLAIN_INTEGER and (match := re.fullmatch(r"(\d+)[kK]i?", str(value))):
            fix = f"Write {int(match[1]) * 1000} or {int(match[1]) * 1024}."
            raise FieldError(role.arg_path(flag), f"is {value}, but the engine takes no suffix in this flag. {fix}")
