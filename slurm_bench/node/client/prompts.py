"""Requests, made on demand from a seed. A prompt is a few tokens of its own and a slice of one random pool.

So a request costs microseconds, and memory does not grow with their number.
"""

from __future__ import annotations

import json
import random
from pathlib import Path
from typing import Any, NamedTuple

from slurm_bench.contract.plan import LoadPlan
from slurm_bench.contract.results import Dialect
from slurm_bench.node.client.words import WORDS

# Ordinary tokens in every common vocabulary: above the special and byte tokens, below 32,000.
_FIRST_ID, _IDS = 1000, 28_979
_OWN_TOKENS = 4


class Request(NamedTuple):
    body: bytes
    session: int
    turn: int
    asked_input: int | None
    asked_output: int


def envelope(dialect: Dialect, output_tokens: int, extra: dict[str, Any]) -> dict[str, Any]:
    """A request's body, but for its prompt."""
    eos = {"ignore_eos": True} if dialect.ignore_eos else {}
    if dialect.path == "/generate":
        return {"stream": True, "sampling_params": {"max_new_tokens": output_tokens, **eos, **extra}}
    usage = {"stream_options": {"include_usage": True}} if dialect.usage_option else {}
    return {"model": dialect.model, "stream": True, **usage, "max_tokens": output_tokens, **eos, **extra}


def body(dialect: Dialect, parts: list[bytes], output_tokens: int, extra: dict[str, Any]) -> bytes:
    """`parts` are JSON-ready token ids or words: the user's and the assistant's, in turn."""
    if dialect.ids:
        prompt = b'"%s":[%s]' % (b"input_ids" if dialect.path == "/generate" else b"prompt", b",".join(parts))
    elif dialect.path == "/v1/chat/completions":
        turns = (
            b'{"role":"%s","content":"%s"}' % (b"assistant" if n % 2 else b"user", part) for n, part in enumerate(parts)
        )
        prompt = b'"messages":[%s]' % b",".join(turns)
    else:
        prompt = b'"prompt":"%s"' % b" ".join(parts)
    return b"%s,%s}" % (json.dumps(envelope(dialect, output_tokens, extra)).encode()[:-1], prompt)


class Synthetic:
    def __init__(self, load: LoadPlan, dialect: Dialect, repeat: int) -> None:
        assert load.isl and load.osl
        self._load, self._dialect = load, dialect
        self._lengths = (load.isl, load.osl)
        self._separator = b"," if dialect.ids else b" "
        self._seed = f"{load.seed}/{load.salt}/{repeat}"
        chance = random.Random(self._seed)
        self._alphabet = _IDS if dialect.ids else len(WORDS)
        self._offset = chance.randrange(self._alphabet)
        self._size = max(8192, 2 * self._units(max(self._lengths)))
        tokens = [self._token(n) for n in chance.choices(range(self._alphabet), k=self._size)]
        self._pool = self._separator.join(tokens)
        self._starts = [0]
        for token in tokens:
            self._starts.append(self._starts[-1] + len(token) + 1)

    def _token(self, number: int) -> bytes:
        return b"%d" % (_FIRST_ID + number) if self._dialect.ids else WORDS[number].encode()

    def _units(self, tokens: float) -> int:
        """How many ids or words make that many tokens."""
        return max(1, round(tokens / self._dialect.tokens_per_word))

    def _slice(self, start: int, length: int) -> bytes:
        return self._pool[self._starts[start] : self._starts[start + length] - 1] if length > 0 else b""

    def _opening(self, session: int, length: int, chance: random.Random) -> bytes:
        """The session's number, lowest digit first, leads: so sessions differ from their first token on."""
        shared = min(length - 1, self._units(self._load.shared_prefix)) if self._load.shared_prefix else 0
        own = [
            self._token((session // self._alphabet**n + self._offset) % self._alphabet)
            for n in range(min(_OWN_TOKENS, length - shared))
        ]
        rest = length - shared - len(own)
        pieces = (self._slice(0, shared), *own, self._slice(chance.randrange(self._size - rest), rest))
        return self._separator.join(filter(None, pieces))

    def request(self, session: int, turn: int) -> Request:
        load, dialect = self._load, self._dialect
        chance = random.Random(f"{self._seed}/{session}")
        parts: list[bytes] = []
        total = output = 0
        for number in range(turn + 1):
            if number:  # The earlier answer is seeded text of its length, so that every run sends the same.
                parts.append(self._slice(chance.randrange(self._size // 2), self._units(output)))
            length, next_output = (chance.randint(max(1, round(n * load.range_ratio)), n) for n in self._lengths)
            units = self._units(length - (dialect.turn_overhead if number else dialect.overhead))
            parts.append(
                self._slice(chance.randrange(self._size // 2), units)
                if number
                else self._opening(session, units, chance)
            )
            total, output = total + output + length, next_output
        return Request(body(dialect, parts, output, load.extra_body), session, turn, total, output)


class FromFile:
    """The lines of a JSONL file in order, and from the top again when they run out."""

    def __init__(self, load: LoadPlan, dialect: Dialect, path: str) -> None:
        self._load, self._dialect = load, dialect
        self._lines = Path(path).read_bytes().splitlines()

    def request(self, session: int, turn: int) -> Request:
        line, dialect = json.loads(self._lines[session % len(self._lines)]), self._dialect
        output = line.get("osl") or self._load.osl or 0
        data = envelope(dialect, output, self._load.extra_body)
        if dialect.path == "/v1/chat/completions":
            data["messages"] = line.get("messages") or [{"role": "user", "content": line["prompt"]}]
        else:
            data["prompt"] = line["prompt"]
        return Request(json.dumps(data).encode(), session, turn, None, output)
