"""Phrases and explanations that tables, comparisons, plots and the report share."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence

from slurm_bench import markup
from slurm_bench.contract.results import show
from slurm_bench.metrics.table import METRICS, Requirement
from slurm_bench.plan import labels
from slurm_bench.results.result import Result

_REQUIREMENTS: dict[Requirement | None, str] = {
    "goodput": "It needs load.goodput.",
    "price": "It needs the cluster's price_per_gpu_hour.",
    "power": "It needs the GPUs' power readings.",
    "gpus": "It needs a deployment with GPUs.",
}


def percent_range(fractions: Collection[float], spec: str = ".1%") -> str:
    """Return the smallest and the largest fraction, such as "1.2% to 3.4%", or one number if both round to it."""
    return " to ".join(dict.fromkeys(format(end, spec) for end in (min(fractions), max(fractions))))


def with_unit(value: float | None, metric: str) -> str:
    return f"{show(value)} {METRICS[metric].unit}".strip()


def at_loads(loads: Sequence[str]) -> str:
    """Join load labels into a phrase, such as "at concurrency 8, 32" or "at 2 requests/s, 4 requests/s"."""
    first, *others = dict.fromkeys(loads)
    return "at " + markup.join_first([first, *(other.removeprefix("concurrency ") for other in others)], 8)


def at_rows(rows: Sequence[Result]) -> str:
    """Return `at_loads` for rows of one series. A search without an answer has only an upper bound, and no load."""
    loads = [row.load_label for row in rows if not row.is_search]
    phrases = [at_loads(loads)] if loads else []
    if len(loads) < len(rows):
        phrases.append("in its search")
    return " and ".join(phrases)


def first_few(items: Sequence[str], most: int, noun: str, section: str) -> list[str]:
    """Shorten a long list to `most` items, and a sentence that counts the rest and names their report section."""
    if len(items) <= most + 1:
        return list(items)
    return [*items[:most], f'And {markup.count(len(items) - most, f"more {noun}")}, under "{section}".']


def without_numbers(message: str) -> str:
    """Return a key that is equal for messages that differ only in their numbers."""
    return re.sub(r"[-+]?\d[\d,.]*", "", message)


def label_key(rows: Iterable[Result]) -> list[str]:
    """Return the sentences that say how to read these rows' labels. There are none unless a label was shortened."""
    return labels.key_lines(row.membership.label_key for row in rows)


def chart_key(rows: Iterable[Result]) -> list[str]:
    """Return as much of the labels' key as a chart's caption has room for."""
    lines = [line.removesuffix(".") for line in label_key(rows)]
    return lines if len(lines) <= 4 else ["`slurm-bench results` prints the key to the labels"]


def footnotes(rows: Sequence[Result]) -> list[str]:
    """Return the notes that must accompany a chart or a value from these rows: changed settings, and faked output."""
    changes = dict.fromkeys(row.change for row in rows if row.changed)
    fakes = dict.fromkeys(fake for row in rows for fake in row.fakes)
    notes = [f"* run with {markup.join_first(list(changes), 2)}"] if changes else []
    return notes + [f"{fake} fakes the output" for fake in fakes]


def why_none_is_trusted(rows: Sequence[Result]) -> str:
    if any(row.profiled and row.state == "succeeded" for row in rows):
        return "Only profiled points have succeeded. Their kernels count, and not their metrics."
    return "No point has succeeded yet."


def why_missing(rows: Sequence[Result], name: str) -> str:
    """Explain why none of the rows has a value for the metric `name`."""
    if not any(row.is_trusted for row in rows):
        return why_none_is_trusted(rows)
    if name == "accuracy":
        return "accuracy was not measured. It needs accuracy in the recipe, and a real run."
    requirement = METRICS[name].needs if name in METRICS else None
    return f"{name} was not measured. {_REQUIREMENTS.get(requirement, '')}".strip()


def why_none_has_all(rows: Sequence[Result], *names: str) -> str:
    """Explain why no row has all these metrics. Return an empty string if a row does have them."""
    if any(all(row[name] is not None for name in names) for row in rows):
        return ""
    missing = (why_missing(rows, name) for name in names if all(row[name] is None for row in rows))
    return next(missing, f"No point has both {' and '.join(names)}.")
