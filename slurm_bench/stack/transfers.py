"""This module describes each KV transfer, whichever engine uses it. The flags that select one are in `engines/`."""

from __future__ import annotations

from dataclasses import dataclass, field

from slurm_bench.stack import fabric


@dataclass(frozen=True)
class TransferStack:
    title: str
    """The transfer's name in messages."""
    vendor: str | None = None
    """The GPU vendor that the transfer requires, or None if it runs on any."""
    needs_fabric: bool = False
    """True if a multi-node job must have RDMA."""
    env: dict[str, str] = field(default_factory=dict)


_MORI_IO = {"MORI_IO_QP_MAX_SEND_WR": "16384", "MORI_IO_QP_MAX_CQE": "32768", "MORI_IO_QP_MAX_SGE": "2"}
TRANSFERS = {
    "mori": TransferStack("MoRI", vendor="amd", needs_fabric=True, env=fabric.MORI | _MORI_IO),
    "nixl": TransferStack("NIXL"),
    "mooncake": TransferStack("Mooncake"),
    "ucx": TransferStack("UCX"),
}
DEFAULT_TRANSFER = {"amd": "mori", "nvidia": "nixl", "none": "nixl"}
"""The usual kind of transfer for each GPU vendor."""
