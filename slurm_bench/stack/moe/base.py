"""What the planner asks of a MoE backend: one method for each engine that can use it."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import Any

from slurm_bench.errors import FieldError
from slurm_bench.stack.base import Launch, Role, whole
from slurm_bench.stack.engines import ENGINES

PREFILL_TOKENS = 8192


class MoEStack(ABC):
    title: str
    vendor: str | None = None
    needs_fabric = False

    def launch(self, moe: Any, role: Role) -> Launch:
        return {"sglang": self.sglang, "vllm": self.vllm}[role.deployment.engine.kind](moe, role)

    @abstractmethod
    def sglang(self, moe: Any, role: Role) -> Launch: ...

    @abstractmethod
    def vllm(self, moe: Any, role: Role) -> Launch: ...

    def tokens_per_rank(self, role: Role, concurrency: int) -> int | None:
        """The dispatch buffer that the sweep's highest concurrency needs. vLLM sizes its own."""
        if role.deployment.engine.kind != "sglang":
            return None
        if role.name == "decode":
            steps = ENGINES["sglang"].draft_tokens(role.args) + 1
            return self.rounded(math.ceil(concurrency / role.workers.dp) * steps, role)
        chunk = whole(role.args.get("chunked-prefill-size")) or 0
        return self.rounded(max(PREFILL_TOKENS, math.ceil(chunk / role.workers.dp)), role)

    def rounded(self, tokens: int, role: Role) -> int:
        return tokens

    def check(self, moe: Any, role: Role) -> list[str]:
        """Raise `FieldError` for what cannot work. Return warnings for what is only unusual."""
        if role.deployment.engine.kind not in ("sglang", "vllm"):
            raise FieldError(role.path("moe"), "needs the engine vllm or sglang. Put a custom engine's flags in args.")
        if role.workers.ep == 1:
            width = role.workers.tp * role.workers.dp
            fix = f"Set ep: {width}." if width > 1 else "Give the worker several GPUs, and set ep."
            raise FieldError(role.path("moe"), f"is {self.title}, which needs expert parallelism (EP). {fix}")
        for flag in ("moe-a2a-backend", "moe-backend", "all2all-backend"):
            wanted = self.launch(moe, role).args.get(flag)
            if wanted and not str(role.args.get(flag) or wanted).startswith(wanted.split("_")[0]):
                raise FieldError(role.arg_path(flag), f"contradicts moe: {moe.kind}. Remove one of them.")
        return []


def mode(moe: Any, role: Role) -> str:
    return str(moe.mode or ("high_throughput" if role.name == "prefill" else "low_latency"))
