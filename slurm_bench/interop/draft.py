"""A recipe in the making, and what the importers share."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from slurm_bench.contract import secret_references
from slurm_bench.run.submitting import api_key
from slurm_bench.spec.secrets import SecretCollector, hidden
from slurm_bench.stack.base import as_mapping
from slurm_bench.stack.engines import ENGINES
from slurm_bench.stack.hardware import HARDWARE
from slurm_bench.stack.routers import ROUTERS, engine_behind

_ENGINES = {"sglang": "sglang", "vllm": "vllm", "trt": "trtllm", "atom": "atom"}
"""By a part of the name that another tool gives it."""
_FOR_DYNAMO = ("skip-tokenizer-init", "publish-events-and-metrics")


class Unsupported(Exception):
    """An entry that cannot run here, and why."""


@dataclass
class Draft:
    """Each variant is whole, with its own deployment and load. The writer finds what they share."""

    name: str
    replace_dynamo: bool = False
    """The engine's own router stands in its place."""
    variants: dict[str, dict[str, Any]] = field(default_factory=dict)
    notes: dict[str, None] = field(default_factory=dict)
    skipped: list[tuple[str, str]] = field(default_factory=list)
    secrets: SecretCollector = field(default_factory=SecretCollector)

    def note(self, text: str) -> None:
        self.notes[" ".join(hidden(text).split())] = None

    def without_secrets(self, data: dict[str, Any]) -> dict[str, Any]:
        """Return a variant or a cluster with references in the place of its secrets, and note each."""
        keys: set[str] = set()
        self.secrets.learn(api_key.without_keys(data, keys))
        cleaned: dict[str, Any] = self.secrets.withdraw(api_key.without_keys(data, keys))
        if keys:
            self.note("The value of --api-key is left out. A random key is used.")
        for name in secret_references.names_in(str(cleaned)):
            self.note(f"The secret {name} is left out. Export {name} before you submit.")
        return cleaned

    def leftovers(self, where: str, data: Mapping[str, Any], used: Iterable[str] = ()) -> None:
        """Name whatever the importer did not read, so that nothing is dropped silently."""
        for key in (key for key in data if key not in set(used)):
            value = json.dumps(hidden(data[key], str(key)), ensure_ascii=False)
            self.note(
                f"{where}{key} has no equivalent, and is not carried over: "
                f"{value[:400]}{'...' if len(value) > 400 else ''}"
            )

    def add(self, name: str, variant: dict[str, Any]) -> None:
        """Variants that differ only in concurrency become one, unless MoRI's buffers would then be sized otherwise."""

        def apart_from_concurrency(whole: dict[str, Any]) -> dict[str, Any]:
            return {**whole, "load": {**whole["load"], "concurrency": None}}

        unique, number = name, 1
        while known := self.variants.get(unique):
            if apart_from_concurrency(known) == apart_from_concurrency(variant) and "'moe'" not in str(variant):
                known["load"]["concurrency"] = sorted({*known["load"]["concurrency"], *variant["load"]["concurrency"]})
                return
            number += 1
            unique = f"{name}-{number}"
        self.variants[unique] = variant


def engine_of(framework: object) -> str:
    for part, kind in _ENGINES.items():
        if part in str(framework).lower():
            return kind
    raise Unsupported(f"its engine is {framework}, and only SGLang, vLLM, TensorRT-LLM and ATOM can be run")


def hardware_of(label: object) -> str:
    for name in sorted(HARDWARE, key=len, reverse=True):
        if name != "cpu" and name in str(label).lower():
            return name
    raise Unsupported(f"its hardware, {label}, is not a known GPU type")


def own_args(
    args: Mapping[str, Any], engine: str, router: str | None, workers: dict[str, Any], draft: Draft
) -> dict[str, Any]:
    """The flags that stay flags. Those that the planner sets are named in a note, and MoRI becomes a field."""
    kept: dict[str, Any] = {}
    for name, value in args.items():
        if name in engine_behind(router, engine).owned or name in ("disaggregation-mode", "data-parallel-hybrid-lb"):
            draft.note(f"--{name} (here {json.dumps(value)}) is set by the planner, from the recipe's fields.")
        elif router != "dynamo" and (name in _FOR_DYNAMO or name.startswith("dyn-")):
            draft.note(f"--{name} ({json.dumps(value)}) is dropped: it serves a Dynamo front end.")
        elif engine == "trtllm":
            kept |= ENGINES[engine].spelled({name: value})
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
    """Ours for another tool's front end, if that is kept."""
    if "dynamo" in (name or ""):
        return None if draft.replace_dynamo else "dynamo"
    return name if name in ROUTERS else None


def router_for(engine: str, name: str | None, roles: Mapping[str, Any], draft: Draft) -> dict[str, Any] | None:
    if kind := router_kind(name, draft):
        return {"kind": kind}
    own = ENGINES[engine].router_for("decode" in roles)
    needed = "decode" in roles or roles["workers"].get("count", 1) > 1
    if name:
        title = "The Dynamo front end" if "dynamo" in name else f"The front end {name}"
        draft.note(f"{title} is replaced by {own if needed else 'the server itself'}, so the metrics may differ.")
    return {"kind": own} if needed else None


def dynamo_release(given: object, draft: Draft) -> str | None:
    """The source's, if pip can install it."""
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


def layout_of(args: Mapping[str, Any], engine: str, count: int, draft: Draft) -> dict[str, Any]:
    """The workers that `count` servers with these flags are."""

    def size(short: str, word: str) -> int:
        return int(
            next((args[name] for name in (f"{word}-parallel-size", f"{short}-size", short) if args.get(name)), 1)
        )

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


def transfer_of(args: Mapping[str, Any], engine: str) -> str | None:
    """From a prefill worker's flags. None leaves it to them."""
    if engine in ("trtllm", "atom"):
        return None
    if engine == "sglang":  # Mooncake is SGLang's own default.
        named = str(args.get("disaggregation-transfer-backend", "mooncake"))
    else:
        named = str(args.get("kv-transfer-config") or "nixl").replace("MooncakeStore", "Store")
    for kind in ("nixl", "mori", "mooncake"):
        if kind in named.lower():
            return kind
    raise Unsupported(f"its KV transfer, {named[:80]}, is not MoRI, NIXL or Mooncake")


def layout(count: int, tp: int, dp: int, pp: int, ep: int) -> dict[str, Any]:
    return {
        name: value for name, value in {"count": count, "tp": tp, "dp": dp, "pp": pp, "ep": ep}.items() if value != 1
    }


def gpus_of(deployment: Mapping[str, Any]) -> int:
    roles = (deployment[key] for key in ("workers", "prefill", "decode") if key in deployment)
    return sum(role.get("count", 1) * role.get("tp", 1) * role.get("dp", 1) * role.get("pp", 1) for role in roles)


def agentx(duration_s: object, draft: Draft) -> dict[str, Any]:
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
