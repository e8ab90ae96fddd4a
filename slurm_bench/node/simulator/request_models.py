"""Check a request's body as the engine's own request model would.

tests/engines holds the tables of vLLM and SGLang to the installed engines. Those of TensorRT-LLM and ATOM follow their
source.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

COMPLETIONS, CHAT, GENERATE = "/v1/completions", "/v1/chat/completions", "/generate"
_TRUTH_VALUES = (0, 1, "0", "1", "true", "false", "t", "f", "yes", "no", "y", "n", "on", "off")


def _as_number(value: Any) -> float | None:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


class Field(NamedTuple):
    """The type of a field, and the range of a number. Text may stand for a number or a boolean, as in pydantic."""

    kind: str
    low: float = -math.inf
    high: float = math.inf
    excluded: float | None = None
    unconverted: tuple[type, ...] = ()
    """The types that cannot stand for this field's own."""
    may_be_empty: bool = True

    def _has_type(self, value: Any) -> bool:
        if isinstance(value, self.unconverted):
            return False
        if self.kind in ("number", "integer"):
            number = _as_number(value)
            return number is not None and (self.kind == "number" or number.is_integer())
        if self.kind == "boolean":
            return (value.lower() if isinstance(value, str) else value) in _TRUTH_VALUES
        types: dict[str, Any] = {"string": str, "list": list, "dictionary": dict, "string or list": (str, list)}
        return isinstance(value, types[self.kind])

    def problem(self, value: Any) -> str | None:
        if not self._has_type(value):
            return f"Input should be a valid {self.kind}"
        if not (value or self.may_be_empty):
            return "Input should not be empty"
        number = _as_number(value) if self.kind in ("number", "integer") else None
        if number is None or (self.low <= number <= self.high and number != self.excluded):
            return None
        exception = "" if self.excluded is None else f" and not {self.excluded:g}"
        return f"Input should be in [{self.low:g}, {self.high:g}]{exception}, got {value}"


class RequestModel(NamedTuple):
    fields: Mapping[str, Field]
    """The fields whose values are checked."""
    required: tuple[str, ...] = ()
    allowed: frozenset[str] | None = None
    """The further fields that a model which forbids unknown ones has. None if it ignores unknown fields."""

    def problems(self, body: Mapping[str, Any]) -> Iterator[str]:
        yield from (f"{name}: Field required" for name in self.required if name not in body)
        for name, value in body.items():
            if name not in self.fields:
                if self.allowed is not None and name not in self.allowed:
                    yield f"{name}: Extra inputs are not permitted"
            elif value is not None and (problem := self.fields[name].problem(value)):
                yield f"{name}: {problem}"


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_NUMBER, _INTEGER, _BOOLEAN = Field("number"), Field("integer"), Field("boolean")
_STRING, _LIST, _DICTIONARY = Field("string"), Field("list"), Field("dictionary")
_PENALTY = Field("number", -2, 2)
_SAMPLING = {
    "temperature": Field("number", 0),
    "top_p": Field("number", 0, 1, excluded=0),
    "min_p": Field("number", 0, 1),
    "frequency_penalty": _PENALTY,
    "presence_penalty": _PENALTY,
}
_OPENAI = {
    **_SAMPLING,
    **dict.fromkeys(("model", "user"), _STRING),
    **dict.fromkeys(("stream", "ignore_eos", "skip_special_tokens"), _BOOLEAN),
    **dict.fromkeys(("stream_options", "logit_bias"), _DICTIONARY),
    **dict.fromkeys(("max_tokens", "n"), Field("integer", 1)),
    "min_tokens": Field("integer", 0),
    "response_format": Field("dictionary", may_be_empty=False),
    "seed": _INTEGER,
    "stop": Field("string or list"),
    "stop_token_ids": _LIST,
}
_PROMPT = {"prompt": Field("string or list")}
_MESSAGES = {"messages": _LIST, "tools": _LIST, "chat_template_kwargs": _DICTIONARY, "max_completion_tokens": _INTEGER}

_VLLM = {
    **_OPENAI,
    "temperature": Field("number", 0, 2),
    "top_k": Field("integer", -1),
    "repetition_penalty": Field("number", 0, excluded=0),
}
_VLLM_CHAT = {**_VLLM, **_MESSAGES, "tools": Field("list", may_be_empty=False)}
_SGLANG_SAMPLING = {
    "top_k": Field("integer", -1, excluded=0),
    "repetition_penalty": Field("number", 0, 2, excluded=0),
}
_SGLANG = {**_OPENAI, **_SGLANG_SAMPLING}
_SGLANG_CHAT = {
    **_SGLANG,
    **_MESSAGES,
    **dict.fromkeys(("max_tokens", "max_completion_tokens"), Field("integer", 0, unconverted=(bool,))),
}
_SGLANG_NATIVE_NUMBERS = {
    **_SAMPLING,
    **_SGLANG_SAMPLING,
    **dict.fromkeys(("max_new_tokens", "min_new_tokens"), Field("number", 0)),
}
_SGLANG_NATIVE = RequestModel(
    {name: field._replace(unconverted=(str,)) for name, field in _SGLANG_NATIVE_NUMBERS.items()},
    allowed=_names("""
        stop stop_token_ids stop_regex n json_schema regex ebnf structural_tag ignore_eos skip_special_tokens
        spaces_between_special_tokens no_stop_trim custom_params stream_interval logit_bias sampling_seed beam_width
        watermark"""),
)
"""The model of the `sampling_params` of a request to /generate."""

_TRTLLM = {
    **_OPENAI,
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "min_p", "repetition_penalty"), _NUMBER),
    "top_p": Field("number", 0, 1),
    "top_k": Field("integer", 0),
    "priority": Field("number", 0, 1),
}
_TRTLLM_OTHERS = _names("""
    best_of echo logprobs lora_request prompt_ignore_length use_beam_search top_p_min length_penalty early_stopping
    include_stop_str_in_output spaces_between_special_tokens truncate_prompt_tokens thinking_token_budget
    add_special_tokens disaggregated_params conversation_params""")
_TRTLLM_COMPLETIONS = _TRTLLM_OTHERS | _names("suffix return_context_logits detokenize")
_TRTLLM_CHAT = _TRTLLM_OTHERS | _names("""
    prompt_token_ids prompt_token_ids_b64 top_logprobs tool_choice reasoning_effort thinking add_generation_prompt
    documents chat_template media_io_kwargs cache_salt agent_hierarchy mm_processor_kwargs""")

_ATOM = {
    **{name: _OPENAI[name] for name in ("model", "top_p", "stream", "ignore_eos")},
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "n"), _INTEGER),
    "temperature": _NUMBER,
    "top_k": Field("integer", -1, excluded=0),
    "stop": _LIST,
}

MODELS = {
    ("vllm", COMPLETIONS): RequestModel({**_VLLM, **_PROMPT}),
    ("vllm", CHAT): RequestModel(_VLLM_CHAT, ("messages",)),
    ("sglang", COMPLETIONS): RequestModel({**_SGLANG, **_PROMPT}, ("prompt",)),
    ("sglang", CHAT): RequestModel(_SGLANG_CHAT, ("messages",)),
    ("sglang", GENERATE): _SGLANG_NATIVE,
    ("trtllm", COMPLETIONS): RequestModel({**_TRTLLM, **_PROMPT}, ("model", "prompt"), _TRTLLM_COMPLETIONS),
    ("trtllm", CHAT): RequestModel({**_TRTLLM, **_MESSAGES}, ("model", "messages"), _TRTLLM_CHAT),
    ("atom", COMPLETIONS): RequestModel({**_ATOM, "prompt": _STRING}, ("prompt",)),
    ("atom", CHAT): RequestModel({**_ATOM, **_MESSAGES}),
}


def _contradictions(engine: str, fields: Mapping[str, Any]) -> Iterator[str]:
    if engine in ("vllm", "trtllm") and fields.get("stream_options") and not fields.get("stream"):
        yield "stream_options: Only a streamed request may have them"
    least = _as_number(fields.get("min_tokens") or fields.get("min_new_tokens"))
    most = _as_number(fields.get("max_completion_tokens") or fields.get("max_tokens") or fields.get("max_new_tokens"))
    if engine in ("vllm", "sglang") and least and most and least > most:
        yield f"The least number of output tokens, {least:g}, is above the greatest, {most:g}"


def find_problem(engine: str, path: str, body: Mapping[str, Any]) -> str | None:
    """Return what the engine has against a request's fields, or None if it takes them."""
    if not (model := MODELS.get((engine, path))):
        return None
    fields = (body.get("sampling_params") or {}) if path == GENERATE else body
    return "; ".join([*model.problems(fields), *_contradictions(engine, fields)]) or None
