"""Build the deployment that a row of an InferenceX master file describes."""

from __future__ import annotations

from typing import Any

from slurm_bench.interop import offloading, translate
from slurm_bench.interop.draft import Draft, Unsupported
from slurm_bench.interop.inferencex import models
from slurm_bench.interop.inferencex.master import Sources, additional_settings, concurrencies
from slurm_bench.spec.parsing import merge
from slurm_bench.spec.values import json_value
from slurm_bench.stack.base import version_key
from slurm_bench.stack.hardware import HARDWARE
from slurm_bench.stack.routers import ROUTERS
from slurm_bench.stack.transfers import TRANSFERS

WORKER_KEYS = ("num-worker", "tp", "ep", "pp", "dp-attn", "dcp-size", "pcp-size", "additional-settings")
_MAX_MEMORY_MIB = 2_861_022
"""InferenceX counts at most this much of a node's host memory."""
_DEFAULT_MEMORY_MIB = 2**19
"""The host memory that is assumed for a runner that runners.yaml does not describe."""


def _layout(given: dict[str, Any], engine: str, draft: Draft) -> dict[str, Any]:
    """Convert InferenceX's `num-worker`, `tp`, `ep`, `pp` and `dp-attn` into a role's count and parallel sizes."""
    count, tp, ep, pp = (int(given.get(name) or 1) for name in ("num-worker", "tp", "ep", "pp"))
    if (pcp := int(given.get("pcp-size") or 1)) > 1 and engine != "sglang":
        raise Unsupported("vLLM's prefill context parallelism (pcp-size) adds GPUs that a layout cannot express")
    tp, dp = tp * pcp, 1  # SGLang divides its tp among the context-parallel ranks.
    if ep > tp > 1 and count * tp == ep:
        draft.note(f"{count} workers of tp {tp} share their experts (ep {ep}), so they are one worker with dp {count}.")
        count, dp = 1, count
    elif ep > tp:  # Such entries give the tp of one DP rank.
        dp = ep // tp
    elif given.get("dp-attn"):
        tp, dp = 1, tp
    if engine in ("vllm", "atom") and 1 < ep < tp * dp:
        draft.note(f"ep {ep} became {tp * dp}: {engine} spreads experts over all of a worker's GPUs.")
        ep = tp * dp
    return translate.layout(count, tp, dp, pp, ep)


def _router(
    given: dict[str, Any], engine: str, transfer: str | None, roles: dict[str, Any], draft: Draft
) -> dict[str, Any] | None:
    router = translate.choose_router(engine, given.get("name"), roles, draft)
    if not router or not translate.router_kind(given.get("name"), draft):
        return router
    version = str(given.get("version") or "")
    if router["kind"] == "dynamo":
        return {**router, "version": translate.dynamo_version(version, draft) if version else None}
    if router["kind"] == "atomesh":  # It comes with ATOM's image, so it gets no version.
        return {**router, "policy": "random"}
    is_release = version[:1].isdigit() and "." in version
    if not is_release or (transfer == "mori" and engine == "vllm" and version_key(version) < (0, 1, 15)):
        pinned = ROUTERS[router["kind"]].version
        draft.note(f"{router['kind']} {version} is not a release that can front this, so {pinned} is pinned.")
        version = pinned
    policy = "consistent_hash" if router["kind"] == "vllm-router" else "random"
    draft.note(f"The router's policy lives in a shell script. It is set to {policy} here.")
    return {**router, "version": version, "policy": policy}


def _model_flags(entry: dict[str, Any], row: dict[str, Any], agentic: bool, sources: Sources) -> dict[str, Any] | None:
    """Return the model's entry in the models file, or None if the file does not apply to this row.

    A models file belongs to one engine's multi-node launch script for AMD.
    """
    engine = translate.engine_kind(entry["framework"])
    if "prefill" not in row or HARDWARE[translate.hardware_name(entry["runner"])].vendor != "amd":
        return None
    flags = models.find_flags(sources.atom_models if engine == "atom" else sources.models, entry["model"], agentic)
    return flags if flags and models.detect_engine(flags) == engine else None


def _context_parallel_args(given: dict[str, Any], role: str, engine: str, draft: Draft) -> dict[str, Any]:
    args = {}
    if int(given.get("dcp-size") or 1) > 1:
        args["dcp-size" if engine == "sglang" else "decode-context-parallel-size"] = given["dcp-size"]
    if int(given.get("pcp-size") or 1) > 1:
        args["attn-cp-size"] = given["pcp-size"]
        draft.note(f"{role}: pcp-size became part of tp, and a flag. The flags that turn it on live elsewhere.")
    return args


def _note_gaps(row: dict[str, Any], flags: dict[str, Any] | None, draft: Draft) -> None:
    """Note the settings that are not imported because InferenceX keeps them outside the files that were read."""
    if flags:
        draft.note(
            "Variables that live only in InferenceX's shell scripts (env.sh) are not carried over, but for MoRI's."
        )
    else:
        draft.note(
            "The engine's flags live in a shell script or a recipe that was not given (see --models and --root). "
            "Add them to args."
        )
    if row.get("spec-decoding", "none") != "none" and not (flags and flags.get("mtp_flags")):
        draft.note(
            f"spec-decoding {row['spec-decoding']} is NOT turned on: its flags live outside this file. "
            "Add them before you measure."
        )
    read = ("PREFILL_NODES", "DECODE_NODES", "PREFILL_IMAGE", "DECODE_IMAGE", *(["DECODE_MTP_SIZE"] if flags else ()))
    draft.note_unread("The setting ", additional_settings(row), read)


def _transfer(entry: dict[str, Any], row: dict[str, Any], draft: Draft) -> str | None:
    named = str(row.get("kv-p2p-transfer") or entry.get("kv-p2p-transfer") or "")
    transfer = next((kind for kind in TRANSFERS if kind in named), None)
    if not transfer:
        draft.note(f"kv-p2p-transfer is {named or 'not given'}, so the default of the engine and hardware is used.")
    return transfer


def _offloading(
    entry: dict[str, Any], row: dict[str, Any], share: float, workers: dict[str, Any], sources: Sources, draft: Draft
) -> dict[str, Any]:
    """Return the settings of a row's offloaded cache.

    The cache gets the fraction `share` of the host memory that corresponds to the worker's GPUs.
    """
    backend = str((row.get("kv-offload-backend") or {}).get("name"))
    per_node = HARDWARE[translate.hardware_name(entry["runner"])].gpus_per_node
    gpus = min(translate.count_gpus({"workers": {**workers, "count": 1}}), per_node)
    memory_mib = json_value(sources.runners.get(entry["runner"], {}).get("available-cpu-dram-mib"))
    size_gb = int(min(memory_mib or _DEFAULT_MEMORY_MIB, _MAX_MEMORY_MIB) * 2**20 * share * gpus / per_node / 1e9)
    sized = "from runners.yaml" if memory_mib else "for a node of 512 GiB"
    if backend == "hicache":
        sized = "by SGLang's default"
    draft.note(f"The {backend} cache is on, and sized {sized}. The source's script sizes and tunes it for each model.")
    return offloading.cache_settings(backend, translate.engine_kind(entry["framework"]), size_gb, gpus)


def read_deployment(
    entry: dict[str, Any], row: dict[str, Any], scenario: dict[str, Any], sources: Sources, draft: Draft
) -> dict[str, Any]:
    """Return a row's deployment as plain data, without the model, hardware and image, which its entry gives."""
    engine, extra, agentic = translate.engine_kind(entry["framework"]), additional_settings(row), "isl" not in scenario
    is_disaggregated = "decode" in row and row["decode"].get("num-worker", 1) != 0
    if is_disaggregated:
        parts = {"prefill": row["prefill"], "decode": row["decode"]}
    else:
        parts = {"workers": row.get("prefill", row)}
    router = row.get("router") or entry.get("router") or ({"name": "dynamo"} if "dynamo" in entry["framework"] else {})
    flags = _model_flags(entry, row, agentic, sources)
    mtp = int(extra.get("DECODE_MTP_SIZE", 0 if row.get("spec-decoding", "none") == "none" else 1))
    roles = {}
    for role, given in parts.items():
        if given is not row:
            draft.note_unread(f"{role}.", given, WORKER_KEYS)
        workers = _layout(given, engine, draft)
        args, env = models.role_settings(flags, role, workers, mtp, max(concurrencies(row)), agentic, draft)
        args |= _context_parallel_args(given, role, engine, draft)
        kept = translate.user_args(args, engine, translate.router_kind(router.get("name"), draft), workers, draft)
        roles[role] = {**workers, "args": kept, "env": env, "image": extra.get(f"{role.upper()}_IMAGE")}
    _note_gaps(row, flags, draft)
    transfer = _transfer(entry, row, draft) if is_disaggregated else None
    deployment = {
        "engine": {"kind": engine},
        **roles,
        "transfer": transfer,
        "router": _router(router, engine, transfer, roles, draft),
    }
    if row.get("kv-offloading", "none") == "none":
        return deployment
    first = next(iter(roles))  # Only prefill offloads.
    cache = _offloading(entry, row, float(scenario.get("dram-utilization") or 0.8), roles[first], sources, draft)
    cache[first] = {part: cache["engine"].pop(part, {}) for part in ("args", "env")}
    return dict(merge.merge(deployment, cache, free=True))
