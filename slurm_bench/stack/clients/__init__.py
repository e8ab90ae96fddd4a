"""This package has a `ClientStack` for each load generator, registered under the `kind` that recipes use."""

from slurm_bench.stack.clients.aiperf import AIPerfStack
from slurm_bench.stack.clients.base import ClientStack
from slurm_bench.stack.clients.builtin import BuiltinStack
from slurm_bench.stack.clients.custom import CustomStack
from slurm_bench.stack.clients.sglang_bench import SGLangBenchStack
from slurm_bench.stack.clients.vllm_bench import VLLMBenchStack, VLLMRustBenchStack

CLIENTS: dict[str, ClientStack] = {
    "builtin": BuiltinStack(),
    "aiperf": AIPerfStack(),
    "vllm-bench": VLLMBenchStack(),
    "vllm-rs": VLLMRustBenchStack(),
    "sglang-bench": SGLangBenchStack(),
    "custom": CustomStack(),
}
