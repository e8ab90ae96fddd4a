"""This module formats small pieces of HTML and text for notebooks and messages. It escapes every value in HTML."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from html import escape

_CONTROL = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# Jupyter would otherwise typeset whatever stands between two dollar signs.
_NO_MATH = 'class="tex2jax_ignore mathjax_ignore"'
SIMULATED = "SIMULATED: this is a rehearsal, and its metrics say nothing about any GPU."


def printable(text: object) -> str:
    """Return the text without the control sequences that would let a log control the terminal."""
    return _CONTROL.sub("", str(text))


def join_first(names: Sequence[str], most: int) -> str:
    """Join the first `most` names with commas, and end with "..." if there are more."""
    return ", ".join([*names[:most], "..."] if len(names) > most else names)


def count(number: int, noun: str, plural: str | None = None) -> str:
    """Return a number with its noun, such as "1 job" or "2,000 jobs"."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def duration(seconds: float) -> str:
    """Format seconds as in "1 h 5 min 3 s"."""
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return " ".join(f"{n} {unit}" for n, unit in ((hours, "h"), (minutes, "min"), (rest, "s")) if n) or "0 s"


def dollars(amount: float) -> str:
    """Format an amount as in "$2.50" or "$1,200"."""
    return f"${amount:,.0f}" if amount >= 100 else f"${amount:,.2f}"


def text_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Return a table as lines of left-aligned columns."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows))


def html_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def html_row(tag: str, values: Sequence[object]) -> str:
        cells = "".join(f'<{tag} style="text-align:left">{escape(printable(value))}</{tag}>' for value in values)
        return f"<tr>{cells}</tr>"

    return f"<table>{html_row('th', header)}{''.join(html_row('td', row) for row in rows)}</table>"


def html_text(text: str, tag: str = "p") -> str:
    return f"<{tag}>{escape(printable(text))}</{tag}>"


def html_card(title: str, *parts: str, simulated: bool = False) -> str:
    """Return a titled block for a notebook. `parts` must already be HTML."""
    banner = f'<p style="background:#b45309;color:#fff;padding:4px 8px">{SIMULATED}</p>' if simulated else ""
    return f"<div {_NO_MATH}>{html_text(title, 'b')}{banner}{''.join(parts)}</div>"
