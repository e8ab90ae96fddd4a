"""Phrases that several parts of the report share."""

from __future__ import annotations

from collections.abc import Sequence

from slurm_bench import markup
from slurm_bench.contract.results import show
from slurm_bench.metrics.table import METRICS
from slurm_bench.results.comparison import findings
from slurm_bench.results.plotting import plots
from slurm_bench.results.result import Result


def first_of(items: Sequence[str], most: int, noun: str, section: str) -> list[str]:
    """The first items of a long list, and then a sentence that counts the others and says where they are."""
    if len(items) <= most + 1:
        return list(items)
    return [*items[:most], f'And {markup.count(len(items) - most, f"more {noun}")}, under "{section}".']


def is_unanswered_search(row: Result) -> bool:
    """Whether the row stands for a search without an answer. Its load is only the search's upper bound."""
    return bool(row.is_search)


def at_loads(rows: Sequence[Result]) -> str:
    """Such as "at concurrency 8, 32", for rows of one series."""
    loads = [row.load_label for row in rows if not is_unanswered_search(row)]
    searched = ["in its search"] if len(loads) < len(rows) else []
    return " and ".join([*([findings.at_loads(loads)] if loads else []), *searched])


def amount(value: float | None, metric: str) -> str:
    return f"{show(value)} {METRICS[metric].unit}".strip()


def chart_notes(rows: Sequence[Result], *more: str) -> str:
    """What must stay with a chart of these rows, wherever it is pasted."""
    setups = dict.fromkeys(f"{row.model.rpartition('/')[2]} on {row.hardware.upper()}" for row in rows)
    windows = " and ".join(sorted({row.window for row in rows}))
    setup = [f"{', '.join(setups)}, {windows} window"] if rows else []
    return "; ".join(filter(None, [*setup, *more, *plots.footnotes(rows)]))
