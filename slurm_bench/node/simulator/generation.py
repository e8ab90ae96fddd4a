"""One generation request: its prompt, its passage from prefill to decode, and its answer in the engine's format."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections.abc import Callable
from typing import Any

from slurm_bench.node.simulator import injected_faults
from slurm_bench.node.simulator.batching import Rank, Sequence
from slurm_bench.node.simulator.caller import Caller
from slurm_bench.node.simulator.response import WORD, WORD_ID, Answer
from slurm_bench.node.simulator.settings import Settings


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


def _answer_to(prompt: list[Any], body: dict[str, Any], length: int) -> list[Any]:
    """The tokens by which the next turn's prompt would continue this one."""
    if prompt and isinstance(prompt[0], int):
        return [WORD_ID] * length
    return [*(["<start>", "assistant"] if "messages" in body else []), *[WORD.strip()] * length]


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

    async def hand_over(self, caller: Caller, room: str) -> None:
        """SGLang's bootstrap server: decode asks here for the KV cache of a request."""
        await self._rooms.setdefault(room, asyncio.Event()).wait()
        del self._rooms[room]
        caller.reply(200, {})

    async def _after_prefill(self, body: dict[str, Any], rank: Rank, sequence: Sequence) -> None:
        reader, writer = await asyncio.open_connection(body["bootstrap_host"], body["bootstrap_port"])
        with contextlib.closing(writer):
            writer.write(f"GET /room/{body['bootstrap_room']} HTTP/1.1\r\n\r\n".encode())
            await reader.readline()
        self._in_prefill -= 1
        rank.add(sequence, asyncio.get_running_loop().time())

    def _too_long(self, size: int) -> str | None:
        context = self.settings.number("max-model-len", "context-length", "max-seq-len")
        if not context or size <= context or (self.settings.engine, self.settings.role) == ("trtllm", "prefill"):
            return None
        return f"This model's maximum context length is {context} tokens. However, you requested {size} tokens."

    def _refusal(self, body: dict[str, Any], prompt: int, wanted: int) -> tuple[int, str] | None:
        settings = self.settings
        if status := int(settings.option("status")):
            return status, "The simulator was told to answer so."
        if too_long := self._too_long(prompt + wanted):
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
        """Whether the worker computes what it has not cached, and whether it is the side that counts a transfer."""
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

    def _suffer_faults(self) -> None:
        held = sum(len(rank.running) + len(rank.waiting) + rank.timed for rank in self.ranks)
        if injected_faults.strikes(self.settings, 1 + self._in_prefill + held):
            for rank in self.ranks:
                rank.frozen = True

    def _to_make(self, wanted: int) -> int:
        return 1 if self.settings.role == "prefill" else int(min(wanted, self.settings.option("stop_after", wanted)))

    def generate_tokens(
        self, tokens: list[int], wanted: int, prefilled: bool, emit: Callable[[int, bool], None]
    ) -> Sequence:
        """For a front end that has tokenized the request, and formats the answer."""
        if refusal := self._too_long(len(tokens) + wanted):
            raise ValueError(refusal)
        self._suffer_faults()
        rank = next(self._next_rank)
        sequence = Sequence(len(tokens), rank.cached_tokens(tokens, []), self._to_make(wanted), emit)
        self._count_prompt(rank, sequence, prefilled)
        rank.add(sequence, asyncio.get_running_loop().time())
        return sequence

    def generate(self, caller: Caller, path: str, headers: dict[str, str], body: dict[str, Any]) -> None:
        settings, tokens = self.settings, _tokens(body)
        wanted = (
            body.get("max_completion_tokens")
            or body.get("max_tokens")
            or body.get("sampling_params", {}).get("max_new_tokens")
            or 16
        )
        if refusal := self._refusal(body, len(tokens), wanted):
            return caller.reply(refusal[0], {"error": {"message": refusal[1], "code": refusal[0]}})
        self._suffer_faults()
        chosen = headers.get("x-data-parallel-rank", body.get("data_parallel_rank"))
        rank = next(self._next_rank) if chosen is None else self.ranks[int(chosen)]
        answer = Answer(caller, path, body, round(len(tokens) * settings.option("input_factor", 1)), settings)
        emit = answer.emit
        if settings.engine == "sglang" and settings.role == "prefill":
            room = self._rooms.setdefault(str(body["bootstrap_room"]), asyncio.Event())

            def emit(new: int, done: bool) -> None:
                room.set()
                answer.emit(new, done)

        cached = rank.cached_tokens(tokens, _answer_to(tokens, body, self._to_make(wanted)))
        sequence = Sequence(answer.prompt_tokens, cached, self._to_make(wanted), emit)
        caller.on_lost = sequence.give_up
        remote = (body.get("kv_transfer_params") or {}).get("do_remote_prefill")
        self._count_prompt(rank, sequence, offered=settings.engine == "sglang" or bool(remote))
        if settings.engine == "sglang" and settings.role == "decode":
            self._in_prefill += 1
            self.spawn(self._after_prefill(body, rank, sequence))
        else:
            rank.add(sequence, caller.arrived)
