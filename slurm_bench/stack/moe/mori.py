"""MoRI-EP."""

from __future__ import annotations

from slurm_bench.spec.backends import MoRIMoE
from slurm_bench.stack import fabric
from slurm_bench.stack.base import Launch, Role
from slurm_bench.stack.engines import ENGINES
from slurm_bench.stack.moe.base import PREFILL_TOKENS, MoEStack, mode

_ENV = {**fabric.MORI, "MORI_EP_LAUNCH_CONFIG_MODE": "AUTO"}


class MoRIStack(MoEStack):
    title = "MoRI"
    vendor = "amd"
    needs_fabric = True

    def sglang(self, moe: MoRIMoE, role: Role) -> Launch:
        tokens = moe.max_tokens_per_rank or PREFILL_TOKENS
        launch = Launch(
            args={"moe-a2a-backend": "mori", "deepep-mode": "normal"},
            env={**_ENV, "SGLANG_USE_AITER": "1", "SGLANG_MORI_NUM_MAX_DISPATCH_TOKENS_PER_RANK": str(tokens)},
        )
        # The threshold is above every decode batch and below a prefill chunk, so each role keeps its own kernel.
        threshold = 2 * tokens if role.name == "decode" else min(1024, tokens // 2)
        launch.env["SGLANG_MORI_DISPATCH_INTER_KERNEL_SWITCH_THRESHOLD"] = str(threshold)
        if role.name != "decode":
            # SGLang refuses a chunk that is larger than the buffer, and its default may be.
            launch.args["chunked-prefill-size"] = tokens * role.workers.dp
        else:
            # It captures graphs up to its largest batch, and each must fit the buffer.
            steps = ENGINES["sglang"].draft_tokens(role.args) + 1
            launch.args["max-running-requests"] = max(1, tokens // steps) * role.workers.dp
        return launch

    def vllm(self, moe: MoRIMoE, role: Role) -> Launch:
        return Launch(args={"all2all-backend": f"mori_{mode(moe, role)}"}, env={**_ENV, "VLLM_ROCM_USE_AITER": "1"})
