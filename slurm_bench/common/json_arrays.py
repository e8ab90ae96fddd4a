"""Read the items of a JSON array one at a time, from a file that may be larger than the memory."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import IO, Any

MAX_ITEM_CHARS = 50_000_000
_CHUNK_CHARS = 1 << 20
_MARK = re.compile(r"\S")


class Broken(ValueError):
    """The text is not such an array, or it is cut short."""


class ArrayReader:
    def __init__(self, file: IO[str]) -> None:
        self._file = file
        self._text = ""
        self._at = 0
        self._line = 1
        self._counted = 0
        self._decode = json.JSONDecoder().raw_decode

    @property
    def line(self) -> int:
        """The number of the line that has been reached."""
        self._line += self._text.count("\n", self._counted, self._at)
        self._counted = self._at
        return self._line

    def _read_more(self) -> bool:
        more = self._file.read(max(_CHUNK_CHARS, len(self._text) - self._at))
        if more:
            self._line = self.line
            self._text = self._text[self._at :] + more
            self._at = self._counted = 0
        return bool(more)

    def _next_mark(self) -> str:
        """The next character that is no space, or nothing at the end of the file."""
        while not (found := _MARK.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._read_more():
                return ""
        self._at = found.start()
        return found[0]

    def skip_past(self, pattern: str) -> None:
        """`pattern` ends with the array's opening bracket."""
        while not (found := re.compile(pattern).search(self._text, self._at)):
            self._at = max(self._at, len(self._text) - 100)
            if not self._read_more():
                raise Broken("the array never begins")
        self._at = found.end()

    def _item(self) -> Any:
        while True:
            try:
                item, self._at = self._decode(self._text, self._at)
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 20
                if may_go_on and len(self._text) - self._at > MAX_ITEM_CHARS:
                    raise Broken(f"an item is over {MAX_ITEM_CHARS:,} characters long") from None
                if not (may_go_on and self._read_more()):
                    self._at = error.pos
                    raise Broken(error.msg) from None
            else:
                return item

    def items(self) -> Iterator[tuple[int, Any]]:
        """Each object or text, with the line on which it begins."""
        while (mark := self._next_mark()) != "]":
            if not mark:
                raise Broken("the file ends before its closing ]")
            yield self.line, self._item()
            if (mark := self._next_mark()) == ",":
                self._at += 1
            elif mark not in ("]", ""):
                raise Broken("a comma is missing")
        self._at += 1

    @property
    def is_at_end(self) -> bool:
        return not self._next_mark()
