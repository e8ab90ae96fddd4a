"""Build requests from a data set that is stored with the run: the user's prompts, or a trace."""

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
from slurm_bench.node.client.prompts import Conversation, Request, TokenPool, body_without_prompt, request_body
from slurm_bench.node.client.traffic import UNMEASURED_FROM, Ticket
from slurm_bench.node.client.words import WORDS

_OUTPUT_LENGTH = re.compile(rb'"(osl|answer_tokens)": (\d+)')
_SMALL_FILE = 32
"""A file of up to this many prompts keeps its order when it is sent in full."""
_MAX_BYTES_IN_MEMORY = 2**28
"""A data set of up to this size is held in memory."""
_BLOCK = 50
"""The number of consecutive requests that make a stratified sample of the file's lengths."""
_MARK_WORDS = 4
"""The length in words of the prefix that keeps a repeated prompt out of the servers' prefix caches."""


class _Lines:
    """Random access to the records of a JSONL file, wrapping around at its end.

    Records are read while the load runs, when a slow disk would count as latency. So only a huge file stays on disk.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._descriptor = os.open(path, os.O_RDONLY)  # Kept open, because on NFS, every open asks the file server.
        with open(path, "rb") as file:
            self._starts = array("q", accumulate(map(len, file), initial=0))
            file.seek(0)
            self._content = file.read() if self._starts[-1] <= _MAX_BYTES_IN_MEMORY else None

    def __del__(self) -> None:
        os.close(self._descriptor)

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, number: int) -> dict[str, Any]:
        start, end = self._starts[number % len(self)], self._starts[number % len(self) + 1]
        data = self._content[start:end] if self._content else os.pread(self._descriptor, end - start, start)
        line: dict[str, Any] = json.loads(data)
        return line

    @cached_property
    def _lengths(self) -> list[tuple[int, int, int]]:
        """For each line: its size in bytes, its `osl`, and the length of its recorded response. A missing one is 0."""
        with open(self._path, "rb") as file:
            lines = ((len(line), dict(_OUTPUT_LENGTH.findall(line))) for line in file)
            return [(size, int(keys.get(b"osl", 0)), int(keys.get(b"answer_tokens", 0))) for size, keys in lines]

    def lengths(self, osl: int | None) -> list[tuple[int, int]]:
        """Return each line's size in bytes and its output length in a load with this `osl`."""
        return [(size, line_osl or osl or recorded) for size, line_osl, recorded in self._lengths]


class _BalancedOrder:
    """A file's line numbers in a balanced order. Only the first block is computed before the load begins."""

    def __init__(self, lengths: mix.Lengths, block: int) -> None:
        self._rest = mix.balanced_order(lengths, block)
        self._known = [next(self._rest)]

    def __getitem__(self, position: int) -> int:
        self._known += islice(self._rest, max(0, position + 1 - len(self._known)))
        return self._known[position]


_open_lines = lru_cache(maxsize=2)(_Lines)


def _with_mark(line: dict[str, Any], mark: str) -> dict[str, Any]:
    """Return a copy of a data set's record with `mark` put before its first text."""
    if not line.get("messages"):
        return {**line, "prompt": mark + line["prompt"]}
    first, *rest = line["messages"]
    content = first.get("content") or ""
    content = [{"type": "text", "text": mark}, *content] if isinstance(content, list) else f"{mark}{content}"
    return {**line, "messages": [{**first, "content": content}, *rest]}


class FilePrompts:
    """A prompt source that sends the user's file, in as many passes as the load needs.

    A prompt that the servers may have cached gets a *mark*, a few words in front of it. All prompts of one pass get the
    same mark, so they share exactly the prefixes that the file itself has. `earlier_loads` is the number of loads whose
    prompts may still be in the servers' caches.
    """

    def __init__(self, load: LoadPlan, dialect: Dialect, path: str, earlier_loads: int = 0) -> None:
        self._load, self._dialect, self._earlier_loads = load, dialect, earlier_loads
        self._lines = _open_lines(path)
        lengths = self._lines.lengths(load.osl)
        is_fixed = load.requests and not (load.duration or load.precision)
        self._full_passes, rest = divmod(load.requests or 0, len(lengths)) if is_fixed else (0, 0)
        self._order = _BalancedOrder(lengths, _BLOCK)
        self._last_order = _BalancedOrder(lengths, rest) if rest else self._order
        """The order of a last, partial pass, which is a stratified sample by itself."""

    def _mark(self, pass_number: int, is_measured: bool) -> str:
        """Return a pass's mark, which is empty for the first measured pass of the first load.

        The mark spells a number with words as digits, lowest digit first, so that any two marks differ early.
        """
        pass_code = 2 * pass_number if is_measured else 2 * pass_number + 1
        code = pass_code * 9973 + self._earlier_loads
        digits = (code // len(WORDS) ** position % len(WORDS) for position in range(_MARK_WORDS))
        return "".join(f"{WORDS[digit]} " for digit in digits) if code else ""

    def _line(self, ticket: Ticket) -> dict[str, Any]:
        session = ticket.session if ticket.is_measured else ticket.session - UNMEASURED_FROM
        pass_number, position = divmod(session, len(self._lines))
        if ticket.is_measured and pass_number == self._full_passes:
            position = self._last_order[position]
        elif not (ticket.is_measured and pass_number < self._full_passes and len(self._lines) <= _SMALL_FILE):
            position = self._order[position]
        line, mark = self._lines[position], self._mark(pass_number, ticket.is_measured)
        return _with_mark(line, mark) if mark else line

    def request(self, ticket: Ticket, earlier: Conversation | None = None) -> Request:
        line, dialect = self._line(ticket), self._dialect
        full_length = line.get("osl") or self._load.osl or line["answer_tokens"]
        output = ticket.output_tokens(full_length)
        data = body_without_prompt(dialect, output, self._load.extra_body)
        if dialect.path == "/v1/chat/completions":
            data["messages"] = line.get("messages") or [{"role": "user", "content": line["prompt"]}]
            data |= {name: line[name] for name in ("tools", "tool_choice") if name in line}
        else:
            data["prompt"] = line["prompt"]
        return Request(json.dumps(data).encode(), None, output, full_length)


class TracePrompts:
    """A prompt source that replays a trace of timestamps, lengths and block hashes.

    A block's tokens are derived from its hash, so two prompts share a prefix exactly as far as their hashes agree.
    """

    def __init__(self, load: LoadPlan, dialect: Dialect, path: str, repeat: int) -> None:
        self._load, self._dialect = load, dialect
        self._lines = _open_lines(path)
        self._pool = TokenPool(dialect, f"{load.seed}/{load.salt}/{repeat}", load.block_size)

    def __len__(self) -> int:
        return len(self._lines)

    def due_s(self, session: int) -> float:
        """Return a request's send time in seconds from the start of the load, or infinity past the trace's end."""
        return self._lines[session]["timestamp"] / 1000 / self._load.speed if session < len(self) else math.inf

    def _block(self, number: int, length: int) -> bytes:
        """Return the first `length` ids or words of a block, so that a partial block is a prefix of the full one."""
        pool = self._pool
        unique = pool.spell(number, length)
        start = zlib.crc32(b"%d" % number) % (pool.size // 2)
        return pool.joined([*unique, pool.slice(start, length - len(unique))])

    def request(self, ticket: Ticket, earlier: Conversation | None = None) -> Request:
        session = ticket.session
        line = self._lines[session if ticket.is_measured else session - UNMEASURED_FROM]
        hashes = line["hash_ids"] if ticket.is_measured else []
        units = self._pool.units(line["input_length"] - self._dialect.overhead)
        size = self._pool.units(self._load.block_size)
        blocks = []
        for at, start in enumerate(range(0, units, size)):
            # Even block numbers come from the trace's hashes, and odd ones are unique to this request.
            number = 2 * hashes[at] if at < len(hashes) else 2 * (session + at * len(self)) + 1
            blocks.append(self._block(number, min(size, units - start)))
        data = request_body(self._dialect, [self._pool.joined(blocks)], line["output_length"], self._load.extra_body)
        return Request(data, line["input_length"], line["output_length"], line["output_length"])
