"""Requests, made on demand from a seed. A prompt is a few tokens of its own and a slice of one random pool.

So a request costs microseconds, and memory does not grow with their number.
"""

from __future__ import annotations

import json
import math
import random
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from slurm_bench.contract.plan import LoadPlan
from slurm_bench.contract.results import Dialect
from slurm_bench.node.client import mix, tasks
from slurm_bench.node.client.traffic import Ticket
from slurm_bench.node.client.words import WORDS

# Ordinary tokens in every common vocabulary: above the special and byte tokens, below 32,000.
_FIRST_ID, _IDS = 1000, 28_979
_OWN_TOKENS = 4
_LENGTH_FIELDS = ("min_tokens", "min_new_tokens", "max_tokens", "max_completion_tokens", "max_new_tokens")
_BLOCK_AT_A_RATE = 20


class Request(NamedTuple):
    body: bytes
    asked_input: int | None
    asked_output: int
    full_length: int
    """The output length before its ticket cut it."""
    parts: tuple[bytes, ...] = ()
    """In a session, the conversation that it sends."""


class Conversation(NamedTuple):
    """A session so far. Its last part is the server's own answer."""

    parts: tuple[bytes, ...]
    tokens: int | None
    """None for text, which the server may split into other tokens than it made."""


def envelope(dialect: Dialect, output_tokens: int, extra: dict[str, Any]) -> dict[str, Any]:
    """A request's body, but for its prompt. No length in `extra` may be above the request's own."""
    lengths = {name: min(extra[name], output_tokens) for name in _LENGTH_FIELDS if type(extra.get(name)) is int}
    own = {**({"ignore_eos": True} if dialect.ignore_eos else {}), **extra, **lengths}
    if dialect.path == "/generate":
        return {"stream": True, "sampling_params": {"max_new_tokens": output_tokens, **own}}
    if dialect.usage_option:
        running = {"continuous_usage_stats": True} if dialect.running_counts else {}
        own["stream_options"] = {"include_usage": True, **running, **(extra.get("stream_options") or {})}
    if dialect.returns_ids:
        own["return_token_ids"] = True
    return {"model": dialect.model, "stream": True, "max_tokens": output_tokens, **own}


def body(dialect: Dialect, parts: Sequence[bytes], output_tokens: int, extra: dict[str, Any]) -> bytes:
    """`parts` are JSON-ready token ids or words: the user's and the assistant's, in turn."""
    if dialect.ids:
        prompt = b'"%s":[%s]' % (
            b"input_ids" if dialect.path == "/generate" else b"prompt",
            b",".join(filter(None, parts)),
        )
    elif dialect.path == "/v1/chat/completions":
        turns = (
            b'{"role":"%s","content":"%s"}' % (b"assistant" if n % 2 else b"user", part) for n, part in enumerate(parts)
        )
        prompt = b'"messages":[%s]' % b",".join(turns)
    else:
        spaced = (b" " + part if n and not n % 2 else part for n, part in enumerate(parts))  # An answer has its own.
        prompt = b'"prompt":"%s"' % b"".join(spaced)
    return b"%s,%s}" % (json.dumps(envelope(dialect, output_tokens, extra)).encode()[:-1], prompt)


class Pool:
    """Random token ids, random words or plain sentences, to cut prompts from."""

    def __init__(self, dialect: Dialect, seed: str, longest: int, content: str = "random") -> None:
        self._dialect = dialect
        self._separator = b"," if dialect.ids else b" "
        chance = random.Random(seed)
        self._alphabet = _IDS if dialect.ids else len(WORDS)
        self._offset = chance.randrange(self._alphabet)
        self.size = max(8192, 2 * self.units(longest))
        if content == "tasks":
            tokens = [word.encode() for word in tasks.background(chance, self.size)]
        else:
            tokens = [self._token(n) for n in chance.choices(range(self._alphabet), k=self.size)]
        self._text = self._separator.join(tokens)
        self._starts = [0]
        for token in tokens:
            self._starts.append(self._starts[-1] + len(token) + 1)

    def _token(self, number: int) -> bytes:
        return b"%d" % (_FIRST_ID + number) if self._dialect.ids else WORDS[number].encode()

    def units(self, tokens: float) -> int:
        """How many ids or words make that many tokens."""
        return max(1, round(tokens / self._dialect.tokens_per_word))

    def slice(self, start: int, length: int) -> bytes:
        return self._text[self._starts[start] : self._starts[start + length] - 1] if length > 0 else b""

    def spelling(self, number: int, most: int) -> list[bytes]:
        """The number's digits, lowest first: so neighbours differ from their first token on."""
        digits = (number // self._alphabet**n for n in range(min(_OWN_TOKENS, most)))
        return [self._token((digit + self._offset) % self._alphabet) for digit in digits]

    def joined(self, pieces: Iterable[bytes]) -> bytes:
        return self._separator.join(filter(None, pieces))


class Synthetic:
    def __init__(self, load: LoadPlan, dialect: Dialect, repeat: int) -> None:
        assert load.isl and load.osl
        self._load, self._dialect = load, dialect
        self._longest = (load.isl, load.osl)
        self._seed = f"{load.seed}/{load.salt}/{repeat}"
        self._pool = Pool(dialect, self._seed, max(self._longest), load.content)

    def _lengths(self, number: int, chance: random.Random) -> list[int]:
        """A steady load spreads them evenly over their ranges. A whole one draws them, as the other clients do."""
        ranges = [(max(1, round(most * self._load.range_ratio)), most) for most in self._longest]
        if not self._load.is_steady or self._load.range_ratio == 1:
            return [chance.randint(least, most) for least, most in ranges]
        block = _BLOCK_AT_A_RATE if self._load.is_open else self._load.concurrency * self._load.turns
        shares = mix.quantiles(mix.within_block(number, block))
        pairs = zip(ranges, shares)
        return [min(most, least + math.floor(share * (most - least + 1))) for (least, most), share in pairs]

    def _message(self, ticket: Ticket, number: int, length: int, chance: random.Random) -> bytes:
        """A session's first message begins with the shared prefix, and then with tokens that no other has."""
        pool, head = self._pool, list[bytes]()
        if not ticket.turn:
            shared = min(length - 1, pool.units(self._load.shared_prefix)) if self._load.shared_prefix else 0
            own = pool.spelling(ticket.session, length - shared)
            head, length = [pool.slice(0, shared), *own], length - shared - len(own)
        task = tasks.request(number) if self._load.content == "tasks" else []
        task = task[max(0, len(task) - length) :]
        length -= len(task)
        return pool.joined((*head, pool.slice(chance.randrange(pool.size - length), length), *map(str.encode, task)))

    def request(self, ticket: Ticket, earlier: Conversation | None = None) -> Request:
        dialect, number = self._dialect, ticket.session * self._load.turns + ticket.turn
        chance = random.Random(f"{self._seed}/{number}")
        length, full_length = self._lengths(number, chance)
        units = self._pool.units(length - (dialect.turn_overhead if ticket.turn else dialect.overhead))
        before = earlier or Conversation((), 0)
        parts = (*before.parts, self._message(ticket, number, units, chance))
        output = ticket.output_tokens(full_length)
        asked_input = None if before.tokens is None else before.tokens + length
        data = body(dialect, parts, output, self._load.extra_body)
        return Request(data, asked_input, output, full_length, parts if self._load.turns > 1 else ())


def continued(request: Request, dialect: Dialect, text: str, ids: Sequence[int]) -> Conversation:
    """The request's conversation, with the server's answer to it."""
    if dialect.ids:
        answer = ",".join(map(str, ids)).encode()
        return Conversation((*request.parts, answer), (request.asked_input or 0) + len(ids))
    return Conversation((*request.parts, json.dumps(text)[1:-1].encode()), None)
