"""This module defines the evidence from which a point's bottleneck is judged, and the verdict. result.json has both.

All counts of requests are means over the measured window. docs/methods/bottlenecks.md describes the method.
"""

from dataclasses import dataclass
from typing import Literal, Optional

Bottleneck = Literal[
    "prefill", "decode", "kv_cache", "batch_limit", "kv_transfer", "router", "client", "slow_worker", "none", "unknown"
]
"""What limits a point's throughput. `none` means that only the load does, and `unknown` that evidence is missing."""
Reason = Literal[
    "token_budget", "few_samples", "few_requests", "no_gauges", "no_ttft", "outside_engines", "unexplained_queue"
]
"""Why a verdict is `unknown`, or for `token_budget`, that prefill is limited by a setting and not by its GPUs."""
QUEUES = ("queued_bootstrap", "queued_sending", "queued_prealloc", "queued_receiving")
"""The parts of `queued` that belong to disaggregation, in a telemetry sample. The rest is the scheduler's queue."""


@dataclass(frozen=True)
class RankEvidence:
    """The requests on one DP rank."""

    running: float
    waiting: float
    """The requests in the scheduler's own queue."""
    kv_use: float
    kv_use_max: float
    batch_limit: Optional[int] = None
    held_by_batch: float = 0
    """The requests that waited while the batch was at its limit."""
    held_by_kv: float = 0
    """The requests that waited while the KV cache had no room for another, and the batch did."""
    bootstrap: float = 0
    """On prefill: the requests that wait until decode has reserved their KV cache."""
    sending: float = 0
    """On prefill: the requests whose KV cache is being sent."""
    prealloc: float = 0
    """On decode: the requests that wait for room."""
    receiving: float = 0
    """On decode: the requests that have room, and wait for their KV cache."""

    @property
    def queued(self) -> float:
        return self.waiting + self.bootstrap + self.sending + self.prealloc + self.receiving


@dataclass(frozen=True)
class WorkerEvidence:
    """One worker's ranks, rates and times. A time is the mean for one request, and None if the engine does not tell."""

    name: str
    role: str
    ranks: dict[str, RankEvidence]
    requests: float = 0
    """The requests that the worker completed between its first and its last sample."""
    requests_per_s: Optional[float] = None
    input_tokens_per_s: Optional[float] = None
    output_tokens_per_s: Optional[float] = None
    preemptions: float = 0
    queue_s: Optional[float] = None
    prefill_s: Optional[float] = None
    """The time from a request's first step to its first token."""
    bootstrap_s: Optional[float] = None
    transfer_s: Optional[float] = None

    def total(self, name: str) -> float:
        """Return a field of `RankEvidence`, summed over the ranks."""
        return float(sum(getattr(rank, name) for rank in self.ranks.values()))


@dataclass(frozen=True)
class Evidence:
    """All that is needed to judge one load."""

    workers: list[WorkerEvidence]
    """Empty unless every worker with a metrics page has reported its batch and its queue."""
    samples: int
    """The fewest samples that any worker has."""
    requests: int
    """The measured requests that completed."""
    in_flight: float
    """The requests that the client had in flight. In a steady closed loop, this is the concurrency."""
    requests_per_s: float
    input_tokens: float
    """The mean number of a request's prompt tokens that were not in the prefix cache."""
    output_tokens: float
    ttft_s: Optional[float]
    decode_s: Optional[float]
    """The mean time from a request's first token to its last."""
    stall_share: Optional[float] = None
    """The share of `decode_s` by which the gaps between tokens exceeded a gap that no prefill interrupts."""
    is_open: bool = False
    """True if requests were sent at a rate or by a trace."""
    keeps_up: bool = False
    """True for an open loop that the servers kept up with."""
    reserves_early: bool = False
    """True if decode reserves a request's KV cache before its prefill, so that `receiving` includes all of prefill."""
    router: Optional[str] = None
    """The name of the busiest front end."""
    router_cpu: Optional[float] = None
    """The share of a core that the front ends' busiest thread used."""
    router_is_saturated: bool = False
    router_lacks_cpus: bool = False
    """True if the front ends waited for a CPU, so that more of them on the same node would not help."""
    client_cpu: Optional[float] = None
    """The share of a core that the built-in client's busiest process used."""

    def of_role(self, *roles: str) -> list[WorkerEvidence]:
        return [worker for worker in self.workers if worker.role in roles]


@dataclass(frozen=True)
class Verdict:
    bottleneck: Bottleneck
    worker: Optional[str] = None
    """The worker at which the bottleneck shows most."""
    reason: Optional[Reason] = None


@dataclass(frozen=True)
class Judgement:
    """A verdict with its evidence."""

    verdict: Verdict
    evidence: Evidence
