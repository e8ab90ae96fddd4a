"""Negotiate a server's `Dialect` with real requests: which API and options it accepts, and how it counts tokens."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from slurm_bench.common import web
from slurm_bench.common.masking import masked_excerpt
from slurm_bench.contract.plan import LoadPlan
from slurm_bench.contract.results import Dialect
from slurm_bench.node.client import prompts, tasks
from slurm_bench.node.client.events import Event, read_event
from slurm_bench.node.client.words import WORDS

_CHAT = "/v1/chat/completions"
_TIMEOUT_S = 24 * 3600  # In effect none, because the caller enforces the timeout.


@dataclass(frozen=True)
class DialectRequirements:
    """The settings of a load that decide its dialect. The defaults describe a plain request."""

    api: str = "completions"
    ignore_eos: bool = False
    extra_body: dict[str, Any] = field(default_factory=dict)
    needs_text: bool = False
    """Whether the prompts must be text: they come from the user's file, or the router cannot work with token ids."""
    has_turns: bool = False
    content: str = "random"
    groups_tokens: bool = False
    """Whether the server may put several tokens in one chunk."""
    isl: int | None = field(default=None, compare=False)
    """Only sizes the calibration prompt, so loads that differ in nothing else share a dialect."""

    @classmethod
    def for_load(cls, load: LoadPlan) -> DialectRequirements:
        needs_text, has_turns = bool(load.prompts_sha256) or load.router_needs.text_prompts, load.turns > 1
        return cls(load.api, load.ignore_eos, load.extra_body, needs_text, has_turns, load.content, isl=load.isl)


class Refused(Exception):
    """A request of the handshake failed. A response with status 0 means that no HTTP response arrived."""

    def __init__(self, response: web.Response) -> None:
        status, text = response.status, response.text
        super().__init__(f"HTTP {status}: {masked_excerpt(' '.join(text.split()), 300)}" if status else text)
        self.is_transient = status in (0, 408, 429) or status >= 500
        """Whether the failure may be transient, so that a retry is worthwhile."""
        self.unavailable = status in (502, 503, 504)
        """Whether the server is not serving at all, so that trying another dialect is pointless."""


def _candidates(model: str, native: str, wish: DialectRequirements) -> Iterator[Dialect]:
    """Yield the dialects to try, from the most exact (token ids, with all options) to the most widely supported."""
    endpoints = [(_CHAT, False)]
    if wish.api == "completions":
        endpoints.insert(0, ("/v1/completions", False))
        if not wish.needs_text and wish.content == "random":
            endpoints.insert(0, ("/generate" if native == "generate" else "/v1/completions", True))
    for ignore_eos, usage_option in dict.fromkeys([(wish.ignore_eos, True), (False, True), (False, False)]):
        for path, ids in endpoints:
            dialect = Dialect(model, path, ids, ignore_eos, usage_option)
            yield replace(dialect, returns_ids=ids and wish.has_turns and path != "/generate")


def _send_prompt(url: str, dialect: Dialect, wish: DialectRequirements, *lengths: int) -> list[Event]:
    """Send a prompt whose messages have these lengths in words or ids. Return its events, or raise `Refused`."""
    rng = random.Random(sum(lengths))
    tokens = [str(n) for n in range(1000, 2000)] if dialect.ids else WORDS
    is_prose = wish.content == "tasks"
    words = [tasks.background(rng, length) if is_prose else rng.choices(tokens, k=length) for length in lengths]
    parts = [("," if dialect.ids else " ").join(part).encode() for part in words]
    # Ask for two tokens, so that the second comes from a decode worker.
    response = web.request(
        "POST", url + dialect.path, prompts.request_body(dialect, parts, 2, wish.extra_body), _TIMEOUT_S
    )
    if response.status != 200:
        raise Refused(response)
    events = [read_event(line.encode()) for line in response.text.split("\n") if line.startswith("data:")]
    if errors := [event.error for event in events if event.error]:
        raise Refused(web.Response(500, errors[0]))
    return events


def _count_input(url: str, dialect: Dialect, wish: DialectRequirements, *lengths: int) -> int | None:
    """Send a prompt with these message lengths, and return the server's count of its tokens, if it reports one.

    Raise `Refused` if the load has sessions in token ids and the server does not return the ids of its output.
    """
    events = _send_prompt(url, dialect, wish, *lengths)
    if dialect.ids and wish.has_turns and not any(event.ids for event in events):
        raise Refused(web.Response(400, "the answer has no token ids"))
    return next((event.input_tokens for event in reversed(events) if event.input_tokens is not None), None)


def _with_running_counts(url: str, dialect: Dialect, wish: DialectRequirements) -> Dialect:
    """Return the dialect with running token counts turned on, if the server may group tokens and supports them.

    Other servers are not asked for running counts, which make every chunk longer.
    """
    if not (wish.groups_tokens and dialect.usage_option) or dialect.path == "/generate":
        return dialect
    counting = replace(dialect, running_counts=True)
    try:
        events = _send_prompt(url, counting, wish, 8)
    except Refused:
        return dialect
    return counting if any(event.has_text and event.output_tokens for event in events) else dialect


def negotiate(url: str, model: str, native: str, wish: DialectRequirements) -> Dialect:
    """Return the most exact dialect that the server at `url` accepts, calibrated to its tokenizer.

    `native` is "generate" for a server that takes token ids at SGLang's /generate. If every dialect is refused, raise
    the `Refused` of the first.
    """
    first_refusal: Refused | None = None
    for dialect in _candidates(model, native, wish):
        try:
            short_count = _count_input(url, dialect, wish, 8)
        except Refused as refusal:
            if refusal.unavailable:
                raise
            first_refusal = first_refusal or refusal
            continue
        # Try the best dialect again, so that a server that was still starting is not left with a worse one.
        if first_refusal and first_refusal.is_transient:
            best = next(_candidates(model, native, wish))
            with contextlib.suppress(Refused):
                _count_input(url, best, wish, 8)
                dialect, short_count = best, _count_input(url, best, wish, 8)
        if wish.ignore_eos and not dialect.ignore_eos:
            dialect.notes.append("The server refuses ignore_eos, so answers may end early.")
        if wish.api == "completions" and dialect.path == _CHAT:
            dialect.notes.append("The server refuses completions, so the load was sent as chat.")
        if not dialect.ids and short_count is not None:
            _calibrate(url, dialect, wish, short_count)
        return _with_running_counts(url, dialect, wish)
    assert first_refusal
    raise first_refusal


def _calibrate(url: str, dialect: Dialect, wish: DialectRequirements, short_count: int) -> None:
    """Set the dialect's tokens per word and template overheads. `short_count` is the token count of 8 words."""
    words = min(max(wish.isl or 0, 32) // 2 + 8, 4096 if wish.content == "tasks" else 520)
    slope = ((_count_input(url, dialect, wish, words) or 0) - short_count) / (words - 8)
    if slope > 0:
        dialect.tokens_per_word = slope
        dialect.overhead = max(0.0, short_count - 8 * slope)
    if wish.has_turns and dialect.path == _CHAT:
        dialect.turn_overhead = max(0.0, (_count_input(url, dialect, wish, 8, 8, 8) or 0) - short_count - 16 * slope)
