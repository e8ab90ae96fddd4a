"""This module reads flags as vLLM does, with their `--no-` forms and the dotted spelling of JSON values."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from slurm_bench.spec.parsing import merge
from slurm_bench.stack.base import as_mapping, overlay

_NEGATABLE = """
    allow-credentials allow-deprecated-quantization async-scheduling calculate-kv-scales
    checkpoint-prepare-on-startup cohere-is-reasoning-model cudagraph-metrics data-parallel-external-lb
    data-parallel-hybrid-lb dcp-q-replicate disable-cascade-attn disable-chunked-mm-input disable-custom-all-reduce
    disable-fastapi-docs disable-hybrid-kv-cache-manager disable-nccl-for-dp-synchronization disable-sliding-window
    disable-uvicorn-access-log enable-auto-tool-choice enable-batch-sharded-sampling enable-bf16x3-router-gemm
    enable-chunked-prefill enable-cumem-allocator enable-dbo enable-elastic-ep enable-ep-weight-filter enable-eplb
    enable-expert-parallel enable-extensible-kv-cache enable-fault-tolerance enable-flash-late-interaction
    enable-flashinfer-autotune enable-force-include-usage enable-hc-sp enable-layerwise-nvtx-tracing
    enable-log-deltas enable-log-outputs enable-log-requests enable-logging-iteration-details enable-lora
    enable-lora-embedding-modules enable-mamba-cache-stochastic-rounding enable-mamba-shared-prefix-checkpoint
    enable-mfu-metrics enable-mixed-moe-lora-format enable-mm-embeds enable-moe-shared-loras
    enable-nccl-comm-suspend enable-offline-docs enable-per-request-metrics enable-prefix-caching
    enable-prompt-embeds enable-prompt-tokens-details enable-request-id-headers enable-return-routed-experts
    enable-scale-out enable-server-load-tracking enable-shm-tensor-arena enable-sleep-mode enable-ssl-refresh
    enable-tokenizer-info-endpoint enable-tower-connector-lora enable-trace-replay enforce-eager
    exclude-tools-when-tool-choice-none fail-on-environ-validation fully-sharded-loras interleave-mm-strings
    jit-monitor-verbose kv-cache-metrics kv-sharing-fast-prefill language-model-only log-error-stack
    long-prefill-token-threshold-adaptive mm-device-do-normalize mm-encoder-only monokernel numa-bind
    ray-workers-use-nsight return-sampling-mask return-tokens-as-token-ids scheduler-reserve-full-isl
    shuffle-safetensors-files skip-mm-profiling skip-tokenizer-init sleep-mode-offload-cudagraph
    specialize-active-lora swa-bounded-replay tokens-only trust-remote-code trust-request-chat-template
    trust-request-mm-kwargs use-fp64-gumbel use-replayssm use-tqdm-on-load
"""
NEGATABLE = frozenset(_NEGATABLE.split())
"""The switches that have a `--no-` form. `scripts/check-flags` checks this table and `PLAIN` against vLLM's parser."""
PLAIN = frozenset(
    ("aggregate-engine-logging", "data-parallel-multi-port-external-lb", "disable-log-stats", "grpc", "headless")
)
"""The switches that have no `--no-` form, and are off if they are left out."""
_SHORT_NAMES = {"-sc": "speculative-config", "-cc": "compilation-config", "-ac": "attention-config"}


def normalize(args: Mapping[str, Any]) -> dict[str, Any]:
    """Return the flags that change vLLM's command. A false switch becomes its `--no-` form if it has one."""
    flags: dict[str, Any] = {}
    for flag, value in args.items():
        if "." in flag and isinstance(value, bool):
            flags[flag] = json.dumps(value)
        elif value is False and flag in NEGATABLE:
            flags[f"no-{flag}"] = True
        elif value is not None and value is not False:
            flags[flag] = value
    return flags


def opposite(flag: str) -> str:
    """Return `disable-x` for `enable-x` and the reverse. Recent releases accept these in place of the `--no-` forms."""
    word, _, rest = flag.partition("-")
    return {"enable": f"disable-{rest}", "disable": f"enable-{rest}"}.get(word, "")


def is_switch(flag: str) -> bool:
    return flag.removeprefix("no-") in NEGATABLE or flag in PLAIN


def is_unknown_switch(flag: str) -> bool:
    """Return whether a flag that is set to false is in neither table, so that it is unknown how to turn it off."""
    known = is_switch(flag) or opposite(flag) in NEGATABLE
    return not known and "." not in flag and not flag.startswith("no-")


def _long_name(flag: str) -> str:
    return _SHORT_NAMES.get(flag, flag)


def _as_json(keys: str, value: Any) -> dict[str, Any]:
    """Return the mapping that `--flag.keys value` means."""
    if keys.endswith("+"):
        return merge.nest(keys.removesuffix("+"), str(value).split(","))
    try:
        return merge.nest(keys, json.loads(value) if isinstance(value, str) else value)
    except ValueError:
        return merge.nest(keys, value)


def merge_dotted(args: Mapping[str, Any]) -> dict[str, Any]:
    """Merge dotted flags into the JSON flag of the same name, which vLLM would otherwise let them replace."""
    json_flags = {_long_name(flag): flag for flag, value in args.items() if as_mapping(value)}
    flags = dict(args)
    for flag, value in args.items():
        name, _, keys = flag.partition(".")
        if keys and _long_name(name) in json_flags:
            del flags[flag]
            flags = overlay(flags, {json_flags[_long_name(name)]: _as_json(keys, value)})
    return flags


def json_value(args: Mapping[str, Any], wanted: str) -> dict[str, Any]:
    """Return the value of the JSON flag `wanted`, whether it is given whole, as dotted flags or by its short name."""
    options: dict[str, Any] = {}
    for flag, value in normalize(args).items():
        name, _, keys = flag.partition(".")
        if _long_name(name) == wanted:
            options = merge.merge(options, _as_json(keys, value) if keys else as_mapping(value), free=True)
    return {key.replace("-", "_"): value for key, value in options.items()}


def switch_state(args: Mapping[str, Any], name: str) -> bool | None:
    """Return whether a switch is on. Its last spelling wins, and None means that vLLM's default applies."""
    states = [flag == name for flag in normalize(args) if flag in (name, f"no-{name}", opposite(name))]
    return states[-1] if states else None
