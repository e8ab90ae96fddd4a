"""This module reads the items of a JSON array one at a time, from a file that may not fit in memory."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import IO, Any

MAX_ITEM_CHARS = 50_000_000
"""The maximum length of one item, which bounds the memory that a damaged file can take."""
_CHUNK_CHARS = 1 << 20
_NON_SPACE = re.compile(r"\S")


class InvalidArray(ValueError):
    """The text is not a valid JSON array, or is truncated."""


class ArrayReader:
    """A streaming reader of one JSON array. Call `skip_past` first, and then `items`."""

    def __init__(self, file: IO[str]) -> None:
        self._file = file
        self._text = ""
        self._position = 0
        self._line = 1
        self._lines_counted_to = 0
        self._decode = json.JSONDecoder().raw_decode

    @property
    def line(self) -> int:
        """The number of the line that the reader has reached."""
        self._line += self._text.count("\n", self._lines_counted_to, self._position)
        self._lines_counted_to = self._position
        return self._line

    def _read_more(self) -> bool:
        """Drop the consumed text and read another chunk. Return False at the end of the file."""
        more = self._file.read(max(_CHUNK_CHARS, len(self._text) - self._position))
        if more:
            self._line = self.line
            self._text = self._text[self._position :] + more
            self._position = self._lines_counted_to = 0
        return bool(more)

    def _peek(self) -> str:
        """Skip white space, and return the next character, or an empty string at the end of the file."""
        while not (match := _NON_SPACE.search(self._text, self._position)):
            self._position = len(self._text)
            if not self._read_more():
                return ""
        self._position = match.start()
        return match[0]

    def skip_past(self, pattern: str) -> None:
        """Advance past the first match of `pattern`, which must end with the array's opening bracket."""
        while not (match := re.compile(pattern).search(self._text, self._position)):
            self._position = max(self._position, len(self._text) - 100)
            if not self._read_more():
                raise InvalidArray("the array never begins")
        self._position = match.end()

    def _read_item(self) -> Any:
        while True:
            try:
                item, self._position = self._decode(self._text, self._position)
                return item
            except json.JSONDecodeError as error:
                may_be_incomplete = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 20
                if may_be_incomplete and len(self._text) - self._position > MAX_ITEM_CHARS:
                    raise InvalidArray(f"an item is over {MAX_ITEM_CHARS:,} characters long") from None
                if not (may_be_incomplete and self._read_more()):
                    self._position = error.pos
                    raise InvalidArray(error.msg) from None

    def items(self) -> Iterator[tuple[int, Any]]:
        """Yield each object or string as (line number, item). Raise `Broken` if the array is invalid."""
        while (char := self._peek()) != "]":
            if not char:
                raise InvalidArray("the file ends before its closing ]")
            yield self.line, self._read_item()
            if (char := self._peek()) == ",":
                self._position += 1
            elif char not in ("]", ""):
                raise InvalidArray("a comma is missing")
        self._position += 1

    @property
    def is_at_end(self) -> bool:
        return not self._peek()
