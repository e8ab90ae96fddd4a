"""How the KV cache moves from prefill to decode, and how tokens reach their experts."""

from __future__ import annotations

from typing import Annotated, Literal

from slurm_bench.spec.base import Spec, one_of
from slurm_bench.spec.values import Count, Line, Seconds


class TransferBase(Spec):
    kind: str
    timeout: Seconds = 3600
    """How long SGLang's prefill and decode wait for each other's side of a request."""


class MoRI(TransferBase):
    """KV transfer with MoRI-IO, on AMD GPUs.

    Example:
        sb.MoRI(queue_pairs=8)
    """

    kind: Literal["mori"] = "mori"
    queue_pairs: Count = 4
    threads: Count = 4
    read_mode: bool = True
    """In vLLM: decode reads the cache, instead of prefill writing it."""


class NIXL(TransferBase):
    """KV transfer with NIXL.

    Example:
        sb.Disaggregated(model="Qwen/Qwen3-8B", engine=sb.VLLM(), transfer=sb.NIXL())
    """

    kind: Literal["nixl"] = "nixl"


class Mooncake(TransferBase):
    """KV transfer with Mooncake.

    Example:
        sb.Disaggregated(model="Qwen/Qwen3-8B", engine=sb.SGLang(), transfer=sb.Mooncake())
    """

    kind: Literal["mooncake"] = "mooncake"


class UCX(TransferBase):
    """KV transfer with UCX, in TensorRT-LLM.

    Example:
        sb.Disaggregated(model="Qwen/Qwen3-8B", engine=sb.TRTLLM(), transfer=sb.UCX())
    """

    kind: Literal["ucx"] = "ucx"


class MoEBase(Spec):
    kind: str
    max_tokens_per_rank: Count | None = None
    """The size of SGLang's dispatch buffer. By default it is derived from the role and the whole sweep."""


class MoRIMoE(MoEBase):
    """Expert dispatch with MoRI-EP, on AMD GPUs. `moe="mori"` is short for it.

    Example:
        sb.Workers(dp=8, ep=8, moe=sb.MoRIMoE(max_tokens_per_rank=512))
    """

    kind: Literal["mori"] = "mori"
    mode: Literal["high_throughput", "low_latency"] | None = None
    """vLLM's kernels. By default high_throughput for prefill, else low_latency."""


class MegaMoE(MoEBase):
    """The fused MegaMoE kernel. It needs expert parallelism.

    Example:
        sb.Workers(dp=2, ep=2, moe=sb.MegaMoE())
    """

    kind: Literal["megamoe"] = "megamoe"
    backend: Line | None = None
    """vLLM's `moe_backend`. By default deep_gemm_mega_moe on NVIDIA and aiter_mega_moe on AMD."""


class DeepEP(MoEBase):
    """Expert dispatch with DeepEP.

    Example:
        sb.Workers(dp=16, ep=16, moe=sb.DeepEP(mode="low_latency"))
    """

    kind: Literal["deepep"] = "deepep"
    mode: Literal["high_throughput", "low_latency"] | None = None
    """By default high_throughput for prefill and low_latency for decode."""


Transfer = Annotated[MoRI | NIXL | Mooncake | UCX, one_of(MoRI, NIXL, Mooncake, UCX)]
MoE = Annotated[MoRIMoE | MegaMoE | DeepEP, one_of(MoRIMoE, MegaMoE, DeepEP)]
