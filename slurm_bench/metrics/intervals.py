"""Estimate the half-width of each metric's 95% confidence interval. docs/methods/statistics.md gives the methods.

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
_MAX_STRETCHES = 10
"""A load is cut into at most this many stretches."""
_LAST_GAPS = 8
"""The error of a load's end is estimated from this many gaps between its last completions."""
_COMPLETIONS_HANDICAP = 1.5
"""With `window: whole`, the half-width by completions is widened by this factor before it competes with the other."""
_MIN_RELATIVE_WIDTH = 0.01
"""No half-width is less than this share of its metric, as equal runs differ by that much."""
_MIN_WIDTH_MS = {"ttft": 1.0, "e2e": 1.0, "itl": ITL_STEP_MS}
"""The least half-width of each of these latencies."""
_T95 = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228, 2.201, 2.179, 2.160, 2.145, 2.131)
"""Student's t for a two-sided 95% interval, by degrees of freedom from 1."""
_Z95 = 1.96


class Stretches(NamedTuple):
    """The requests of a load, cut in the order of their sends into parts that vary independently."""

    members: list[Sequence[int]]
    """The requests of each stretch, as indices into the tally's columns."""
    wave: int
    """The number of requests that run together."""
    t: float
    """The number of standard errors in the half-width."""


def student_t(samples: int) -> float:
    """Return the number of standard errors in the half-width of a 95% interval, for a mean of this many samples."""
    freedom = samples - 1
    return _T95[freedom - 1] if freedom <= len(_T95) else _Z95 + 2.5 / freedom


def _split(items: Sequence[T], parts: int) -> list[Sequence[T]]:
    return [items[len(items) * part // parts : len(items) * (part + 1) // parts] for part in range(parts)]


def _cut_into_stretches(tally: Tally, wave: int) -> Stretches | None:
    requests = len(tally.sends)
    count = min(requests // wave, _MAX_STRETCHES)
    if count < 2:
        return None
    # The last wave of one stretch overlaps the first of the next, which adds up to a half to the variance.
    overlap = 1 + 0.5 * (wave - 1) * count / requests
    members = _split(sorted(range(requests), key=tally.sends.__getitem__), count)
    return Stretches(members, wave, student_t(count) * math.sqrt(overlap))


def _ratio_error(tops: Sequence[float], bottoms: Sequence[float]) -> float:
    """Return the standard error of sum(tops) / sum(bottoms), given one top and one bottom for each stretch."""
    ratio = sum(tops) / sum(bottoms)
    residuals = [top - ratio * bottom for top, bottom in zip(tops, bottoms)]
    return statistics.stdev(residuals) * math.sqrt(len(tops)) / sum(bottoms)


def _percentile_width(share: float, overall: Distribution, parts: list[Distribution], t: float) -> float:
    """Return Woodruff's half-width: the interval of the share above the percentile, read back from the distribution."""
    value = overall.quantile(share)
    above = [part.count_above(value) for part in parts]
    independent = math.sqrt(share * (1 - share) / overall.size)
    reach = t * max(_ratio_error(above, [part.size for part in parts]), independent)
    width = max(value - overall.quantile(share - reach), overall.quantile(share + reach) - value)
    if share + reach < 1:
        return width
    # The interval goes past the slowest request, so the spread of the stretches' percentiles must show how far.
    sharing_the_tail = sum(above) ** 2 / sum(count**2 for count in above) if any(above) else 1
    return max(width, t * statistics.stdev(part.quantile(share) for part in parts) / math.sqrt(sharing_the_tail))


def _statistic_widths(histograms: list[Counter[Any]], t: float) -> dict[str, float]:
    """Return the half-width of each statistic of a latency, given its histogram in each stretch."""
    parts = [Distribution(counts) for counts in histograms if counts]
    if len(parts) < 2:
        return {}
    overall, sizes = Distribution(pooled(histograms)), [part.size for part in parts]
    t = max(t, student_t(len(parts)))  # Some stretches may lack this latency.
    squares = [part.size * (part.std**2 + (part.mean - overall.mean) ** 2) for part in parts]
    variance_width = t * _ratio_error(squares, sizes)
    mean_width = t * _ratio_error([part.mean * part.size for part in parts], sizes)
    std = overall.std
    return {
        "mean": mean_width,
        "std": max(mean_width, min(variance_width / (2 * std), math.sqrt(variance_width))) if std else 0.0,
        **{f"p{percentile}": _percentile_width(percentile / 100, overall, parts, t) for percentile in PERCENTILES},
    }


def _latency_widths(tally: Tally, stretches: Stretches) -> dict[str, float]:
    members, t = stretches.members, stretches.t
    by_metric: dict[str, float] = {}
    for name in ("ttft", "tpot", "e2e"):
        column = getattr(tally, name)
        widths = _statistic_widths([histogram(column[at] for at in stretch) for stretch in members], t)
        by_metric |= {f"{name}_{statistic}_ms": width for statistic, width in widths.items()}
    widths = _statistic_widths([pooled(parts) for parts in _split(tally.itl_parts, len(members))], t)
    return by_metric | {f"itl_{statistic}_ms": width * ITL_STEP_MS for statistic, width in widths.items()}


def _error_of_last_end(tally: Tally, wave: int) -> float:
    """Return the standard error of the time at which the slowest request ended, from the gaps between the last ends."""
    last = sorted(tally.ends, reverse=True)[: min(wave, _LAST_GAPS + 1)]
    gaps = [rank * (last[rank - 1] - last[rank]) for rank in range(1, len(last))]
    return math.pi / math.sqrt(6) * statistics.fmean(gaps) if gaps else 0.0


def _pace_error(amounts: Sequence[float], members: list[Sequence[int]], seconds: list[float]) -> float:
    """Return the relative standard error of an amount per second, given each stretch's requests and its `seconds`."""
    done = [sum(amounts[at] for at in stretch) for stretch in members]
    return _ratio_error(done, seconds) * sum(seconds) / sum(done) if sum(seconds) else 1.0


def _width_by_completions(tally: Tally, amounts: Sequence[float], stretches: Stretches, since: float) -> float:
    """Return the relative half-width of a rate, from the pace of completions after the time `since`.

    Here a stretch is whole waves of requests in the order of their ends, and lasts from one last end to the next.
    """
    by_end, wave = sorted(range(len(amounts)), key=tally.ends.__getitem__), stretches.wave
    firsts = [waves[0] * wave for waves in _split(range(len(by_end) // wave), len(stretches.members))]
    members: list[Sequence[int]] = [by_end[first:after] for first, after in zip(firsts, [*firsts[1:], len(by_end)])]
    ends = [since, *(tally.ends[stretch[-1]] for stretch in members)]
    return stretches.t * _pace_error(amounts, members, [later - earlier for earlier, later in zip(ends, ends[1:])])


def _width_by_latencies(tally: Tally, amounts: Sequence[float], stretches: Stretches) -> float:
    """Return the relative half-width of a rate, from the summed latencies, which a closed load's duration follows."""
    seconds = [sum(tally.ends[at] - tally.sends[at] for at in stretch) for stretch in stretches.members]
    width = stretches.t * _pace_error(amounts, stretches.members, seconds)
    if tally.is_steady:  # A steady load has no drain.
        return width
    return math.hypot(width, _Z95 * _error_of_last_end(tally, stretches.wave) / (tally.end - tally.start))


def _rate_width(tally: Tally, amounts: Sequence[float], stretches: Stretches, is_open: bool) -> float:
    """Return the relative half-width of the rate of `amounts`, which has one amount for each request."""
    if not sum(amounts):
        return 0.0
    if not tally.has_starts:
        return _Z95 / math.sqrt(len(amounts)) if is_open else _width_by_latencies(tally, amounts, stretches)
    if is_open:
        return _width_by_completions(tally, amounts, stretches, since=min(tally.ends))
    if tally.is_steady:
        return _width_by_latencies(tally, amounts, stretches)
    by_completions = _width_by_completions(tally, amounts, stretches, since=tally.start)
    # Each method mistakes for noise one thing that every run repeats: the drain, or a queue's growth in the first wave.
    # The lesser of two estimates runs low, so the second must be clearly less.
    return min(_width_by_latencies(tally, amounts, stretches), _COMPLETIONS_HANDICAP * by_completions)


def _wilson_width(tally: Tally, stretches: Stretches) -> float:
    """Return the longer side of Wilson's interval of the share of good requests, at their effective sample size."""
    requests, t = float(len(tally.good)), _Z95
    share = sum(tally.good) / requests
    good = [sum(tally.good[at] for at in stretch) for stretch in stretches.members]
    if error := _ratio_error(good, [len(stretch) for stretch in stretches.members]):
        requests, t = min(requests, share * (1 - share) / error**2), stretches.t
    shrink = 1 + t**2 / requests
    centre = (share + t**2 / (2 * requests)) / shrink
    return abs(centre - share) + t * math.sqrt(share * (1 - share) / requests + t**2 / (4 * requests**2)) / shrink


def _share_near_threshold(tally: Tally, widths: dict[str, float]) -> float:
    """Return the share of requests that would cross a goodput threshold if all moved by their median's half-width."""
    crossing = [0]
    for name, threshold in (tally.goodput or {}).items():
        latency = name.removesuffix("_ms")
        shift, column = widths.get(f"{latency}_p50_ms", 0), getattr(tally, latency)
        crossing.append(sum(threshold - shift < value <= threshold for value in column))
        crossing.append(sum(threshold < value <= threshold + shift for value in column))
    return max(crossing) / len(tally.good)


def _throughput_widths(tally: Tally, metrics: Metrics, stretches: Stretches, is_open: bool) -> dict[str, float]:
    amounts: dict[str, Sequence[float]] = {
        "requests_per_s": [not math.isnan(e2e) for e2e in tally.e2e],
        "input_tokens_per_s": tally.inputs,
        "output_tokens_per_s": tally.outputs,
        "total_tokens_per_s": [first + second for first, second in zip(tally.inputs, tally.outputs)],
    }
    shares = {name: _rate_width(tally, amount, stretches, is_open) for name, amount in amounts.items()}
    widths = {name: share * metrics[name] for name, share in shares.items()}
    for name in ("output_tokens_per_s", "total_tokens_per_s"):
        widths[f"steady_{name}"] = shares[name] * (metrics.get(f"steady_{name}") or 0)
    return widths


def _goodput_width(tally: Tally, metrics: Metrics, stretches: Stretches, widths: dict[str, float]) -> float:
    share_width = max(_wilson_width(tally, stretches), _share_near_threshold(tally, widths))
    rate_width = widths["requests_per_s"] * sum(tally.good) / tally.completed
    return math.hypot(share_width * len(tally.good) / metrics["duration_s"], rate_width)


def confidence_intervals(tally: Tally, metrics: Metrics, concurrency: int, is_open: bool) -> dict[str, float]:
    """Return the half-width of the 95% interval of each metric that has one.

    The result is empty for under two waves of requests, which cannot show how one wave differs from the next.
    """
    if not metrics["requests_per_s"]:
        return {}
    stretches = _cut_into_stretches(tally, max(1, math.ceil(metrics["concurrency_mean"])) if is_open else concurrency)
    if not stretches:
        return {}
    widths = _latency_widths(tally, stretches) | _throughput_widths(tally, metrics, stretches, is_open)
    if tally.goodput:
        widths["goodput_requests_per_s"] = _goodput_width(tally, metrics, stretches, widths)
    ci95 = {}
    for name, value in metrics.items():
        source = METRICS[name].derived_from or name
        if value is not None and source in widths:
            least = max(_MIN_RELATIVE_WIDTH * metrics[source], _MIN_WIDTH_MS.get(METRICS[source].latency or "", 0))
            scale = 1 if source == name else value / (metrics[source] or 1)
            ci95[name] = max(widths[source], least) * scale
    return ci95


def worst_relative_width(metrics: Metrics, widths: dict[str, float]) -> float:
    """Return the largest relative half-width of output throughput and TPOT, or infinity if one of them has none.

    With `window: whole`, the bias that the ramp-up and the drain give the throughput counts as a half-width too.
    """
    names = [name for name in ("output_tokens_per_s", "tpot_mean_ms", "tpot_p50_ms") if metrics[name]]
    steady = metrics["steady_output_tokens_per_s"]
    if not steady or not names or any(name not in widths for name in names):
        return math.inf
    edge_bias = abs(metrics["output_tokens_per_s"] / steady - 1)
    return float(max(edge_bias, *(round(widths[name] / metrics[name], 9) for name in names)))
