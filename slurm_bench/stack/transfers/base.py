"""What the planner asks of a KV transfer: one method for each engine that can use it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from slurm_bench.stack import fabric
from slurm_bench.stack.base import Launch, Member, Role


class TransferStack(ABC):
    title: str
    vendor: str | None = None
    needs_fabric = False
    router_connector: str
    """vllm-router's name for it."""
    registers = False
    """vLLM's workers announce themselves to the router, which must therefore start first."""

    def launch(self, transfer: Any, member: Member) -> Launch:
        return {"sglang": self.sglang, "vllm": self.vllm}[member.role.deployment.engine.kind](transfer, member)

    def check(self, role: Role) -> list[str]:
        """Warnings about this role."""
        return []

    def sglang(self, transfer: Any, member: Member) -> Launch:
        seconds = str(round(transfer.timeout))
        return Launch(
            args={"disaggregation-transfer-backend": transfer.kind, "disaggregation-ib-device": fabric.DEVICES},
            env={"SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT": seconds, "SGLANG_DISAGGREGATION_WAITING_TIMEOUT": seconds},
        )

    @abstractmethod
    def vllm(self, transfer: Any, member: Member) -> Launch: ...


def connector(name: str, member: Member, **extra: object) -> dict[str, Any]:
    config = {"kv_connector": name, "kv_role": "kv_producer" if member.role.name == "prefill" else "kv_consumer"}
    return {"kv-transfer-config": {**config, "kv_connector_extra_config": extra} if extra else config}
