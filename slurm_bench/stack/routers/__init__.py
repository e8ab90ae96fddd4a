"""The routers, by kind."""

from slurm_bench.stack.base import AnyDeployment
from slurm_bench.stack.engines import ENGINES
from slurm_bench.stack.engines.base import EngineStack
from slurm_bench.stack.routers.atomesh import AtomeshStack
from slurm_bench.stack.routers.base import RouterStack
from slurm_bench.stack.routers.dynamo import DynamoStack
from slurm_bench.stack.routers.sglang_router import SGLangRouterStack
from slurm_bench.stack.routers.trtllm_router import TRTLLMRouterStack
from slurm_bench.stack.routers.vllm_router import VLLMRouterStack

ROUTERS: dict[str, RouterStack] = {
    "sglang-router": SGLangRouterStack(),
    "vllm-router": VLLMRouterStack(),
    "dynamo": DynamoStack(),
    "trtllm-router": TRTLLMRouterStack(),
    "atomesh": AtomeshStack(),
}


def engine_behind(router: str | None, engine: str) -> EngineStack:
    """The engine, as its workers are started behind that router."""
    return (ROUTERS[router].workers_of if router else {}).get(engine, ENGINES[engine])


def engine_of(deployment: AnyDeployment) -> EngineStack:
    return engine_behind(deployment.router.kind if deployment.router else None, deployment.engine.kind)
