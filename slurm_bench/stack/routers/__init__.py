"""This package has a `RouterStack` for each router, registered under the `kind` that recipes use."""

from slurm_bench.contract.plan import RouterNeeds
from slurm_bench.spec.load import PointLoad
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
    """Return the stack that starts this kind of engine behind this kind of router. Dynamo has its own for each."""
    return (ROUTERS[router].worker_stacks if router else {}).get(engine, ENGINES[engine])


def router_needs(deployment: AnyDeployment, load: PointLoad) -> RouterNeeds:
    """Return what the deployment's router, if it has one, needs of a load's requests."""
    return ROUTERS[deployment.router.kind].needs(deployment, load) if deployment.router else RouterNeeds()


def engine_stack(deployment: AnyDeployment) -> EngineStack:
    """Return the stack that starts the deployment's workers."""
    return engine_behind(deployment.router.kind if deployment.router else None, deployment.engine.kind)
