"""NIXL."""

from __future__ import annotations

from slurm_bench.spec.backends import NIXL
from slurm_bench.stack.base import Launch, Member, host, port
from slurm_bench.stack.transfers.base import TransferStack, connector


class NIXLStack(TransferStack):
    title = "NIXL"
    router_connector = "nixl"

    def sglang(self, transfer: NIXL, member: Member) -> Launch:
        # UCX chooses NIXL's devices.
        return super().sglang(transfer, member) | Launch(args={"disaggregation-ib-device": None})

    def vllm(self, transfer: NIXL, member: Member) -> Launch:
        return Launch(
            args=connector("NixlConnector", member),
            env={
                "VLLM_NIXL_SIDE_CHANNEL_HOST": host(member.node),
                "VLLM_NIXL_SIDE_CHANNEL_PORT": port(member.name, "nixl"),
            },
            ports={"nixl": member.role.workers.gpus},  # Each rank adds its index to the port.
        )
