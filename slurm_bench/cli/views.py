"""Print tables of results in the terminal."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from slurm_bench import markup
from slurm_bench.cli import output
from slurm_bench.contract.ids import id_ending
from slurm_bench.contract.results import show
from slurm_bench.metrics.table import INTERACTIVITY, THROUGHPUT
from slurm_bench.plan import labels
from slurm_bench.results import columns, pricing, profiling, wording, workloads
from slurm_bench.results.result import grouped

if TYPE_CHECKING:
    from slurm_bench import Result, Results

MOST_MESSAGES = 50
"""How many distinct notes or failures are printed."""
_TRANSFERS = ("KV transfers", "count", "failed", "MB in all", "ms each")
_LAST_TO_GO = ("total_tokens_per_dollar", "bottleneck", *pricing.COSTS, "goodput_requests_per_s", "accuracy")
"""The default columns that are left out, in this order, only to keep a table from being split in two."""


def print_grouped(messages: Iterable[tuple[str, str]], most: int = MOST_MESSAGES) -> None:
    """Print each message of these (point, message) pairs once, after the first point that it concerns.

    Messages that differ only in their numbers count as one, and the numbers shown are that first point's.
    """
    by_text = grouped(messages, lambda pair: pair[1])
    similar = grouped(by_text, lambda text: text if text.startswith("Run with") else wording.without_numbers(text))
    for texts in list(similar.values())[:most]:
        point, others = by_text[texts[0]][0][0], sum(len(by_text[text]) for text in texts) - 1
        more = f" and {others:,} more" if len(texts) == 1 else f" (and {others:,} more, with other numbers)"
        output.say(f"{point}{more if others else ''}: {texts[0]}")
    if len(similar) > most:
        output.say(f"... and {markup.count(len(similar) - most, 'more note')}; `results --json` has them all.")


def mention(point: str, label: str, short_ids: bool, mark: str = "") -> str:
    """Name a point in a sentence as the tables on the same screen do. A short id lacks the series, so that follows."""
    return f"{id_ending(point)}{mark} ({label})" if short_ids else point + mark


def label_key(keys: Iterable[str]) -> None:
    """Print how to read the labels that were shortened, if any were."""
    if lines := labels.key_lines(keys):
        output.say("\n".join(lines))


def not_ranked(rows: Sequence[Result], stderr: bool = False) -> None:
    """Print which points a ranking leaves out because they have no result."""
    if rows:
        names = markup.join_first([f"{row.id} ({row.state})" for row in rows], 5)
        output.say(f"This leaves out {markup.count(len(rows), 'point')} without a result: {names}.", "yellow", stderr)


def _name(row: Result, attempts: bool) -> str:
    name = f"{row.id} #{row.attempt}" if attempts else str(row.id)
    if not row.is_search and row.rate:
        name += f" at {row.rate:g}/s"
    if row.changed:
        name += " *"
    return f"{name} (probe)" if row.probe else name


def _load(row: Result) -> object:
    return "-" if row.is_search else row.concurrency  # A search's concurrency is only its upper bound.


def _transfers(rows: list[Result], attempts: bool) -> list[output.Row]:
    """Return a line for each disaggregated point whose KV transfers were measured."""
    return [
        (
            _name(row, attempts),
            f"{row['kv_transfers']:,.0f}",
            show(row["kv_transfer_failures"]),
            show(row["kv_transfer_bytes"] and row["kv_transfer_bytes"] / 1e6),
            show(row["kv_transfer_time_s"] and 1000 * row["kv_transfer_time_s"] / max(1, row["kv_transfers"])),
        )
        for row in rows
        if row["kv_transfers"] is not None
    ]


def kernel_table(table: profiling.Table) -> None:
    """Print a table of kernels. A kernel's name may be a page of C++ templates, so the names are cut to the screen."""
    others = list(zip(table.header, *table.rows, strict=True))[1:]
    room = max(20, output.console().width - sum(2 + max(map(len, column)) for column in others))
    output.say(f"\n{table.title}", "bold")
    names = [name if len(name) <= room else f"{name[: room - 3]}..." for name, *_ in table.rows]
    output.table(table.header, [[name, *row[1:]] for name, row in zip(names, table.rows, strict=True)])


def _dispensable(names: Sequence[str]) -> list[str]:
    """Return the default columns that a narrow screen can do without, because they follow from those that remain."""
    totals = ["total_tokens_per_s"] if THROUGHPUT in names else []
    per_dollar = ["total_tokens_per_dollar"] if pricing.COSTS[0] in names else []
    return [name for name in (*per_dollar, *totals, INTERACTIVITY) if name in names]


class _WorkloadTable:
    """The rows of one workload as one table.

    Each of several series gets a subheading. If most series have only one row, they are named in a column instead.
    """

    def __init__(self, rows: list[Result], names: list[str], attempts: bool, include_invalid: bool) -> None:
        self._by_series = grouped(rows, lambda row: row.label)
        self._has_column = len(self._by_series) > 1 and len(rows) < 2 * len(self._by_series)
        self._has_subheadings = len(self._by_series) > 1 and not self._has_column
        sized_apart = self._by_series.values() if self._has_subheadings else [rows]
        if any(len({row.gpus for row in group}) > 1 for group in sized_apart):
            names = list(dict.fromkeys(["gpus", *names]))
        self._names, self._attempts, self._include_invalid = names, attempts, include_invalid

    def layout(self, short_ids: bool, without: Sequence[str] = ()) -> tuple[list[str], Sequence[output.Row]]:
        """Return the header and the lines."""
        shown = [name for name in self._names if name not in without]
        header = ["point", *(["series"] if self._has_column else []), "conc", *map(columns.heading, shown)]
        lines: list[output.Row] = []
        for label, series in self._by_series.items():
            if self._has_subheadings:
                lines.append(output.Subheading(f"{label}, {_sizes(series)}:"))
            named = [label] if self._has_column else []
            for row in series:
                cells = columns.cells(row, shown, self._include_invalid)
                lines.append((_name(row, self._attempts), *named, _load(row), *cells))
        return header, output.with_short_ids(lines) if short_ids else lines

    def print(self, short_ids: bool, may_drop: bool) -> list[str]:
        """Print the table, and return the columns that were left out to fit the screen."""
        left = 2 if self._has_column else 1
        layout = functools.cache(lambda *without: self.layout(short_ids, without))
        dropped: list[str] = []
        if may_drop and not output.fits(*layout()):
            spare = _dispensable(self._names)
            order = ["output_tokens_per_s", *_LAST_TO_GO] if THROUGHPUT in self._names else _LAST_TO_GO
            for name in (name for name in order if name in self._names and name not in spare):
                if output.stays_whole(*layout(*spare, *dropped), left):
                    break
                dropped.append(name)
            while spare and not output.fits(*layout(*dropped)):
                dropped.append(spare.pop(0))
        output.table(*layout(*dropped), left=left)
        return [name for name in self._names if name in dropped]


def _sizes(rows: Sequence[Result]) -> str:
    return " or ".join(markup.count(gpus, "GPU") for gpus in dict.fromkeys(row.gpus for row in rows))


def results(
    results: Results,
    attempts: bool = False,
    chosen: str | None = None,
    include_invalid: bool = False,
    most_notes: int = MOST_MESSAGES,
    errors: bool = True,
    extra: Sequence[str] = (),
) -> bool:
    """Print a table for each workload, then the kernels of any profiles, and then the points' notes.

    `attempts` numbers each row's attempt, `chosen` is `--columns`, and `errors` includes errors among the notes.
    `extra` are further columns. Return whether the ids were shortened, which they are in all tables or in none.
    """
    names = [name for name in [*columns.chosen(results, chosen), *extra] if name not in ("id", "label", "concurrency")]
    output.banner(results.simulated)
    titles = workloads.titles(results, ignoring=["window", "arrival"])
    dropped: list[str] = []
    groups = grouped(results, lambda row: (titles[id(row)], row.window))
    tables = [_WorkloadTable(rows, names, attempts, include_invalid) for rows in groups.values()]
    short_ids = not all(output.fits(*table.layout(short_ids=False)) for table in tables)
    for ((workload, window), rows), table in zip(groups.items(), tables, strict=True):
        series = f"{rows[0].label}: " if len({row.label for row in rows}) == 1 else ""
        size = f", {_sizes(rows)}" if series or len({row.gpus for row in rows}) == 1 else ""
        output.say(f"\n{series}{workload}{size}, {window} window", "bold")
        dropped += table.print(short_ids, may_drop=chosen is None)
        if chosen is None and (transfers := _transfers(rows, attempts)):
            output.say()
            output.table(_TRANSFERS, output.with_short_ids(transfers) if short_ids else transfers)
    for kernels in profiling.tables(results):
        kernel_table(kernels)
    if not results:
        output.say(results.why_empty or "No results.")
    legend = wording.label_key(results)
    if dropped:
        legend.append(f"A wider terminal also shows: {', '.join(dict.fromkeys(dropped))}.")
    notes = [(row, note) for row in results for note in (row.notes if errors else row.remarks)]
    if legend or notes:
        output.say("\n".join(["", *legend]))
    named = ((mention(row.id, row.label, short_ids, " *" if row.changed else ""), note) for row, note in notes)
    print_grouped(named, most_notes)
    return short_ids
