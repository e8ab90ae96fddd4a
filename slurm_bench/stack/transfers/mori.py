"""MoRI-IO."""

from __future__ import annotations

from slurm_bench.spec.backends import MoRI
from slurm_bench.stack import fabric
from slurm_bench.stack.base import Launch, Member, Role, host, port
from slurm_bench.stack.transfers.base import TransferStack, connector

_ENV = {**fabric.MORI, "MORI_IO_QP_MAX_SEND_WR": "16384", "MORI_IO_QP_MAX_CQE": "32768", "MORI_IO_QP_MAX_SGE": "2"}


class MoRIStack(TransferStack):
    title = "MoRI"
    vendor = "amd"
    needs_fabric = True
    router_connector = "moriio"
    registers = True

    def sglang(self, transfer: MoRI, member: Member) -> Launch:
        own = {
            "SGLANG_MORI_QP_PER_TRANSFER": str(transfer.queue_pairs),
            "SGLANG_MORI_NUM_WORKERS": str(transfer.threads),
        }
        return super().sglang(transfer, member) | Launch(env=_ENV | own)

    def vllm(self, transfer: MoRI, member: Member) -> Launch:
        # Each rank adds its index to the handshake and notify ports. Peers are told only the leader's.
        ranks = member.role.workers.gpus
        return Launch(
            args=connector(
                "MoRIIOConnector",
                member,
                proxy_ip=host(0),
                proxy_ping_port=port("router-0", "discovery"),
                http_port=port(member.worker, "http"),
                handshake_port=port(member.worker, "handshake"),
                notify_port=port(member.worker, "notify"),
                read_mode=transfer.read_mode,
                qp_per_transfer=transfer.queue_pairs,
                num_workers=transfer.threads,
            ),
            # The router puts each side's address in the request id, which must arrive unchanged.
            env={**_ENV, "VLLM_DISABLE_REQUEST_ID_RANDOMIZATION": "1"},
            ports={"handshake": ranks, "notify": ranks} if member.rank == 0 else {},
        )

    def check(self, role: Role) -> list[str]:
        if role.deployment.engine.kind == "vllm" and role.workers.gpus > role.hardware.gpus_per_node:
            return [
                f"A {role.name} worker spans nodes, and vllm-router tells MoRI's peers only its first node. "
                "The KV transfer may fail: try one point first."
            ]
        return []
