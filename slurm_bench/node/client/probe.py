"""Find out, with real requests, how a server wants to be asked and how it counts tokens."""

from __future__ import annotations

import random
from collections.abc import Iterator
from typing import Any

from .. import web
from . import prompts
from .stream import read_event
from .words import WORDS

PLAIN_LOAD = {
    "api": "completions",
    "ignore_eos": False,
    "extra_body": {},
    "prompts_sha256": None,
    "turns": 1,
    "isl": None,
}
_CHAT = "/v1/chat/completions"
_TIMEOUT_S = 24 * 3600  # The caller keeps the time.


class Refused(Exception):
    def __init__(self, answer: web.Answer) -> None:
        super().__init__(
            f"HTTP {answer.status}: {' '.join(answer.text.split())[:300]}" if answer.status else answer.text
        )
        self.may_pass = answer.status in (0, 408, 429) or answer.status >= 500
        self.unavailable = answer.status in (502, 503, 504)


def _candidates(model: str, native: str, load: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """From the most exact way to the most widely understood."""
    ways = [(_CHAT, False)]
    if load["api"] == "completions":
        exact = [] if load["prompts_sha256"] else [("/generate" if native == "generate" else "/v1/completions", True)]
        ways = [*exact, ("/v1/completions", False), *ways]
    for ignore_eos, usage_option in dict.fromkeys([(load["ignore_eos"], True), (False, True), (False, False)]):
        for path, ids in ways:
            yield {"model": model, "path": path, "ids": ids, "ignore_eos": ignore_eos, "usage_option": usage_option,
                   "tokens_per_word": 1.0, "overhead": 0.0, "turn_overhead": 0.0, "notes": []}  # fmt: skip


def _count(url: str, dialect: dict[str, Any], load: dict[str, Any], *lengths: int) -> int | None:
    """The server's count of a prompt whose messages have these lengths."""
    chance = random.Random(sum(lengths))
    tokens = [str(n) for n in range(1000, 2000)] if dialect["ids"] else WORDS
    parts = [("," if dialect["ids"] else " ").join(chance.choices(tokens, k=length)).encode() for length in lengths]
    # Two tokens, so that the second comes from a decode worker.
    answer = web.request("POST", url + dialect["path"], prompts.body(dialect, parts, 2, load["extra_body"]), _TIMEOUT_S)
    if answer.status != 200:
        raise Refused(answer)
    events = [read_event(line.encode()) for line in answer.text.split("\n") if line.startswith("data:")]
    for event in events:
        if event.error:
            raise Refused(web.Answer(500, event.error))
    return next((event.input_tokens for event in reversed(events) if event.input_tokens is not None), None)


def negotiate(url: str, model: str, native: str, load: dict[str, Any]) -> dict[str, Any]:
    first: Refused | None = None
    for dialect in _candidates(model, native, load):
        try:
            short = _count(url, dialect, load, 8)
        except Refused as refusal:
            if refusal.unavailable:
                raise
            first = first or refusal
            continue
        # A server that was only still waking must not get a lesser dialect for good.
        if first and first.may_pass:
            try:
                _count(url, best := next(_candidates(model, native, load)), load, 8)
                dialect, short = best, _count(url, best, load, 8)
            except Refused:
                pass
        if load["ignore_eos"] and not dialect["ignore_eos"]:
            dialect["notes"].append("The server refuses ignore_eos, so answers may end early.")
        if load["api"] == "completions" and dialect["path"] == _CHAT:
            dialect["notes"].append("The server refuses completions, so the load was sent as chat.")
        if not dialect["ids"] and short is not None:
            _calibrate(url, dialect, load, short)
        return dialect
    assert first
    raise first


def _calibrate(url: str, dialect: dict[str, Any], load: dict[str, Any], short: int) -> None:
    words = min(max(load["isl"] or 0, 32) // 2 + 8, 520)
    slope = ((_count(url, dialect, load, words) or 0) - short) / (words - 8)
    if slope > 0:
        dialect.update(tokens_per_word=slope, overhead=max(0.0, short - 8 * slope))
    if load["turns"] > 1 and dialect["path"] == _CHAT:
        dialect["turn_overhead"] = max(0.0, (_count(url, dialect, load, 8, 8, 8) or 0) - short - 16 * slope)
