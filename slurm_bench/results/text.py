"""Lay results out as plain text, for `print(results)`."""

from collections.abc import Sequence

from slurm_bench import markup
from slurm_bench.results import columns, wording, workloads
from slurm_bench.results.result import Result


def _table(rows: Sequence[Result], names: Sequence[str]) -> str:
    titles = [title.split("\n") for title in ("series", "load", "GPUs", *map(columns.heading, names))]
    height = max(map(len, titles))
    first, *headings = zip(*([""] * (height - len(lines)) + lines for lines in titles), strict=True)
    cells = [(row.label, _load(row), str(row.gpus), *columns.cells(row, names)) for row in rows]
    return markup.text_table(first, [*headings, *cells])


def _load(row: Result) -> str:
    return "search" if row.is_search else row.load_label.replace("concurrency", "conc")


def of_results(rows: Sequence[Result], title: str, total: int) -> str:
    """Return a table for each workload, and the rows' notes. `rows` are the first of `total` rows."""
    names = columns.chosen(rows, None)
    parts = [title, markup.SIMULATED if any(row.simulated for row in rows) else ""]
    parts += [f"{group.title}\n{_table(group.rows, names)}" for group in workloads.by_workload(rows)]
    below = [f"... and {markup.count(total - len(rows), 'more row')}."] if total > len(rows) else []
    below += wording.label_key(rows)
    below += [f"{row.label} at {row.load_label}, {row.lengths_label}: {note}" for row in rows for note in row.notes]
    return markup.printable("\n\n".join(filter(None, [*parts, "\n".join(below)])))
