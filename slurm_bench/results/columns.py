"""The columns of a table of results: which there are, which a run shows by default, and their headings."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Sequence
from typing import Any

from slurm_bench.contract.results import show
from slurm_bench.errors import InputError, suggest
from slurm_bench.metrics.table import INTERACTIVITY, METRICS, THROUGHPUT, TPOT, TTFT
from slurm_bench.results.result import Result
from slurm_bench.spec import conditions
from slurm_bench.spec.conditions import refuse_ambiguous

Names = str | Sequence[str]
"""A list, or text with commas between the names."""
_ALWAYS = ("output_tokens_per_s", "total_tokens_per_s", TTFT, TPOT)
_DEFAULT = (
    "output_tokens_per_s",
    "total_tokens_per_s",
    THROUGHPUT,
    INTERACTIVITY,
    TTFT,
    TPOT,
    "goodput_requests_per_s",
    "total_tokens_per_dollar",
    "accuracy",
)
_TITLES = {"isl": "ISL", "osl": "OSL", "gpus": "GPUs", "id": "Point", "rate": "Rate (requests/s)"}
_SHORTER = (
    (" throughput", ""),
    ("Interactivity", "Interact."),
    ("End-to-end latency", "E2E"),
    (" tokens per dollar", ""),
    ("output tokens/s/user", "tok/s/user"),
    ("tokens/", "tok/"),
    ("requests/", "req/"),
)


def value_of(row: Result, name: str) -> Any:
    """A figure, another key of the row, or a setting by its path."""
    if conditions.is_path(name):
        point = row.directory.planned(row.id)
        return conditions.setting(name, point.deployment, point.load)
    return (row.accuracy or {}).get("score") if name == "accuracy" else row[name]


def check_name(rows: Sequence[Result], name: str, kind: str) -> None:
    """`kind` is what the user has asked for: a column, or a path."""
    if not rows or name in rows[0]:
        return
    if conditions.is_path(name) and any(value_of(row, name) is not None for row in rows):
        return
    paths = dict.fromkeys(path for row in rows for path in row.settings)
    if endings := [path for path in paths if path.endswith(f".{name}")]:
        raise InputError(f'"{name}" is not a {kind}. Did you mean {" or ".join(endings)}?')
    refuse_ambiguous(name)
    raise InputError(f'"{name}" is not a {kind} of these results. {suggest(name, [*rows[0], *paths])}')


def default(rows: Sequence[Result]) -> list[str]:
    return [name for name in _DEFAULT if name in _ALWAYS or any(value_of(row, name) is not None for row in rows)]


def chosen(rows: Sequence[Result], names: Names | None) -> list[str]:
    if names is None:
        return default(rows)
    listed = [name.strip() for name in (names.split(",") if isinstance(names, str) else names) if name.strip()]
    if not listed:
        raise InputError("Name at least one column, such as label,concurrency,ttft_p90_ms.")
    for name in listed:
        check_name(rows, name, "column")
    return list(dict.fromkeys(listed))


def shows_figures(row: Result, include_invalid: bool) -> bool:
    return row.is_trusted or (include_invalid and row.state == "invalid")


def records(rows: Sequence[Result], names: Names, include_invalid: bool = False) -> list[dict[str, Any]]:
    """Such a table may lack the state, so the figures of a point that cannot be trusted are left empty."""
    listed = chosen(rows, names)

    def value(row: Result, name: str) -> Any:
        return value_of(row, name) if shows_figures(row, include_invalid) or name not in METRICS else None

    return [{name: value(row, name) for name in listed} for row in rows]


def cell(row: Result, name: str) -> str:
    value = value_of(row, name)
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False)
    return str(value) if conditions.is_path(name) and value is not None else show(value)


def title(name: str) -> str:
    if name in METRICS:
        return METRICS[name].label
    return name if conditions.is_path(name) else _TITLES.get(name, name.replace("_", " ").capitalize())


def heading(name: str) -> str:
    """The title in a few short lines, for the terminal."""
    if conditions.is_path(name):
        return name.replace(".", ".\n", 2)
    text = title(name)
    for long, short in _SHORTER:
        text = text.replace(long, short)
    words, _, unit = text.removesuffix(")").partition(" (")
    return "\n".join(filter(None, [*textwrap.wrap(words, 10, break_long_words=False), unit]))
