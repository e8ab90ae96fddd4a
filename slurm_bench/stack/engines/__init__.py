"""The engines, by kind."""

from slurm_bench.stack.engines.base import EngineStack
from slurm_bench.stack.engines.custom import CustomStack
from slurm_bench.stack.engines.sglang import SGLangStack
from slurm_bench.stack.engines.vllm import VLLMStack

ENGINES: dict[str, EngineStack] = {"vllm": VLLMStack(), "sglang": SGLangStack(), "custom": CustomStack()}
