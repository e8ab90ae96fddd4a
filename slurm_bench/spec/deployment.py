"""Define a deployment: a model, an engine, and the workers that serve the model."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BeforeValidator

from slurm_bench.errors import FieldError, FieldPath, UnknownField, suggest
from slurm_bench.spec import signatures
from slurm_bench.spec.backends import MoE, Transfer
from slurm_bench.spec.base import Spec
from slurm_bench.spec.engines import Command, Engine, Mounts, Setup
from slurm_bench.spec.routers import Router
from slurm_bench.spec.services import Services
from slurm_bench.spec.values import EMPTY, Args, Count, Env, Line, Location, require_number

HardwareName = Annotated[Line, AfterValidator(lambda name: name.strip().lower())]


class Workers(signatures.Workers, Spec, init=False):
    """The workers of one role. Each uses tp × dp × pp GPUs, and may span nodes.

    Example:
        sb.Workers(count=2, dp=8, ep=8, moe="mori")  # two DEP8 workers
    """

    _section: ClassVar[str] = "deployment.workers"

    count: Count = 1
    """The number of workers. Each is a separate server, and small workers share a node."""
    tp: Count = 1
    """The tensor-parallel size of one worker, or of one DP rank if `dp` is above 1."""
    dp: Count = 1
    """The number of data-parallel attention ranks inside one worker."""
    pp: Count = 1
    """The pipeline-parallel size of one worker."""
    ep: Count = 1
    """The expert-parallel size of one worker. It adds no GPUs: "DEP8" is `dp: 8, ep: 8` in every engine."""
    moe: MoE | None = None
    """The backend that dispatches tokens to experts: `mori`, `megamoe` or `deepep`. By default the engine chooses.

    Give its name, or a mapping with its `kind` and its settings. It needs `ep` above 1. TensorRT-LLM and ATOM take
    their backend in `args` and `env` instead.
    """
    image: Location | None = None
    """The container image of this role, which replaces the engine's `image`."""
    args: Args = EMPTY
    """Engine flags for this role, which are merged over the engine's `args`."""
    env: Env = EMPTY
    """Environment variables for this role, which are merged over the engine's `env`."""
    mounts: Mounts = ()
    """Mounts for this role, which are added to the engine's `mounts`."""
    setup: Setup = ()
    """Shell lines for this role, which run after the engine's `setup`."""
    wrapper: Command | None = None
    """The command that starts this role's workers, which replaces the engine's `wrapper`."""

    @property
    def gpus(self) -> int:
        """The number of GPUs of one worker."""
        return require_number("tp", self.tp) * require_number("dp", self.dp) * require_number("pp", self.pp)


class DeploymentBase(Spec):
    _section: ClassVar[str] = "deployment"

    model: Location
    """The model to serve: a Hugging Face name, a path on the nodes, or an alias from the cluster's `models`."""
    hardware: HardwareName | None = None
    """The GPU type, such as mi355x or h100, or `cpu`. The default is the cluster's `hardware`."""
    precision: Line | None = None
    """The model's precision, such as fp8. It is only a label for exports, and changes nothing that runs."""
    model_prefix: Line | None = None
    """InferenceX's short name for the model, such as dsr1. It is only a label for exports."""
    engine: Engine
    """The inference engine, with the image and flags that all workers share: `vllm`, `sglang`, `trtllm`, `atom` or
    `custom`. Give its name, or a mapping with its `kind` and its settings.
    """
    router: Router | None = None
    """The router in front of the workers: `sglang-router`, `vllm-router`, `dynamo`, `trtllm-router` or `atomesh`.

    Give its name, or a mapping with its settings. A mapping without a `kind`, such as `{count: 2}`, configures the
    engine's own router. By default several workers get the engine's own router, and a single worker gets none.
    """
    services: Services = EMPTY
    """Side processes that the workers need, such as a KV store, by name."""
    head_node: bool = False
    """Add a node to the job for the front ends, the services and the client, and keep the workers off it. Its GPUs
    count in costs, but not in metrics per GPU.
    """


class Aggregated(signatures.Aggregated, DeploymentBase, init=False):
    """A deployment in which every worker does both prefill and decode.

    Example:
        sb.Aggregated(model="Qwen/Qwen3-8B", hardware="h100", engine=sb.VLLM(), workers=sb.Workers(tp=2))
    """

    workers: Workers = Workers()
    """The number of workers and their parallelism. The default is one worker on one GPU."""

    @property
    def roles(self) -> dict[str, Workers]:
        """The workers of each role, keyed by the name of the role's field."""
        return {"workers": self.workers}


class Disaggregated(signatures.Disaggregated, DeploymentBase, init=False):
    """A deployment with separate prefill workers and decode workers, behind a router.

    Example:
        sb.Disaggregated(model="deepseek-ai/DeepSeek-R1", hardware="mi355x", engine=sb.SGLang(),
                         prefill=sb.Workers(tp=8), decode=sb.Workers(count=2, tp=8), transfer=sb.MoRI())
    """

    prefill: Workers = Workers()
    """The workers that process the prompts, and their parallelism."""
    decode: Workers = Workers()
    """The workers that generate the output tokens, and their parallelism."""
    transfer: Transfer | None = None
    """The backend that moves the KV cache from prefill to decode: `mori`, `nixl`, `mooncake` or `ucx`.

    Give its name, or a mapping with its `kind` and its settings. The default is MoRI on AMD, NIXL on NVIDIA, and
    Mooncake for ATOM.
    """

    @property
    def roles(self) -> dict[str, Workers]:
        """The workers of each role, keyed by the name of the role's field."""
        return {"prefill": self.prefill, "decode": self.decode}

    def _dump_fields(self, names: list[str], convert: Callable[[Any], Any]) -> dict[str, Any]:
        """Always include both roles, because their presence is what marks the data as disaggregated."""
        return super()._dump_fields([*names, "prefill", "decode"], convert)


def parse_deployment(data: Any, at: FieldPath = ()) -> Aggregated | Disaggregated:
    """Build an aggregated or a disaggregated deployment, depending on the fields that `data` has.

    Raises `FieldError`, whose path starts with `at`, for a wrong value.
    """
    if isinstance(data, Aggregated | Disaggregated):
        return data
    if not isinstance(data, Mapping):
        return Aggregated.parse(data, at)
    fields = [*Disaggregated.model_fields, "workers"]
    for key in data:
        if key in Workers.model_fields and key not in fields:
            raise UnknownField((*at, key), "is not a field. It belongs under workers, prefill or decode.")
        if key not in fields:
            raise UnknownField((*at, key), f"is not a field. {suggest(key, fields)}")
    disaggregating = next((key for key in ("prefill", "decode", "transfer") if key in data), None)
    if not disaggregating:
        return Aggregated.parse(data, at)
    if "workers" in data:
        raise FieldError((*at, disaggregating), "cannot be combined with workers. Give workers, or prefill and decode.")
    for role in ("prefill", "decode"):
        if role not in data:
            raise FieldError((*at, role), f"is missing: a deployment with {disaggregating} needs prefill and decode.")
    return Disaggregated.parse(data, at)


Deployment = Annotated[Aggregated | Disaggregated, BeforeValidator(lambda data: parse_deployment(data))]
