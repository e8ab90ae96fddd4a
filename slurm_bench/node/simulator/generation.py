"""One generation request: its prompt, its passage from prefill to decode, and its answer in the engine's format."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from typing import Any

from . import mishaps
from .batching import Rank, Sequence
from .connection import Connection
from .settings import Settings


def _tokens(body: dict[str, Any]) -> list[Any]:
    """Token ids as they are. Text is one token a word, and a chat template adds three to each message."""
    prompt = body.get("input_ids") or body.get("prompt") or body.get("text") or ""
    if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
        prompt = prompt[0]
    tokens = list(prompt if isinstance(prompt, list) else prompt.split())
    for message in body.get("messages", ()):
        content = message.get("content") or ""
        text = content if isinstance(content, str) else " ".join(part.get("text", "") for part in content)
        tokens += ["<start>", message.get("role"), *text.split(), "<end>"]
    return tokens


class Generator:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.ranks = [Rank(settings) for _ in range(settings.ranks)]
        self._next_rank = itertools.cycle(self.ranks)
        self._in_prefill = 0
        self._rooms: dict[str, asyncio.Event] = {}
        self._tasks: set[asyncio.Future[None]] = set()

    def spawn(self, work: Any) -> None:
        self._tasks.add(task := asyncio.ensure_future(work))
        task.add_done_callback(self._tasks.discard)

    async def hand_over(self, connection: Connection, room: str) -> None:
        """SGLang's bootstrap server: decode asks here for the KV cache of a request."""
        await self._rooms.setdefault(room, asyncio.Event()).wait()
        del self._rooms[room]
        connection.reply(200, {})

    async def _after_prefill(self, body: dict[str, Any], rank: Rank, sequence: Sequence) -> None:
        reader, writer = await asyncio.open_connection(body["bootstrap_host"], body["bootstrap_port"])
        with contextlib.closing(writer):
            writer.write(f"GET /room/{body['bootstrap_room']} HTTP/1.1\r\n\r\n".encode())
            await reader.readline()
        self._in_prefill -= 1
        rank.add(sequence, asyncio.get_running_loop().time())

    def _refusal(self, body: dict[str, Any], size: int) -> tuple[int, str] | None:
        settings = self.settings
        context = settings.number("max-model-len", "context-length")
        if status := int(settings.option("status")):
            return status, "The simulator was told to answer so."
        if context and size > context:
            return (
                400,
                f"This model's maximum context length is {context} tokens. However, you requested {size} tokens.",
            )
        if settings.engine == "vllm" and body.get("model") not in (None, settings.model):
            return 404, f"The model `{body['model']}` does not exist."
        if settings.engine == "sglang" and settings.role != "worker" and not body.get("bootstrap_port"):
            return 400, "Disaggregated request received without bootstrap room id."
        return None

    def generate(self, connection: Connection, path: str, headers: dict[str, str], body: dict[str, Any]) -> None:
        settings, tokens = self.settings, _tokens(body)
        wanted = (
            body.get("max_completion_tokens")
            or body.get("max_tokens")
            or body.get("sampling_params", {}).get("max_new_tokens")
            or 16
        )
        if refusal := self._refusal(body, len(tokens) + wanted):
            return connection.reply(refusal[0], {"error": {"message": refusal[1], "code": refusal[0]}})
        held = sum(len(rank.running) + len(rank.waiting) + rank.timed for rank in self.ranks)
        if mishaps.strikes(settings, 1 + self._in_prefill + held):
            for rank in self.ranks:
                rank.frozen = True
        chosen = headers.get("x-data-parallel-rank", body.get("data_parallel_rank"))
        rank = next(self._next_rank) if chosen is None else self.ranks[int(chosen)]
        wanted = 1 if settings.role == "prefill" else int(min(wanted, settings.option("stop_after", wanted)))
        answer = _Answer(connection, path, body, round(len(tokens) * settings.option("input_factor", 1)), settings)
        emit = answer.emit
        if settings.engine == "sglang" and settings.role == "prefill":
            room = self._rooms.setdefault(str(body["bootstrap_room"]), asyncio.Event())

            def emit(new: int, done: bool) -> None:
                room.set()
                answer.emit(new, done)

        sequence = connection.sequence = Sequence(answer.prompt_tokens, rank.cached_tokens(tokens), wanted, emit)
        if settings.engine == "sglang" and settings.role == "decode":
            self._in_prefill += 1
            self.spawn(self._after_prefill(body, rank, sequence))
        else:
            rank.add(sequence, connection.arrived)


class _Answer:
    def __init__(
        self, connection: Connection, path: str, body: dict[str, Any], prompt_tokens: int, settings: Settings
    ) -> None:
        self._connection, self.prompt_tokens, self._made = connection, prompt_tokens, 0
        self._native, self._chat = path == "/generate", "chat" in path
        self._streams, self._wants_usage = body.get("stream"), (body.get("stream_options") or {}).get("include_usage")
        kind = "text_completion" if not self._chat else "chat.completion.chunk" if self._streams else "chat.completion"
        self._head = {"id": "simulated", "object": kind, "created": 0, "model": settings.model}
        if settings.role == "prefill" and settings.engine == "vllm":
            self._head["kv_transfer_params"] = {"do_remote_prefill": True, "remote_engine_id": str(settings.port),
                                                "remote_block_ids": [0], "remote_host": settings.host}  # fmt: skip
        self._one_token = b""
        if self._streams:
            connection.begin_events()
            if self._chat:
                connection.send(connection.frame(self._choice({"delta": {"role": "assistant", "content": ""}})))

    def _choice(self, content: dict[str, Any], reason: str | None = None) -> dict[str, Any]:
        return {**self._head, "choices": [{"index": 0, **content, "finish_reason": reason}]}

    def _piece(self, tokens: int, done: bool) -> dict[str, Any]:
        if self._native:  # SGLang's chunks carry all the text so far.
            meta = {"id": "simulated", "prompt_tokens": self.prompt_tokens, "completion_tokens": self._made,
                    "finish_reason": {"type": "length"} if done else None}  # fmt: skip
            return {"text": " the" * self._made, "meta_info": meta}
        text = " the" * tokens
        message = {"delta": {"content": text}} if self._streams else {"message": {"role": "assistant", "content": text}}
        return self._choice(message if self._chat else {"text": text}, "length" if done else None)

    def emit(self, new: int, done: bool) -> None:
        self._made += new
        connection = self._connection
        if self._streams and new == 1 and not done and not self._native:
            self._one_token = self._one_token or connection.frame(self._piece(1, False))
            return connection.send(self._one_token)
        usage = {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self._made,
            "total_tokens": self.prompt_tokens + self._made,
        }
        if not self._streams:
            return connection.reply(200, {**self._piece(self._made, True), "usage": usage}) if done else None
        data = connection.frame(self._piece(new, done))
        if done and self._wants_usage:
            data += connection.frame({**self._head, "choices": [], "usage": usage})
        connection.send(data + connection.END if done else data)
