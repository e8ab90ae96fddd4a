"""Register the simulator as a worker with Dynamo's real front end. This needs a Python that has Dynamo installed."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator
from itertools import accumulate
from pathlib import Path
from typing import Any

from slurm_bench.common import files
from slurm_bench.node.simulator.batching import BLOCK
from slurm_bench.node.simulator.generation import DEFAULT_MAX_TOKENS, Generator

_WORD_ID = 1
_EVENT_FLAGS = {"kv-events-config", "publish-events-and-metrics", "publish-kv-events"}
_TEMPLATE = "{% for message in messages %}x x {{ message['content'] }} x {% endfor %}"
"""A chat template that adds three tokens to each message, as the simulator's own does."""
_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "eos_token_id": 0,
    "vocab_size": 2**20,
    "max_position_embeddings": 2**24,
}


def _write_model_folder(tokenizer: Path) -> Path:
    """Write the model folder that Dynamo needs around the rehearsal's tokenizer. All workers must name the same one."""
    folder = files.make_folder(tokenizer / "dynamo")
    files.write_bytes(folder / "tokenizer.json", (tokenizer / "tokenizer.json").read_bytes())
    files.write_json(folder / "tokenizer_config.json", {"chat_template": _TEMPLATE})
    files.write_json(folder / "config.json", _CONFIG)
    return folder


class Worker:
    """`publisher` tells the front end which blocks the worker has cached. It is None if KV events are off."""

    def __init__(self, generator: Generator, publisher: Any) -> None:
        self._generator = generator
        self._publisher = publisher
        self._settings = generator.settings

    async def generate(self, request: dict[str, Any], context: Any) -> AsyncIterator[dict[str, Any]]:
        chunks: asyncio.Queue[tuple[int, bool]] = asyncio.Queue()
        sequence = self._generator.generate_tokens(
            request["token_ids"],
            request["stop_conditions"].get("max_tokens") or DEFAULT_MAX_TOKENS,
            prefilled=bool(request.get("prefill_result")),
            emit=lambda new, done: chunks.put_nowait((new, done)),
        )
        if self._publisher:
            self._publish_blocks(request["token_ids"])
        try:
            while not context.is_stopped():
                new, done = await chunks.get()
                yield self._chunk(new, done)
                if done:
                    return
        finally:
            sequence.abort()

    def _publish_blocks(self, tokens: list[int]) -> None:
        blocks = [tuple(tokens[end - BLOCK : end]) for end in range(BLOCK, len(tokens) + 1, BLOCK)]
        hashes = list(accumulate(blocks, lambda parent, block: hash((parent, block)), initial=0))[1:]
        if blocks:
            self._publisher.publish_stored(tokens[: BLOCK * len(blocks)], [BLOCK] * len(blocks), hashes)

    def _chunk(self, new: int, done: bool) -> dict[str, Any]:
        chunk: dict[str, Any] = {"token_ids": [_WORD_ID] * new}
        if self._settings.role == "prefill":
            return {**chunk, "disaggregated_params": {"remote_host": self._settings.host}}
        return {**chunk, "finish_reason": "length"} if done else chunk


async def join(generator: Generator, model: str, tokenizer: str) -> None:
    """Register the worker with Dynamo, and serve its requests for ever."""
    from dynamo.llm import KvEventPublisher, ModelInput, ModelType, WorkerType, register_model
    from dynamo.runtime import DistributedRuntime

    del os.environ["DYN_SYSTEM_PORT"]  # The simulator itself listens on that port.
    discovery = os.environ.get("DYN_DISCOVERY_BACKEND", "etcd")
    runtime = DistributedRuntime(asyncio.get_running_loop(), discovery, "tcp", event_plane="zmq")
    openai_apis = ModelType.Chat | ModelType.Completions
    component, model_type, kind, needs = {
        "worker": ("backend", openai_apis, WorkerType.Aggregated, []),
        "prefill": ("prefill", ModelType.Prefill, WorkerType.Prefill, [[WorkerType.Decode]]),
        "decode": ("backend", openai_apis, WorkerType.Decode, [[WorkerType.Prefill]]),
    }[generator.settings.role]
    endpoint = runtime.endpoint(f"dynamo.{component}.generate")
    folder = str(_write_model_folder(Path(tokenizer)))
    await register_model(
        ModelInput.Tokens, model_type, endpoint, folder, model, worker_type=kind, needs=needs, kv_cache_block_size=BLOCK
    )
    publishes = generator.settings.flags.keys() & _EVENT_FLAGS
    publisher = KvEventPublisher(endpoint, kv_block_size=BLOCK) if publishes else None
    await endpoint.serve_endpoint(Worker(generator, publisher).generate)
