"""Define the backends that transfer the KV cache from prefill to decode, and those that dispatch tokens to experts."""

from __future__ import annotations

from typing import Annotated, Literal

from slurm_bench.spec import signatures
from slurm_bench.spec.base import Spec, one_of
from slurm_bench.spec.values import Count, Line, Seconds, Tokens


class TransferBase(Spec):
    kind: str
    timeout: Seconds = 3600
    """For SGLang: how long a prefill worker and a decode worker wait for each other during one request. The default is
    1 hour.

    Give seconds, or a time such as 90s, 20m, 2h or 1:30:00.
    """


class MoRI(signatures.MoRI, TransferBase, init=False):
    """KV transfer with MoRI-IO, on AMD GPUs.

    Example:
        sb.MoRI(queue_pairs=8)
    """

    kind: Literal["mori"] = "mori"
    """The name that selects this transfer backend in a recipe."""
    queue_pairs: Count = 4
    """The number of RDMA queue pairs that each transfer uses."""
    threads: Count = 4
    """The number of MoRI's transfer threads."""
    read_mode: bool = True
    """For vLLM: if true, decode reads the KV cache from prefill. If false, prefill writes the cache to decode."""


class NIXL(signatures.NIXL, TransferBase, init=False):
    """KV transfer with NIXL.

    Example:
        sb.Disaggregated(model="Qwen/Qwen3-8B", engine=sb.VLLM(), transfer=sb.NIXL())
    """

    kind: Literal["nixl"] = "nixl"
    """The name that selects this transfer backend in a recipe."""


class Mooncake(signatures.Mooncake, TransferBase, init=False):
    """KV transfer with Mooncake.

    Example:
        sb.Disaggregated(model="Qwen/Qwen3-8B", engine=sb.SGLang(), transfer=sb.Mooncake())
    """

    kind: Literal["mooncake"] = "mooncake"
    """The name that selects this transfer backend in a recipe."""


class UCX(signatures.UCX, TransferBase, init=False):
    """KV transfer with UCX, in TensorRT-LLM.

    Example:
        sb.Disaggregated(model="Qwen/Qwen3-8B", engine=sb.TRTLLM(), transfer=sb.UCX())
    """

    kind: Literal["ucx"] = "ucx"
    """The name that selects this transfer backend in a recipe."""


class MoEBase(Spec):
    kind: str
    max_tokens_per_rank: Tokens | None = None
    """For SGLang: the size of each rank's dispatch buffer, in tokens.

    For decode, the default is the sweep's highest concurrency ÷ `dp` × (draft steps + 1). For other roles it is 8,192,
    or `chunked-prefill-size` ÷ `dp` if that is more.
    """


class MoRIMoE(signatures.MoRIMoE, MoEBase, init=False):
    """Expert dispatch with MoRI-EP, on AMD GPUs. `moe="mori"` is short for it.

    Example:
        sb.Workers(dp=8, ep=8, moe=sb.MoRIMoE(max_tokens_per_rank=512))
    """

    kind: Literal["mori"] = "mori"
    """The name that selects this MoE backend in a recipe."""
    mode: Literal["high_throughput", "low_latency"] | None = None
    """For vLLM: which dispatch kernels to use. The default is high_throughput for prefill, else low_latency."""


class MegaMoE(signatures.MegaMoE, MoEBase, init=False):
    """The fused MegaMoE kernel. It needs expert parallelism.

    Example:
        sb.Workers(dp=2, ep=2, moe=sb.MegaMoE())
    """

    kind: Literal["megamoe"] = "megamoe"
    """The name that selects this MoE backend in a recipe."""
    backend: Line | None = None
    """For vLLM: the `moe_backend`. The default is deep_gemm_mega_moe on NVIDIA and aiter_mega_moe on AMD."""


class DeepEP(signatures.DeepEP, MoEBase, init=False):
    """Expert dispatch with DeepEP.

    Example:
        sb.Workers(dp=16, ep=16, moe=sb.DeepEP(mode="low_latency"))
    """

    kind: Literal["deepep"] = "deepep"
    """The name that selects this MoE backend in a recipe."""
    mode: Literal["high_throughput", "low_latency"] | None = None
    """Which dispatch kernels to use. The default is high_throughput for prefill and low_latency for decode."""


Transfer = Annotated[MoRI | NIXL | Mooncake | UCX, one_of(MoRI, NIXL, Mooncake, UCX)]
MoE = Annotated[MoRIMoE | MegaMoE | DeepEP, one_of(MoRIMoE, MegaMoE, DeepEP)]
