"""This module translates a recipe's KV transfer and MoE backend into SGLang's flags and variables."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from slurm_bench.contract.placeholders import DEVICES
from slurm_bench.spec.backends import NIXL, DeepEP, MegaMoE, MoE, MoRI, MoRIMoE, Transfer
from slurm_bench.stack.base import Launch, Role, as_int
from slurm_bench.stack.moe import mode

_PREFILL_TOKENS = 8192
"""The smallest dispatch buffer of a role that prefills, in tokens per rank."""


def transfer(backend: Transfer) -> Launch:
    seconds = str(round(backend.timeout))
    launch = Launch(
        args={"disaggregation-transfer-backend": backend.kind},
        env={"SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT": seconds, "SGLANG_DISAGGREGATION_WAITING_TIMEOUT": seconds},
    )
    launch.args["disaggregation-ib-device"] = None if isinstance(backend, NIXL) else DEVICES  # UCX picks for NIXL.
    if isinstance(backend, MoRI):
        launch.env["SGLANG_MORI_QP_PER_TRANSFER"] = str(backend.queue_pairs)
        launch.env["SGLANG_MORI_NUM_WORKERS"] = str(backend.threads)
    return launch


def ignored(backend: MoE | Transfer) -> dict[str, str]:
    """Return the backend's fields that have no effect on SGLang, each with advice."""
    if isinstance(backend, MoRIMoE) and backend.mode == "low_latency":
        return {"mode": "Remove it. To try SGLang's own low-latency path, put `deepep-mode: low_latency` in args."}
    return {"backend": "It is vLLM's moe_backend. Remove it.", "read_mode": "Only vLLM has that choice. Remove it."}


def draft_tokens(args: Mapping[str, Any]) -> int:
    if not args.get("speculative-algorithm") and not args.get("speculative-algo"):
        return 0
    return as_int(args.get("speculative-num-steps")) or 3


def reserved_tokens(args: Mapping[str, Any]) -> int:
    """Return the tokens of each request's context that are set aside for drafts. Only EAGLE and its kin need any."""
    algorithm = str(args.get("speculative-algorithm") or args.get("speculative-algo")).upper()
    if algorithm not in ("EAGLE", "EAGLE3", "NEXTN", "FROZEN_KV_MTP"):
        return 0
    steps, width = draft_tokens(args), as_int(args.get("speculative-eagle-topk")) or 1
    if width == 1:  # SGLang then overrides speculative-num-draft-tokens.
        return steps + 1
    return max(steps * width, as_int(args.get("speculative-num-draft-tokens")) or 0)


def tokens_per_rank(backend: MoE, role: Role, concurrency: int) -> int | None:
    """Return the size of the MoE dispatch buffer that this concurrency needs, or None to keep SGLang's default."""
    if role.name == "decode":
        tokens = math.ceil(concurrency / role.workers.dp) * (draft_tokens(role.args) + 1)
    elif isinstance(backend, DeepEP):
        return None
    else:
        chunk = as_int(role.args.get("chunked-prefill-size")) or 0
        tokens = max(_PREFILL_TOKENS, math.ceil(chunk / role.workers.dp))
    if isinstance(backend, DeepEP):  # SGLang's default is 128, and it refuses more than 1024.
        return min(1024, math.ceil(tokens / 128) * 128)
    if isinstance(backend, MegaMoE):
        return max(128, 1 << (tokens - 1).bit_length())
    return tokens


def moe(backend: MoE, role: Role) -> Launch:
    if isinstance(backend, MoRIMoE):
        return _mori(backend.max_tokens_per_rank or _PREFILL_TOKENS, role)
    if isinstance(backend, MegaMoE):
        return _megamoe(backend.max_tokens_per_rank or _PREFILL_TOKENS, role)
    return _deepep(backend, role)


def _mori(tokens: int, role: Role) -> Launch:
    launch = Launch(
        args={"moe-a2a-backend": "mori", "deepep-mode": "normal"},
        env={"SGLANG_USE_AITER": "1", "SGLANG_MORI_NUM_MAX_DISPATCH_TOKENS_PER_RANK": str(tokens)},
    )
    # The threshold is above every decode batch and below a prefill chunk, so each role keeps its own kernel.
    threshold = 2 * tokens if role.name == "decode" else min(1024, tokens // 2)
    launch.env["SGLANG_MORI_DISPATCH_INTER_KERNEL_SWITCH_THRESHOLD"] = str(threshold)
    if role.name == "decode":
        # SGLang captures CUDA graphs up to its largest batch, and each of them must fit the buffer.
        steps = draft_tokens(role.args) + 1
        launch.args["max-running-requests"] = max(1, tokens // steps) * role.workers.dp
    else:
        # SGLang refuses a chunk that is larger than the buffer, and its default may be.
        launch.args["chunked-prefill-size"] = tokens * role.workers.dp
    return launch


def _megamoe(tokens: int, role: Role) -> Launch:
    env = {"SGLANG_OPT_DEEPGEMM_MEGA_MOE_NUM_MAX_TOKENS_PER_RANK": str(tokens)}
    if role.hardware.vendor == "amd":
        env |= {"SGLANG_AMD_FLYDSL_MEGA_MOE_MTPR": str(tokens), "SGLANG_USE_AITER": "1", "MORI_SHMEM_MODE": "VMM_HEAP"}
    return Launch(args={"moe-a2a-backend": "megamoe"}, env=env)


def _deepep(backend: DeepEP, role: Role) -> Launch:
    kernels = "auto" if role.name == "worker" and not backend.mode else mode(backend.mode, role)
    launch = Launch(args={"moe-a2a-backend": "deepep", "deepep-mode": kernels.replace("high_throughput", "normal")})
    if backend.max_tokens_per_rank:
        launch.env["SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK"] = str(backend.max_tokens_per_rank)
    return launch
