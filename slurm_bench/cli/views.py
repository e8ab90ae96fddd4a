"""Print tables of results in the terminal."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from slurm_bench import markup
from slurm_bench.cli import output
from slurm_bench.contract.results import show
from slurm_bench.metrics.table import INTERACTIVITY, METRICS, THROUGHPUT
from slurm_bench.plan import labels
from slurm_bench.results import columns, pricing, profiling, wording, workloads
from slurm_bench.results.result import grouped

if TYPE_CHECKING:
    from slurm_bench import Result, Results

MOST_MESSAGES = 50
"""How many distinct notes or failures are printed."""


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


def _transfers(rows: list[Result], attempts: bool) -> None:
    """Print the KV transfers of disaggregated points, if any were measured."""
    lines = [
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
    if lines:
        output.say("")
        header = ("KV transfers", "count", "failed", "MB in all", "ms each")
        output.table(header, output.with_ids_to_fit(header, lines))


def kernel_table(table: profiling.Table) -> None:
    """Print a table of kernels. A kernel's name may be a page of C++ templates, so the names are cut to the screen."""
    others = list(zip(table.header, *table.rows, strict=True))[1:]
    room = max(20, output.console().width - sum(2 + max(map(len, column)) for column in others))
    output.say(f"\n{table.title}", "bold")
    names = [name if len(name) <= room else f"{name[: room - 3]}..." for name, *_ in table.rows]
    output.table(table.header, [[name, *row[1:]] for name, row in zip(names, table.rows, strict=True)])


def _cells(row: Result, names: list[str], include_invalid: bool) -> list[str]:
    """Return a row's cells. Untrusted metrics are left empty, except for the first, which shows the row's state."""
    if columns.shows_metrics(row, include_invalid):
        return [columns.cell(row, name) for name in names]
    instead = iter(["profiled" if row.state == "succeeded" else row.state])
    return [next(instead, "") if name in METRICS or name == "accuracy" else columns.cell(row, name) for name in names]


def _dispensable(names: Sequence[str]) -> list[str]:
    """Return the default columns that a narrow screen can do without, because they follow from those that remain."""
    totals = ["total_tokens_per_s"] if THROUGHPUT in names else []
    per_dollar = ["total_tokens_per_dollar"] if pricing.COSTS[0] in names else []
    return [name for name in (*per_dollar, *totals, INTERACTIVITY) if name in names]


def _table_of(rows: list[Result], names: list[str], attempts: bool, include_invalid: bool, may_drop: bool) -> list[str]:
    """Print the rows of one workload as one table, and return the columns that were left out to fit the screen.

    Each of several series gets a subheading. If most series have only one row, they are named in a column instead.
    """
    by_series = grouped(rows, lambda row: row.label)
    has_column = len(by_series) > 1 and len(rows) < 2 * len(by_series)
    has_subheadings = len(by_series) > 1 and not has_column
    sized_apart = by_series.values() if has_subheadings else [rows]
    if any(len({row.gpus for row in group}) > 1 for group in sized_apart):
        names = list(dict.fromkeys(["gpus", *names]))

    def build(shown: list[str]) -> tuple[list[str], Sequence[output.Row]]:
        header = ["point", *(["series"] if has_column else []), "conc", *map(columns.heading, shown)]
        lines: list[output.Row] = []
        for label, series in by_series.items():
            if has_subheadings:
                lines.append(output.Subheading(f"{label}, {_sizes(series)}:"))
            named = [label] if has_column else []
            lines += [(_name(r, attempts), *named, _load(r), *_cells(r, shown, include_invalid)) for r in series]
        return header, output.with_ids_to_fit(header, lines)

    dropped, spare = [], _dispensable(names) if may_drop else []
    header, lines = build(names)
    while spare and not output.fits(header, lines):
        dropped.append(spare.pop(0))
        header, lines = build([name for name in names if name not in dropped])
    output.table(header, lines, left=2 if has_column else 1)
    return dropped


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
) -> None:
    """Print a table for each workload, then the kernels of any profiles, and then the points' notes.

    `attempts` numbers each row's attempt, `chosen` is `--columns`, and `errors` includes errors among the notes.
    `extra` are further columns.
    """
    names = [name for name in [*columns.chosen(results, chosen), *extra] if name not in ("id", "label", "concurrency")]
    output.banner(results.simulated)
    titles = workloads.titles(results, ignoring=["window", "arrival"])
    dropped: list[str] = []
    for (workload, window), rows in grouped(results, lambda row: (titles[id(row)], row.window)).items():
        series = f"{rows[0].label}: " if len({row.label for row in rows}) == 1 else ""
        size = f", {_sizes(rows)}" if series or len({row.gpus for row in rows}) == 1 else ""
        output.say(f"\n{series}{workload}{size}, {window} window", "bold")
        dropped += _table_of(rows, names, attempts, include_invalid, may_drop=chosen is None)
        if chosen is None:
            _transfers(rows, attempts)
    for table in profiling.tables(results):
        kernel_table(table)
    if not results:
        output.say(results.why_empty or "No results.")
    legend = wording.label_key(results)
    if dropped:
        legend.append(f"A wider terminal also shows: {', '.join(dict.fromkeys(dropped))}.")
    notes = [(row, note) for row in results for note in (row.notes if errors else row.remarks)]
    if legend or notes:
        output.say("\n".join(["", *legend]))
    print_grouped(((row.id + (" *" if row.changed else ""), note) for row, note in notes), most_notes)
