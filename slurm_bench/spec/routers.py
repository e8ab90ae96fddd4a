"""Define the routers, which distribute requests among several workers."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import field_validator

from slurm_bench.spec import signatures
from slurm_bench.spec.base import one_of
from slurm_bench.spec.engines import Program, Version
from slurm_bench.spec.values import Count, Line, Seconds


class RouterBase(Program):
    count: Count = 1
    """The number of front ends (copies of the router), up to 64. They all run on the job's first node, and the client
    spreads its load over them.
    """
    version: Version | None = None
    """The router's release. If it is omitted, any installed release that is recent enough is used."""
    policy: Line | None = None
    """How the router chooses a worker, by the router's own name for the policy, such as `random`, `cache_aware`, or
    Dynamo's `kv`. The default is round robin.
    """
    request_timeout: Seconds = 14400
    """How long the router lets one request take. The default is 4 hours. Dynamo does not have this setting.

    Give seconds, or a time such as 90s, 20m, 2h or 1:30:00.
    """


class SGLangRouter(signatures.SGLangRouter, RouterBase, init=False):
    """sglang-router, for several workers or for SGLang's prefill and decode.

    Example:
        sb.SGLangRouter(policy="random", version="0.3.2")
    """

    kind: Literal["sglang-router"] = "sglang-router"
    """The name that selects this router in a recipe."""


class VLLMRouter(signatures.VLLMRouter, RouterBase, init=False):
    """vllm-router, for several workers, for DP ranks, or for vLLM's prefill and decode.

    Example:
        sb.VLLMRouter(policy="consistent_hash", version="0.1.14")
    """

    kind: Literal["vllm-router"] = "vllm-router"
    """The name that selects this router in a recipe."""


class Dynamo(signatures.Dynamo, RouterBase, init=False):
    """NVIDIA Dynamo's front end. The engines are started as Dynamo workers, and `policy` sets the routing mode.

    Example:
        sb.Dynamo(policy="kv", version="1.6.1", count=4)
    """

    kind: Literal["dynamo"] = "dynamo"
    """The name that selects this router in a recipe."""
    request_plane: Literal["tcp", "nats", "http"] = "tcp"
    """The transport for requests between the front end and the workers."""
    event_plane: Literal["zmq", "nats"] | None = None
    """The transport for the workers' events. The default depends on the Dynamo release."""
    kv_events: bool | None = None
    """Whether the workers publish what their KV caches hold. By default they do if the `policy` is kv."""

    @field_validator("policy")
    @classmethod
    def _with_dashes(cls, policy: str) -> str:
        return policy.replace("_", "-")


class TRTLLMRouter(signatures.TRTLLMRouter, RouterBase, init=False):
    """TensorRT-LLM's own proxy for prefill and decode, `trtllm-serve disaggregated`.

    Example:
        sb.TRTLLMRouter(policy="load_balancing", args={"max_retries": 0})
    """

    kind: Literal["trtllm-router"] = "trtllm-router"
    """The name that selects this router in a recipe."""


class Atomesh(signatures.Atomesh, RouterBase, init=False):
    """ATOM's own router.

    Example:
        sb.Atomesh(policy="random")
    """

    kind: Literal["atomesh"] = "atomesh"
    """The name that selects this router in a recipe."""


class DefaultRouter(signatures.DefaultRouter, RouterBase, init=False):
    """The engine's own router, whichever that is. A `router` without a `kind` stands for it.

    Example:
        bench.with_({"deployment.router.count": 2})
    """

    kind: Literal["default"] = "default"
    """The name that selects the engine's own router in a recipe. It may be left out."""


Router = Annotated[
    SGLangRouter | VLLMRouter | Dynamo | TRTLLMRouter | Atomesh | DefaultRouter,
    one_of(SGLangRouter, VLLMRouter, Dynamo, TRTLLMRouter, Atomesh, DefaultRouter),
]
