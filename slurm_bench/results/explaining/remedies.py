"""Word the one change that should help most, by the recipe's field or the engine's own flag."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from slurm_bench.contract.diagnostics import LimitFlags
from slurm_bench.contract.evidence import Bottleneck, Evidence, Judgement
from slurm_bench.metrics.bottleneck import at_prefill, rank_count, total
from slurm_bench.results.explaining.facts import role_at_fault
from slurm_bench.results.result import Result
from slurm_bench.stack.engines import ENGINES

_FASTER_TRANSFER = (
    "Speed up the transfer: check that it runs over RDMA on all the devices of the cluster file's fabric, or try "
    "another deployment.transfer."
)
_CACHE_HEADROOM = 1.1
"""A cache that would hold the requests exactly is too small, because an engine hands it out in whole blocks."""
_FOR_UNKNOWN = {
    "few_samples": "Raise load.requests or load.duration, so that the point lasts longer.",
    "few_requests": "Raise load.requests or load.duration.",
    "outside_engines": "Look at the CPU use of the engine's API server and tokenizer, and at the network.",
    "unexplained_queue": "Look in the worker's log for another limit, such as LoRA slots or a hybrid model's states.",
    "no_ttft": "Remove whatever buffers the responses.",
    "no_gauges": "Turn on the engine's Prometheus metrics, or let the point run for a few seconds more.",
}


@dataclass(frozen=True)
class Remedy:
    """One change, in words and, if the evidence gives a value, as settings for `rerun --set`."""

    text: str
    settings: dict[str, Any] = field(default_factory=dict)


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

    def one_more(self, sentence: str) -> Remedy:
        """Return the remedy that adds a worker. The setting goes where the sentence has `{}`."""
        path = f"deployment.{self.key}.count"
        count = self.settings.get(path, 1) + 1
        return Remedy(sentence.format(f"set {path} to {count}"), {path: count})


def _batch_limit(role: _Role, judgement: Judgement) -> Remedy:
    if not role.flags.batch_limit:
        return Remedy("Raise the engine's limit on the requests that run at once.")
    workers = judgement.evidence.of_role(role_at_fault(judgement))
    ranks = [rank for worker in workers for rank in worker.ranks.values()]
    limit, given = max(rank.batch_limit or 1 for rank in ranks), role.value(role.flags.batch_limit)
    evidence = judgement.evidence  # A closed loop can have all its requests there at once, which a mean would miss.
    requests = total(workers, "running", "queued") if evidence.is_open else evidence.in_flight
    wanted = max(limit + 1, math.ceil(requests / len(ranks)))
    if not role.flags.batch_limit_is_per_rank:
        limit, wanted = (number * len(workers[0].ranks) for number in (limit, wanted))
    if isinstance(given, int) and given > 1.25 * limit:  # The engine has lowered it, or a limit of another kind holds.
        seen = f"The engine ran at most {limit:,} requests although {role.flags.batch_limit} is {given:,}."
        return Remedy(f"{seen} Look in its log for what lowered the limit.")
    path = role.path(role.flags.batch_limit)
    return Remedy(f"Raise {path} from {limit} to {wanted} or more.", {path: wanted})


def _cache_factor(evidence: Evidence) -> float:
    """Return how many times its size the KV cache needs to hold the waiting requests too, all at their full length."""
    if evidence.is_open:  # The queue grew for as long as the point ran, so its length gives no size.
        return 2
    ranks = [rank for worker in evidence.of_role("worker", "decode") for rank in worker.ranks.values()]
    more = max((1 + rank.held_by_kv / max(rank.running + rank.receiving, 1) for rank in ranks), default=2)
    prompt, output = evidence.input_tokens, evidence.output_tokens
    return _CACHE_HEADROOM * more * (prompt + output) / max(prompt + output / 2, 1)


def _scaled(size: Any, factor: float) -> int | str | None:
    """Multiply a size such as 80 or "10G", and round it up to two digits. Return None for any other value."""
    if not (found := re.fullmatch(r"([1-9]\d*(?:\.\d+)?|0\.\d+)([kKmMgGtT]?)", str(size))):
        return None
    exact = math.ceil(float(found[1]) * factor)
    step: int = 10 ** max(len(str(exact)) - 2, 0)
    rounded = math.ceil(exact / step) * step
    return f"{rounded}{found[2]}" if found[2] else rounded


def _kv_cache(role: _Role, evidence: Evidence) -> Remedy:
    flags, factor = role.flags, _cache_factor(evidence)
    need = (
        ""
        if evidence.is_open
        else f" To hold the waiting requests too, the cache needs about {factor:.1f} times its size."
    )
    if fixed := next(filter(role.has, flags.kv_sizes), None):
        path, size = role.path(fixed), role.value(fixed)
        if wanted := _scaled(size, factor):
            return Remedy(f"Raise {path} from {size} to {wanted}, if the GPUs have the memory.{need}", {path: wanted})
        return Remedy(f"Raise {path}, which is {size}.{need}")
    if not flags.kv_dtype:
        return Remedy(f"Give the engine a larger KV cache.{need}")
    more = f"raise {role.path(flags.memory_share)}"
    if "fp" in str(role.value(flags.kv_dtype)):
        return Remedy(f"Enlarge the KV cache: {more}, or give each worker more GPUs.{need}")
    # Prefill and decode must agree on the type, so it is set for the engine, and for each role that has its own.
    path = f"deployment.engine.args.{flags.kv_dtype}"
    paths = [path, *(given for given in role.settings if given.endswith(f".args.{flags.kv_dtype}"))]
    text = f"Double the KV cache: set {path} to {flags.fp8}. If accuracy forbids that, {more}.{need}"
    return Remedy(text, dict.fromkeys(paths, flags.fp8))


def _prefill_has_idle_time(evidence: Evidence) -> bool:
    """Return whether the prefill workers of a closed loop hold less than one request for each of their ranks."""
    return not evidence.is_open and at_prefill(evidence) < rank_count(evidence.of_role("prefill"))


def _prefill(row: Result, role: _Role, judgement: Judgement) -> Remedy:
    if role.key == "prefill" and not row.answered_slos and _prefill_has_idle_time(judgement.evidence):
        text = "Prefill is still idle part of the time, so raise load.concurrency first."
        return Remedy(f"{text} Add a prefill worker only once requests wait there.", _more_load(row).settings)
    if role.key == "prefill":
        return role.one_more("Add a prefill worker: {}.")
    if judgement.verdict.reason == "token_budget" and role.flags.token_budget:
        path, given = role.path(role.flags.token_budget), role.value(role.flags.token_budget)
        whole_prompt = 2 ** math.ceil(math.log2(judgement.evidence.input_tokens + 1))
        wanted = max(whole_prompt, 2 * given if isinstance(given, int) else 0)
        return Remedy(f"Let each step compute more of the prompts: raise {path} to {wanted}.", {path: wanted})
    return role.one_more("Give prefill more GPUs: {}, or move it to workers of its own with deployment.prefill.")


def _decode(role: _Role) -> Remedy:
    if role.key == "decode":
        return role.one_more("Add a decode worker: {}.")
    if role.flags.speculation and not role.has(role.flags.speculation):
        flag = role.path(role.flags.speculation)
        return Remedy(f"Speed up decoding: try speculative decoding with {flag}, or a higher deployment.workers.tp.")
    return Remedy("Speed up decoding with a higher deployment.workers.tp.")


def _router(row: Result, judgement: Judgement) -> Remedy:
    if judgement.evidence.router_lacks_cpus:
        path = "deployment.head_node"
        return Remedy(f"Give the front ends CPUs of their own: set {path} to true.", {path: True})
    path = "deployment.router.count"
    count = 2 * row.settings.get(path, 1)
    return Remedy(f"Add front ends: set {path} to {count}.", {path: count})


def _slow_worker(row: Result, worker: str) -> str:
    commands = row.provenance.get("commands", [])
    nodes = dict.fromkeys(each["node"] for each in commands if each["name"].partition(".")[0] == worker)
    return f"Check the GPUs of {worker}{' on ' if nodes else ''}{', '.join(nodes)}, and rerun the point on other nodes."


def _more_load(row: Result) -> Remedy:
    if row.answered_slos:
        slos = " and ".join(row.answered_slos)
        return Remedy(f"The search's SLO, {slos}, or its upper bound keeps the load from being higher.")
    if "trace" in row.point.load:
        return Remedy("Raise load.speed.")
    if row.rate:
        is_capped = (row["concurrency_peak"] or 0) >= row.concurrency
        return Remedy("Raise load.concurrency." if is_capped else "Raise load.rate.")
    settings = {"load.concurrency": 2 * row.concurrency}
    if (requests := row.point.load.get("requests")) and "load.requests" not in row.point.derived:
        settings["load.requests"] = 2 * requests  # Keep the number of waves.
    return Remedy("Raise load.concurrency.", settings)


def remedy(row: Result, judgement: Judgement) -> Remedy:
    """Return the change that should raise the throughput of a row's point most, or that would give it a verdict."""
    verdict, name = judgement.verdict, role_at_fault(judgement)
    diagnostics = ENGINES[row.engine].diagnostics if row.engine in ENGINES else None
    flags = diagnostics.metric_names[0].flags if diagnostics and diagnostics.metric_names else LimitFlags()
    role = _Role(row.settings, "workers" if name == "worker" else name, flags)
    wordings: dict[Bottleneck, Callable[[], Remedy]] = {
        "prefill": lambda: _prefill(row, role, judgement),
        "decode": lambda: _decode(role),
        "kv_cache": lambda: _kv_cache(role, judgement.evidence),
        "batch_limit": lambda: _batch_limit(role, judgement),
        "kv_transfer": lambda: Remedy(_FASTER_TRANSFER),
        "router": lambda: _router(row, judgement),
        "client": lambda: Remedy("Raise load.client.processes, and give the job the cores for them."),
        "slow_worker": lambda: Remedy(_slow_worker(row, verdict.worker or "")),
        "none": lambda: _more_load(row),
        "unknown": lambda: Remedy(_FOR_UNKNOWN[verdict.reason or "no_gauges"]),
    }
    return wordings[verdict.bottleneck]()
