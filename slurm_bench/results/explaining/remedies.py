"""Word the one change that should help most, by the recipe's field or the engine's own flag."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from slurm_bench.contract.diagnostics import LimitFlags
from slurm_bench.contract.evidence import Bottleneck, Judgement
from slurm_bench.metrics.bottleneck import total
from slurm_bench.results.explaining.facts import role_at_fault
from slurm_bench.results.result import Result
from slurm_bench.stack.engines import ENGINES

_FASTER_TRANSFER = (
    "Speed up the transfer: check that it runs over RDMA on all the devices of the cluster file's fabric, or try "
    "another deployment.transfer."
)
_FOR_UNKNOWN = {
    "few_samples": "Raise load.requests or load.duration, so that the point lasts longer.",
    "few_requests": "Raise load.requests or load.duration.",
    "outside_engines": "Look at the CPU use of the engine's API server and tokenizer, and at the network.",
    "unexplained_queue": "Look in the worker's log for another limit, such as LoRA slots or a hybrid model's states.",
    "no_ttft": "Remove whatever buffers the responses.",
    "no_gauges": "Turn on the engine's Prometheus metrics, or let the point run for a few seconds more.",
}


@dataclass(frozen=True)
class _Role:
    """The recipe's settings of one role."""

    settings: Mapping[str, Any]
    key: str
    """The role's key in the recipe."""
    flags: LimitFlags

    def path(self, flag: str) -> str:
        """Return where a flag goes. In a disaggregated deployment, that is the role's own `args`."""
        own = f"deployment.{self.key}.args.{flag}"
        return own if self.key != "workers" or own in self.settings else f"deployment.engine.args.{flag}"

    def value(self, flag: str) -> Any:
        return self.settings.get(self.path(flag), self.settings.get(f"deployment.engine.args.{flag}"))

    def has(self, flag: str) -> bool:
        """Return whether the recipe gives the flag, as a value or as a mapping."""
        starts = (f"{self.path(flag)}.", f"deployment.engine.args.{flag}.")
        return self.value(flag) is not None or any(path.startswith(starts) for path in self.settings)

    def one_more(self) -> str:
        path = f"deployment.{self.key}.count"
        return f"set {path} to {self.settings.get(path, 1) + 1}"


def _batch_limit(role: _Role, judgement: Judgement) -> str:
    if not role.flags.batch_limit:
        return "Raise the engine's limit on the requests that run at once."
    workers = judgement.evidence.of_role(role_at_fault(judgement))
    ranks = [rank for worker in workers for rank in worker.ranks.values()]
    limit, given = max(rank.batch_limit or 1 for rank in ranks), role.value(role.flags.batch_limit)
    wanted = max(limit + 1, math.ceil(total(workers, "running", "queued") / len(ranks)))
    if not role.flags.batch_limit_is_per_rank:
        limit, wanted = (number * len(workers[0].ranks) for number in (limit, wanted))
    if isinstance(given, int) and given > 1.25 * limit:  # The engine has lowered it, or a limit of another kind holds.
        seen = f"The engine ran at most {limit:,} requests although {role.flags.batch_limit} is {given:,}."
        return f"{seen} Look in its log for what lowered the limit."
    return f"Raise {role.path(role.flags.batch_limit)} from {limit} to {wanted} or more."


def _kv_cache(role: _Role) -> str:
    flags = role.flags
    if fixed := next(filter(role.has, flags.kv_sizes), None):
        return f"Double {role.path(fixed)}, which is {role.value(fixed)}."
    if not flags.kv_dtype:
        return "Give the engine a larger KV cache."
    more = f"raise {role.path(flags.memory_share)}"
    if "fp" in str(role.value(flags.kv_dtype)):
        return f"Enlarge the KV cache: {more}, or give each worker more GPUs."
    # Prefill and decode must agree on the type.
    quantize = f"set deployment.engine.args.{flags.kv_dtype} to {flags.fp8}"
    return f"Double the KV cache: {quantize}. If accuracy forbids that, {more}."


def _prefill(role: _Role, judgement: Judgement) -> str:
    if role.key == "prefill":
        return f"Add a prefill worker: {role.one_more()}."
    if judgement.verdict.reason == "token_budget" and role.flags.token_budget:
        return f"Let each step compute more of the prompts: raise {role.path(role.flags.token_budget)}."
    return f"Give prefill more GPUs: {role.one_more()}, or move it to workers of its own with deployment.prefill."


def _decode(role: _Role) -> str:
    if role.key == "decode":
        return f"Add a decode worker: {role.one_more()}."
    if role.flags.speculation and not role.has(role.flags.speculation):
        flag = role.path(role.flags.speculation)
        return f"Speed up decoding: try speculative decoding with {flag}, or a higher deployment.workers.tp."
    return "Speed up decoding with a higher deployment.workers.tp."


def _router(row: Result, judgement: Judgement) -> str:
    if judgement.evidence.router_lacks_cpus:
        return "Give the front ends CPUs of their own: set deployment.head_node to true."
    return f"Add front ends: set deployment.router.count to {2 * row.settings.get('deployment.router.count', 1)}."


def _slow_worker(row: Result, worker: str) -> str:
    commands = row.provenance.get("commands", [])
    nodes = dict.fromkeys(each["node"] for each in commands if each["name"].partition(".")[0] == worker)
    return f"Check the GPUs of {worker}{' on ' if nodes else ''}{', '.join(nodes)}, and rerun the point on other nodes."


def _more_load(row: Result) -> str:
    if row.answered_slos:
        return (
            f"The search's SLO, {' and '.join(row.answered_slos)}, or its upper bound keeps the load from being higher."
        )
    if "trace" in row.point.load:
        return "Raise load.speed."
    is_capped = (row["concurrency_peak"] or 0) >= row.concurrency
    return "Raise load.rate." if row.rate and not is_capped else "Raise load.concurrency."


def remedy(row: Result, judgement: Judgement) -> str:
    """Return the change that should raise the throughput of a row's point most, or that would give it a verdict."""
    verdict, name = judgement.verdict, role_at_fault(judgement)
    diagnostics = ENGINES[row.engine].diagnostics if row.engine in ENGINES else None
    flags = diagnostics.metric_names[0].flags if diagnostics and diagnostics.metric_names else LimitFlags()
    role = _Role(row.settings, "workers" if name == "worker" else name, flags)
    wordings: dict[Bottleneck, Callable[[], str]] = {
        "prefill": lambda: _prefill(role, judgement),
        "decode": lambda: _decode(role),
        "kv_cache": lambda: _kv_cache(role),
        "batch_limit": lambda: _batch_limit(role, judgement),
        "kv_transfer": lambda: _FASTER_TRANSFER,
        "router": lambda: _router(row, judgement),
        "client": lambda: "Raise load.client.processes, and give the job the cores for them.",
        "slow_worker": lambda: _slow_worker(row, verdict.worker or ""),
        "none": lambda: _more_load(row),
        "unknown": lambda: _FOR_UNKNOWN[verdict.reason or "no_gauges"],
    }
    return wordings[verdict.bottleneck]()
