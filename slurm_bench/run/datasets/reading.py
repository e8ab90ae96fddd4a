"""Stream the records of a data set from a JSON array, JSON Lines or CSV, each with its line number."""

from __future__ import annotations

import csv
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from slurm_bench.common.json_arrays import MAX_ITEM_CHARS, ArrayReader, InvalidArray
from slurm_bench.errors import InputError
from slurm_bench.spec.parsing import yamlio

Records = Iterator[tuple[int, Any]]
"""Pairs of a line number and the record that is on that line."""


@dataclass
class Survey:
    """The statistics that are collected while a data set is read."""

    requests: int = 0
    unused: dict[str, None] = field(default_factory=dict)
    """The names of the records' fields that have no effect on the requests, as an ordered set."""
    left_out: int = 0
    """The number of records that gave no request."""
    is_estimated: bool = False
    """True if some output lengths are estimated from the text of a recorded response."""
    longest: tuple[int, int] = (0, 0)
    """The token count of the longest request, and its line number."""
    span_s: float = 0
    """For a trace: the time from the first request to the last."""


def parse_length(name: str, value: Any, minimum: int = 1) -> int:
    """Return the value of the field `name` as a token count. Raise `ValueError` unless it is an integer in range."""
    if isinstance(value, float) and value.is_integer():  # As pandas writes a column that has a gap.
        value = int(value)
    if type(value) is not int or not minimum <= value <= 10**7:
        given = "not given" if value is None else f"{json.dumps(value):.40}"
        kind = ", which is text" if isinstance(value, str) else ""
        raise ValueError(f'"{name}" is {given}{kind}; it must be a whole number from {minimum} to 10,000,000')
    return value


def read_records(path: Path, accepts_csv: bool = False) -> Records:
    """Yield the records of a JSON array or of JSON Lines. With `accepts_csv`, any other file is read as CSV.

    Raises `InputError` if the file cannot be read or parsed.
    """
    try:
        with yamlio.open_text(path) as file:
            start = file.tell()
            first = file.read(4096).lstrip()[:1]
            file.seek(start)
            if first == "[":
                yield from _read_array(file, path)
            elif accepts_csv and first != "{":
                yield from _read_csv(file, path)
            else:
                yield from _read_lines(file, path)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise InputError(f"{path}: not UTF-8 text. Save the file as UTF-8, and not compressed.") from None


def _read_array(file: IO[str], path: Path) -> Records:
    reader = ArrayReader(file)
    try:
        reader.skip_past(r"\[")
        yield from reader.items()
        if not reader.is_at_end:
            raise InvalidArray("more follows the closing ]")
    except (InvalidArray, RecursionError) as error:
        problem = error if isinstance(error, InvalidArray) else "it is nested too deeply"
        raise InputError(f"{path}:{reader.line}: not a JSON array: {problem}.") from None


def _read_lines(file: IO[str], path: Path) -> Records:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ITEM_CHARS), ""), 1):
        if len(line) == MAX_ITEM_CHARS:
            raise InputError(f"{path}:{number}: the line is over {MAX_ITEM_CHARS:,} characters long.")
        try:
            if line.strip():
                yield number, json.loads(line)
        except RecursionError:
            raise InputError(f"{path}:{number}: the line is nested too deeply to be a request.") from None
        except ValueError as error:
            raise InputError(f"{path}:{number}: the line is not JSON: {getattr(error, 'msg', error)}.") from None


def _read_csv(file: IO[str], path: Path) -> Records:
    rows, names = csv.reader(file), list[str]()
    try:
        for row in rows:
            cells = [cell.strip() for cell in row]
            if not names:
                names = cells if any(cells) else []
            elif any(cells):
                yield rows.line_num, dict(zip(names, cells, strict=False))
    except csv.Error as error:
        raise InputError(f"{path}:{rows.line_num}: not CSV: {error}.") from None
