"""Parse a worker's Prometheus metrics and load report, using the metric names that the plan gives for its engine."""

from __future__ import annotations

import contextlib
import math
import re
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from slurm_bench.contract.diagnostics import CacheInfo, LoadReport, MetricNames, PrometheusSeries
from slurm_bench.contract.evidence import QUEUES

Sample = dict[str, Any]
"""One reading of a worker or a GPU, keyed by our metric names: running, queued, kv_use, input_tokens and so on."""
Ranks = dict[str, float]
"""The value of one metric on each DP rank."""
_RANK_GAUGES = ("running", "queued", "kv_use", "batch_limit", *QUEUES)
"""The gauges that a sample also has for each DP rank, under `gauges_by_rank`."""


def parse(page: str, engines: Sequence[MetricNames]) -> Sample:
    """Return a worker's metrics over all its DP ranks. The first of `engines` whose names are on the page is used."""
    for names in engines:
        if ranks := _metrics_by_rank(page, names):
            sample: Sample = dict.fromkeys(names.unlisted_zeros, 0.0) | _combine_ranks(ranks)
            if names.counters_lag:
                sample["lags"] = 1
            return sample
    return {}


def _combine_ranks(ranks: dict[str, Ranks]) -> Sample:
    sample: Sample = {metric: sum(values.values()) for metric, values in ranks.items()}
    if "kv_use" in ranks:
        sample["kv_use"] = max(ranks["kv_use"].values())
    if "draft_rate" in ranks:
        sample["draft_rate"] = statistics.fmean([rate for rate in ranks["draft_rate"].values() if rate] or [0])
    if "kv_capacity" in ranks:
        sample["kv_capacity_of_rank"] = min(ranks["kv_capacity"].values())
    return {**sample, "requests_by_rank": ranks.get("requests", {}), "gauges_by_rank": _gauges_by_rank(ranks)}


def _gauges_by_rank(ranks: dict[str, Ranks]) -> dict[str, dict[str, float]]:
    gauges: dict[str, dict[str, float]] = {}
    for metric in _RANK_GAUGES:
        for rank, value in ranks.get(metric, {}).items():
            gauges.setdefault(rank, {})[metric] = value
    return gauges


def _series_lines(page: str, *names: str | None) -> Iterator[tuple[dict[str, str], float]]:
    """Yield the labels and the value of each line that belongs to one of the named series."""
    for name in filter(None, names):
        for labels, value in re.findall(rf"\n{re.escape(name)}(?:\{{(.*)\}})? (\S+)", page):
            yield dict(re.findall(r'(\w+)="([^"]*)"', labels)), _number(value)


def _series_by_rank(page: str, series: PrometheusSeries, rank_label: str) -> dict[str, list[float]]:
    values: dict[str, list[float]] = {}
    for labels, value in _series_lines(page, series.name, series.old_name):
        if math.isfinite(value) and series.labels.items() <= labels.items():
            values.setdefault(labels.get(rank_label) or "0", []).append(value * series.scale)
    return values


def _metrics_by_rank(page: str, names: MetricNames) -> dict[str, Ranks]:
    page = "\n" + page
    ranks: dict[str, Ranks] = {}
    for series in (*names.gauges, *names.counters):
        for rank, values in _series_by_rank(page, series, names.rank_label).items():
            # Counters are split by further labels; gauges are repeated by each TP rank.
            value = max(values) if series in names.gauges else sum(values)
            totals = ranks.setdefault(series.metric, {})
            totals[rank] = totals.get(rank, 0) + value
    if names.cache_info and (capacities := _capacities(page, names.cache_info, names.rank_label)):
        ranks["kv_capacity"] = capacities
    return ranks


def _capacities(page: str, info: CacheInfo, rank_label: str) -> Ranks:
    """Return each rank's KV cache capacity in tokens, or nothing if that is unknown for any rank.

    The engine's own token count is preferred, because it allows for hybrid models. The fallback is its number of
    blocks.
    """
    caches = {labels.get(rank_label) or "0": labels for labels, _ in _series_lines(page, info.name)}
    capacities = {}
    for rank, labels in caches.items():
        tokens = _number(labels.get(info.tokens))
        if math.isnan(tokens):
            tokens = _number(labels.get(info.blocks)) * _number(labels.get(info.block_size)) / len(caches)
        capacities[rank] = tokens
    return {} if any(map(math.isnan, capacities.values())) else capacities


def _number(text: str | None) -> float:
    try:
        return float(text or "nan")
    except ValueError:
        return math.nan


def _lookup(rank: Any, path: str) -> Any:
    """Return the value at a dotted path in a rank's load report, or None if it is missing."""
    for key in path.split("."):
        rank = (rank or {}).get(key)
    return rank


def _reported_gauges(rank: Any, report: LoadReport) -> dict[str, float]:
    optional = {metric: _lookup(rank, path) for path, metric in report.optional.items()}
    return {
        "running": rank[report.running],
        "queued": sum(_lookup(rank, path) or 0 for path in report.queued),
        "kv_use": rank[report.kv_use],
        **{metric: value for metric, value in optional.items() if value is not None},
    }


def parse_loads(page: dict[str, Any], engines: Sequence[MetricNames]) -> Sample:
    """Return the metrics in a worker's load report, which is current while gauges may change only as it logs."""
    for report in filter(None, (names.load_report for names in engines)):
        with contextlib.suppress(KeyError, TypeError, ValueError, AttributeError):
            ranks = {str(number): _reported_gauges(rank, report) for number, rank in enumerate(page[report.ranks])}
            summed = ["running", "queued", *(name for name in QUEUES if name in ranks["0"])]
            return {
                **{name: sum(gauges[name] for gauges in ranks.values()) for name in summed},
                "kv_use": max(gauges["kv_use"] for gauges in ranks.values()),
                "gauges_by_rank": ranks,
            }
    return {}
