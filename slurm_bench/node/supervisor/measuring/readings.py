"""From the samples of one load to its figures. What has no source is None."""

from __future__ import annotations

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from slurm_bench.contract.plan import LoadPlan
from slurm_bench.contract.results import Metrics
from slurm_bench.metrics.table import METRICS
from slurm_bench.metrics.tally import Tally
from slurm_bench.node.supervisor.measuring.engine_metrics import Sample

_SINCE_WARMUP = ("preemptions", "prefix_hit_rate", "offload_hit_rate", "draft_acceptance")
_FREE_TOKENS = 2
"""A decode worker computes the end of each prompt again, for its first token."""


@dataclass
class Readings:
    roles: dict[str, str]
    """By worker."""
    first: dict[str, Sample]
    last: dict[str, Sample]
    during: list[Sample]
    """Of workers and of GPUs, each with its `source`."""
    gpus: int
    before: dict[str, Sample] = field(default_factory=dict)
    """By worker, the last sample of the warm-up."""

    def figures(self) -> Metrics:
        return {**self._engines(), **self._transfer(), **self._gpus()}

    def of_measured(self, tally: Tally, load: LoadPlan) -> Metrics:
        """The figures without a steady load's warm-up and filler, which the engines' counters hold too."""
        figures, sent = self.figures(), tally.traffic
        if not load.is_steady or not sent["requests"] or not sent["input"]:
            return figures
        whole_rate, since_warmup = figures["prefix_hit_rate"], replace(self, first=self.first | self.before)._engines()
        figures |= {name: since_warmup[name] for name in _SINCE_WARMUP if since_warmup[name] is not None}
        shares = dict.fromkeys(("kv_transfer_bytes", "kv_transfer_time_s"), tally.input_tokens / sent["input"])
        for name, share in {**shares, "kv_transfers": len(tally.ends) / sent["requests"]}.items():
            if figures[name] is not None:
                figures[name] = figures[name] * share if METRICS[name].unit == "s" else round(figures[name] * share)
        if whole_rate and load.sets_lengths and sent["input"] > sent["opening_tokens"]:
            # The other requests are first turns, and all but the first of them find just the shared prefix cached.
            hits = whole_rate * sent["input"] - load.shared_prefix * max(sent["openings"] - 1, 0)
            of_measured = min(hits / (sent["input"] - sent["opening_tokens"]), 1)
            is_telling = load.turns > 1 or load.shared_prefix
            figures["prefix_hit_rate"] = max(figures["prefix_hit_rate"], of_measured if is_telling else 0)
        return figures

    @property
    def server_traffic(self) -> tuple[float | None, float | None, float | None]:
        """The requests, the input tokens and the output tokens that the servers have counted, from any client."""
        if any(sample.get("lags") for sample in self.last.values()):
            return None, None, None
        writers = self._workers("worker", "decode")
        return self._grown("requests", writers), self.server_input_tokens, self._grown("output_tokens", writers)

    @property
    def server_input_tokens(self) -> float | None:
        return self._grown("input_tokens", self._workers("worker", "prefill"))

    @property
    def smallest_cache(self) -> tuple[float, str] | None:
        """The KV cache of the smallest rank that decodes, and its worker."""
        writers = self._workers("worker", "decode")
        sizes = [(self.last.get(name, {}).get("kv_capacity_of_rank"), name) for name in writers]
        return min(((size, name) for size, name in sizes if size), default=None)

    @property
    def requests_by_rank(self) -> dict[str, dict[str, float]]:
        return {name: self._requests_of(name) for name, sample in self.last.items() if sample}

    def _requests_of(self, worker: str) -> dict[str, float]:
        before = self.first.get(worker, {}).get("requests_by_rank", {})
        return {rank: count - before.get(rank, 0) for rank, count in self.last[worker]["requests_by_rank"].items()}

    def _workers(self, *roles: str) -> list[str]:
        return [name for name, role in self.roles.items() if role in roles]

    def _grown(self, name: str, workers: Iterable[str]) -> float | None:
        known = [worker for worker in workers if name in self.last.get(worker, {}) and self.first.get(worker)]
        return sum(self.last[worker][name] - self.first[worker].get(name, 0) for worker in known) if known else None

    def _seen(self, name: str, sources: Iterable[str] | None = None) -> list[float]:
        samples = [sample for sample in self.during if sources is None or sample["source"] in sources]
        return [sample[name] for sample in samples if sample.get(name) is not None]

    def _engines(self) -> Metrics:
        readers, writers = self._workers("worker", "prefill"), self._workers("worker", "decode")
        capacities = [self.last[name]["kv_capacity"] for name in writers if "kv_capacity" in self.last.get(name, {})]
        hits = self._grown("prefix_hits", readers)
        external = self._grown("external_hits", readers)  # In a decode worker they would be the KV transfer.
        if hits is not None:
            hits += external or 0
        asked = self._grown("prefix_queries", readers) or self.server_input_tokens
        return {
            "kv_capacity_tokens": sum(capacities) if capacities else None,
            "kv_use_max": max(self._seen("kv_use", writers), default=None),
            "queue_max": max(self._seen("queued"), default=None),
            "preemptions": self._grown("preemptions", self.roles),
            "prefix_hit_rate": _ratio(hits, asked),
            "offload_hit_rate": _ratio(self._grown("offload_hits", readers) if external is None else external, asked),
            "draft_acceptance": self._draft_acceptance(writers),
        }

    def _draft_acceptance(self, workers: list[str]) -> float | None:
        if drafted := self._grown("draft_tokens", workers):
            return _ratio(self._grown("draft_accepted", workers), drafted)
        return _mean([rate for worker in workers for rate in self._fresh_draft_rates(worker)]) or None

    def _fresh_draft_rates(self, worker: str) -> list[float]:
        """SGLang renews this gauge only when it logs. The first new value may reach back into the load before."""
        own = [sample for sample in self.during if sample["source"] == worker]
        samples = [sample for sample in (self.first.get(worker), *own, self.last.get(worker)) if sample]
        renewed = [
            now
            for before, now in zip(samples, samples[1:])
            if now.get("logged_throughput") and now["logged_throughput"] != before.get("logged_throughput")
        ]
        return [sample["draft_rate"] for sample in renewed[1:] if "draft_rate" in sample]

    def _transfer(self) -> Metrics:
        prefills, decodes = self._workers("prefill"), self._workers("decode")

        def counted(name: str) -> float | None:
            """By one side, or for a failure by both."""
            sides = [self._grown(name, workers) for workers in (prefills, decodes)]
            return max((count for count in sides if count is not None), default=None)

        computed = self._grown("computed_tokens", decodes)
        if computed is not None:
            computed = max(0.0, computed - _FREE_TOKENS * (self._grown("requests", decodes) or 0))
        return {
            "kv_transfers": counted("transfers"),
            "kv_transfer_failures": counted("transfer_failures"),
            "kv_transfer_bytes": counted("transfer_bytes"),
            "kv_transfer_time_s": counted("transfer_time_s"),
            "decode_prefill_share": _ratio(computed, self._grown("input_tokens", decodes)),
        }

    def _gpus(self) -> Metrics:
        metered = {sample["source"] for sample in self.during if sample.get("power_w") is not None}
        # The power of some of the GPUs would flatter tokens per joule, so it is all of them or nothing.
        whole = metered and len(metered) >= self.gpus
        return {
            "gpu_power_w": sum(statistics.fmean(self._seen("power_w", [gpu])) for gpu in metered) if whole else None,
            "gpu_memory_max_mib": max(self._seen("memory_mib"), default=None),
            "gpu_use_percent": _mean(self._seen("use_percent")),
        }


def _ratio(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole else None


def _mean(values: list[float]) -> float | None:
    return statistics.fmean(values) if values else None
