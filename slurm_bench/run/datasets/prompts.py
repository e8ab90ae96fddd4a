"""Prompts: ShareGPT's conversations, and the lines that aiperf, vLLM and OpenAI's API take."""

from __future__ import annotations

import math
from itertools import pairwise
from typing import Any

from slurm_bench.run.datasets.reading import Survey, length

_TEXTS = ("prompt", "text", "texts")
_LENGTHS = ("osl", "max_tokens", "max_completion_tokens", "output_length", "output_tokens")
_OF_CHAT = ("messages", "tools", "tool_choice")
_READ = {*_TEXTS, *_LENGTHS, *_OF_CHAT, "conversations", "answer_tokens"}
_ASKS, _ANSWERS = ("human", "user"), ("gpt", "assistant", "chatgpt", "bing", "bard")
_BYTES_PER_TOKEN = 4
"""No tokenizer is at hand, and a length that needs none is the same for every model."""


def _tokens_in(text: str) -> int:
    return math.ceil(len(text.encode(errors="replace")) / _BYTES_PER_TOKEN)


def _first_exchange(turns: Any) -> dict[str, Any] | None:
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise ValueError('"conversations" must be a list of turns, each with "from" and "value"')
    said = [(turn.get("from"), turn.get("value")) for turn in turns]
    for (asker, question), (answerer, answer) in pairwise(said):
        are_texts = isinstance(question, str) and isinstance(answer, str) and question.strip() and answer
        if asker in _ASKS and answerer in _ANSWERS and are_texts:
            return {"prompt": question, "answer_tokens": _tokens_in(str(answer))}
    return None


def _text_of(record: dict[str, Any]) -> str | None:
    name = next((name for name in _TEXTS if record.get(name) is not None), None)
    if name is None:
        return None
    text = record[name]
    if name == "texts" and isinstance(text, list) and len(text) == 1:
        (text,) = text
    if not isinstance(text, str) or not text:
        raise ValueError(f'"{name}" must be one text, and not empty')
    return text


class PromptReader:
    what = "prompts"
    tables = False

    def __init__(self, is_chat: bool, has_osl: bool) -> None:
        self.survey = Survey()
        self._is_chat = is_chat
        self._has_osl = has_osl

    def read(self, record: Any, line: int) -> dict[str, Any] | None:
        """The request as it is stored. Raises `ValueError`."""
        record = {"prompt": record} if isinstance(record, str) else record
        if not isinstance(record, dict):
            raise ValueError('each line must be an object with "prompt" (text) or "messages" (a list)')
        self.survey.unused |= dict.fromkeys(name for name in record if name not in _READ)
        if "conversations" in record and not (record := _first_exchange(record["conversations"])):
            return None
        request = self._prompt(record) | self._length(record)
        output = request.get("osl") or (0 if self._has_osl else request["answer_tokens"])
        tokens = _tokens_in(str(request.get("messages") or request["prompt"])) + output
        self.survey.longest = max(self.survey.longest, (tokens, line))
        return request

    def _prompt(self, record: dict[str, Any]) -> dict[str, Any]:
        given = {"prompt": _text_of(record), **{name: record.get(name) or None for name in _OF_CHAT}}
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

    def _length(self, record: dict[str, Any]) -> dict[str, int]:
        if name := next((name for name in _LENGTHS if record.get(name) is not None), None):
            return {"osl": length(name, record[name])}
        if "answer_tokens" in record:
            self.survey.is_estimated = not self._has_osl
            return {"answer_tokens": length("answer_tokens", record["answer_tokens"])}
        if not self._has_osl:
            raise ValueError('"osl" is not given; it must be a whole number above 0, here or in the load')
        return {}
