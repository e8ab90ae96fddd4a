"""The routers, by kind."""

from slurm_bench.stack.routers.base import RouterStack
from slurm_bench.stack.routers.sglang_router import SGLangRouterStack
from slurm_bench.stack.routers.vllm_router import VLLMRouterStack

ROUTERS: dict[str, RouterStack] = {"sglang-router": SGLangRouterStack(), "vllm-router": VLLMRouterStack()}
