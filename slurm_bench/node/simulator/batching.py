"""The simulator's clock: continuous batching over a KV cache of limited size.

The constants are invented. They give curves of the usual shape, and predict nothing about any GPU.
"""

from __future__ import annotations

import asyncio
import math
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

from slurm_bench.node.simulator.replay import Replay
from slurm_bench.node.simulator.settings import Settings, refuse

BLOCK = 16


class Sequence:
    __slots__ = ("cached", "emit", "gone", "made", "prompt", "sent", "wanted")

    def __init__(self, prompt: int, cached: int, wanted: int, emit: Callable[[int, bool], None]) -> None:
        self.prompt, self.cached, self.wanted, self.emit = prompt, cached, wanted, emit
        self.made = self.sent = 0
        self.gone = False

    def give_up(self) -> None:
        self.gone = True


def _replay_of(settings: Settings) -> Replay | None:
    if "curve" not in settings.options:
        return None
    try:
        return Replay(settings.options["curve"], *map(settings.option, ("noise", "drift", "seed")))
    except ValueError:
        refuse("argument SLURM_BENCH_SIMULATE: curve is not CONCURRENCY:TTFT_MS:TPOT_MS/..., in rising order")


class Rank:
    """One DP rank."""

    def __init__(self, settings: Settings) -> None:
        flags, gpus = settings.flags, settings.gpus / settings.ranks
        speculative = settings.mapping("speculative-config") if settings.engine == "vllm" else {}
        self.draft = 0 if settings.role == "prefill" else settings.draft_tokens()
        self._per_step = 1 + (self.draft + 1) // 2
        self._per_chunk = int(settings.option("tokens_per_chunk") or settings.number("stream-interval") or 1)
        pace = 1e-3 / settings.option("speed", 1)
        self._step_s = (
            (2 + 6 / math.sqrt(settings.gpus)) * (1.2 if settings.ranks > 1 else 1) * (1 + 0.08 * self.draft) * pace
        )
        self._sequence_s = 0.3 / gpus**0.85 * (1 + 0.2 * self.draft) * pace
        self._prefill_s = (0.001 if settings.role == "decode" else 0.04) / gpus**0.85 * pace
        self._fixed = (
            (settings.option("ttft_ms") / 1000, settings.option("tpot_ms") / 1000)
            if "tpot_ms" in settings.options
            else None
        )
        self._replay = _replay_of(settings)
        self._speed = settings.option("speed", 1)
        self._batch = (
            settings.number("max-num-seqs", "max-batch-size")
            or settings.number("max-running-requests") // settings.ranks
            or 4096
        )
        memory = float(flags.get("gpu-memory-utilization") or flags.get("mem-fraction-static") or 0.9)
        own_draft_model = speculative.get("model") or flags.get("speculative-draft-model-path")
        self.capacity = int(
            settings.option("kv_tokens")
            or settings.number("max-total-tokens")
            or settings.number("num-gpu-blocks-override") * BLOCK
            or 900_000 * gpus * memory * (0.4 if own_draft_model else 1)
        )
        self._caches = not flags.keys() & {"disable-radix-cache", "no-enable-prefix-caching"}
        self.prefixes: set[int] = set()
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.timed = 0
        self.frozen = False
        self.counts: Counter[str] = Counter()
        self._stepping = False
        self._loop = asyncio.get_running_loop()

    @property
    def used(self) -> int:
        return sum(sequence.prompt + sequence.made for sequence in self.running)

    def cached_tokens(self, tokens: list[Any], answer: list[Any]) -> int:
        """How much of the prompt is cached. From now on all of it is, and so is its answer."""
        if not self._caches or self._fixed or self._replay:
            return 0
        if len(self.prefixes) > 200_000:
            self.prefixes.clear()
        chain = hits = 0
        whole = [*tokens, *answer]
        for start in range(0, len(whole) - BLOCK, BLOCK):
            chain = hash((chain, *whole[start : start + BLOCK]))
            hits += BLOCK * (chain in self.prefixes and start + BLOCK < len(tokens))
            self.prefixes.add(chain)
        return hits

    def add(self, sequence: Sequence, arrived: float) -> None:
        self.counts["prompt"] += sequence.prompt
        self.counts["hits"] += sequence.cached
        if self._fixed:
            self.timed += 1
            first = arrived + self._fixed[0]
            self._loop.call_at(first, self._tick, sequence, first)
            return
        if self._replay:
            self.timed += 1
            first = arrived + self._replay.ttft(self.timed, arrived * self._speed) / self._speed
            self._loop.call_at(first, self._follow_curve, sequence, first, 1, self._replay.slowness())
            return
        self.waiting.append(sequence)
        if not self._stepping:
            self._stepping = True
            self._loop.call_soon(self._begin_step, self._loop.time())

    def _advance(self, sequence: Sequence, tokens: int) -> bool:
        tokens = min(tokens, sequence.wanted - sequence.made)
        sequence.made += tokens
        self.counts["generated"] += tokens
        done = sequence.made >= sequence.wanted
        self.counts["requests"] += done
        if done or not sequence.sent or sequence.made - sequence.sent >= self._per_chunk:
            new, sequence.sent = sequence.made - sequence.sent, sequence.made
            sequence.emit(new, done)
        return done or sequence.gone

    def _tick(self, sequence: Sequence, due: float) -> None:
        """Known timing: each token leaves at its own fixed moment, whatever the batch."""
        assert self._fixed
        if self.frozen:
            return
        if self._advance(sequence, 1):
            self.timed -= 1
        else:
            self._loop.call_at(due + self._fixed[1], self._tick, sequence, due + self._fixed[1])

    def _follow_curve(self, sequence: Sequence, due: float, tokens: int, slowness: float) -> None:
        """Each chunk takes as long as the curve says for the requests that are in flight as it begins."""
        assert self._replay
        if self.frozen:
            return
        if self._advance(sequence, tokens):
            self.timed -= 1
            return
        tokens = min(self._per_chunk, sequence.wanted - sequence.made)
        due += tokens * slowness * self._replay.tpot(self.timed, due * self._speed) / self._speed
        self._loop.call_at(due, self._follow_curve, sequence, due, tokens, slowness)

    def _begin_step(self, now: float) -> None:
        used, cost = self.used, 0.0
        while used + len(self.running) * self._per_step > self.capacity and len(self.running) > 1:
            evicted = self.running.pop()
            used, evicted.cached = used - evicted.prompt - evicted.made, 0
            self.waiting.appendleft(evicted)
            self.counts["preemptions"] += 1
        budget = 16384
        while self.waiting and len(self.running) < self._batch and budget > 0:
            size = self.waiting[0].prompt + self.waiting[0].made
            if self.running and used + size + (len(self.running) + 1) * self._per_step > self.capacity:
                break
            self.running.append(self.waiting.popleft())
            used, budget = used + size, budget - size
            cost += (size - self.running[-1].cached) * self._prefill_s
        self._stepping = bool(self.running)
        if self.running:
            end = now + cost + self._step_s + self._sequence_s * len(self.running)
            self._loop.call_at(end, self._end_step, end)

    def _end_step(self, due: float) -> None:
        if self.frozen:
            return
        decoding = sum(1 for sequence in self.running if sequence.made)
        self.counts["drafted"] += self.draft * decoding
        self.counts["accepted"] += (self._per_step - 1) * decoding
        self.running = [s for s in self.running if not self._advance(s, self._per_step if s.made else 1)]
        self._begin_step(max(due, self._loop.time() - 0.005))
