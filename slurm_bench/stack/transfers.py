"""The KV transfers, by kind: what is true of each whichever engine uses it. Their flags are the engines'."""

from __future__ import annotations

from dataclasses import dataclass, field

from slurm_bench.stack import fabric


@dataclass(frozen=True)
class TransferStack:
    title: str
    vendor: str | None = None
    needs_fabric: bool = False
    env: dict[str, str] = field(default_factory=dict)


_MORI_IO = {"MORI_IO_QP_MAX_SEND_WR": "16384", "MORI_IO_QP_MAX_CQE": "32768", "MORI_IO_QP_MAX_SGE": "2"}
TRANSFERS = {
    "mori": TransferStack("MoRI", vendor="amd", needs_fabric=True, env=fabric.MORI | _MORI_IO),
    "nixl": TransferStack("NIXL"),
    "mooncake": TransferStack("Mooncake"),
    "ucx": TransferStack("UCX"),
}
DEFAULT_TRANSFER = {"amd": "mori", "nvidia": "nixl", "none": "nixl"}
