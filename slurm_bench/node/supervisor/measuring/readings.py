"""Compute the server-side metrics of one load from its telemetry samples. A metric without a source is None."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from slurm_bench.contract.plan import LoadPlan
from slurm_bench.contract.results import Metrics
from slurm_bench.metrics.table import METRICS
from slurm_bench.metrics.tally import Tally
from slurm_bench.node.supervisor.measuring.engine_metrics import Sample

_SINCE_WARMUP = ("preemptions", "prefix_hit_rate", "offload_hit_rate", "draft_acceptance")
"""The metrics that, in a steady load, count from the last sample of the warm-up."""
_RECOMPUTED_TOKENS = 2
"""The tokens at the end of each prompt that a decode worker computes again, for its first token."""
_FEWEST_GPU_READINGS = 3
"""The fewest readings from which a GPU's mean is taken. At the first, a decode GPU may still be idle."""


@dataclass
class Readings:
    roles: dict[str, str]
    """The role of each worker, by its name."""
    first: dict[str, Sample]
    """The sample of each worker from before the load."""
    last: dict[str, Sample]
    """The sample of each worker from after the load."""
    during: list[Sample]
    """The samples of workers and GPUs from the measured window. Each names its worker or GPU as `source`."""
    gpus: int
    """The number of GPUs that the servers use."""
    before: dict[str, Sample] = field(default_factory=dict)
    """The last sample of each worker during the warm-up."""

    def all_metrics(self) -> Metrics:
        """Return the metrics over all traffic of the load, including any warm-up and filler of a steady load."""
        return {**self._engine_metrics(), **self._transfer_metrics(), **self._gpu_metrics()}

    def measured_metrics(self, tally: Tally, load: LoadPlan) -> Metrics:
        """Return the metrics of the measured requests only.

        The engines' counters also include a steady load's warm-up and filler, so their share is estimated and removed.
        """
        metrics, sent = self.all_metrics(), tally.traffic
        if not load.is_steady or not sent["requests"] or not sent["input"]:
            return metrics
        whole_rate = metrics["prefix_hit_rate"]
        since_warmup = replace(self, first=self.first | self.before)._engine_metrics()
        metrics |= {name: since_warmup[name] for name in _SINCE_WARMUP if since_warmup[name] is not None}
        shares = dict.fromkeys(("kv_transfer_bytes", "kv_transfer_time_s"), tally.input_tokens / sent["input"])
        for name, share in {**shares, "kv_transfers": len(tally.ends) / sent["requests"]}.items():
            if metrics[name] is not None:
                metrics[name] = metrics[name] * share if METRICS[name].unit == "s" else round(metrics[name] * share)
        if whole_rate and load.sets_lengths and sent["input"] > sent["opening_tokens"]:
            # The other requests are first turns, and all but the first of them find just the shared prefix cached.
            hits = whole_rate * sent["input"] - load.shared_prefix * max(sent["openings"] - 1, 0)
            measured_rate = min(hits / (sent["input"] - sent["opening_tokens"]), 1)
            expects_hits = load.turns > 1 or load.shared_prefix
            metrics["prefix_hit_rate"] = max(metrics["prefix_hit_rate"], measured_rate if expects_hits else 0)
        return metrics

    @property
    def server_traffic(self) -> tuple[float | None, float | None, float | None]:
        """The requests, input tokens and output tokens that the servers have counted, from any client.

        All are None if an engine's counters lag.
        """
        if any(sample.get("lags") for sample in self.last.values()):
            return None, None, None
        decoders = self._workers("worker", "decode")
        return self._increase("requests", decoders), self.server_input_tokens, self._increase("output_tokens", decoders)

    @property
    def server_input_tokens(self) -> float | None:
        return self._increase("input_tokens", self._workers("worker", "prefill"))

    @property
    def smallest_cache(self) -> tuple[float, str] | None:
        """The smallest KV cache capacity of any rank that decodes, in tokens, and that rank's worker."""
        decoders = self._workers("worker", "decode")
        sizes = [(self.last.get(name, {}).get("kv_capacity_of_rank"), name) for name in decoders]
        return min(((size, name) for size, name in sizes if size), default=None)

    @property
    def requests_by_rank(self) -> dict[str, dict[str, float]]:
        """The number of requests that each DP rank served, by worker and rank."""
        return {name: self._rank_increases(name) for name, sample in self.last.items() if sample}

    def _rank_increases(self, worker: str) -> dict[str, float]:
        before = self.first.get(worker, {}).get("requests_by_rank", {})
        return {rank: count - before.get(rank, 0) for rank, count in self.last[worker]["requests_by_rank"].items()}

    def _workers(self, *roles: str) -> list[str]:
        return [name for name, role in self.roles.items() if role in roles]

    def _increase(self, name: str, workers: Iterable[str]) -> float | None:
        """Return how much a counter grew during the load, summed over the workers that have it, if any do."""
        known = [worker for worker in workers if name in self.last.get(worker, {}) and self.first.get(worker)]
        return sum(self.last[worker][name] - self.first[worker].get(name, 0) for worker in known) if known else None

    def _sampled(self, name: str, sources: Iterable[str] | None = None) -> list[float]:
        """Return a gauge's values during the measured window, from the given sources or from all."""
        samples = [sample for sample in self.during if sources is None or sample["source"] in sources]
        return [sample[name] for sample in samples if sample.get(name) is not None]

    def _engine_metrics(self) -> Metrics:
        prefillers, decoders = self._workers("worker", "prefill"), self._workers("worker", "decode")
        capacities = [self.last[name]["kv_capacity"] for name in decoders if "kv_capacity" in self.last.get(name, {})]
        hits = self._increase("prefix_hits", prefillers)
        external = self._increase("external_hits", prefillers)  # A decode worker would count the KV transfer here.
        if hits is not None:
            hits += external or 0
        offload_hits = self._increase("offload_hits", prefillers) if external is None else external
        queries = self._increase("prefix_queries", prefillers) or self.server_input_tokens
        return {
            "kv_capacity_tokens": sum(capacities) if capacities else None,
            "kv_use_max": max(self._sampled("kv_use", decoders), default=None),
            "queue_max": max(self._sampled("queued"), default=None),
            "preemptions": self._increase("preemptions", self.roles),
            "prefix_hit_rate": _ratio(hits, queries),
            "offload_hit_rate": _ratio(offload_hits, queries),
            "draft_acceptance": self._draft_acceptance(decoders),
        }

    def _draft_acceptance(self, workers: list[str]) -> float | None:
        if drafted := self._increase("draft_tokens", workers):
            return _ratio(self._increase("draft_accepted", workers), drafted)
        return _mean([rate for worker in workers for rate in self._fresh_draft_rates(worker)]) or None

    def _fresh_draft_rates(self, worker: str) -> list[float]:
        """Return the values of a worker's draft acceptance gauge that stem from this load.

        SGLang updates this gauge only when it logs. The first new value is dropped, as it may cover the previous load
        too.
        """
        during = [sample for sample in self.during if sample["source"] == worker]
        samples = [sample for sample in (self.first.get(worker), *during, self.last.get(worker)) if sample]
        updated = [
            now
            for before, now in zip(samples, samples[1:])
            if now.get("logged_throughput") and now["logged_throughput"] != before.get("logged_throughput")
        ]
        return [sample["draft_rate"] for sample in updated[1:] if "draft_rate" in sample]

    def _transfer_metrics(self) -> Metrics:
        prefills, decodes = self._workers("prefill"), self._workers("decode")

        def counted(name: str) -> float | None:
            """Return the larger of the two roles' counts. One side counts a transfer, and both a failure."""
            sides = [self._increase(name, workers) for workers in (prefills, decodes)]
            return max((count for count in sides if count is not None), default=None)

        computed = self._increase("computed_tokens", decodes)
        if computed is not None:
            computed = max(0.0, computed - _RECOMPUTED_TOKENS * (self._increase("requests", decodes) or 0))
        return {
            "kv_transfers": counted("transfers"),
            "kv_transfer_failures": counted("transfer_failures"),
            "kv_transfer_bytes": counted("transfer_bytes"),
            "kv_transfer_time_s": counted("transfer_time_s"),
            "decode_prefill_share": _ratio(computed, self._increase("input_tokens", decodes)),
        }

    def _gpu_metrics(self) -> Metrics:
        metered = self._often_read("power_w")
        # Power is reported only if every GPU was metered, because a partial sum would inflate tokens per joule.
        is_complete = metered and len(metered) >= self.gpus
        power_w = sum(statistics.fmean(self._sampled("power_w", [gpu])) for gpu in metered)
        return {
            "gpu_power_w": power_w if is_complete else None,
            "gpu_memory_max_mib": max(self._sampled("memory_mib"), default=None),
            "gpu_use_percent": _mean(self._sampled("use_percent", self._often_read("use_percent"))),
        }

    def _often_read(self, name: str) -> list[str]:
        """Return the GPUs that have enough readings of a gauge for a mean."""
        counts = Counter(sample["source"] for sample in self.during if sample.get(name) is not None)
        return [gpu for gpu, count in counts.items() if count >= _FEWEST_GPU_READINGS]


def _ratio(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole else None


def _mean(values: list[float]) -> float | None:
    return statistics.fmean(values) if values else None
