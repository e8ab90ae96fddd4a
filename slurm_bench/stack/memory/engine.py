"""The interface through which an engine says how it shards a model's weights, and how it sizes its KV cache."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from slurm_bench.stack.base import Role, as_int
from slurm_bench.stack.hardware import largest_memory_gib, usable_memory_gib
from slurm_bench.stack.memory.architecture import Attention, Layer, Split, State
from slurm_bench.stack.memory.families import NotUnderstood
from slurm_bench.stack.memory.model import Model
from slurm_bench.stack.memory.quantization import FP8, NVFP4

GIB = 1 << 30
_COMMUNICATION_GIB = {"nvidia": 1.8, "amd": 4.0}
"""What NCCL or RCCL, and the engine's own all-reduce, take on each GPU under tensor or data parallelism."""
_KV_BITS = {
    **dict.fromkeys(("fp8", "fp8_e4m3", "fp8_e5m2", "fp8_ds_mla"), FP8),
    **dict.fromkeys(("bf16", "bfloat16", "float16"), 16.0),
    **dict.fromkeys(("nvfp4", "fp4_e2m1"), NVFP4),
}
_SPARSE_FP8_EXTRA_BYTES = 80
"""Sparse MLA's FP8 format on NVIDIA keeps the rotary part in 16 bits, and has scales: 656 bytes in place of 576."""
_PLAIN_LOAD_FORMATS = re.compile("auto|dummy|pt|npcache|hf|mistral|layered|.*(tensor|streamer|sharded).*")
"""The load formats that put the checkpoint's weights on the GPU as they are, and within the engine's share."""
_MEMORY_FLAGS = re.compile(r"(?!.*(kv|cache)).*(offload|quant(?!ization$)).*|.*weight.(cache|daemon).*")
_MEMORY_VARIABLES = re.compile("OFFLOAD|MANAGED|UNIFIED_MEM|XNACK|REQUANT|INT4_WEIGHT|MLA_DISABLE|LD_PRELOAD")
"""Flags and variables with which weights may be kept outside the GPU, or in another format than the checkpoint's."""


def _with_dashes(name: re.Match[str]) -> str:
    return name[0].replace("_", "-")


def as_float(value: object) -> float | None:
    """Return a flag's value as a number, or None if it is not a positive and finite one."""
    try:
        number = float(str(value))
    except ValueError:
        return None
    return number if 0 < number < math.inf else None


@dataclass(frozen=True)
class Cache:
    """The KV cache of one DP rank."""

    tokens: int
    requests: Callable[[int], float]
    """Returns how many requests of a length the cache holds at once."""
    problem: str = ""
    """Why a cache of the size that a flag asks for cannot be allocated."""


class EngineMemory:
    """How one role uses its GPUs' memory. This base class serves an engine whose KV cache is not modelled.

    A method raises `NotUnderstood` for a setting whose effect is unknown.
    """

    unmodelled_flags = "config|extra.llm.api.options|.*(offload|quant|dwdp|cp.size|context.parallel).*"
    """A pattern of the flags that change the memory in a way that is not modelled."""
    share_flag = ""
    """The flag that sets the engine's share of each GPU's memory."""
    size_flags: tuple[str, ...] = ()
    """The flags that fix the KV cache's size."""
    running_flag = ""
    """The flag that limits how many requests run at once."""

    def __init__(self, role: Role, draft_tokens: int, overrides: Mapping[str, Any] | None) -> None:
        self.role = role
        self.args = {re.sub(r"^[^.]*", _with_dashes, flag): value for flag, value in role.args.items()}
        self.workers = role.workers
        self.draft_tokens = draft_tokens
        self.overrides = overrides or {}
        """The values that replace those of config.json."""
        gib = usable_memory_gib(role.deployment.hardware or "", role.hardware)
        self.total = gib * GIB if gib else None
        """The memory of one GPU as the engine sees it, or None if that is unknown, as on a CPU."""

    def check_flags(self) -> None:
        for flag, value in self.args.items():
            if value and re.fullmatch(self.unmodelled_flags, flag):
                raise NotUnderstood(f"fit does not know how {flag} changes the memory.")
        if not _PLAIN_LOAD_FORMATS.fullmatch(load_format := str(self.args.get("load-format") or "auto")):
            raise NotUnderstood(f"fit does not know how `load-format: {load_format}` changes the memory.")

    # The weights
    @property
    def shards(self) -> dict[Split, int]:
        """The number of GPUs over which each group of weights is split."""
        return dict.fromkeys(Split, self.workers.tp) | {Split.EXPERTS: self.workers.tp * self.workers.dp}

    @property
    def dtype_bytes(self) -> int:
        """The size of an unquantized weight. Unless told otherwise, engines load a float32 checkpoint in 16 bits."""
        return 4 if self.args.get("dtype") in ("float", "float32") else 2

    def online_bits(self, model: Model) -> float | None:
        """Return the bits to which the engine quantizes the linear layers while it loads them, if it does."""
        method, stored = str(self.args.get("quantization") or self.args.get("-q") or ""), model.quantization.fewest_bits
        if not method or (stored and (stored < FP8 or not re.search("fp4|int4|w4", method))):
            return None
        if not stored and re.fullmatch(r"(w8a8_|ptpc_|mx)?fp8(_per_\w+)?", method):
            return FP8
        raise NotUnderstood(f"fit does not know how `quantization: {method}` changes this checkpoint's weights.")

    def expert_growth(self, model: Model) -> float:
        """Return the size of the loaded experts over their stored size, which padding and redundant experts raise."""
        return 1

    @property
    def loads_mtp(self) -> bool:
        """True if the engine speculates with the model's own multi-token prediction layers."""
        return False

    @property
    def loads_tower(self) -> bool:
        return True

    @property
    def offloaded(self) -> float:
        """The bytes of each GPU's weights that stay in the host's memory."""
        return 0

    def stages(self, layers: int) -> list[range]:
        """Return the layers of each pipeline stage. The stages before the last take any remainder."""
        count = self.workers.pp
        sizes = [layers // count + (1 if 0 < count - 1 - stage <= layers % count else 0) for stage in range(count)]
        return [range(sum(sizes[:stage]), sum(sizes[: stage + 1])) for stage in range(count)]

    # The limits on which a refusal rests
    @property
    def highest_share(self) -> float:
        """A share of the GPU's memory that the weights and the KV cache together certainly cannot exceed."""
        return 1

    @property
    def certain_limit(self) -> float | None:
        """The bytes that the weights and the KV cache certainly cannot exceed, or None if nothing is certain."""
        role = self.role
        variables = [name for name in {**role.cluster.env, **role.env} if role.has_variable(name)]
        flags = [flag for flag, value in self.args.items() if value]
        if any(map(_MEMORY_FLAGS.fullmatch, flags)) or any(map(_MEMORY_VARIABLES.search, variables)):
            return None
        if self.overrides or role.setup or any("config.json" in mount for mount in role.mounts):
            return None
        gib = largest_memory_gib(role.deployment.hardware or "", role.hardware)
        return gib * GIB * self.highest_share if gib else None

    @property
    def certain_context(self) -> int:
        """`required_context`, where the recipe states it and it cannot be otherwise."""
        return 0

    # The KV cache
    def required_context(self, model: Model) -> int:
        """Return the length of which the KV cache must hold one request, or the engine does not start."""
        return 0

    @property
    def has_prefix_cache(self) -> bool:
        return False

    @property
    def has_fixed_cache(self) -> bool:
        """True if a flag, and not the free memory, may decide the size of the KV cache."""
        return False

    @property
    def most_running(self) -> int | None:
        """The number of requests that the recipe lets one DP rank run at once, or None if it sets no limit."""
        return as_int(self.args.get(self.running_flag)) or None

    def share(self, model: Model) -> float | None:
        """Return the value of `share_flag` or its default, or None if no share decides the size of the pool."""
        return None

    def pool(self, model: Model, weights: float, draft_weights: float) -> float:
        """Return the bytes that a GPU has left for the KV cache, which may be negative or infinite."""
        raise NotUnderstood(f"fit does not know how {self.role.deployment.engine.kind} sizes its KV cache.")

    def cache(self, model: Model, layers: Sequence[Layer], draft_layers: Sequence[Layer], pool: float) -> Cache:
        """Return the KV cache that a pipeline stage with these layers makes of its pool."""
        raise NotImplementedError

    def _gpu_memory(self, flag: str) -> float:
        """Return `total`. If it is unknown, raise `NotUnderstood`, naming the flag that fixes the cache's size."""
        if self.total:
            return self.total
        if self.role.hardware.vendor == "none":
            raise NotUnderstood(f"On a CPU, the KV cache's size is known only if {flag} sets it.")
        raise NotUnderstood(f"The GPU type {self.role.deployment.hardware} has no memory_gb in the cluster file.")

    @property
    def _communication(self) -> float:
        has_collectives = self.workers.tp * self.workers.dp > 1
        return _COMMUNICATION_GIB.get(self.role.hardware.vendor, 0) * GIB if has_collectives else 0

    def kv_bits(self, model: Model) -> float:
        dtype = str(self.args.get("kv-cache-dtype") or "auto")
        if dtype == "auto":
            return model.quantization.kv_bits or 8 * self.dtype_bytes
        if dtype not in _KV_BITS:
            raise NotUnderstood(f"fit does not know the size of a KV cache in {dtype}.")
        return _KV_BITS[dtype]

    def token_bytes(self, model: Model, attention: Attention) -> float:
        """Return what one token takes in one layer, on one GPU. A GPU holds at least one whole KV head."""
        bits = self.kv_bits(model)
        is_packed = attention.is_sparse and bits == FP8 and self.role.hardware.vendor == "nvidia"
        extra = attention.index_bytes + (_SPARSE_FP8_EXTRA_BYTES if is_packed else 0)
        return math.ceil(attention.heads / self.workers.tp) * attention.values * bits / 8 + extra

    def _state_bytes(self, state: State, recurrent_dtype: object) -> float:
        """Return what one request takes in one Mamba or linear-attention layer, on one GPU."""
        recurrent_bytes = 4 if recurrent_dtype == "float32" else 2
        return (state.convolution * self.dtype_bytes + state.recurrent * recurrent_bytes) / self.workers.tp
