"""Model the timing of one DP rank: continuous batching over a KV cache of limited size.

The constants are invented. They give curves of the usual shape, and predict nothing about any GPU.
"""

from __future__ import annotations

import asyncio
import math
import random
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from typing import Any

from slurm_bench.node.simulator.settings import Settings, refuse

_DRIFTS_EVERY_S = 10
"""How often the drift, a factor on all latencies, is drawn anew."""
_TTFT_NOISE = 3
"""The noise of TTFT as a multiple of the noise of TPOT."""


class LatencyCurve:
    """A latency curve with noise. Its methods take and return seconds.

    `curve` is CONCURRENCY:TTFT_MS:TPOT_MS/..., from the lowest concurrency up. `noise` is the log-normal spread of each
    request's TPOT, and `drift` the spread of a factor that all latencies share.
    """

    def __init__(self, curve: str, noise: float = 0, drift: float = 0, seed: float = 0) -> None:
        knots = [[math.log(float(number)) for number in knot.split(":")] for knot in curve.split("/")]
        self._levels, self._ttfts, self._tpots = zip(*knots)
        if len(knots) < 2 or any(later <= earlier for earlier, later in zip(self._levels, self._levels[1:])):
            raise ValueError("a curve needs two concurrencies or more, in rising order")
        self._noise, self._drift = noise, drift
        self._rng = random.Random(seed)
        self._period, self._factor = -1, 1.0

    def _interpolate(self, values: tuple[float, ...], in_flight: int) -> float:
        """Interpolate linearly on log-log axes. The curve is flat below the first knot, and extended past the last."""
        levels = self._levels
        level = max(math.log(max(in_flight, 1)), levels[0])
        after = min(max(bisect_left(levels, level), 1), len(levels) - 1)
        share = (level - levels[after - 1]) / (levels[after] - levels[after - 1])
        return math.exp(values[after - 1] + share * (values[after] - values[after - 1])) / 1000

    def _drift_factor(self, now: float) -> float:
        if (period := int(now // _DRIFTS_EVERY_S)) != self._period:
            self._period, self._factor = period, self._rng.lognormvariate(0, self._drift)
        return self._factor

    def ttft(self, in_flight: int, now: float) -> float:
        noise = self._rng.lognormvariate(0, _TTFT_NOISE * self._noise)
        return self._interpolate(self._ttfts, in_flight) * self._drift_factor(now) * noise

    def tpot(self, in_flight: int, now: float) -> float:
        return self._interpolate(self._tpots, in_flight) * self._drift_factor(now)

    def slowness(self) -> float:
        """Draw the factor on one request's TPOT."""
        return self._rng.lognormvariate(0, self._noise)


BLOCK = 16
"""The number of tokens in a block of the KV cache."""
KV_BYTES_PER_TOKEN = 2**16
_SMALL_BATCH = 32
"""Up to this batch limit, SGLang's decode reserves KV caches for twice as many requests again."""


class Sequence:
    """One request on a rank. Its numbers are token counts, and `emit(new, done)` sends new tokens to the client."""

    __slots__ = ("cached", "emit", "generated", "is_aborted", "prompt", "queued_at", "scheduled_at", "sent", "wanted")

    def __init__(self, prompt: int, cached: int, wanted: int, emit: Callable[[int, bool], None]) -> None:
        self.prompt, self.cached, self.wanted, self.emit = prompt, cached, wanted, emit
        self.generated = self.sent = 0
        self.is_aborted = False
        self.queued_at = self.scheduled_at = 0.0

    def abort(self) -> None:
        self.is_aborted = True


def _latency_curve(settings: Settings) -> LatencyCurve | None:
    if "curve" not in settings.options:
        return None
    try:
        return LatencyCurve(settings.options["curve"], *map(settings.option, ("noise", "drift", "seed")))
    except ValueError:
        refuse("argument SLURM_BENCH_SIMULATE: curve is not CONCURRENCY:TTFT_MS:TPOT_MS/..., in rising order")


class Rank:
    """One DP rank. It batches its requests, unless the options `tpot_ms` or `curve` prescribe their timing."""

    def __init__(self, settings: Settings, loop: asyncio.AbstractEventLoop) -> None:
        flags, gpus = settings.flags, settings.gpus / settings.ranks
        speculative = settings.json_flag("speculative-config") if settings.engine == "vllm" else {}
        self.draft = 0 if settings.role == "prefill" else settings.draft_tokens()
        self._per_step = 1 + (self.draft + 1) // 2
        """The tokens that a decoding sequence gains in each step: one, plus the accepted half of the draft."""
        self._per_chunk = int(settings.option("tokens_per_chunk") or settings.int_flag("stream-interval") or 1)
        ms, dp_penalty = 1e-3 / settings.option("speed", 1), 1.2 if settings.ranks > 1 else 1
        prefill_ms, decode_ms = ms / settings.option("prefill_speed", 1), ms / settings.option("decode_speed", 1)
        self._step_s = (2 + 6 / math.sqrt(settings.gpus)) * dp_penalty * (1 + 0.08 * self.draft) * decode_ms
        self._sequence_s = 0.3 * settings.option("batch_cost", 1) / gpus**0.85 * (1 + 0.2 * self.draft) * decode_ms
        self._prefill_s = (0.001 if settings.role == "decode" else 0.04) / gpus**0.85 * prefill_ms
        """A step takes `_step_s`, plus `_sequence_s` for each sequence and `_prefill_s` for each uncached new token."""
        self._has_fixed_timing = "tpot_ms" in settings.options
        self._ttft_s = settings.option("ttft_ms") / 1000 if self._has_fixed_timing else 0
        self._tpot_s = settings.option("tpot_ms") / 1000
        self._replay = _latency_curve(settings)
        self._speed = settings.option("speed", 1)
        self.max_batch = (
            settings.int_flag("max-num-seqs", "max-batch-size")
            or settings.int_flag("max-running-requests") // settings.ranks
            or 4096
        )
        memory = float(flags.get("gpu-memory-utilization") or flags.get("mem-fraction-static") or 0.9)
        draft_model = speculative.get("model") or flags.get("speculative-draft-model-path")
        self.capacity = int(
            settings.option("kv_tokens")
            or settings.int_flag("max-total-tokens")
            or settings.int_flag("num-gpu-blocks-override") * BLOCK
            or 900_000 * gpus * memory * (0.4 if draft_model else 1)
        )
        self._caches_prefixes = not flags.keys() & {"disable-radix-cache", "no-enable-prefix-caching"}
        self.prefixes: set[int] = set()
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.timed = 0
        """The number of requests with prescribed timing, which are neither in `waiting` nor in `running`."""
        self.frozen = False
        """Whether an injected stall has stopped the rank."""
        self.counts: Counter[str] = Counter()
        self.seconds: defaultdict[str, float] = defaultdict(float)
        """The time that requests have spent in each stage. `counts` has their number under the same name."""
        self.unreserved: deque[tuple[Sequence, Callable[[], None]]] = deque()
        """On decode: the sequences that wait for room for their KV cache, each with the call that fetches it."""
        self.receiving: set[Sequence] = set()
        """On decode: the sequences that have room, and wait for their KV cache."""
        self.received: set[Sequence] = set()
        """On decode: the sequences in `waiting` whose KV cache has arrived."""
        self.sending: set[Sequence] = set()
        """On prefill: the sequences whose KV cache is still on the link."""
        self._reserves_slots = settings.engine == "sglang"
        self.link_bytes_per_s = 1e9 * settings.option("link_gb_per_s")
        """The speed of the rank's KV transfers. With 0 they take no time."""
        self._link_free_at = 0.0
        self._stepping = False
        self._loop = loop

    @property
    def running_count(self) -> int:
        return len(self.running) + self.timed

    @property
    def used(self) -> int:
        """The number of tokens in the KV cache."""
        in_transit = sum(sequence.prompt for sequence in (*self.receiving, *self.received, *self.sending))
        return in_transit + sum(sequence.prompt + sequence.generated for sequence in self.running)

    def cached_tokens(self, tokens: list[Any], response: list[Any]) -> int:
        """Return the number of prompt tokens that hit the prefix cache, and add the prompt and its response to it."""
        if not self._caches_prefixes or self._has_fixed_timing or self._replay:
            return 0
        if len(self.prefixes) > 200_000:
            self.prefixes.clear()
        chain = hits = 0
        whole = [*tokens, *response]
        for start in range(0, len(whole) - BLOCK, BLOCK):
            chain = hash((chain, *whole[start : start + BLOCK]))
            if chain in self.prefixes and start + BLOCK < len(tokens):
                hits += BLOCK
            self.prefixes.add(chain)
        return hits

    def reserve(self, sequence: Sequence, fetch: Callable[[], None]) -> None:
        """Call `fetch` once this decode rank has room for the sequence's KV cache. `add` follows its arrival."""
        if self._has_fixed_timing or self._replay:
            return fetch()
        self.unreserved.append((sequence, fetch))
        self.make_reservations()

    def _has_slot(self) -> bool:
        if not self._reserves_slots:
            return len(self.running) + len(self.received) < self.max_batch
        slots = self.max_batch * (3 if self.max_batch <= _SMALL_BATCH else 1)
        return len(self.running) + len(self.waiting) + len(self.receiving) < slots

    def make_reservations(self) -> None:
        """Free the room of aborted sequences whose KV cache never came, and give room to those that wait for it."""
        self.receiving -= {sequence for sequence in self.receiving if sequence.is_aborted}
        used = self.used if self.unreserved else 0
        # A preempted sequence, which waits without a KV cache, comes first.
        while self.unreserved and self._has_slot() and len(self.waiting) == len(self.received):
            sequence, fetch = self.unreserved[0]
            if used and used + sequence.prompt + (len(self.running) + 1) * self._per_step > self.capacity:
                break
            self.unreserved.popleft()
            self.receiving.add(sequence)
            used += sequence.prompt
            fetch()

    def transfer(self, sequence: Sequence, done: Callable[[], None]) -> None:
        """Move a sequence's KV cache over the rank's link, which carries one at a time, and then call `done`."""
        if not self.link_bytes_per_s:
            return done()
        seconds = sequence.prompt * KV_BYTES_PER_TOKEN / self.link_bytes_per_s
        self._link_free_at = max(self._link_free_at, self._loop.time()) + seconds
        self._loop.call_at(self._link_free_at, done)

    def send(self, sequence: Sequence, done: Callable[[], None]) -> None:
        """Transfer a KV cache from this prefill rank, which holds it meanwhile."""
        began = self._loop.time()

        def sent() -> None:
            self.sending.remove(sequence)
            self._time("sending", self._loop.time() - began)
            self._wake()
            done()

        self.sending.add(sequence)
        self.transfer(sequence, sent)

    def _time(self, stage: str, seconds: float) -> None:
        self.counts[stage] += 1
        self.seconds[stage] += seconds

    def _wake(self) -> None:
        if self.waiting and not self._stepping:
            self._stepping = True
            self._loop.call_soon(self._begin_step, self._loop.time())

    def add(self, sequence: Sequence, arrived: float) -> None:
        sequence.queued_at = sequence.scheduled_at = arrived
        if sequence in self.receiving:
            self.receiving.remove(sequence)
            self.received.add(sequence)
        self.counts["prompt"] += sequence.prompt
        self.counts["hits"] += sequence.cached
        if self._has_fixed_timing:
            self.timed += 1
            first = arrived + self._ttft_s
            self._loop.call_at(first, self._advance_timed, sequence, first, 1, 1)
        elif self._replay:
            self.timed += 1
            first = arrived + self._replay.ttft(self.timed, arrived * self._speed) / self._speed
            self._loop.call_at(first, self._advance_timed, sequence, first, 1, self._replay.slowness())
        else:
            self.waiting.append(sequence)
            self._wake()

    def _advance(self, sequence: Sequence, tokens: int) -> bool:
        """Generate up to `tokens` more, and emit a chunk if one is due. Return whether the sequence leaves the rank."""
        if not sequence.generated:
            self._time("queue", max(0.0, sequence.scheduled_at - sequence.queued_at))
            self._time("prefill", max(0.0, self._loop.time() - sequence.scheduled_at))
        tokens = min(tokens, sequence.wanted - sequence.generated)
        sequence.generated += tokens
        self.counts["generated"] += tokens
        done = sequence.generated >= sequence.wanted
        if done:
            self.counts["requests"] += 1
        if done or not sequence.sent or sequence.generated - sequence.sent >= self._per_chunk:
            new, sequence.sent = sequence.generated - sequence.sent, sequence.generated
            sequence.emit(new, done)
        return done or sequence.is_aborted

    def _advance_timed(self, sequence: Sequence, due: float, tokens: int, slowness: float) -> None:
        """Generate `tokens` for a sequence with prescribed timing, and schedule its next ones.

        Fixed timing goes token by token. A curve goes chunk by chunk, at its TPOT for the requests now in flight.
        """
        if self.frozen:
            return
        if self._advance(sequence, tokens):
            self.timed -= 1
            return
        if self._replay and not self._has_fixed_timing:
            tokens = min(self._per_chunk, sequence.wanted - sequence.generated)
            due += tokens * slowness * self._replay.tpot(self.timed, due * self._speed) / self._speed
        else:
            due += self._tpot_s
        self._loop.call_at(due, self._advance_timed, sequence, due, tokens, slowness)

    def _begin_step(self, now: float) -> None:
        """Preempt sequences that no longer fit, admit waiting ones that do, and schedule the end of the step."""
        used, cost = self.used, 0.0
        while used + len(self.running) * self._per_step > self.capacity and len(self.running) > 1:
            evicted = self.running.pop()
            used, evicted.cached = used - evicted.prompt - evicted.generated, 0
            self.waiting.appendleft(evicted)
            self.counts["preemptions"] += 1
        prefill_budget = 16384
        while self.waiting and len(self.running) < self.max_batch and prefill_budget > 0:
            sequence = self.waiting[0]
            size = sequence.prompt + sequence.generated
            needed = 0 if sequence in self.received else size
            is_full = used + needed + (len(self.running) + 1) * self._per_step > self.capacity
            if is_full and (self.running or self.sending):
                break
            self.running.append(self.waiting.popleft())
            self.received.discard(sequence)
            sequence.scheduled_at = now
            used, prefill_budget = used + needed, prefill_budget - size
            cost += (size - sequence.cached) * self._prefill_s
        self.make_reservations()
        self._stepping = bool(self.running)
        if self.running:
            end = now + cost + self._step_s + self._sequence_s * len(self.running)
            self._loop.call_at(end, self._end_step, end)

    def _end_step(self, due: float) -> None:
        if self.frozen:
            return
        decoding = sum(1 for sequence in self.running if sequence.generated)
        self.counts["drafted"] += self.draft * decoding
        self.counts["accepted"] += (self._per_step - 1) * decoding
        self.running = [s for s in self.running if not self._advance(s, self._per_step if s.generated else 1)]
        self._begin_step(max(due, self._loop.time() - 0.005))
