"""Find out, with real requests, how a server wants to be asked and how it counts tokens."""

from __future__ import annotations

import random
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from slurm_bench.common import web
from slurm_bench.common.masking import quoted
from slurm_bench.contract.plan import LoadPlan
from slurm_bench.contract.results import Dialect
from slurm_bench.node.client import prompts, tasks
from slurm_bench.node.client.events import Event, read_event
from slurm_bench.node.client.words import WORDS

_CHAT = "/v1/chat/completions"
_TIMEOUT_S = 24 * 3600  # The caller keeps the time.


@dataclass(frozen=True)
class Wish:
    """What of a load decides its dialect. The defaults are those of any plain request."""

    api: str = "completions"
    ignore_eos: bool = False
    extra_body: dict[str, Any] = field(default_factory=dict)
    own_prompts: bool = False
    has_turns: bool = False
    content: str = "random"
    groups_tokens: bool = False
    isl: int | None = field(default=None, compare=False)

    @classmethod
    def of(cls, load: LoadPlan) -> Wish:
        turns = load.turns > 1
        return cls(
            load.api, load.ignore_eos, load.extra_body, bool(load.prompts_sha256), turns, load.content, isl=load.isl
        )


class Refused(Exception):
    def __init__(self, answer: web.Response) -> None:
        super().__init__(
            f"HTTP {answer.status}: {quoted(' '.join(answer.text.split()), 300)}" if answer.status else answer.text
        )
        self.may_pass = answer.status in (0, 408, 429) or answer.status >= 500
        self.unavailable = answer.status in (502, 503, 504)


def _candidates(model: str, native: str, wish: Wish) -> Iterator[Dialect]:
    """From the most exact way to the most widely understood."""
    ways = [(_CHAT, False)]
    if wish.api == "completions":
        ways.insert(0, ("/v1/completions", False))
        if not wish.own_prompts and wish.content == "random":
            ways.insert(0, ("/generate" if native == "generate" else "/v1/completions", True))
    for ignore_eos, usage_option in dict.fromkeys([(wish.ignore_eos, True), (False, True), (False, False)]):
        for path, ids in ways:
            dialect = Dialect(model, path, ids, ignore_eos, usage_option)
            yield replace(dialect, returns_ids=ids and wish.has_turns and path != "/generate")


def _ask(url: str, dialect: Dialect, wish: Wish, *lengths: int) -> list[Event]:
    """The answer to a prompt whose messages have these lengths."""
    chance = random.Random(sum(lengths))
    tokens = [str(n) for n in range(1000, 2000)] if dialect.ids else WORDS
    is_prose = wish.content == "tasks"
    words = [tasks.background(chance, length) if is_prose else chance.choices(tokens, k=length) for length in lengths]
    parts = [("," if dialect.ids else " ").join(part).encode() for part in words]
    # Two tokens, so that the second comes from a decode worker.
    answer = web.request("POST", url + dialect.path, prompts.body(dialect, parts, 2, wish.extra_body), _TIMEOUT_S)
    if answer.status != 200:
        raise Refused(answer)
    events = [read_event(line.encode()) for line in answer.text.split("\n") if line.startswith("data:")]
    for event in events:
        if event.error:
            raise Refused(web.Response(500, event.error))
    return events


def _count(url: str, dialect: Dialect, wish: Wish, *lengths: int) -> int | None:
    """The server's count of that prompt. A session in token ids is refused if the answer's ids do not come back."""
    events = _ask(url, dialect, wish, *lengths)
    if dialect.ids and wish.has_turns and not any(event.ids for event in events):
        raise Refused(web.Response(400, "the answer has no token ids"))
    return next((event.input_tokens for event in reversed(events) if event.input_tokens is not None), None)


def _with_running_counts(url: str, dialect: Dialect, wish: Wish) -> Dialect:
    """Only a server that may group tokens is asked for them, as they make every chunk longer."""
    if not (wish.groups_tokens and dialect.usage_option) or dialect.path == "/generate":
        return dialect
    counting = replace(dialect, running_counts=True)
    try:
        events = _ask(url, counting, wish, 8)
    except Refused:
        return dialect
    return counting if any(event.has_text and event.output_tokens for event in events) else dialect


def negotiate(url: str, model: str, native: str, wish: Wish) -> Dialect:
    first: Refused | None = None
    for dialect in _candidates(model, native, wish):
        try:
            short = _count(url, dialect, wish, 8)
        except Refused as refusal:
            if refusal.unavailable:
                raise
            first = first or refusal
            continue
        # A server that was only still waking must not get a lesser dialect for good.
        if first and first.may_pass:
            try:
                _count(url, best := next(_candidates(model, native, wish)), wish, 8)
                dialect, short = best, _count(url, best, wish, 8)
            except Refused:
                pass
        if wish.ignore_eos and not dialect.ignore_eos:
            dialect.notes.append("The server refuses ignore_eos, so answers may end early.")
        if wish.api == "completions" and dialect.path == _CHAT:
            dialect.notes.append("The server refuses completions, so the load was sent as chat.")
        if not dialect.ids and short is not None:
            _calibrate(url, dialect, wish, short)
        return _with_running_counts(url, dialect, wish)
    assert first
    raise first


def _calibrate(url: str, dialect: Dialect, wish: Wish, short: int) -> None:
    words = min(max(wish.isl or 0, 32) // 2 + 8, 4096 if wish.content == "tasks" else 520)
    slope = ((_count(url, dialect, wish, words) or 0) - short) / (words - 8)
    if slope > 0:
        dialect.tokens_per_word = slope
        dialect.overhead = max(0.0, short - 8 * slope)
    if wish.has_turns and dialect.path == _CHAT:
        dialect.turn_overhead = max(0.0, (_count(url, dialect, wish, 8, 8, 8) or 0) - short - 16 * slope)
