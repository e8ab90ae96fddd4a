"""Read what one worker says of itself, by the names that its engine gives in the plan."""

from __future__ import annotations

import contextlib
import math
import re
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from slurm_bench.contract.diagnostics import CacheInfo, MetricNames, PrometheusSeries

Sample = dict[str, Any]
"""By figure: running, queued, kv_use, input_tokens and so on."""
Ranks = dict[str, float]


def parse(page: str, known: Sequence[MetricNames]) -> Sample:
    """One worker's figures, over all its DP ranks."""
    for names in known:
        if ranks := _by_rank(page, names):
            return {
                **dict.fromkeys(names.unlisted_zeros, 0.0),
                **_over_ranks(ranks),
                **({"lags": 1} if names.counters_lag else {}),
            }
    return {}


def _over_ranks(ranks: dict[str, Ranks]) -> Sample:
    sample: Sample = {figure: sum(values.values()) for figure, values in ranks.items()}
    if "kv_use" in ranks:
        sample["kv_use"] = max(ranks["kv_use"].values())
    if "draft_rate" in ranks:
        sample["draft_rate"] = statistics.fmean([rate for rate in ranks["draft_rate"].values() if rate] or [0])
    if "kv_capacity" in ranks:
        sample["kv_capacity_of_rank"] = min(ranks["kv_capacity"].values())
    return {**sample, "requests_by_rank": ranks.get("requests", {})}


def _samples(page: str, *names: str | None) -> Iterator[tuple[dict[str, str], float]]:
    """The labels and the value of each line of a series."""
    for name in filter(None, names):
        for labels, value in re.findall(rf"\n{re.escape(name)}(?:\{{(.*)\}})? (\S+)", page):
            yield dict(re.findall(r'(\w+)="([^"]*)"', labels)), _number(value)


def _of_series(page: str, series: PrometheusSeries, rank_label: str) -> dict[str, list[float]]:
    values: dict[str, list[float]] = {}
    for labels, value in _samples(page, series.name, series.old_name):
        if math.isfinite(value) and series.labels.items() <= labels.items():
            values.setdefault(labels.get(rank_label) or "0", []).append(value * series.scale)
    return values


def _by_rank(page: str, names: MetricNames) -> dict[str, Ranks]:
    page = "\n" + page
    ranks: dict[str, Ranks] = {}
    for series in (*names.gauges, *names.counters):
        for rank, values in _of_series(page, series, names.rank_label).items():
            # Counters are split by further labels; gauges are repeated by each TP rank.
            value = max(values) if series in names.gauges else sum(values)
            figure = ranks.setdefault(series.metric, {})
            figure[rank] = figure.get(rank, 0) + value
    if names.cache_info and (capacities := _capacities(page, names.cache_info, names.rank_label)):
        ranks["kv_capacity"] = capacities
    return ranks


def _capacities(page: str, info: CacheInfo, rank_label: str) -> Ranks:
    """The engine's own figure, which allows for hybrid models, and else its blocks."""
    caches = {labels.get(rank_label) or "0": labels for labels, _ in _samples(page, info.name)}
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


def _at(rank: Any, path: str) -> Any:
    for key in path.split("."):
        rank = (rank or {}).get(key)
    return rank or 0


def parse_loads(page: dict[str, Any], known: Sequence[MetricNames]) -> Sample:
    """An engine's gauges may change only when it logs. This report is of the moment."""
    for report in filter(None, (names.load_report for names in known)):
        with contextlib.suppress(KeyError, TypeError, ValueError, AttributeError):
            ranks = page[report.ranks]
            return {
                "running": sum(rank[report.running] for rank in ranks),
                "queued": sum(_at(rank, path) for rank in ranks for path in report.queued),
                "kv_use": max(rank[report.kv_use] for rank in ranks),
            }
    return {}
