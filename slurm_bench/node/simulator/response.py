"""Format a response as the engine would. The tests check the events against recordings of the real engines."""

from __future__ import annotations

from typing import Any

from slurm_bench.node.simulator.http_connection import HttpConnection
from slurm_bench.node.simulator.settings import Settings

WORD, WORD_ID = " the", 260
"""The text and id of every generated token."""


class ResponseWriter:
    """The writer of one response, streamed or not. Creating it sends the start of a streamed response."""

    def __init__(
        self, caller: HttpConnection, path: str, body: dict[str, Any], prompt_tokens: int, settings: Settings
    ) -> None:
        self.prompt_tokens = prompt_tokens
        self._caller = caller
        self._generated = 0
        self._native = path == "/generate"
        self._chat = "chat" in path
        self._is_streamed = body.get("stream")
        self._wants_usage = (body.get("stream_options") or {}).get("include_usage")
        self._wants_running_counts = self._wants_usage and body["stream_options"].get("continuous_usage_stats")
        self._gives_ids = body.get("return_token_ids") and settings.engine == "vllm"
        self._incremental = "incremental-streaming-output" in settings.flags
        self._finishes_apart = self._chat and settings.engine == "sglang"
        """Whether the `finish_reason` comes in a separate event, after the last text."""
        self._one_token = b""
        """The cached frame of an event with one token, for responses in which all such events are the same."""
        self._head = {"id": "simulated", "object": self._object_type(), "created": 0, "model": settings.model}
        if settings.role == "prefill" and settings.engine == "vllm":
            self._head["kv_transfer_params"] = {
                "do_remote_prefill": True,
                "remote_engine_id": str(settings.port),
                "remote_block_ids": [0],
                "remote_host": settings.host,
            }
        if self._is_streamed:
            caller.begin_events()
            if self._chat:
                caller.send(caller.frame(self._choice({"delta": {"role": "assistant", "content": ""}})))

    def _object_type(self) -> str:
        if not self._chat:
            return "text_completion"
        return "chat.completion.chunk" if self._is_streamed else "chat.completion"

    def _choice(self, content: dict[str, Any], reason: str | None = None) -> dict[str, Any]:
        return {**self._head, "choices": [{"index": 0, **content, "finish_reason": reason}]}

    def _native_event(self, tokens: int, done: bool) -> dict[str, Any]:
        carried = tokens if self._incremental else self._generated
        meta = {
            "id": "simulated",
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self._generated,
            "finish_reason": {"type": "length"} if done else None,
        }
        return {"text": WORD * carried, "output_ids": [WORD_ID] * carried, "meta_info": meta}

    def _event(self, tokens: int, done: bool) -> dict[str, Any]:
        if self._native:
            return self._native_event(tokens, done)
        text, reason = WORD * tokens, "length" if done else None
        count = {"usage": self._usage()} if self._wants_running_counts else {}
        if not self._chat:
            ids = {"token_ids": [WORD_ID] * tokens} if self._gives_ids else {}
            return {**self._choice({"text": text, **ids}, reason), **count}
        if self._is_streamed:
            return {**self._choice({"delta": {"content": text}}, reason), **count}
        return self._choice({"message": {"role": "assistant", "content": text}}, reason)

    def _usage(self) -> dict[str, int]:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self._generated,
            "total_tokens": self.prompt_tokens + self._generated,
        }

    def _last_events(self, tokens: int) -> list[dict[str, Any]]:
        events = [self._event(tokens, not self._finishes_apart)]
        if self._finishes_apart:
            events.append(self._choice({"delta": {}}, "length"))
        if self._wants_usage:
            events.append({**self._head, "choices": [], "usage": self._usage()})
        return events

    def emit(self, new: int, done: bool) -> None:
        """Send `new` more tokens, which are the last if `done`. A response that is not streamed is sent at the end."""
        self._generated += new
        caller = self._caller
        if not self._is_streamed:
            if done:
                caller.reply(200, {**self._event(self._generated, True), "usage": self._usage()})
        elif done:
            caller.send(b"".join(map(caller.frame, self._last_events(new))) + caller.END)
        elif new == 1 and not (self._native or self._wants_running_counts):
            self._one_token = self._one_token or caller.frame(self._event(1, False))
            caller.send(self._one_token)
        else:
            caller.send(caller.frame(self._event(new, False)))
