"""Handle generation requests: validate them, pass them from prefill to decode, and queue them on a DP rank."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections.abc import Callable
from typing import Any

from slurm_bench.node.simulator import injected_faults
from slurm_bench.node.simulator.batching import Rank, Sequence
from slurm_bench.node.simulator.http_connection import HttpConnection
from slurm_bench.node.simulator.response import WORD, WORD_ID, ResponseWriter
from slurm_bench.node.simulator.settings import Settings

DEFAULT_MAX_TOKENS = 16


def _tokenize(body: dict[str, Any]) -> list[Any]:
    """Return a request's prompt tokens. Text has one token a word, and the chat template adds three to each message."""
    prompt = body.get("input_ids") or body.get("prompt") or body.get("text") or ""
    if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
        prompt = prompt[0]
    tokens = list(prompt if isinstance(prompt, list) else prompt.split())
    for message in body.get("messages", ()):
        content = message.get("content") or ""
        text = content if isinstance(content, str) else " ".join(part.get("text", "") for part in content)
        tokens += ["<start>", message.get("role"), *text.split(), "<end>"]
    return tokens


def _response_tokens(prompt: list[Any], body: dict[str, Any], length: int) -> list[Any]:
    """Return the response's tokens as they would follow this prompt in the next turn, for the prefix cache."""
    if prompt and isinstance(prompt[0], int):
        return [WORD_ID] * length
    return [*(["<start>", "assistant"] if "messages" in body else []), *[WORD.strip()] * length]


class Generator:
    """The engine of one simulated worker, which spreads requests over its DP ranks."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.ranks = [Rank(settings) for _ in range(settings.ranks)]
        self._next_rank = itertools.cycle(self.ranks)
        self._in_prefill = 0
        """The number of requests for which this SGLang decode worker is waiting on a prefill worker."""
        self._rooms: dict[str, asyncio.Event] = {}
        """By SGLang's `bootstrap_room`, an event that is set once the request's prefill is done."""
        self._tasks: set[asyncio.Future[None]] = set()

    def spawn(self, work: Any) -> None:
        """Run a coroutine in the background, and keep a reference to it so that it is not garbage-collected."""
        self._tasks.add(task := asyncio.ensure_future(work))
        task.add_done_callback(self._tasks.discard)

    async def hand_over(self, caller: HttpConnection, room: str) -> None:
        """Respond to an SGLang decode worker's request for a KV cache, once the prefill for `room` is done."""
        await self._rooms.setdefault(room, asyncio.Event()).wait()
        del self._rooms[room]
        caller.reply(200, {})

    async def _add_after_prefill(self, body: dict[str, Any], rank: Rank, sequence: Sequence) -> None:
        """Queue a sequence on an SGLang decode worker, once the prefill worker has handed over its KV cache."""
        reader, writer = await asyncio.open_connection(body["bootstrap_host"], body["bootstrap_port"])
        with contextlib.closing(writer):
            writer.write(f"GET /room/{body['bootstrap_room']} HTTP/1.1\r\n\r\n".encode())
            await reader.readline()
        self._in_prefill -= 1
        rank.add(sequence, asyncio.get_running_loop().time())

    def _context_error(self, size: int) -> str | None:
        """Return the engine's error message if a request of `size` tokens exceeds the context length."""
        context = self.settings.int_flag("max-model-len", "context-length", "max-seq-len")
        if not context or size <= context or (self.settings.engine, self.settings.role) == ("trtllm", "prefill"):
            return None
        return f"This model's maximum context length is {context} tokens. However, you requested {size} tokens."

    def _refusal(self, body: dict[str, Any], prompt: int, wanted: int) -> tuple[int, str] | None:
        """Return the HTTP status and message with which the engine would reject the request, if it would."""
        settings = self.settings
        if status := int(settings.option("status")):
            return status, "The simulator was told to answer so."
        if too_long := self._context_error(prompt + wanted):
            return 400, too_long
        if settings.engine == "atom" and not isinstance(body.get("prompt", ""), str):
            return 422, "Input should be a valid string"
        if settings.engine == "vllm" and body.get("model") not in (None, settings.model):
            return 404, f"The model `{body['model']}` does not exist."
        if settings.engine == "sglang" and settings.role != "worker" and not body.get("bootstrap_port"):
            return 400, "Disaggregated request received without bootstrap room id."
        if settings.engine == "sglang" and prompt >= (capacity := self.ranks[0].capacity):
            return 400, f"Input length ({prompt} tokens) exceeds the maximum allowed length ({capacity - 1} tokens)."
        return None

    def _count_prompt(self, rank: Rank, sequence: Sequence, offered: bool) -> None:
        """Count a prompt's uncached tokens as computed or received. `offered` means that prefill has its KV cache.

        SGLang counts a KV transfer at prefill, and vLLM at decode.
        """
        settings, counts, uncached = self.settings, rank.counts, sequence.prompt - sequence.cached
        receives = settings.role == "decode" and offered
        if receives and "recompute" in settings.options:
            counts["failed_transfers"] += 1
            receives = False
        counts["received" if receives else "computed"] += uncached
        sends = settings.engine == "sglang" and settings.role == "prefill"
        if sends or (receives and settings.engine == "vllm"):
            counts["transfers"] += 1
            counts["transferred"] += sequence.prompt if sends else uncached

    def _inject_faults(self) -> None:
        held = sum(rank.running_count + len(rank.waiting) for rank in self.ranks)
        if injected_faults.inject_if_due(self.settings, 1 + self._in_prefill + held):
            for rank in self.ranks:
                rank.frozen = True

    def _output_length(self, wanted: int) -> int:
        return 1 if self.settings.role == "prefill" else int(min(wanted, self.settings.option("stop_after", wanted)))

    def generate_tokens(
        self, tokens: list[int], wanted: int, prefilled: bool, emit: Callable[[int, bool], None]
    ) -> Sequence:
        """Start a request from Dynamo's front end, which does the formatting. Raise `ValueError` if it is too long."""
        if refusal := self._context_error(len(tokens) + wanted):
            raise ValueError(refusal)
        self._inject_faults()
        rank = next(self._next_rank)
        sequence = Sequence(len(tokens), rank.cached_tokens(tokens, []), self._output_length(wanted), emit)
        self._count_prompt(rank, sequence, prefilled)
        rank.add(sequence, asyncio.get_running_loop().time())
        return sequence

    def generate(self, caller: HttpConnection, path: str, headers: dict[str, str], body: dict[str, Any]) -> None:
        """Start an HTTP request, or reject it. The response is sent to `caller` as its tokens are generated."""
        settings, tokens = self.settings, _tokenize(body)
        openai_limit = body.get("max_completion_tokens") or body.get("max_tokens")
        wanted = openai_limit or body.get("sampling_params", {}).get("max_new_tokens") or DEFAULT_MAX_TOKENS
        if refusal := self._refusal(body, len(tokens), wanted):
            return caller.reply(refusal[0], {"error": {"message": refusal[1], "code": refusal[0]}})
        self._inject_faults()
        chosen = headers.get("x-data-parallel-rank", body.get("data_parallel_rank"))
        rank = next(self._next_rank) if chosen is None else self.ranks[int(chosen)]
        writer = ResponseWriter(caller, path, body, round(len(tokens) * settings.option("input_factor", 1)), settings)
        emit = writer.emit
        if settings.engine == "sglang" and settings.role == "prefill":
            room = self._rooms.setdefault(str(body["bootstrap_room"]), asyncio.Event())

            def emit(new: int, done: bool) -> None:
                room.set()
                writer.emit(new, done)

        cached = rank.cached_tokens(tokens, _response_tokens(tokens, body, self._output_length(wanted)))
        sequence = Sequence(writer.prompt_tokens, cached, self._output_length(wanted), emit)
        caller.on_lost = sequence.abort
        remote = (body.get("kv_transfer_params") or {}).get("do_remote_prefill")
        self._count_prompt(rank, sequence, offered=settings.engine == "sglang" or bool(remote))
        if settings.engine == "sglang" and settings.role == "decode":
            self._in_prefill += 1
            self.spawn(self._add_after_prefill(body, rank, sequence))
        else:
            rank.add(sequence, caller.arrived)
