"""Build request bodies, and generate synthetic prompts on demand from a seed.

A synthetic prompt is a few unique tokens followed by a slice of one random pool. A request therefore costs
microseconds, and memory does not grow with the number of requests.
"""

from __future__ import annotations

import json
import math
import random
from collections.abc import Iterable, Sequence
from itertools import accumulate, cycle
from typing import Any, NamedTuple

from slurm_bench.contract.plan import LoadPlan
from slurm_bench.contract.results import Dialect
from slurm_bench.node.client import mix, tasks
from slurm_bench.node.client.traffic import Ticket
from slurm_bench.node.client.words import WORDS

_FIRST_ID, _ID_COUNT = 1000, 28_979
"""Prompts use ids that are ordinary in every common vocabulary: above the special and byte tokens, below 32,000."""
_UNIQUE_TOKENS = 4
"""The number of tokens that spell a session's or block's number, so that it misses the prefix cache."""
_LENGTH_FIELDS = ("min_tokens", "min_new_tokens", "max_tokens", "max_completion_tokens", "max_new_tokens")
_BLOCK_AT_A_RATE = 20
"""The number of consecutive requests whose lengths are shuffled at a rate. At a concurrency, it is one wave."""


class Request(NamedTuple):
    """A request that is ready to send, with the token counts that the server is expected to report."""

    body: bytes
    asked_input: int | None
    asked_output: int
    full_length: int
    """The output length before the request's ticket shortened it."""
    parts: tuple[bytes, ...] = ()
    """In a session of several turns, the messages in the body: the user's and the assistant's in turn."""


class Conversation(NamedTuple):
    """The messages of a session so far. The last one is the server's response."""

    parts: tuple[bytes, ...]
    tokens: int | None
    """The total length. It is None for text, which the server may tokenize differently from how it generated it."""


def body_without_prompt(dialect: Dialect, output_tokens: int, extra: dict[str, Any]) -> dict[str, Any]:
    """Return a request's JSON without its prompt. Any length in `extra` (`extra_body`) is capped at `output_tokens`."""
    lengths = {name: min(extra[name], output_tokens) for name in _LENGTH_FIELDS if type(extra.get(name)) is int}
    options = {**({"ignore_eos": True} if dialect.ignore_eos else {}), **extra, **lengths}
    if dialect.path == "/generate":
        return {"stream": True, "sampling_params": {"max_new_tokens": output_tokens, **options}}
    if dialect.usage_option:
        running = {"continuous_usage_stats": True} if dialect.running_counts else {}
        options["stream_options"] = {"include_usage": True, **running, **(extra.get("stream_options") or {})}
    if dialect.returns_ids:
        options["return_token_ids"] = True
    return {"model": dialect.model, "stream": True, "max_tokens": output_tokens, **options}


def request_body(dialect: Dialect, parts: Sequence[bytes], output_tokens: int, extra: dict[str, Any]) -> bytes:
    """Return a request's body. `parts` are the user's and assistant's messages in turn, as JSON-ready ids or text."""
    if dialect.ids:
        key = b"input_ids" if dialect.path == "/generate" else b"prompt"
        prompt = b'"%s":[%s]' % (key, b",".join(filter(None, parts)))
    elif dialect.path == "/v1/chat/completions":
        turns = zip(cycle((b"user", b"assistant")), parts)
        prompt = b'"messages":[%s]' % b",".join(b'{"role":"%s","content":"%s"}' % turn for turn in turns)
    else:  # The user's later messages need a leading space. A response comes with one.
        spaced = (b" " + part if n > 0 and n % 2 == 0 else part for n, part in enumerate(parts))
        prompt = b'"prompt":"%s"' % b"".join(spaced)
    return b"%s,%s}" % (json.dumps(body_without_prompt(dialect, output_tokens, extra)).encode()[:-1], prompt)


class TokenPool:
    """A long text of random token ids, random words or plain sentences, from which prompts are sliced.

    Its lengths are in *units*: ids if the dialect sends ids, and otherwise words. `longest` is in tokens.
    """

    def __init__(self, dialect: Dialect, seed: str, longest: int, content: str = "random") -> None:
        self._dialect = dialect
        self._separator = b"," if dialect.ids else b" "
        rng = random.Random(seed)
        self._alphabet = _ID_COUNT if dialect.ids else len(WORDS)
        self._offset = rng.randrange(self._alphabet)
        self.size = max(8192, 2 * self.units(longest))
        if content == "tasks":
            tokens = [word.encode() for word in tasks.background(rng, self.size)]
        else:
            tokens = [self._token(n) for n in rng.choices(range(self._alphabet), k=self.size)]
        self._text = self._separator.join(tokens)
        self._starts = list(accumulate((len(token) + 1 for token in tokens), initial=0))

    def _token(self, number: int) -> bytes:
        return b"%d" % (_FIRST_ID + number) if self._dialect.ids else WORDS[number].encode()

    def units(self, tokens: float) -> int:
        """Return the number of ids or words that make this many tokens."""
        return max(1, round(tokens / self._dialect.tokens_per_word))

    def slice(self, start: int, length: int) -> bytes:
        return self._text[self._starts[start] : self._starts[start + length] - 1] if length > 0 else b""

    def spell(self, number: int, most: int) -> list[bytes]:
        """Spell a number in up to `most` units, lowest digit first, so that neighbours differ in their first token."""
        digits = (number // self._alphabet**n for n in range(min(_UNIQUE_TOKENS, most)))
        return [self._token((digit + self._offset) % self._alphabet) for digit in digits]

    def joined(self, pieces: Iterable[bytes]) -> bytes:
        return self._separator.join(filter(None, pieces))


class SyntheticPrompts:
    """A prompt source that generates prompts of the load's `isl` and `osl`. Each follows from the seed and a ticket."""

    def __init__(self, load: LoadPlan, dialect: Dialect, repeat: int) -> None:
        assert load.isl and load.osl
        self._load, self._dialect = load, dialect
        self._longest = (load.isl, load.osl)
        self._seed = f"{load.seed}/{load.salt}/{repeat}"
        self._pool = TokenPool(dialect, self._seed, max(self._longest), load.content)

    def _lengths(self, number: int, rng: random.Random) -> list[int]:
        """Return a request's input and output length.

        A steady window spreads the lengths evenly over their ranges. A whole one draws them, as other clients do.
        """
        ranges = [(max(1, round(most * self._load.range_ratio)), most) for most in self._longest]
        if not self._load.is_steady or self._load.range_ratio == 1:
            return [rng.randint(least, most) for least, most in ranges]
        block = _BLOCK_AT_A_RATE if self._load.is_open else self._load.concurrency * self._load.turns
        pairs = zip(ranges, mix.quantiles(mix.shuffle_in_block(number, block)))
        return [min(most, least + math.floor(quantile * (most - least + 1))) for (least, most), quantile in pairs]

    def _message(self, ticket: Ticket, number: int, length: int, rng: random.Random) -> bytes:
        """Return a user message of `length` units. In turn 0, it begins with the shared prefix and unique tokens."""
        pool, head = self._pool, list[bytes]()
        if not ticket.turn:
            shared = min(length - 1, pool.units(self._load.shared_prefix)) if self._load.shared_prefix else 0
            unique = pool.spell(ticket.session, length - shared)
            head, length = [pool.slice(0, shared), *unique], length - shared - len(unique)
        task = tasks.request(number) if self._load.content == "tasks" else []
        task = task[max(0, len(task) - length) :]
        length -= len(task)
        return pool.joined((*head, pool.slice(rng.randrange(pool.size - length), length), *map(str.encode, task)))

    def request(self, ticket: Ticket, earlier: Conversation | None = None) -> Request:
        """Build the request for a ticket. `earlier` is the session's conversation, from its second turn on."""
        dialect, number = self._dialect, ticket.session * self._load.turns + ticket.turn
        rng = random.Random(f"{self._seed}/{number}")
        length, full_length = self._lengths(number, rng)
        units = self._pool.units(length - (dialect.turn_overhead if ticket.turn else dialect.overhead))
        before = earlier or Conversation((), 0)
        parts = (*before.parts, self._message(ticket, number, units, rng))
        output = ticket.output_tokens(full_length)
        asked_input = None if before.tokens is None else before.tokens + length
        data = request_body(dialect, parts, output, self._load.extra_body)
        return Request(data, asked_input, output, full_length, parts if self._load.turns > 1 else ())


def continue_conversation(request: Request, dialect: Dialect, text: str, ids: Sequence[int]) -> Conversation:
    """Return the request's conversation, extended by the server's response to it."""
    if dialect.ids:
        response = ",".join(map(str, ids)).encode()
        return Conversation((*request.parts, response), (request.asked_input or 0) + len(ids))
    return Conversation((*request.parts, json.dumps(text)[1:-1].encode()), None)
