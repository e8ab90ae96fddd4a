"""Handle generation requests: validate them, pass them from prefill to decode, and queue them on a DP rank."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import zlib
from collections.abc import Callable
from typing import Any

from slurm_bench.node.simulator import injected_faults, lengths, request_models
from slurm_bench.node.simulator.batching import Rank, Sequence
from slurm_bench.node.simulator.http_connection import HttpConnection
from slurm_bench.node.simulator.response import WORD, WORD_ID, ResponseWriter
from slurm_bench.node.simulator.settings import Settings

DEFAULT_MAX_TOKENS = 16
_UNKNOWN_MODEL_STATUS = {"vllm": 404, "atom": 400}
"""The HTTP status for a request that names another model. SGLang and TensorRT-LLM ignore the name."""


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


def token_ids(body: dict[str, Any]) -> list[int]:
    """Return the ids of a request's prompt, for a router that has the workers tokenize it."""
    return [token if isinstance(token, int) else zlib.crc32(str(token).encode()) >> 15 for token in _tokenize(body)]


def _response_tokens(prompt: list[Any], body: dict[str, Any], length: int) -> list[Any]:
    """Return the response's tokens as they would follow this prompt in the next turn, for the prefix cache."""
    if prompt and isinstance(prompt[0], int):
        return [WORD_ID] * length
    return [*(["<start>", "assistant"] if "messages" in body else []), *[WORD.strip()] * length]


class Generator:
    """The engine of one simulated worker, which spreads requests over its DP ranks."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.ranks = [Rank(settings, asyncio.get_running_loop()) for _ in range(settings.ranks)]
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

    def _refusal(self, path: str, body: dict[str, Any]) -> tuple[int, str] | None:
        """Return the HTTP status and message with which the engine would reject the request's fields, if it would."""
        settings = self.settings
        if status := int(settings.option("status")):
            return status, "The simulator was told to answer so."
        if not settings.is_lenient and (problem := request_models.find_problem(settings.engine, path, body)):
            return 400, problem
        model = (body.get("model") or "").rstrip("/")
        if settings.engine in _UNKNOWN_MODEL_STATUS and model and model not in settings.model_names:
            return _UNKNOWN_MODEL_STATUS[settings.engine], f"The model `{model}` does not exist."
        if settings.engine == "sglang" and settings.role != "worker" and not body.get("bootstrap_port"):
            return 400, "Disaggregated request received without bootstrap room id."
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

    def _output_length(self, prompt: int, wanted: int) -> int:
        """Return the number of tokens to generate. Raise `ValueError` if the engine would find the request too long."""
        wanted = lengths.output_length(self.settings, self.ranks[0].capacity, prompt, wanted)
        return 1 if self.settings.role == "prefill" else int(min(wanted, self.settings.option("stop_after", wanted)))

    def generate_tokens(
        self, tokens: list[int], wanted: int, prefilled: bool, emit: Callable[[int, bool], None]
    ) -> Sequence:
        """Start a request from Dynamo's front end, which does the formatting. Raise `ValueError` if it is too long."""
        length = self._output_length(len(tokens), wanted)
        self._inject_faults()
        rank = next(self._next_rank)
        sequence = Sequence(len(tokens), rank.cached_tokens(tokens, []), length, emit)
        self._count_prompt(rank, sequence, prefilled)
        rank.add(sequence, asyncio.get_running_loop().time())
        return sequence

    def generate(self, caller: HttpConnection, path: str, headers: dict[str, str], body: dict[str, Any]) -> None:
        """Start an HTTP request, or reject it. The response is sent to `caller` as its tokens are generated."""
        if refusal := self._refusal(path, body):
            return caller.reply(refusal[0], {"error": {"message": refusal[1], "code": refusal[0]}})
        settings, tokens = self.settings, _tokenize(body)
        openai_limit = body.get("max_completion_tokens") or body.get("max_tokens")
        wanted = openai_limit or body.get("sampling_params", {}).get("max_new_tokens") or DEFAULT_MAX_TOKENS
        length = self._output_length(len(tokens), int(wanted))
        self._inject_faults()
        chosen = headers.get("x-data-parallel-rank", body.get("data_parallel_rank"))
        rank = next(self._next_rank) if chosen is None else self.ranks[int(chosen)]
        writer = ResponseWriter(caller, path, body, round(len(tokens) * settings.option("input_factor", 1)), settings)
        emit = writer.emit
        if settings.engine == "sglang" and settings.role == "prefill":
            room = self._rooms.setdefault(str(body["bootstrap_room"]), asyncio.Event())

            def emit(new: int, done: bool) -> None:
                rank.send(sequence, room.set)
                writer.emit(new, done)

        cached = rank.cached_tokens(tokens, _response_tokens(tokens, body, length))
        sequence = Sequence(writer.prompt_tokens, cached, length, emit)
        caller.on_lost = sequence.abort
        remote = (body.get("kv_transfer_params") or {}).get("do_remote_prefill") or body.get("disaggregated_params")
        self._count_prompt(rank, sequence, offered=settings.engine == "sglang" or bool(remote))
        if settings.engine == "sglang" and settings.role == "decode":
            self._in_prefill += 1
            rank.reserve(sequence, lambda: self.spawn(self._add_after_prefill(body, rank, sequence)))
        elif remote and rank.link_bytes_per_s:
            clock = asyncio.get_running_loop().time
            rank.reserve(sequence, lambda: rank.transfer(sequence, lambda: rank.add(sequence, clock())))
        else:
            rank.add(sequence, caller.arrived)
