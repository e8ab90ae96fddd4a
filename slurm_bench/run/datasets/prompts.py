"""Read prompt files: ShareGPT's conversations, and the JSON Lines formats of aiperf, vLLM and OpenAI's API."""

from __future__ import annotations

import math
from itertools import pairwise
from typing import Any

from slurm_bench.run.datasets.reading import Survey, parse_length

_TEXT_FIELDS = ("prompt", "text", "texts")
_LENGTH_FIELDS = ("osl", "max_tokens", "max_completion_tokens", "output_length", "output_tokens")
_CHAT_FIELDS = ("messages", "tools", "tool_choice")
_USED_FIELDS = {*_TEXT_FIELDS, *_LENGTH_FIELDS, *_CHAT_FIELDS, "conversations", "answer_tokens"}
_USER_ROLES, _MODEL_ROLES = ("human", "user"), ("gpt", "assistant", "chatgpt", "bing", "bard")
_BYTES_PER_TOKEN = 4
"""Used to estimate lengths. No tokenizer is available here, and an estimate without one is the same for every model."""


def _estimate_tokens(text: str) -> int:
    return math.ceil(len(text.encode(errors="replace")) / _BYTES_PER_TOKEN)


def _first_exchange(turns: Any) -> dict[str, Any] | None:
    """Return the first user prompt of a ShareGPT conversation that has a response, with that response's length."""
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise ValueError('"conversations" must be a list of turns, each with "from" and "value"')
    for turn, next_turn in pairwise(turns):
        prompt, response = turn.get("value"), next_turn.get("value")
        are_texts = isinstance(prompt, str) and isinstance(response, str) and prompt.strip() and response
        if turn.get("from") in _USER_ROLES and next_turn.get("from") in _MODEL_ROLES and are_texts:
            return {"prompt": prompt, "answer_tokens": _estimate_tokens(str(response))}
    return None


def _prompt_text(record: dict[str, Any]) -> str | None:
    name = next((name for name in _TEXT_FIELDS if record.get(name) is not None), None)
    if name is None:
        return None
    text = record[name]
    if name == "texts" and isinstance(text, list) and len(text) == 1:
        (text,) = text
    if not isinstance(text, str) or not text:
        raise ValueError(f'"{name}" must be one text, and not empty')
    return text


class PromptReader:
    """Converts the records of a prompt file to stored requests, and collects statistics in `survey`.

    `is_chat` is true if the load uses the chat API. `has_osl` is true if the load sets an output length, so that
    records need none.
    """

    item_name = "prompts"
    accepts_csv = False

    def __init__(self, is_chat: bool, has_osl: bool) -> None:
        self.survey = Survey()
        self._is_chat = is_chat
        self._has_osl = has_osl

    def read(self, record: Any, line: int) -> dict[str, Any] | None:
        """Return a record as a stored request, or None to leave it out. Raise `ValueError` if it is malformed."""
        record = {"prompt": record} if isinstance(record, str) else record
        if not isinstance(record, dict):
            raise ValueError('each line must be an object with "prompt" (text) or "messages" (a list)')
        self.survey.unused |= dict.fromkeys(name for name in record if name not in _USED_FIELDS)
        if "conversations" in record and not (record := _first_exchange(record["conversations"])):
            return None
        request = self._prompt(record) | self._output_length(record)
        output = request.get("osl") or (0 if self._has_osl else request["answer_tokens"])
        tokens = _estimate_tokens(str(request.get("messages") or request["prompt"])) + output
        self.survey.longest = max(self.survey.longest, (tokens, line))
        return request

    def _prompt(self, record: dict[str, Any]) -> dict[str, Any]:
        given = {"prompt": _prompt_text(record), **{name: record.get(name) or None for name in _CHAT_FIELDS}}
        request = {name: value for name, value in given.items() if value is not None}
        if "prompt" not in request and "input_length" in record:
            raise ValueError("it has lengths and no text, as a trace does. Name the file in load.trace")
        if "prompt" not in request and not isinstance(request.get("messages"), list):
            raise ValueError('each line must be an object with "prompt" or "text" (text), or "messages" (a list)')
        if not all(isinstance(message, dict) for message in request.get("messages", ())):
            raise ValueError('"messages" must be a list of objects, each with "role" and "content"')
        if not self._is_chat and ("tools" in request or "prompt" not in request):
            raise ValueError(f'"{"tools" if "prompt" in request else "messages"}" needs load.api: chat')
        return request

    def _output_length(self, record: dict[str, Any]) -> dict[str, int]:
        if name := next((name for name in _LENGTH_FIELDS if record.get(name) is not None), None):
            return {"osl": parse_length(name, record[name])}
        if "answer_tokens" in record:
            self.survey.is_estimated = not self._has_osl
            return {"answer_tokens": parse_length("answer_tokens", record["answer_tokens"])}
        if not self._has_osl:
            raise ValueError('"osl" is not given; it must be a whole number above 0, here or in the load')
        return {}
