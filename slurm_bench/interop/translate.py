"""Translate other tools' engines, hardware, flags and routers into the fields of a recipe. All importers use this."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

from slurm_bench.interop.draft import ROLES, Draft, Unsupported
from slurm_bench.spec.parsing.pasted_flags import flag_name
from slurm_bench.spec.parsing.yamlio import Typed
from slurm_bench.stack.base import as_mapping
from slurm_bench.stack.engines import ENGINES
from slurm_bench.stack.hardware import HARDWARE
from slurm_bench.stack.routers import ROUTERS, engine_behind

_ENGINE_BY_SUBSTRING = {"sglang": "sglang", "vllm": "vllm", "trt": "trtllm", "atom": "atom"}
"""Each engine's kind, keyed by a substring of the names that other tools give the engine."""
_DYNAMO_ONLY_FLAGS = ("skip-tokenizer-init", "publish-events-and-metrics")


def flags_from_yaml(given: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return a YAML mapping of flags with normalized names, and with `True` and `False` as booleans."""
    return {
        flag_name(name): value.value if isinstance(value, Typed) and isinstance(value.value, bool) else value
        for name, value in (given or {}).items()
    }


def engine_kind(framework: object) -> str:
    """Return the engine kind for another tool's name, such as dynamo-trt. Raises `Unsupported` if there is none."""
    for part, kind in _ENGINE_BY_SUBSTRING.items():
        if part in str(framework).lower():
            return kind
    raise Unsupported(f"its engine is {framework}, and only SGLang, vLLM, TensorRT-LLM and ATOM can be run")


def hardware_name(label: object) -> str:
    """Return the GPU type that another tool's label contains. Raises `Unsupported` if there is none."""
    for name in sorted(HARDWARE, key=len, reverse=True):
        if name != "cpu" and name in str(label).lower():
            return name
    raise Unsupported(f"its hardware, {label}, is not a known GPU type")


def user_args(
    args: Mapping[str, Any], engine: str, router: str | None, workers: dict[str, Any], draft: Draft
) -> dict[str, Any]:
    """Return the flags that belong in a role's `args`, and note those that are dropped.

    Flags that the planner sets are dropped. SGLang's flag for MoRI dispatch becomes the `moe` field of `workers`, which
    is changed in place.
    """
    kept: dict[str, Any] = {}
    for name, value in args.items():
        if name in engine_behind(router, engine).owned or name in ("disaggregation-mode", "data-parallel-hybrid-lb"):
            draft.note(f"--{name} (here {json.dumps(value)}) is set by the planner, from the recipe's fields.")
        elif router != "dynamo" and (name in _DYNAMO_ONLY_FLAGS or name.startswith("dyn-")):
            draft.note(f"--{name} ({json.dumps(value)}) is dropped: it serves a Dynamo front end.")
        elif engine == "trtllm":
            kept |= ENGINES[engine].normalize_args({name: value})
        elif value is False or value is None:
            draft.note(f"--{name} is {json.dumps(value)} in the source, and so is not passed.")
        elif engine != "sglang" and "${{" not in str(value):
            kept[name] = as_mapping(value) or value
        else:
            kept[name] = value
    if kept.get("moe-a2a-backend") == "mori" and workers.get("ep", 1) > 1:
        del kept["moe-a2a-backend"]
        workers["moe"] = "mori"
        draft.note("--moe-a2a-backend mori became `moe: mori`, which sizes MoRI's buffers from the sweep.")
    return kept


def router_kind(name: str | None, draft: Draft) -> str | None:
    """Return the router kind for another tool's front end, or None if that front end is not kept."""
    if "dynamo" in (name or ""):
        return None if draft.replace_dynamo else "dynamo"
    return name if name in ROUTERS else None


def choose_router(engine: str, name: str | None, roles: Mapping[str, Any], draft: Draft) -> dict[str, Any] | None:
    """Return a deployment's `router` section: the source's front end `name` if it is kept, or else the default.

    Returns None if the workers need no router.
    """
    if kind := router_kind(name, draft):
        return {"kind": kind}
    default = ENGINES[engine].router_for("decode" in roles)
    needed = "decode" in roles or roles["workers"].get("count", 1) > 1
    if name:
        title = "The Dynamo front end" if "dynamo" in name else f"The front end {name}"
        draft.note(f"{title} is replaced by {default if needed else 'the server itself'}, so the metrics may differ.")
    return {"kind": default} if needed else None


def dynamo_version(given: object, draft: Draft) -> str | None:
    """Return the source's Dynamo version if pip can install it, and otherwise None."""
    version = str(given).removeprefix("v")
    if not re.fullmatch(r"\d+(\.\d+)+(\.?(dev|post|rc)\d+)?", version):
        draft.note(
            f"The source builds Dynamo at {given}. Here it is the image's, or else {ROUTERS['dynamo'].version}, so "
            "the metrics and the front end's flags may differ. A `setup` line can install that build."
        )
        return None
    if "dev" in version:
        draft.note(f"Dynamo {version} is a nightly. Name NVIDIA's index with PIP_EXTRA_INDEX_URL in the cluster's env.")
    return version


def layout_from_flags(args: Mapping[str, Any], engine: str, count: int, draft: Draft) -> dict[str, Any]:
    """Return the worker count and parallel sizes of `count` servers that are started with these flags."""

    def size(short: str, word: str) -> int:
        return int(args.get(f"{word}-parallel-size") or args.get(f"{short}-size") or args.get(short) or 1)

    tp, dp, pp = size("tp", "tensor"), size("dp", "data"), size("pp", "pipeline")
    if engine == "vllm":
        return layout(count, tp, dp, pp, tp * dp if args.get("enable-expert-parallel") else 1)
    if engine == "trtllm":
        ranks = tp if args.get("enable-attention-dp") else 1
        if args.get("enable-attention-dp") and tp == 1:
            draft.note("Attention DP is off for a worker of one GPU, which is one rank either way.")
        return layout(count, tp // ranks, ranks, pp, size("ep", "moe-expert"))
    if engine == "atom":
        ranks = tp * dp if args.get("enable-dp-attention") else dp
        return layout(count, tp * dp // ranks, ranks, pp, tp * dp if args.get("enable-expert-parallel") else 1)
    replicas, dp = dp, size("attn-dp", "attention-data")
    if dp == 1 and args.get("enable-dp-attention"):  # Before 1.0, this turned the replicas into DP ranks.
        dp, replicas = replicas, 1
    if replicas > 1:
        draft.note(f"Data parallelism without DP attention is {replicas} replicas, so they became workers.")
    return layout(count * replicas, tp // dp, dp, pp, size("ep", "expert"))  # SGLang's tp counts the DP ranks too.


def transfer_kind(args: Mapping[str, Any], engine: str) -> str | None:
    """Return the KV transfer that a prefill worker's flags select, or None to leave the choice to those flags."""
    if engine in ("trtllm", "atom"):
        return None
    if engine == "sglang":  # Mooncake is SGLang's own default.
        backend = str(args.get("disaggregation-transfer-backend", "mooncake"))
    else:
        backend = str(args.get("kv-transfer-config") or "nixl").replace("MooncakeStore", "Store")
    for kind in ("nixl", "mori", "mooncake"):
        if kind in backend.lower():
            return kind
    raise Unsupported(f"its KV transfer, {backend[:80]}, is not MoRI, NIXL or Mooncake")


def layout(count: int, tp: int, dp: int, pp: int, ep: int) -> dict[str, Any]:
    """Return a role's worker count and parallel sizes, without those that have the default of 1."""
    sizes = {"count": count, "tp": tp, "dp": dp, "pp": pp, "ep": ep}
    return {name: value for name, value in sizes.items() if value != 1}


def count_gpus(deployment: Mapping[str, Any]) -> int:
    """Return the total number of GPUs of a deployment that is given as plain data."""
    roles = (deployment[key] for key in ROLES if key in deployment)
    return sum(role.get("count", 1) * role.get("tp", 1) * role.get("dp", 1) * role.get("pp", 1) for role in roles)


def agentx_load(duration_s: object, draft: Draft) -> dict[str, Any]:
    """Return the load that replaces an agentic benchmark: aiperf's AgentX scenario."""
    draft.note(
        "The agentic load runs as aiperf's AgentX scenario with its default traces. The source's script sets more."
    )
    # InferenceX starts each trace a quarter to three quarters in, and tolerates a tenth of the requests failing.
    args = {"trajectory-start-min-ratio": 0.25, "trajectory-start-max-ratio": 0.75, "failed-request-threshold": 0.1}
    return {
        "client": {"kind": "aiperf", "scenario": "agentx", "args": args},
        "api": "chat",
        "duration": duration_s or "1h",
        "tolerance": {"failed_requests": 0.1},
    }
