"""Print text, tables and JSON. Whatever the user or a log wrote is shown as plain text, never as markup."""

from __future__ import annotations

import logging
import re
import sys
import textwrap
from collections.abc import Container, Iterable, Sequence
from typing import Any

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from slurm_bench import markup
from slurm_bench.common import files
from slurm_bench.contract.ids import id_ending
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
_SHORTEST_CUT = 12
"""The least width to which a text in a table is cut."""
_WIDEST_NUMBER = 24
"""A column that is wider than this holds text, such as an image's name, wherever it stands."""
_UNBROKEN = re.compile(r"(?<=\d) (?=GPUs?\b|±)|(?<=±) |(?<=[IO]SL) (?=\d)")
"""The spaces at which a line is not wrapped, as in "8 GPUs" and "ISL 1024"."""


def console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def _wrapped(text: object, width: int) -> str:
    lines = []
    for line in markup.printable(text).split("\n"):
        if line.startswith("  slurm-bench "):  # A command stays on one line.
            lines.append(line)
            continue
        indent = " " * (len(line) - len(line.lstrip()))
        wrapper = textwrap.TextWrapper(width, indent, indent + "  ", break_long_words=False, break_on_hyphens=False)
        parts = wrapper.wrap(_UNBROKEN.sub("\0", line.lstrip()))
        lines += parts or [""]
    return "\n".join(lines).replace("\0", " ")


def say(text: object = "", style: str | None = None, stderr: bool = False) -> None:
    """Print text, wrapped at spaces only, so that paths and ids can still be copied."""
    screen = console(stderr)
    screen.print(_wrapped(text, screen.width), style=style)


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


class Subheading(str):
    """A line between the rows of a table, which names the rows below it."""


Row = Sequence[object] | Subheading


def _cells(rows: Iterable[Row]) -> list[list[str]]:
    data = (row for row in rows if not isinstance(row, Subheading))
    return [[markup.printable(cell).replace("\n", " ") for cell in row] for row in data]


def _widths(header: Sequence[str], cells: Sequence[Sequence[str]]) -> list[int]:
    columns = zip(header, *cells, strict=True)
    return [max(map(cell_len, {*title.split("\n"), *below})) for title, *below in columns]


def _fit(widths: Sequence[int], gap: int = 1) -> bool:
    return sum(widths) + gap * (len(widths) - 1) <= console().width


def fits(header: Sequence[str], rows: Iterable[Row]) -> bool:
    """Return whether the table is no wider than the screen."""
    data = [[str(cell) for cell in row] for row in rows if not isinstance(row, Subheading)]
    return _fit(_widths(header, data))


def stays_whole(header: Sequence[str], rows: Iterable[Row], left: int) -> bool:
    """Return whether `table` can fit the table to the screen, if need be by cutting its texts."""
    widths = _widths(header, _cells(rows))
    return _fit(widths) or _longest_text_that_fits(widths, _cuttable(widths, left, cut_first=False)) is not None


def with_short_ids(rows: Sequence[Row]) -> Sequence[Row]:
    """Shorten the point's id with which each row begins to its ending, which commands accept in the id's place."""

    def shortened(row: Row) -> Row:
        point, space, remark = str(row[0]).partition(" ")
        return row if isinstance(row, Subheading) else [id_ending(point) + space + remark, *row[1:]]

    return list(map(shortened, rows))


def with_ids_to_fit(header: Sequence[str], rows: Sequence[Row]) -> Sequence[Row]:
    """Return the rows of a table of points, with short ids if it is too wide."""
    return rows if fits(header, rows) else with_short_ids(rows)


def table(header: Sequence[str], rows: Iterable[Row], left: int = 1, cut_first: bool = False) -> None:
    """Print a table. The first `left` columns are text, and the rest are numbers. A heading may have several lines.

    If the screen is too narrow, the longest texts are cut and numbered, and a key below the table has them in full.
    Numbers are never cut, nor is the first column unless `cut_first`. Columns that still do not fit follow as a second
    table.
    """
    screen, rows = console(), list(rows)
    cells = _cells(rows)
    widths, key = _widths(header, cells), []
    if not _fit(widths):
        cuttable = _cuttable(widths, left, cut_first)
        limit = _longest_text_that_fits(widths, cuttable)
        if limit is None and len(widths) > max(left, 1) + 2:
            return _in_halves(header, rows, left, cut_first)
        key = _cut(cells, cuttable, limit or _SHORTEST_CUT)
        widths = _widths(header, cells)
    columns = [
        Column(title, justify="left" if index < left else "right", width=width, no_wrap=True)
        for index, (title, width) in enumerate(zip(header, widths, strict=True))
    ]
    lines = _lines(screen, columns, cells, gap=2 if _fit(widths, 2) else 1)
    of_rows = iter(lines[len(lines) - len(cells) :])
    lines = lines[: len(lines) - len(cells)]
    for row in rows:
        lines.append(Text(_wrapped(row, screen.width), "bold") if isinstance(row, Subheading) else next(of_rows))
    if screen.is_terminal:
        screen.print(*lines, sep="\n")
    else:
        verbatim("".join(f"{line}\n" for line in lines))
    if key:
        say("\n".join(key))


def _cuttable(widths: Sequence[int], left: int, cut_first: bool) -> list[int]:
    candidates = range(0 if cut_first else 1, len(widths))
    return [index for index in candidates if index < left or widths[index] > _WIDEST_NUMBER]


def _longest_text_that_fits(widths: Sequence[int], cuttable: Container[int]) -> int | None:
    """Return the width to which these columns must be cut, or None if too little of them would remain."""
    room = console().width - len(widths) + 1
    for limit in range(min(max(widths), room), _SHORTEST_CUT - 1, -1):
        if sum(min(width, limit) if index in cuttable else width for index, width in enumerate(widths)) <= room:
            return limit
    return None


def _cut(cells: list[list[str]], cuttable: Iterable[int], limit: int) -> list[str]:
    """Cut and number the texts of these columns that are wider than `limit`, and return the lines of their key."""
    numbers: dict[str, int] = {}
    for index in cuttable:
        for row in cells:
            if cell_len(text := row[index]) > limit:
                mark = f"...[{numbers.setdefault(text, len(numbers) + 1)}]"
                row[index] = set_cell_size(text, limit - len(mark)) + mark
    return [f"[{number}] {text}" for text, number in numbers.items()]


def _in_halves(header: Sequence[str], rows: Sequence[Row], left: int, cut_first: bool) -> None:
    """Print a wide table as two, which both have its first column and any column of concurrencies."""
    middle = max(left, (len(header) + 2) // 2)
    table(header[:middle], [row if isinstance(row, Subheading) else row[:middle] for row in rows], left, cut_first)
    say()
    kept = [index for index, title in enumerate(header) if index == 0 or index >= middle or title == "conc"]
    rest = [row if isinstance(row, Subheading) else [row[index] for index in kept] for row in rows]
    table([header[index] for index in kept], rest, min(left, 1), cut_first)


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
        if not screen.is_terminal:  # A pipe gets no colours.
            continue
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
