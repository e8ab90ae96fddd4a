"""This package has an `EngineStack` for each inference engine, registered under the `kind` that recipes use."""

from slurm_bench.contract.diagnostics import Diagnostics
from slurm_bench.spec.base import by_kind
from slurm_bench.spec.engines import ENGINE_MODELS
from slurm_bench.stack.engines.atom import ATOMStack
from slurm_bench.stack.engines.base import EngineStack
from slurm_bench.stack.engines.custom import CustomStack
from slurm_bench.stack.engines.sglang import SGLangStack
from slurm_bench.stack.engines.trtllm import TRTLLMStack
from slurm_bench.stack.engines.vllm import VLLMStack

ENGINES: dict[str, EngineStack] = {}


def add(engine: EngineStack) -> None:
    """Register an engine, so that recipes can name it."""
    for kind, model in by_kind(engine.model).items():
        ENGINES[kind] = engine
        ENGINE_MODELS[kind] = model


def all_diagnostics() -> Diagnostics:
    """Return the log patterns and metric names of all engines together, for a program that may be any of them."""
    return sum((engine.diagnostics for engine in ENGINES.values() if engine.diagnostics), Diagnostics())


add(VLLMStack())
add(SGLangStack())
add(TRTLLMStack())
add(ATOMStack())
add(CustomStack())
