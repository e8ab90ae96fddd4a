"""From per-request records to figures. Every client's records pass through here, so one definition holds for all."""

from __future__ import annotations

import math
import statistics
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

PERCENTILES = (50, 90, 99)
ITL_STEP_MS = 0.01
_SUMS = ("completed", "failed", "uncounted", "empty", "good", "input_tokens", "output_tokens", "chunks", "cpu_s")
_LISTS = ("ttft", "tpot", "e2e", "sends", "ends")
_COUNTERS = ("errors", "asked", "off", "itl", "lag")
_TOTALS = (
    "requests",
    "requests_failed",
    "input_tokens",
    "output_tokens",
    "duration_s",
    "client_cpu_s",
    "chunks",
    "preemptions",
    "kv_transfers",
    "kv_transfer_failures",
    "kv_transfer_bytes",
    "kv_transfer_time_s",
)
# Student's t for a two-sided 95% interval, by degrees of freedom.
_T95 = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228, 2.201, 2.179, 2.160, 2.145, 2.131)


def record(
    start: float, ttft_s: float | None, e2e_s: float, input_tokens: int | None, output_tokens: int | None, **more: Any
) -> dict[str, Any]:
    """One line of requests.jsonl. `start` is the scheduled send, in seconds since the epoch."""
    decodes = ttft_s is not None and output_tokens is not None and output_tokens > 1 and e2e_s > ttft_s
    return {
        "start": round(start, 6),
        "ttft_ms": None if ttft_s is None else round(ttft_s * 1000, 4),
        "tpot_ms": round((e2e_s - ttft_s) * 1000 / (output_tokens - 1), 6) if decodes else None,  # type: ignore[operator]
        "e2e_ms": round(e2e_s * 1000, 4),
        "input_tokens": input_tokens,
        "output_tokens": output_tokens,
        "error": None,
        **more,
    }


class Tally:
    """What the figures need of each request. Gaps between tokens are too many to keep, and go in a histogram."""

    def __init__(self, goodput: dict[str, float] | None = None, slack: float = 2) -> None:
        self.goodput = goodput
        self.slack = slack
        """Input tokens that a server may add to a request, such as BOS or a chat template."""
        self.own_input_count = False
        self.objection: str | None = None
        """Why the client itself holds its run to be void."""
        self.notes: list[str] = []
        self.completed = self.failed = self.uncounted = self.empty = self.good = 0
        self.input_tokens = self.output_tokens = self.chunks = 0
        self.cpu_s = self.cpu_share = self.send_lag_ms = 0.0
        self.start, self.end = math.inf, -math.inf
        self.ttft: list[float] = []
        self.tpot: list[float] = []
        self.e2e: list[float] = []
        self.sends: list[float] = []
        self.ends: list[float] = []
        self.errors: Counter[str] = Counter()
        self.asked: Counter[str] = Counter(input=0, output=0)
        self.off: Counter[str] = Counter(input=0, output=0)
        self.itl: Counter[int] = Counter()
        self.lag: Counter[int] = Counter()

    def add(self, request: dict[str, Any], gaps_s: Iterable[float] = ()) -> None:
        """`gaps_s` are the times between the request's chunks."""
        end, waited = request["start"] + request["e2e_ms"] / 1000, request.get("send_lag_ms") or 0
        self.start, self.end = min(self.start, request["start"]), max(self.end, end)
        self.sends.append(request["start"] + waited / 1000)
        self.ends.append(end)
        self.send_lag_ms = max(self.send_lag_ms, waited)
        if request["error"]:
            self.failed += 1
            self.errors[request["error"]] += 1
            return
        self.completed += 1
        if request["input_tokens"] is None or request["output_tokens"] is None:
            self.uncounted += 1
            return
        if not request["output_tokens"] or request["ttft_ms"] is None:
            self.empty += 1
        self.input_tokens += request["input_tokens"]
        self.output_tokens += request["output_tokens"]
        for side, slack in (("input", self.slack), ("output", 0)):
            if asked := request.get(f"asked_{side}"):
                off = abs(request[f"{side}_tokens"] - asked)
                self.asked[side] += asked
                self.off[side] += off if off > slack else 0
        for name in ("ttft", "tpot", "e2e"):
            if request[f"{name}_ms"] is not None:
                getattr(self, name).append(request[f"{name}_ms"])
        self.good += all((request[name] or 0) <= limit for name, limit in (self.goodput or {}).items())
        chunks = request.get("chunks") or 0
        self.chunks += chunks
        if chunks > 1 and request["output_tokens"] > 1:
            # A chunk may hold many tokens, so its gap is shared among the request's mean number of them.
            scale = min(1.0, (chunks - 1) / (request["output_tokens"] - 1)) * 1000 / ITL_STEP_MS
            self.itl.update(map(round, map(scale.__mul__, gaps_s)))

    def merge(self, other: Tally) -> None:
        for name in _SUMS + _LISTS:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        for name in _COUNTERS:
            getattr(self, name).update(getattr(other, name))
        for name in ("cpu_share", "send_lag_ms", "end"):
            setattr(self, name, max(getattr(self, name), getattr(other, name)))
        self.start = min(self.start, other.start)

    def to_dict(self) -> dict[str, Any]:
        return {name: list(value.items()) if name in _COUNTERS else value for name, value in vars(self).items()}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Tally:
        tally = cls()
        vars(tally).update({name: Counter(dict(value)) if name in _COUNTERS else value for name, value in data.items()})
        return tally

    def figures(self) -> dict[str, Any]:
        duration = max(0.0, self.end - self.start)
        # A client's next send may be stamped a rounding error before the end that freed its stream.
        edges = sorted([(send + 1e-5, 1) for send in self.sends] + [(end, -1) for end in self.ends])

        def rate(amount: float) -> float | None:
            return amount / duration if duration and self.completed else None

        figures: dict[str, Any] = {
            "requests": self.completed,
            "requests_failed": self.failed,
            "duration_s": duration,
            "input_tokens": self.input_tokens,
            "output_tokens": self.output_tokens,
            "chunks": self.chunks or None,
            "requests_per_s": rate(self.completed),
            "input_tokens_per_s": rate(self.input_tokens),
            "output_tokens_per_s": rate(self.output_tokens),
            "total_tokens_per_s": rate(self.input_tokens + self.output_tokens),
            "goodput_requests_per_s": rate(self.good) if self.goodput else None,
            # The one client that reports its own input counts gives no start times either.
            "concurrency_peak": None if self.own_input_count else max(accumulate(step for _, step in edges), default=0),
            "concurrency_mean": rate(math.fsum(end - send for send, end in zip(self.sends, self.ends))),
            "send_lag_max_ms": self.send_lag_ms,
            "client_cpu_s": self.cpu_s or None,
            "client_cpu_share": self.cpu_share or None,
            "client_lag_p99_ms": _spread(self.lag, 1)["p99"],
        }
        spreads = {name: _spread(Counter(getattr(self, name)), 1) for name in ("ttft", "tpot", "e2e")}
        for name, spread in {**spreads, "itl": _spread(self.itl, ITL_STEP_MS)}.items():
            figures |= {f"{name}_{statistic}_ms": value for statistic, value in spread.items()}
        for statistic, tpot in spreads["tpot"].items():
            if statistic != "std":
                figures[f"interactivity_{statistic}_tokens_per_s"] = 1000 / tpot if tpot else None
        return figures


def _spread(counts: Counter[Any], unit: float) -> dict[str, float | None]:
    """Mean, standard deviation and percentiles, interpolated between neighbours as numpy's are."""
    values, total = sorted(counts), sum(counts.values())
    if not total:
        return dict.fromkeys(("mean", "std", *(f"p{p}" for p in PERCENTILES)))
    ranks = list(accumulate(counts[value] for value in values))
    mean = math.fsum(value * n for value, n in counts.items()) / total
    spread = {"mean": mean, "std": math.sqrt(math.fsum((value - mean) ** 2 * n for value, n in counts.items()) / total)}
    for percentile in PERCENTILES:
        at = (total - 1) * percentile / 100
        low, high = (values[bisect_right(ranks, rank)] for rank in (math.floor(at), math.ceil(at)))
        spread[f"p{percentile}"] = low + (high - low) * (at - math.floor(at))
    return {name: value * unit for name, value in spread.items()}


def derive(figures: dict[str, Any], gpus: int, price_per_gpu_hour: float | None) -> dict[str, Any]:
    """Add the figures per GPU, per joule and per dollar."""
    derived = dict(figures)
    power, dollars_per_s = figures.get("gpu_power_w"), (price_per_gpu_hour or 0) * gpus / 3600
    for kind in ("input", "output", "total"):
        rate = figures[f"{kind}_tokens_per_s"]
        derived[f"{kind}_tokens_per_s_per_gpu"] = rate / gpus if rate is not None and gpus else None
        if kind != "input":
            derived[f"{kind}_tokens_per_joule"] = rate / power if rate and power else None
            derived[f"{kind}_tokens_per_dollar"] = rate / dollars_per_s if rate and dollars_per_s else None
            derived[f"dollars_per_million_{kind}_tokens"] = (
                1e6 * dollars_per_s / rate if rate and dollars_per_s else None
            )
    return derived


def combine(repeats: Sequence[dict[str, Any]]) -> tuple[dict[str, Any], dict[str, float]]:
    """Counts add up and other figures are averaged. Also the half-width of each average's 95% interval."""
    if len(repeats) == 1:
        return repeats[0], {}
    freedom = len(repeats) - 1
    t = _T95[freedom - 1] if freedom <= len(_T95) else 1.96 + 2.5 / freedom
    figures: dict[str, Any] = dict.fromkeys(repeats[0])
    intervals = {}
    for name in figures:
        values = [repeat[name] for repeat in repeats]
        if None in values:
            continue
        figures[name] = sum(values) if name in _TOTALS else statistics.fmean(values)
        if name not in _TOTALS:
            intervals[name] = t * statistics.stdev(values) / math.sqrt(len(values))
    return figures, intervals
