"""The half-width of each figure's 95% interval, from one run. docs/metrics.md gives the methods.

Requests that run together share a batch on the GPU, and so are alike. What varies independently is a stretch of the
run that is at least a wave of requests long, and every method here starts from such stretches.
"""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from slurm_bench.contract.results import Metrics
from slurm_bench.metrics.distribution import PERCENTILES, Distribution, histogram
from slurm_bench.metrics.table import METRICS
from slurm_bench.metrics.tally import ITL_STEP_MS, Tally, pooled

T = TypeVar("T")
_MOST_STRETCHES = 10
_LAST_TO_END = 8
_WIDENED = 1.5
_LEAST_SHARE = 0.01
_LEAST_MS = {"ttft": 1.0, "e2e": 1.0, "itl": ITL_STEP_MS}
# Student's t for a two-sided 95% interval, by degrees of freedom.
_T95 = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228, 2.201, 2.179, 2.160, 2.145, 2.131)
_Z95 = 1.96


class Stretches(NamedTuple):
    members: list[Sequence[int]]
    """The requests of each, by their place in the tally."""
    wave: int
    """How many requests run together."""
    t: float
    """How many standard errors make the half-width."""


def student_t(samples: int) -> float:
    freedom = samples - 1
    return _T95[freedom - 1] if freedom <= len(_T95) else _Z95 + 2.5 / freedom


def _split(items: Sequence[T], parts: int) -> list[Sequence[T]]:
    return [items[len(items) * part // parts : len(items) * (part + 1) // parts] for part in range(parts)]


def _stretches(tally: Tally, wave: int) -> Stretches | None:
    requests = len(tally.sends)
    count = min(requests // wave, _MOST_STRETCHES)
    if count < 2:
        return None
    # The last wave of one stretch overlaps the first of the next, which adds up to a half to the variance.
    overlap = 1 + 0.5 * (wave - 1) * count / requests
    members = _split(sorted(range(requests), key=tally.sends.__getitem__), count)
    return Stretches(members, wave, student_t(count) * math.sqrt(overlap))


def _ratio_error(tops: Sequence[float], bottoms: Sequence[float]) -> float:
    """The standard error of sum(tops) / sum(bottoms)."""
    ratio = sum(tops) / sum(bottoms)
    residuals = [top - ratio * bottom for top, bottom in zip(tops, bottoms)]
    return statistics.stdev(residuals) * math.sqrt(len(tops)) / sum(bottoms)


def _of_percentile(share: float, whole: Distribution, parts: list[Distribution], t: float) -> float:
    """Woodruff's: the interval of the share of values above the percentile, read back from the distribution."""
    value = whole.quantile(share)
    above = [part.count_above(value) for part in parts]
    independent = math.sqrt(share * (1 - share) / whole.size)
    reach = t * max(_ratio_error(above, [part.size for part in parts]), independent)
    width = max(value - whole.quantile(share - reach), whole.quantile(share + reach) - value)
    if share + reach < 1:
        return width
    # The interval goes past the slowest request, so the stretches' own percentiles must say how far.
    sharing_the_tail = sum(above) ** 2 / sum(count**2 for count in above) if any(above) else 1
    return max(width, t * statistics.stdev(part.quantile(share) for part in parts) / math.sqrt(sharing_the_tail))


def _of_latency(histograms: list[Counter[Any]], t: float) -> dict[str, float]:
    parts = [Distribution(counts) for counts in histograms if counts]
    if len(parts) < 2:
        return {}
    whole, sizes = Distribution(pooled(histograms)), [part.size for part in parts]
    t = max(t, student_t(len(parts)))  # Some stretches may lack this latency.
    squares = [part.size * (part.std**2 + (part.mean - whole.mean) ** 2) for part in parts]
    of_variance = t * _ratio_error(squares, sizes)
    of_mean = t * _ratio_error([part.mean * part.size for part in parts], sizes)
    return {
        "mean": of_mean,
        "std": max(of_mean, min(of_variance / (2 * whole.std), math.sqrt(of_variance))) if whole.std else 0.0,
        **{f"p{percentile}": _of_percentile(percentile / 100, whole, parts, t) for percentile in PERCENTILES},
    }


def _of_latencies(tally: Tally, stretches: Stretches) -> dict[str, float]:
    found: dict[str, float] = {}
    for name in ("ttft", "tpot", "e2e"):
        column = getattr(tally, name)
        widths = _of_latency([histogram(column[at] for at in stretch) for stretch in stretches.members], stretches.t)
        found |= {f"{name}_{statistic}_ms": width for statistic, width in widths.items()}
    widths = _of_latency([pooled(parts) for parts in _split(tally.itl_parts, len(stretches.members))], stretches.t)
    return found | {f"itl_{statistic}_ms": width * ITL_STEP_MS for statistic, width in widths.items()}


def _error_of_last_end(tally: Tally, wave: int) -> float:
    """The duration ends with the slowest of the last wave. The gaps before that end say how far it varies."""
    last = sorted(tally.ends, reverse=True)[: min(wave, _LAST_TO_END + 1)]
    gaps = [rank * (last[rank - 1] - last[rank]) for rank in range(1, len(last))]
    return math.pi / math.sqrt(6) * statistics.fmean(gaps) if gaps else 0.0


def _pace_error(amounts: Sequence[float], members: list[Sequence[int]], seconds: list[float]) -> float:
    """The standard error of the amount a second, as a share of it."""
    done = [sum(amounts[at] for at in stretch) for stretch in members]
    return _ratio_error(done, seconds) * sum(seconds) / sum(done) if sum(seconds) else 1.0


def _by_completions(tally: Tally, amounts: Sequence[float], stretches: Stretches, since: float) -> float:
    """A stretch is whole waves of requests in the order of their ends, and lasts from one last end to the next."""
    by_end, wave = sorted(range(len(amounts)), key=tally.ends.__getitem__), stretches.wave
    firsts = [waves[0] * wave for waves in _split(range(len(by_end) // wave), len(stretches.members))]
    members: list[Sequence[int]] = [by_end[first:after] for first, after in zip(firsts, [*firsts[1:], len(by_end)])]
    ends = [since, *(tally.ends[stretch[-1]] for stretch in members)]
    return stretches.t * _pace_error(amounts, members, [later - earlier for earlier, later in zip(ends, ends[1:])])


def _by_latencies(tally: Tally, amounts: Sequence[float], stretches: Stretches) -> float:
    """While all streams are taken, the duration follows the sum of the latencies."""
    seconds = [sum(tally.ends[at] - tally.sends[at] for at in stretch) for stretch in stretches.members]
    if tally.is_steady:  # It has no drain.
        return stretches.t * _pace_error(amounts, stretches.members, seconds)
    of_end = _Z95 * _error_of_last_end(tally, stretches.wave) / (tally.end - tally.start)
    return math.hypot(stretches.t * _pace_error(amounts, stretches.members, seconds), of_end)


def _of_rate(tally: Tally, amounts: Sequence[float], stretches: Stretches, is_open: bool) -> float:
    """As a share of the rate."""
    if not sum(amounts):
        return 0.0
    if not tally.has_starts:
        return _Z95 / math.sqrt(len(amounts)) if is_open else _by_latencies(tally, amounts, stretches)
    if is_open:
        return _by_completions(tally, amounts, stretches, since=min(tally.ends))
    if tally.is_steady:
        return _by_latencies(tally, amounts, stretches)
    by_completions = _by_completions(tally, amounts, stretches, since=tally.start)
    # Each takes one thing for noise that every run repeats: the drain, or the growth of a queue in the first wave.
    # The lesser of two estimates runs low, so the second must be clearly less.
    return min(_by_latencies(tally, amounts, stretches), _WIDENED * by_completions)


def _wilson(tally: Tally, stretches: Stretches) -> float:
    """The longer side of the good share's interval, for as many independent requests as these are worth."""
    requests, t = float(len(tally.good)), _Z95
    share = sum(tally.good) / requests
    good = [sum(tally.good[at] for at in stretch) for stretch in stretches.members]
    if error := _ratio_error(good, [len(stretch) for stretch in stretches.members]):
        requests, t = min(requests, share * (1 - share) / error**2), stretches.t
    shrink = 1 + t**2 / requests
    centre = (share + t**2 / (2 * requests)) / shrink
    return abs(centre - share) + t * math.sqrt(share * (1 - share) / requests + t**2 / (4 * requests**2)) / shrink


def _near_a_limit(tally: Tally, latencies: dict[str, float]) -> float:
    """The share of requests that would cross a limit of goodput if all moved as far as their median may."""
    crossing = [0]
    for name, limit in (tally.goodput or {}).items():
        latency = name.removesuffix("_ms")
        shift, column = latencies.get(f"{latency}_p50_ms", 0), getattr(tally, latency)
        crossing.append(sum(limit - shift < value <= limit for value in column))
        crossing.append(sum(limit < value <= limit + shift for value in column))
    return max(crossing) / len(tally.good)


def _of_rates(tally: Tally, figures: Metrics, stretches: Stretches, is_open: bool) -> dict[str, float]:
    amounts: dict[str, Sequence[float]] = {
        "requests_per_s": [not math.isnan(e2e) for e2e in tally.e2e],
        "input_tokens_per_s": tally.inputs,
        "output_tokens_per_s": tally.outputs,
        "total_tokens_per_s": [first + second for first, second in zip(tally.inputs, tally.outputs)],
    }
    shares = {name: _of_rate(tally, amount, stretches, is_open) for name, amount in amounts.items()}
    found = {name: share * figures[name] for name, share in shares.items()}
    for name in ("output_tokens_per_s", "total_tokens_per_s"):
        found[f"steady_{name}"] = shares[name] * (figures.get(f"steady_{name}") or 0)
    return found


def _of_goodput(tally: Tally, figures: Metrics, stretches: Stretches, others: dict[str, float]) -> float:
    of_share = max(_wilson(tally, stretches), _near_a_limit(tally, others))
    of_pace = others["requests_per_s"] * sum(tally.good) / tally.completed
    return math.hypot(of_share * len(tally.good) / figures["duration_s"], of_pace)


def confidence_intervals(tally: Tally, figures: Metrics, concurrency: int, is_open: bool) -> dict[str, float]:
    """Empty for under two waves of requests, which show nothing of how one wave differs from the next."""
    if not figures["requests_per_s"]:
        return {}
    stretches = _stretches(tally, max(1, math.ceil(figures["concurrency_mean"])) if is_open else concurrency)
    if not stretches:
        return {}
    widths = _of_latencies(tally, stretches) | _of_rates(tally, figures, stretches, is_open)
    if tally.goodput:
        widths["goodput_requests_per_s"] = _of_goodput(tally, figures, stretches, widths)
    found = {}
    for name, value in figures.items():
        source = METRICS[name].derived_from or name
        if value is not None and source in widths:
            least = max(_LEAST_SHARE * figures[source], _LEAST_MS.get(METRICS[source].latency or "", 0))
            found[name] = max(widths[source], least) * (1 if source == name else value / (figures[source] or 1))
    return found


def least_precise(figures: Metrics, widths: dict[str, float]) -> float:
    """The share within which throughput and TPOT are known. In a whole load, ramp and drain count too."""
    names = [name for name in ("output_tokens_per_s", "tpot_mean_ms", "tpot_p50_ms") if figures[name]]
    steady = figures["steady_output_tokens_per_s"]
    if not steady or not names or any(name not in widths for name in names):
        return math.inf
    of_edges = abs(figures["output_tokens_per_s"] / steady - 1)
    return float(max(of_edges, *(round(widths[name] / figures[name], 9) for name in names)))
