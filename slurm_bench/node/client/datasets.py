"""Requests from the run's stored data sets: the user's prompts, or a trace."""

from __future__ import annotations

import json
import math
import os
import re
import zlib
from array import array
from functools import cached_property, lru_cache
from itertools import accumulate, islice
from typing import Any

from slurm_bench.contract.plan import LoadPlan
from slurm_bench.contract.results import Dialect
from slurm_bench.node.client import mix
from slurm_bench.node.client.prompts import Conversation, Pool, Request, body, envelope
from slurm_bench.node.client.traffic import UNMEASURED_FROM, Ticket
from slurm_bench.node.client.words import WORDS

_OUTPUT_LENGTH = re.compile(rb'"(osl|answer_tokens)": (\d+)')
_SMALL_FILE = 32
_BLOCK = 50
_MARK_WORDS = 4


class _Lines:
    """Only where each line begins is held in memory."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._descriptor = os.open(path, os.O_RDONLY)  # It stays open: on NFS, every open asks the file server.
        with open(path, "rb") as file:
            self._starts = array("q", accumulate(map(len, file), initial=0))

    def __del__(self) -> None:
        os.close(self._descriptor)

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, number: int) -> dict[str, Any]:
        start, end = self._starts[number % len(self)], self._starts[number % len(self) + 1]
        line: dict[str, Any] = json.loads(os.pread(self._descriptor, end - start, start))
        return line

    @cached_property
    def _lengths(self) -> list[tuple[int, int, int]]:
        """Each prompt's bytes, the output length that it asks for, and that of its recorded answer."""
        with open(self._path, "rb") as file:
            found = ((len(line), dict(_OUTPUT_LENGTH.findall(line))) for line in file)
            return [(size, int(own.get(b"osl", 0)), int(own.get(b"answer_tokens", 0))) for size, own in found]

    def lengths(self, osl: int | None) -> list[tuple[int, int]]:
        return [(size, own or osl or recorded) for size, own, recorded in self._lengths]


class _Order:
    """A file's lines in a balanced order. Only the first block is worked out before the load begins."""

    def __init__(self, lengths: mix.Lengths, block: int) -> None:
        self._rest = mix.balanced(lengths, block)
        self._known = [next(self._rest)]

    def __getitem__(self, place: int) -> int:
        self._known += islice(self._rest, max(0, place + 1 - len(self._known)))
        return self._known[place]


_lines_of = lru_cache(maxsize=2)(_Lines)


def _marked(line: dict[str, Any], mark: str) -> dict[str, Any]:
    """The request with `mark` before its first text."""
    if not line.get("messages"):
        return {**line, "prompt": mark + line["prompt"]}
    first, *rest = line["messages"]
    content = first.get("content") or ""
    content = [{"type": "text", "text": mark}, *content] if isinstance(content, list) else f"{mark}{content}"
    return {**line, "messages": [{**first, "content": content}, *rest]}


class FromFile:
    """The file's prompts, in passes. A prompt that the servers may have cached gets a few words in front of it.

    All prompts of one pass get the same words, so they share exactly the prefixes that the file itself holds.
    `earlier_loads` is the number of loads whose prompts the servers may still hold.
    """

    def __init__(self, load: LoadPlan, dialect: Dialect, path: str, earlier_loads: int = 0) -> None:
        self._load, self._dialect, self._earlier_loads = load, dialect, earlier_loads
        self._lines = _lines_of(path)
        lengths = self._lines.lengths(load.osl)
        is_fixed = load.requests and not (load.duration or load.precision)
        self._full_passes, rest = divmod(load.requests or 0, len(lengths)) if is_fixed else (0, 0)
        self._order = _Order(lengths, _BLOCK)
        self._last_order = _Order(lengths, rest) if rest else self._order

    def _mark(self, number: int, is_measured: bool) -> str:
        """Its digits in words, lowest first, so that any two marks differ early."""
        code = (2 * number + (not is_measured)) * 9973 + self._earlier_loads
        digits = (code // len(WORDS) ** place % len(WORDS) for place in range(_MARK_WORDS))
        return "".join(f"{WORDS[digit]} " for digit in digits) if code else ""

    def _line(self, ticket: Ticket) -> dict[str, Any]:
        session = ticket.session if ticket.is_measured else ticket.session - UNMEASURED_FROM
        number, place = divmod(session, len(self._lines))
        if ticket.is_measured and number == self._full_passes:
            place = self._last_order[place]
        elif not (ticket.is_measured and number < self._full_passes and len(self._lines) <= _SMALL_FILE):
            place = self._order[place]  # A small file that is sent whole keeps its own order.
        line = self._lines[place]
        return _marked(line, mark) if (mark := self._mark(number, ticket.is_measured)) else line

    def request(self, ticket: Ticket, earlier: Conversation | None = None) -> Request:
        line, dialect = self._line(ticket), self._dialect
        full_length = line.get("osl") or self._load.osl or line["answer_tokens"]
        output = ticket.output_tokens(full_length)
        data = envelope(dialect, output, self._load.extra_body)
        if dialect.path == "/v1/chat/completions":
            data["messages"] = line.get("messages") or [{"role": "user", "content": line["prompt"]}]
            data |= {name: line[name] for name in ("tools", "tool_choice") if name in line}
        else:
            data["prompt"] = line["prompt"]
        return Request(json.dumps(data).encode(), None, output, full_length)


class FromTrace:
    """A block's tokens follow from its hash, so prompts share what their leading hashes do, and nothing else."""

    def __init__(self, load: LoadPlan, dialect: Dialect, path: str, repeat: int) -> None:
        self._load, self._dialect = load, dialect
        self._lines = _lines_of(path)
        self._pool = Pool(dialect, f"{load.seed}/{load.salt}/{repeat}", load.block_size)

    def __len__(self) -> int:
        return len(self._lines)

    def due_s(self, session: int) -> float:
        """From the start of the load."""
        return self._lines[session]["timestamp"] / 1000 / self._load.speed if session < len(self) else math.inf

    def _block(self, number: int, length: int) -> bytes:
        """A block that ends a prompt early is the beginning of the whole one."""
        pool = self._pool
        own = pool.spelling(number, length)
        start = zlib.crc32(b"%d" % number) % (pool.size // 2)
        return pool.joined([*own, pool.slice(start, length - len(own))])

    def request(self, ticket: Ticket, earlier: Conversation | None = None) -> Request:
        session = ticket.session
        line = self._lines[session if ticket.is_measured else session - UNMEASURED_FROM]
        hashes = line["hash_ids"] if ticket.is_measured else []
        units = self._pool.units(line["input_length"] - self._dialect.overhead)
        size = self._pool.units(self._load.block_size)
        blocks = []
        for at, start in enumerate(range(0, units, size)):
            # Even numbers are the trace's, and odd ones this request's own.
            number = 2 * hashes[at] if at < len(hashes) else 2 * (session + at * len(self)) + 1
            blocks.append(self._block(number, min(size, units - start)))
        data = body(self._dialect, [self._pool.joined(blocks)], line["output_length"], self._load.extra_body)
        return Request(data, line["input_length"], line["output_length"], line["output_length"])
