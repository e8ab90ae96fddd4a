"""Choose the columns of a table of results, and format their cells and headings."""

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
"""The names of columns: a list, or one string with commas between them."""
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
    "bottleneck",
)
"""The default columns. Those that are not in `_ALWAYS` are shown only if some row has a value."""
_TITLES = {"isl": "ISL", "osl": "OSL", "gpus": "GPUs", "id": "Point", "rate": "Rate (requests/s)"}
_ABBREVIATIONS = (
    (" throughput", ""),
    ("Interactivity", "Interact."),
    ("End-to-end latency", "E2E"),
    ("Cost of a million", "1M"),
    (" tokens per dollar", ""),
    ("output tokens/s/user", "tok/s/user"),
    ("tokens/", "tok/"),
    ("requests/", "req/"),
)
"""The replacements that shorten a title for the terminal."""


def get_value(row: Result, name: str) -> Any:
    """Return a metric, another key of the row, or a setting by its dotted path."""
    if conditions.is_path(name):
        point = row.directory.planned(row.id)
        return conditions.setting_at(name, point.deployment, point.load)
    return (row.accuracy or {}).get("score") if name == "accuracy" else row[name]


def check_name(rows: Sequence[Result], name: str, kind: str) -> None:
    """Raise `InputError` if the rows have no such key or setting. The message calls it a `kind`: column or path."""
    if not rows or name in rows[0]:
        return
    if conditions.is_path(name) and any(get_value(row, name) is not None for row in rows):
        return
    paths = dict.fromkeys(path for row in rows for path in row.settings)
    if endings := [path for path in paths if path.endswith(f".{name}")]:
        raise InputError(f'"{name}" is not a {kind}. Did you mean {" or ".join(endings)}?')
    refuse_ambiguous(name)
    raise InputError(f'"{name}" is not a {kind} of these results. {suggest(name, [*rows[0], *paths])}')


def _is_known(row: Result, name: str) -> bool:
    return get_value(row, name) not in (None, "unknown")


def chosen(rows: Sequence[Result], names: Names | None) -> list[str]:
    """Return the columns that `names` asks for, or the default ones. Raise `InputError` for an unknown name."""
    if names is None:
        return [name for name in _DEFAULT if name in _ALWAYS or any(_is_known(row, name) for row in rows)]
    listed = [name.strip() for name in (names.split(",") if isinstance(names, str) else names) if name.strip()]
    if not listed:
        raise InputError("Name at least one column, such as label,concurrency,ttft_p90_ms.")
    for name in listed:
        check_name(rows, name, "column")
    return list(dict.fromkeys(listed))


def shows_metrics(row: Result, include_invalid: bool) -> bool:
    return row.is_trusted or (include_invalid and row.state == "invalid")


def records(rows: Sequence[Result], names: Names, include_invalid: bool = False) -> list[dict[str, Any]]:
    """Return each row with only these columns. They may not include the state, so untrusted metrics are left empty."""
    listed = chosen(rows, names)

    def value(row: Result, name: str) -> Any:
        return get_value(row, name) if shows_metrics(row, include_invalid) or name not in METRICS else None

    return [{name: value(row, name) for name in listed} for row in rows]


def cell(row: Result, name: str) -> str:
    value = get_value(row, name)
    if name == "bottleneck" and value == "unknown" and not row.is_trusted:
        return ""  # The row's state already says why.
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False)
    return str(value) if conditions.is_path(name) and value is not None else show(value)


def cells(row: Result, names: Sequence[str], include_invalid: bool = False) -> list[str]:
    """Return a row's cells. Untrusted metrics are left empty, except for the first, which shows the row's state."""
    if shows_metrics(row, include_invalid):
        return [cell(row, name) for name in names]
    instead = iter(["profiled" if row.state == "succeeded" else row.state])
    return [next(instead, "") if name in METRICS or name == "accuracy" else cell(row, name) for name in names]


def title(name: str) -> str:
    if name in METRICS:
        return METRICS[name].label
    return name if conditions.is_path(name) else _TITLES.get(name, name.replace("_", " ").capitalize())


def heading(name: str) -> str:
    """Return the column's title in a few short lines, for the terminal."""
    if conditions.is_path(name):
        return name.replace(".", ".\n", 2)
    text = title(name)
    for long, short in _ABBREVIATIONS:
        text = text.replace(long, short)
    words, _, unit = text.removesuffix(")").partition(" (")
    return "\n".join(filter(None, [*textwrap.wrap(words, 10, break_long_words=False), unit]))
