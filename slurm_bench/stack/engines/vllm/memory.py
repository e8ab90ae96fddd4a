"""This module models vLLM's use of GPU memory, after `gpu_worker.py` and `kv_cache_utils.py` of vLLM 0.31."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence

from slurm_bench.stack.base import as_int
from slurm_bench.stack.engines.vllm import context, flags
from slurm_bench.stack.engines.vllm.releases import detect_release
from slurm_bench.stack.memory.architecture import Attention, Layer, Split, State
from slurm_bench.stack.memory.engine import GIB, Cache, EngineMemory, as_float
from slurm_bench.stack.memory.model import Model

_GRAPHS_COUNTED_SINCE = (0, 21)
"""From this release, the CUDA graphs come out of the share, whose default is 0.92 in place of 0.9."""
_GRAPHS_GIB = 1.0
_LIBRARIES_GIB = 0.5
"""What the profiling run leaves behind outside PyTorch's allocator, such as cuBLAS's workspace."""
_BYTES_PER_LOGIT = 13
"""What the sampler's profiling run takes for each sequence and each token of the vocabulary."""
_EARLIER_BYTES_PER_LOGIT = 35
_LEAN_SAMPLER_SINCE = (0, 17)
"""Logs of earlier releases show a larger overhead, which `_EARLIER_BYTES_PER_LOGIT` stands for."""
_BATCHES_IN_FLIGHT = 2
_ANY_CONTEXT = 8192
"""The context that is assumed if neither the recipe nor config.json gives one."""


def _round_up(value: float, step: int) -> int:
    return math.ceil(value / step) * step


def _as_bytes(value: object) -> float | None:
    """Return a size such as 256M. As in vLLM, a capital is a power of 1,024, and a small letter one of 1,000."""
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgtKMGT]?)", str(value))):
        return None
    power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
    return float(match[1]) * math.pow(1024 if match[2].isupper() else 1000, power)


class VLLMMemory(EngineMemory):
    unmodelled_flags = (
        "config|hf-config-path|offload-group-size|quantization-config.*|kv-cache-dtype-skip-layers|.*hisparse.*"
        "|prefill-context-parallel-size|-pcp|engram-config.*|worker-cls|model-class-overrides.*|mm-encoder-only"
    )
    share_flag = "gpu-memory-utilization"
    size_flags = ("kv-cache-memory-bytes", "num-gpu-blocks-override")
    running_flag = "max-num-seqs"

    def _number(self, flag: str) -> int:
        return as_int(self.args.get(flag)) or 0

    def _is_at_least(self, release: tuple[int, int]) -> bool:
        """Return whether the role runs this release or a later one. An unknown release counts as recent."""
        return (detect_release(self.role) or release) >= release

    def _is_on(self, switch: str) -> bool:
        return bool(flags.switch_state(self.args, switch))

    @property
    def shards(self) -> dict[Split, int]:
        return super().shards | ({Split.TOWER: 1} if self.args.get("mm-encoder-tp-mode") == "data" else {})

    def expert_growth(self, model: Model) -> float:
        shape, workers = model.architecture, self.workers
        redundant = as_int(flags.json_value(self.args, "eplb-config").get("num_redundant_experts")) or 0
        growth = 1 + redundant / shape.experts if self._is_on("enable-eplb") else 1
        if not model.quantization.only_experts:
            return growth
        # The MXFP4 kernels pad each GPU's slice of an expert to whole tiles.
        width = shape.expert_width / (1 if workers.ep > 1 else workers.tp * workers.dp)
        padded_width = _round_up(width, 256 if self.role.hardware.vendor == "amd" else 128)
        return growth * padded_width / width * _round_up(shape.hidden, 256) / shape.hidden

    @property
    def loads_mtp(self) -> bool:
        method = flags.json_value(self.args, "speculative-config").get("method") or self.args.get("spec-method")
        return "mtp" in str(method)

    @property
    def loads_tower(self) -> bool:
        limits = flags.json_value(self.args, "limit-mm-per-prompt")
        return not self._is_on("language-model-only") and not (limits.get("image") == 0 and not any(limits.values()))

    @property
    def offloaded(self) -> float:
        return (as_float(self.args.get("cpu-offload-gb")) or 0) * GIB

    @property
    def _counts_graphs(self) -> bool:
        return self._is_at_least(_GRAPHS_COUNTED_SINCE)

    @property
    def _fixed_pool(self) -> float | None:
        if self.role.hardware.vendor == "none":
            space = {**self.role.cluster.env, **self.role.env}.get("VLLM_CPU_KVCACHE_SPACE")
            if gib := as_float(space):
                return gib * GIB
        return _as_bytes(self.args.get("kv-cache-memory-bytes"))

    @property
    def has_fixed_cache(self) -> bool:
        return bool(self._fixed_pool or self._number("num-gpu-blocks-override"))

    @property
    def has_prefix_cache(self) -> bool:
        return flags.switch_state(self.args, "enable-prefix-caching") is not False

    @property
    def certain_context(self) -> int:
        return 0 if self.has_fixed_cache else self._number("max-model-len")

    @property
    def _given_share(self) -> float | None:
        return as_float(self.args.get(self.share_flag) or self.args.get("device-memory-utilization"))

    @property
    def _share(self) -> float:
        return self._given_share or (0.92 if self._counts_graphs else 0.9)

    def share(self, model: Model) -> float | None:
        return self._share if self.total and not self._fixed_pool else None

    @property
    def highest_share(self) -> float:
        return 1 if self.has_fixed_cache else self._given_share or 1

    def required_context(self, model: Model) -> int:
        if str(self.args.get("max-model-len")) in ("-1", "auto"):  # vLLM then shortens the context to fit the cache.
            return 0
        derived = context.longest(model.architecture.config.values, detect_release(self.role))
        return self._number("max-model-len") or derived or 0

    @property
    def _batch_tokens(self) -> int:
        gib = (self.total or 0) / GIB
        default = 16384 if gib >= 160 else 8192
        return self._number("max-num-batched-tokens") or (default if gib >= 70 else 2048)

    def _overhead(self, model: Model) -> float:
        """Return what vLLM's profiling run finds in use beside the weights."""
        shape = model.architecture
        sequences = self._number("max-num-seqs") or (1024 if (self.total or 0) >= 70 * GIB else 256)
        logit_bytes = _BYTES_PER_LOGIT if self._is_at_least(_LEAN_SAMPLER_SINCE) else _EARLIER_BYTES_PER_LOGIT
        sampler = min(sequences, self._batch_tokens) * shape.vocabulary * logit_bytes
        # The peak of a forward pass is in an MLP. Under DP, the experts get the tokens of all ranks.
        values = 4 * shape.hidden + 3 * shape.mlp_width / self.workers.tp
        if shape.experts:
            values += self.workers.dp * (as_int(shape.config.get("num_experts_per_tok")) or 8) * shape.hidden
        forward = self._batch_tokens * values * self.dtype_bytes
        graphs = _GRAPHS_GIB if self._counts_graphs and not self._is_on("enforce-eager") else 0
        return max(sampler, forward) + self._communication + (_LIBRARIES_GIB + graphs) * GIB

    def pool(self, model: Model, weights: float, draft_weights: float) -> float:
        in_use = weights + draft_weights + self._overhead(model)
        if fixed := self._fixed_pool:
            return fixed if not self.total or in_use + fixed <= self.total else min(self.total - in_use - fixed, 0)
        if self.has_fixed_cache and not self.total:
            return math.inf
        return self._share * self._gpu_memory("kv-cache-memory-bytes") - in_use

    def token_bytes(self, model: Model, attention: Attention) -> float:
        context_parallel = self._number("decode-context-parallel-size") or self._number("-dcp") or 1
        return super().token_bytes(model, attention) / context_parallel

    def cache(self, model: Model, layers: Sequence[Layer], draft_layers: Sequence[Layer], pool: float) -> Cache:
        every_layer = [*layers, *draft_layers]
        attentions = [layer.attention for layer in every_layer if layer.attention]
        states = [layer.state for layer in every_layer if layer.state]
        by_window: dict[int | None, list[float]] = {}
        for attention in attentions:
            window = None if self._is_on("disable-hybrid-kv-cache-manager") else attention.window
            by_window.setdefault(window, []).append(self.token_bytes(model, attention))
        per_token = {window: sum(sizes) / len(sizes) for window, sizes in by_window.items()}
        counts = Counter({window: len(sizes) for window, sizes in by_window.items()})
        # vLLM puts the layers of each kind into groups of one size, and pads the last group.
        sizes = [*counts.values(), *([len(states)] if states else [])]
        group = max(sizes) if max(sizes) < 1.5 * min(sizes) else min(sizes)
        block = self._block_tokens(attentions)
        widest = max(per_token.values(), default=1)
        if states:  # A block grows until it holds one layer's state.
            block = _round_up(self._layer_state_bytes(model, states[0]) / widest, block)
        block_bytes = group * block * widest
        blocks = self._number("num-gpu-blocks-override") or int(max(pool, 0) // block_bytes)
        state_blocks = math.ceil(len(states) / group) * ((2 if self.has_prefix_cache else 1) + self.draft_tokens)

        def requests(length: int, in_flight: int = 0) -> float:
            needed = float(state_blocks)
            for window, count in counts.items():
                held = math.ceil(min(window - 1 + in_flight, length) / block) + 1 if window else -(-length // block)
                needed += math.ceil(count / group) * held * per_token[window] / widest
            return blocks / needed

        longest = self.required_context(model) or model.architecture.context or _ANY_CONTEXT
        if problem := self._oversize(pool, blocks * block_bytes):
            return Cache(0, lambda length: 0, problem)
        return Cache(int(requests(longest, _BATCHES_IN_FLIGHT * self._batch_tokens) * longest), requests)

    def _oversize(self, pool: float, size: float) -> str:
        """Return a sentence if a flag asks for a larger cache than the weights leave room for on the whole GPU."""
        if not self.total or not self.has_fixed_cache:
            return ""
        if fixed := self._fixed_pool:  # A pool below 0 is then the memory that is missing.
            flag, size, free = "kv-cache-memory-bytes", fixed, fixed + min(pool, 0)
        else:
            flag, free = "num-gpu-blocks-override", pool + (1 - self._share) * self.total
        if not 0 < free < size:
            return ""
        return f"Its {flag} asks for {size / GIB:,.1f} GiB of each GPU, and only about {free / GIB:,.1f} GiB are free."

    def _block_tokens(self, attentions: Sequence[Attention]) -> int:
        is_cpu = self.role.hardware.vendor == "none" and not any(attention.is_latent for attention in attentions)
        return self._number("block-size") or (128 if is_cpu else 16)

    def _layer_state_bytes(self, model: Model, state: State) -> float:
        dtype = self.args.get("mamba-ssm-cache-dtype") or "auto"
        return self._state_bytes(state, model.architecture.config.get("mamba_ssm_dtype") if dtype == "auto" else dtype)
