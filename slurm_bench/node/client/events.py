"""Parse one server-sent event of OpenAI's completions or chat API, or of SGLang's native /generate API."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from slurm_bench.common.masking import masked_excerpt


class Event(NamedTuple):
    has_text: bool = False
    is_blank: bool = False
    """Whether the event has a text field that is empty. A token can decode to nothing, so this may still be a token."""
    input_tokens: int | None = None
    output_tokens: int | None = None
    """The number of output tokens in the response so far."""
    finishes: bool = False
    """Whether the event has a `finish_reason`."""
    is_done: bool = False
    """Whether the event is `[DONE]`."""
    error: str | None = None
    text: str = ""
    """The generated text, without any reasoning."""
    reasoning: str = ""
    ids: list[int] | None = None
    reasoning_tokens: int | None = None


class NotACount(ValueError):
    """A token count is not a whole number of 0 or more."""


def read_count(counts: dict[str, Any], name: str) -> int | None:
    """Return the token count `counts[name]`, or None if it is missing. Raise `NotACount` if it is invalid."""
    value = counts.get(name)
    if value is None:
        return None
    if type(value) in (int, float) and 0 <= value < 2**53 and value == int(value):
        return int(value)
    problem = "text, not a number" if isinstance(value, str) else "not a count"
    raise NotACount(f"{name} is {masked_excerpt(json.dumps(value), 40)}, which is {problem}")


def read_event(line: bytes) -> Event:
    """Parse one `data:` line. A line that is malformed or reports a failure gives an event with `error` set."""
    content = line[5:].strip()
    if content in (b"[DONE]", b""):
        return Event(is_done=bool(content))
    try:
        data = json.loads(content)
    except (ValueError, RecursionError):
        return Event(error=f"not JSON: {masked_excerpt(line.decode(errors='replace'), 80)!r}")
    if not isinstance(data, dict):
        return Event()
    if error := data.get("error") or (data.get("object") == "error" and data):
        return Event(error=masked_excerpt(str(error.get("message", error) if isinstance(error, dict) else error), 200))
    try:
        return _parse_native(data) if data.get("meta_info") else _parse_openai(data)
    except NotACount as problem:
        return Event(error=f"the server's {problem}")
    except (AttributeError, TypeError, KeyError):
        return Event(error=f"not an event of this API: {masked_excerpt(line.decode(errors='replace'), 80)!r}")


def _parse_native(data: dict[str, Any]) -> Event:
    meta = data["meta_info"]
    reason = meta.get("finish_reason")
    if isinstance(reason, dict) and reason.get("type") == "abort":
        return Event(error=masked_excerpt(str(reason.get("message") or "aborted"), 200))
    return Event(
        has_text=bool(data.get("text")),
        is_blank=not data.get("text"),
        input_tokens=read_count(meta, "prompt_tokens"),
        output_tokens=read_count(meta, "completion_tokens"),
        finishes=bool(reason),
        text=str(data.get("text") or ""),
        ids=data.get("output_ids"),
    )


def _parse_openai(data: dict[str, Any]) -> Event:
    usage, choice = data.get("usage") or {}, (data.get("choices") or [{}])[0]
    if choice.get("finish_reason") in ("abort", "error"):
        return Event(error="aborted by the server")
    delta = choice.get("delta") or {}
    text = choice.get("text", delta.get("content"))
    has_text = bool(text) or any(delta.get(part) for part in ("reasoning", "reasoning_content", "tool_calls"))
    return Event(
        has_text=has_text,
        is_blank=text == "" and not has_text and not delta.get("role"),
        input_tokens=read_count(usage, "prompt_tokens"),
        output_tokens=read_count(usage, "completion_tokens"),
        finishes=bool(choice.get("finish_reason")),
        text=str(text or ""),
        reasoning=str(delta.get("reasoning") or delta.get("reasoning_content") or ""),
        ids=choice.get("token_ids"),
        reasoning_tokens=read_count(usage.get("completion_tokens_details") or usage, "reasoning_tokens"),
    )
