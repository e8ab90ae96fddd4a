"""Print text, tables and JSON. Whatever the user or a log wrote is shown as plain text, never as markup."""

from __future__ import annotations

import logging
import re
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from slurm_bench import markup
from slurm_bench.common import files
from slurm_bench.spec import secrets

_STYLES = {
    "succeeded": "green",
    "ok": "green",
    "failed": "red",
    "invalid": "red",
    "FAIL": "red",
    "MISS": "red",
    "running": "cyan",
    "cancelled": "yellow",
    "superseded": "yellow",
}
"""The style of a table's cell that holds exactly this word."""
_MOST_DRAWN = 30
"""How many rows of a table rich draws. It takes half a millisecond a row, so further rows are only padded."""


def console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def say(text: object = "", style: str | None = None, stderr: bool = False) -> None:
    """Print text, wrapped at spaces only, so that paths and ids can still be copied."""
    screen = console(stderr)
    lines = []
    for line in markup.printable(text).split("\n"):
        if line.startswith("  slurm-bench "):  # A command stays on one line.
            lines.append(line)
            continue
        indent = " " * (len(line) - len(line.lstrip()) + 2)
        lines += textwrap.wrap(
            line, screen.width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
        ) or [""]
    screen.print("\n".join(lines), style=style)


def verbatim(text: str) -> None:
    """Write text to stdout as it is, without wrapping or a newline."""
    sys.stdout.write(text)


def flush() -> None:
    sys.stdout.flush()


def error(problem: object) -> None:
    """Print an error to stderr, with secrets hidden."""
    # A message may quote a line of the user's file. What follows `--set HF_TOKEN: ` is the problem, and no value.
    *setting, text = re.split(r"^(--set \S+: )", str(problem))
    problem = "".join(setting) + secrets.redact_secrets(text)
    if sys.stderr.isatty():
        say(problem, "red", stderr=True)
    else:  # In a log or a pipe, one message stays on one line.
        print(markup.printable(problem), file=sys.stderr)


def as_json(document: Any) -> None:
    print(files.valid_json(document, indent=2 if sys.stdout.isatty() else None))


def banner(simulated: bool, stderr: bool = False) -> None:
    """Print the warning that the results are simulated, if they are."""
    if simulated:
        say(markup.SIMULATED, "bold yellow", stderr)


def table(header: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> None:
    """Print a table. The first `left` columns are text, and the rest are numbers. A heading may have several lines.

    If the screen is too narrow, the first column gets a line of its own, because an id or a value is never cut. Columns
    that still do not fit follow as a second table.
    """
    screen = console()
    cells = [[markup.printable(cell).replace("\n", " ") for cell in row] for row in rows]
    widths = [max(map(cell_len, [*title.split("\n"), *below])) for title, *below in zip(header, *cells, strict=True)]
    columns = [
        Column(title, justify="left" if index < left else "right", width=width, no_wrap=True)
        for index, (title, width) in enumerate(zip(header, widths, strict=True))
    ]
    if sum(widths[1:]) + len(widths) > screen.width and len(widths) > max(left, 1) + 2:
        return _in_halves(header, cells, left)
    gap = 2 if sum(widths) + 2 * (len(widths) - 1) <= screen.width else 1
    stacked = sum(widths) + len(widths) - 1 > screen.width
    first = 1 if stacked else 0
    lines = _lines(screen, columns[first:], [row[first:] for row in cells], gap)
    if stacked:
        names = [""] * (len(lines) - len(cells)) + [f"{row[0]}\n" for row in cells]
        lines = [Text.assemble(name, "  ", line) for name, line in zip(names, lines, strict=True)]
    if screen.is_terminal:
        screen.print(*lines, sep="\n")
    else:
        verbatim("".join(f"{line}\n" for line in lines))


def _in_halves(header: Sequence[str], cells: list[list[str]], left: int) -> None:
    """Print a wide table as two, which both have its first column."""
    middle = max(left, (len(header) + 2) // 2)
    table(header[:middle], [row[:middle] for row in cells], left)
    say()
    table([header[0], *header[middle:]], [[row[0], *row[middle:]] for row in cells], min(left, 1))


def _lines(screen: Console, columns: list[Column], cells: list[list[str]], gap: int) -> list[Text]:
    """Return the lines of the headings, and then one line for each row."""
    drawn = Table(*columns, box=None, padding=(0, gap, 0, 0), pad_edge=False)
    for row in cells[:_MOST_DRAWN]:
        drawn.add_row(*(Text(cell, _STYLES.get(cell, "")) for cell in row))
    room = screen.options.update_width(sum((column.width or 0) + gap for column in columns))
    rendered = screen.render_lines(drawn, room, pad=False)
    lines = [Text.assemble(*((piece.text, piece.style or "") for piece in line)) for line in rendered]
    for row in cells[_MOST_DRAWN:]:
        lines.append(Text((" " * gap).join(map(_padded, row, columns))))
        for state in _STYLES.keys() & row:
            lines[-1].highlight_regex(rf"(?<!\S){state}(?!\S)", _STYLES[state])
    for line in lines:
        line.rstrip()
    return lines


def _padded(cell: str, column: Column) -> str:
    room = " " * ((column.width or 0) - cell_len(cell))
    return cell + room if column.justify == "left" else room + cell


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage(), "yellow", stderr=True)


def route_warnings() -> None:
    """Print the library's log messages to stderr, in yellow."""
    logging.getLogger("slurm_bench").handlers = [_Warnings()]
