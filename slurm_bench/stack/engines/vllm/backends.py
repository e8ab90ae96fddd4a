"""This module translates a recipe's KV transfer and MoE backend into vLLM's flags and variables."""

from typing import Any

from slurm_bench.contract.placeholders import LOOPBACK, host, port
from slurm_bench.contract.processes import ROUTER
from slurm_bench.errors import FieldError
from slurm_bench.spec.backends import NIXL, MegaMoE, MoE, MoRI, MoRIMoE, Transfer
from slurm_bench.spec.deployment import Disaggregated
from slurm_bench.stack.base import Launch, Member, Role
from slurm_bench.stack.moe import mode

AITER_MEGAMOE = "aiter_mega_moe"


def mori_transfer(role: Role) -> MoRI | None:
    """Return the deployment's KV transfer if it is MoRI."""
    transfer = role.deployment.transfer if isinstance(role.deployment, Disaggregated) else None
    return transfer if isinstance(transfer, MoRI) else None


def _connector(name: str, member: Member, **extra: object) -> dict[str, Any]:
    config = {"kv_connector": name, "kv_role": "kv_producer" if member.role.name == "prefill" else "kv_consumer"}
    return {"kv-transfer-config": {**config, "kv_connector_extra_config": extra} if extra else config}


def transfer(backend: Transfer, member: Member) -> Launch:
    if isinstance(backend, MoRI):
        return _mori(backend, member)
    if isinstance(backend, NIXL):
        return Launch(
            args=_connector("NixlConnector", member),
            env={
                "VLLM_NIXL_SIDE_CHANNEL_HOST": member.address,
                "VLLM_NIXL_SIDE_CHANNEL_PORT": port(member.name, "nixl"),
            },
            ports={"nixl": member.role.workers.gpus},  # Each rank adds its index to the port.
        )
    return Launch(
        args=_connector("MooncakeConnector", member),
        env={"VLLM_MOONCAKE_BOOTSTRAP_PORT": port(member.worker, "bootstrap")},
        ports={"bootstrap": 1},
    )


def _mori(backend: MoRI, member: Member) -> Launch:
    # Each rank adds its index to the handshake and notify ports. Peers are told only the leader's.
    ranks = member.role.workers.gpus
    return Launch(
        args=_connector(
            "MoRIIOConnector",
            member,
            proxy_ip=LOOPBACK if member.address == LOOPBACK else host(0),
            proxy_ping_port=port(ROUTER, "discovery"),
            http_port=port(member.worker, "http"),
            handshake_port=port(member.worker, "handshake"),
            notify_port=port(member.worker, "notify"),
            read_mode=backend.read_mode,
            qp_per_transfer=backend.queue_pairs,
            num_workers=backend.threads,
        ),
        # The router puts each side's address in the request id, which must arrive unchanged.
        env={"VLLM_DISABLE_REQUEST_ID_RANDOMIZATION": "1"},
        ports={"handshake": ranks, "notify": ranks} if member.rank == 0 else {},
    )


def moe(backend: MoE, role: Role) -> Launch:
    if isinstance(backend, MoRIMoE):
        return Launch(args={"all2all-backend": f"mori_{mode(backend.mode, role)}"}, env={"VLLM_ROCM_USE_AITER": "1"})
    if not isinstance(backend, MegaMoE):
        return Launch(args={"all2all-backend": f"deepep_{mode(backend.mode, role)}"})
    if role.args.get("moe-backend"):
        return Launch()
    amd = role.hardware.vendor == "amd"
    kernel = backend.backend or (AITER_MEGAMOE if amd else "deep_gemm_mega_moe")
    return Launch(args={"kernel-config": {"moe_backend": kernel}}, env={"VLLM_ROCM_USE_AITER": "1"} if amd else {})


def predict_rejection(role: Role) -> None:
    mori, router = mori_transfer(role), role.deployment.router
    is_released_router = router and not router.image
    if mori and not mori.read_mode and role.name == "prefill" and role.workers.dp > 1 and is_released_router:
        raise FieldError(
            "deployment.transfer.read_mode",
            "is false beside a prefill dp above 1. vllm-router does not tell decode which rank prefills, "
            "so only rank 0 would send its KV cache. Remove it, or use several prefill workers with dp: 1.",
        )


def warnings(role: Role) -> list[str]:
    messages = []
    workers = role.workers
    if isinstance(workers.moe, MegaMoE) and role.hardware.vendor == "amd" and workers.tp > 1:
        messages.append("vLLM's MegaMoE on AMD is known to work only with tp: 1.")
    if mori_transfer(role) and role.spans_nodes:
        messages.append(
            f"A {role.name} worker spans nodes, and vllm-router tells MoRI's peers only its first node. "
            "The KV transfer may fail: try one point first."
        )
    return messages
