"""This module models SGLang's use of GPU memory, after `memory_hook.py` and the pool configurators of SGLang 1.0."""

from __future__ import annotations

import math
from collections.abc import Sequence

from slurm_bench.stack.base import as_int
from slurm_bench.stack.engines.sglang.releases import LATEST, detect_release
from slurm_bench.stack.memory.architecture import Layer, Split
from slurm_bench.stack.memory.engine import GIB, Cache, EngineMemory, as_float
from slurm_bench.stack.memory.model import Model
from slurm_bench.stack.memory.quantization import FP8

_MIB = 1 << 20
_CONTEXT_GIB = 0.6
"""What the CUDA or HIP context has taken when SGLang measures the free memory, before it loads the weights."""
_AITER_FACTOR = 0.85
_AITER_CONTEXT = 8192
"""With the aiter backend and a longer context than this, SGLang multiplies its share by `_AITER_FACTOR`."""
_SPECULATIVE_REQUESTS = 48
"""The default of max-running-requests under speculative decoding."""
_WITHOUT_WINDOW_POOL = ("gemma2", "gemma3", "gemma3_text", "exaone4")
"""The families whose sliding-window layers get as many tokens as the others."""


class SGLangMemory(EngineMemory):
    unmodelled_flags = (
        "config|offload-group-size|kt-.*|enable-paged-experts|enable-hisparse|enable-unified-memory|torchao-config"
        "|dcp-size|decode-context-parallel-size|attn-cp-size|attention-context-parallel-size|modelopt-quant"
        "|quantize-and-serve|decrypted-config-file|encoder-only|.*dwdp.*"
    )
    share_flag = "mem-fraction-static"
    size_flags = ("max-total-tokens",)
    running_flag = "max-running-requests"

    def _number(self, flag: str) -> int:
        return as_int(self.args.get(flag)) or 0

    @property
    def shards(self) -> dict[Split, int]:
        """Under DP attention, only the attention and the embedding are copied to each DP rank by default."""
        tp, width = self.workers.tp, self.workers.tp * self.workers.dp
        has_all_to_all = self.workers.moe or self.args.get("moe-a2a-backend", "none") != "none"
        return super().shards | {
            Split.MLP: self._number("moe-dense-tp-size") or width,
            Split.SHARED_EXPERTS: 1 if has_all_to_all else width,
            Split.HEAD: tp if self.args.get("enable-dp-lm-head") else width,
            Split.TOWER: 1 if self.args.get("mm-enable-dp-encoder") else tp,
        }

    def expert_growth(self, model: Model) -> float:
        return 1 + self._number("ep-num-redundant-experts") / model.architecture.experts

    @property
    def loads_mtp(self) -> bool:
        return str(self.args.get("speculative-algorithm")).upper() in ("EAGLE", "NEXTN")

    @property
    def loads_tower(self) -> bool:
        return not self.args.get("language-only") and not self.args.get("language-model-only")

    @property
    def offloaded(self) -> float:
        return (as_float(self.args.get("cpu-offload-gb")) or 0) * GIB

    @property
    def highest_share(self) -> float:
        return as_float(self.args.get("mem-fraction-static")) or 1

    @property
    def has_fixed_cache(self) -> bool:
        return bool(self._number("max-total-tokens"))

    @property
    def has_prefix_cache(self) -> bool:
        return not self.args.get("disable-radix-cache") and self.role.name != "decode"

    @property
    def _counts_draft(self) -> bool:
        """Before 0.5.14, a draft model and its KV cache came on top of the share."""
        return (detect_release(self.role) or LATEST) >= (0, 5, 14)

    def kv_bits(self, model: Model) -> float:
        is_sparse = any(layer.attention and layer.attention.is_sparse for layer in model.architecture.layers)
        is_blackwell = str(self.role.hardware.architecture).startswith("sm_10")
        if is_sparse and is_blackwell and self.args.get("kv-cache-dtype", "auto") == "auto":
            return FP8
        return super().kv_bits(model)

    def _chunk_tokens(self) -> int:
        gib = (self.total or 0) / GIB
        default = next(tokens for least, tokens in ((160, 16384), (60, 8192), (20, 4096), (0, 2048)) if gib >= least)
        return self._number("chunked-prefill-size") or default

    def _default_share(self, model: Model, total: float) -> float:
        """Return the share that leaves room for the activations and the CUDA graphs, by SGLang's rule of thumb."""
        workers, role = self.workers, self.role.name
        default_batch = 256 if total < 160 * GIB and workers.tp * workers.dp < 4 else 512
        batch = self._number("cuda-graph-max-bs") or self._number("max-running-requests") // workers.dp or default_batch
        reserved_mib = 512 + 1.5 * (2048 if role == "decode" else self._chunk_tokens()) + 128 * workers.gpus
        if role != "prefill":
            per_dp_rank = 4.5 if batch > 300 else 3
            reserved_mib += batch * (2 + (per_dp_rank * workers.dp if workers.dp > 1 else 0))
        if role != "decode":
            reserved_mib += 1536 if model.architecture.config.get("kv_lora_rank") else 512
        if total > 60 * GIB:
            reserved_mib = max(reserved_mib, 10 * 1024)
        share = 1 - reserved_mib * _MIB / total
        vision = model.architecture.config.get("vision_config")
        if not vision or not self.loads_tower or role == "decode":
            return share
        layers, width = as_int(vision.get("num_hidden_layers")) or 24, as_int(vision.get("hidden_size")) or 1024
        return share * 0.95 * min(max(1.1 - 0.1 * layers * width**2 / (24 * 1024**2), 0.8), 1.05)

    @property
    def most_running(self) -> int | None:
        return self._number(self.running_flag) // self.workers.dp or None

    def share(self, model: Model) -> float | None:
        return self.total and (as_float(self.args.get(self.share_flag)) or self._default_share(model, self.total))

    def _share(self, model: Model, total: float) -> float:
        given = as_float(self.args.get("mem-fraction-static"))
        backend = self.args.get("attention-backend") or ("aiter" if self.role.hardware.vendor == "amd" else None)
        is_long = (self._number("context-length") or model.architecture.context) > _AITER_CONTEXT
        is_honoured = given and self.role.has_variable("SGLANG_AITER_HONOR_EXPLICIT_MEM_FRACTION")
        factor = _AITER_FACTOR if backend == "aiter" and is_long and not is_honoured else 1
        return factor * (given or self._default_share(model, total))

    def pool(self, model: Model, weights: float, draft_weights: float) -> float:
        if self.has_fixed_cache and not self.total:
            return math.inf
        total = self._gpu_memory("max-total-tokens")
        free = total - _CONTEXT_GIB * GIB - self._communication
        return self._share(model, total) * free - weights - (draft_weights if self._counts_draft else 0)

    def _state_pool(self, per_request: float, pool: float) -> tuple[float, float]:
        """Return the bytes that a hybrid model's states take from the pool, and how many requests they serve."""
        has_radix_cache = self.has_prefix_cache
        slots_per_request = 1
        if has_radix_cache:
            strategy = self.args.get("mamba-radix-cache-strategy") or self.args.get("mamba-scheduler-strategy")
            slots_per_request = 3 if strategy == "no_buffer" or self.args.get("disable-overlap-schedule") else 5
        running = self._number("max-running-requests") or (_SPECULATIVE_REQUESTS if self.draft_tokens else 0)
        # Verifying a draft keeps one more state for each of a request's draft tokens.
        per_slot = per_request * (1 + (self.draft_tokens + 1 if self.draft_tokens else 0) / slots_per_request)
        slots: float = (self._number("max-mamba-cache-size") or (0 if has_radix_cache else running)) // self.workers.dp
        if not slots and math.isinf(pool):
            return 0, math.inf
        if not slots:
            ratio = as_float(self.args.get("mamba-full-memory-ratio")) or 0.9
            slots = pool * ratio / (1 + ratio) // per_slot
        return slots * per_slot, slots // slots_per_request

    def cache(self, model: Model, layers: Sequence[Layer], draft_layers: Sequence[Layer], pool: float) -> Cache:
        every_layer = [*layers, *draft_layers] if self._counts_draft else layers
        attentions = [layer.attention for layer in every_layer if layer.attention]
        pool, most_requests = max(pool, 0), math.inf
        if states := [layer.state for layer in layers if layer.state]:
            dtype = self.args.get("mamba-ssm-dtype") or model.architecture.config.get("mamba_ssm_dtype", "float32")
            taken, most_requests = self._state_pool(sum(self._state_bytes(state, dtype) for state in states), pool)
            pool -= taken
        windowed = [attention for attention in attentions if attention.window]
        is_split = model.architecture.config.model_type not in _WITHOUT_WINDOW_POOL and len(windowed) < len(attentions)
        if not is_split or self.args.get("disable-hybrid-swa-memory"):
            windowed = []
        window = max((attention.window or 0 for attention in windowed), default=0)
        window_bytes = sum(self.token_bytes(model, attention) for attention in windowed)
        token_bytes = sum(self.token_bytes(model, attention) for attention in attentions) - window_bytes
        ratio = as_float(self.args.get("swa-full-tokens-ratio")) or 0.8
        running = self._number("max-running-requests") // self.workers.dp
        if window and running and self.args.get("disable-radix-cache"):  # The window's pool is then sized for these.
            pool -= (running * window + 2 * self._chunk_tokens()) * window_bytes
            window, window_bytes, most_requests = 0, 0, running
        fitting = max(pool, 0) / max(token_bytes + ratio * window_bytes, 1)
        page = self._number("page-size") or 1
        tokens = int(min(fitting, self._number("max-total-tokens") or math.inf)) // page * page

        def requests(length: int) -> float:
            in_window_pool = ratio * tokens / min(length, window) if window else math.inf
            return min(tokens / (math.ceil(length / page) * page), in_window_pool, most_requests)

        return Cache(tokens, requests)
