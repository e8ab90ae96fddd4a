"""A deployment: a model, an engine, and the workers that serve it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from slurm_bench.errors import FieldError, FieldPath, UnknownField, suggest
from slurm_bench.spec.backends import MoE, Transfer
from slurm_bench.spec.base import Spec
from slurm_bench.spec.engines import Command, Engine, Mounts, Setup
from slurm_bench.spec.routers import Router
from slurm_bench.spec.services import Services
from slurm_bench.spec.values import EMPTY, Args, Count, Env, Line, known

HardwareName = Annotated[Line, AfterValidator(lambda name: name.strip().lower())]


class Workers(Spec):
    """The workers of one role. Each uses tp × dp × pp GPUs, and may span nodes.

    Example:
        sb.Workers(count=2, dp=8, ep=8, moe="mori")  # two DEP8 workers
    """

    count: Count = 1
    tp: Count = 1
    dp: Count = 1
    """Data-parallel attention inside one worker."""
    pp: Count = 1
    ep: Count = 1
    """The expert-parallel width."""
    moe: MoE | None = None
    image: Line | None = None
    """Replaces the engine's image for this role."""
    args: Args = EMPTY
    """Laid over the engine's args."""
    env: Env = EMPTY
    mounts: Mounts = ()
    """Beside the engine's."""
    setup: Setup = ()
    """After the engine's."""
    wrapper: Command | None = None
    """Replaces the engine's."""

    @property
    def gpus(self) -> int:
        """The GPUs of one worker."""
        return known("tp", self.tp) * known("dp", self.dp) * known("pp", self.pp)


class DeploymentBase(Spec):
    model: Line
    """A Hugging Face name, a path on the nodes, or an alias from the cluster's `models`."""
    hardware: HardwareName | None = None
    """The GPU type, such as mi355x, or cpu. By default the cluster's."""
    precision: Line | None = None
    """A label for exports, such as fp8. It changes nothing that runs."""
    model_prefix: Line | None = None
    """Another such label: InferenceX's short name for the model, such as dsr1."""
    engine: Engine
    router: Router | None = None
    """By default the engine's own router, wherever there is more than one worker."""
    services: Services = EMPTY
    """Side processes, by name."""


class Aggregated(DeploymentBase):
    """Workers that each do both prefill and decode.

    Example:
        sb.Aggregated(model="Qwen/Qwen3-8B", hardware="h100", engine=sb.VLLM(), workers=sb.Workers(tp=2))
    """

    workers: Workers = Workers()

    @property
    def roles(self) -> dict[str, Workers]:
        """The workers, by the name of their field."""
        return {"workers": self.workers}


class Disaggregated(DeploymentBase):
    """Prefill workers and decode workers, behind a router.

    Example:
        sb.Disaggregated(model="deepseek-ai/DeepSeek-R1", hardware="mi355x", engine=sb.SGLang(),
                         prefill=sb.Workers(tp=8), decode=sb.Workers(count=2, tp=8), transfer=sb.MoRI())
    """

    prefill: Workers = Workers()
    decode: Workers = Workers()
    transfer: Transfer | None = None
    """By default MoRI on AMD and NIXL on NVIDIA; for ATOM, Mooncake."""

    @property
    def roles(self) -> dict[str, Workers]:
        """The workers, by the name of their field."""
        return {"prefill": self.prefill, "decode": self.decode}

    def _written(self, names: list[str], convert: Callable[[Any], Any]) -> dict[str, Any]:
        """The roles are always written, since they are what makes the deployment disaggregated."""
        return super()._written([*names, "prefill", "decode"], convert)


def parse_deployment(data: Any, at: FieldPath = ()) -> Aggregated | Disaggregated:
    if isinstance(data, Aggregated | Disaggregated):
        return data
    if not isinstance(data, Mapping):
        return Aggregated.parse(data, at)
    fields = [*Disaggregated.model_fields, "workers"]
    for key in data:
        if key not in fields:
            hint = (
                "It belongs under workers, prefill or decode." if key in Workers.model_fields else suggest(key, fields)
            )
            raise UnknownField((*at, key), f"is not a field. {hint}")
    split = [key for key in ("prefill", "decode", "transfer") if key in data]
    if split and "workers" in data:
        raise FieldError((*at, split[0]), "cannot stand beside workers. Give workers, or prefill and decode.")
    for role in ("prefill", "decode") if split else ():
        if role not in data:
            raise FieldError((*at, role), f"is missing: a deployment with {split[0]} needs prefill and decode.")
    return Disaggregated.parse(data, at) if split else Aggregated.parse(data, at)


Deployment = Annotated[Aggregated | Disaggregated, BeforeValidator(lambda data: parse_deployment(data))]
