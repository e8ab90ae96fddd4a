"""Mooncake."""

from __future__ import annotations

from slurm_bench.spec.backends import Mooncake
from slurm_bench.stack.base import Launch, Member, port
from slurm_bench.stack.transfers.base import TransferStack, connector


class MooncakeStack(TransferStack):
    title = "Mooncake"
    router_connector = "mooncake"

    def vllm(self, transfer: Mooncake, member: Member) -> Launch:
        return Launch(
            args=connector("MooncakeConnector", member),
            env={"VLLM_MOONCAKE_BOOTSTRAP_PORT": port(member.worker, "bootstrap")},
            ports={"bootstrap": 1},
        )
