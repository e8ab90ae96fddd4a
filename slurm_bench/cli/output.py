"""Printing. Whatever the user or a log wrote is shown as text, never as markup."""

from __future__ import annotations

import json
import logging
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from slurm_bench import markup

_STYLES = {
    "succeeded": "green",
    "ok": "green",
    "failed": "red",
    "invalid": "red",
    "FAIL": "red",
    "MISS": "red",
    "running": "cyan",
    "cancelled": "yellow",
}


def console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def say(text: object = "", style: str | None = None, stderr: bool = False) -> None:
    """Wrapped at spaces only, so that paths and ids can still be copied."""
    screen = console(stderr)
    lines = []
    for line in markup.printable(text).split("\n"):
        indent = " " * (len(line) - len(line.lstrip()) + 2)
        lines += textwrap.wrap(
            line, screen.width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
        ) or [""]
    screen.print("\n".join(lines), style=style)


def verbatim(text: str) -> None:
    sys.stdout.write(text)


def flush() -> None:
    sys.stdout.flush()


def complain(problem: object) -> None:
    if sys.stderr.isatty():
        say(problem, "red", stderr=True)
    else:  # In a log or a pipe, one message stays on one line.
        print(markup.printable(problem), file=sys.stderr)


def as_json(document: Any) -> None:
    print(json.dumps(document, indent=2 if sys.stdout.isatty() else None))


def banner(simulated: bool, stderr: bool = False) -> None:
    if simulated:
        say(markup.SIMULATED, "bold yellow", stderr)


def table(header: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> None:
    """The first `left` columns are text, and the rest numbers. A heading may have several lines.

    Where the screen is too narrow, the first column gets a line of its own: an id or a figure is never cut.
    """
    screen, cells = console(), [[markup.printable(cell).replace("\n", " ") for cell in row] for row in rows]
    depth = max(title.count("\n") for title in header) + 1
    heads = list(zip(*([""] * (depth - 1 - title.count("\n")) + title.split("\n") for title in header), strict=True))
    widths = [max(map(cell_len, column)) for column in zip(*heads, *cells, strict=True)]
    gap = "  " if sum(widths) + 2 * len(widths) - 2 <= screen.width else " "
    stacked = sum(widths) + len(widths) - 1 > screen.width
    plain = not screen.is_terminal
    out = Text()
    for at, row in enumerate((*heads, *cells)):
        if stacked:
            out.append(f"{row[0]}\n  " if at >= depth else "  ")
        padded = [(cell, " " * (width - cell_len(cell))) for cell, width in zip(row, widths, strict=True)]
        parts = [cell + pad if n < left else pad + cell for n, (cell, pad) in enumerate(padded)][stacked:]
        line = gap.join(parts).rstrip()
        start = len(out)
        out.append(line + "\n", "bold" if at < depth and not plain else None)
        for cell in () if plain or at < depth else row:
            if cell in _STYLES:
                out.stylize(_STYLES[cell], start + line.rindex(cell), start + line.rindex(cell) + len(cell))
    if plain:
        verbatim(out.plain)
    else:
        screen.print(out, end="")


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage(), "yellow", stderr=True)


def route_warnings() -> None:
    logging.getLogger("slurm_bench").handlers = [_Warnings()]
