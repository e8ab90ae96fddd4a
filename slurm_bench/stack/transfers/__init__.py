"""The KV transfers, by kind."""

from slurm_bench.stack.transfers.base import TransferStack
from slurm_bench.stack.transfers.mooncake import MooncakeStack
from slurm_bench.stack.transfers.mori import MoRIStack
from slurm_bench.stack.transfers.nixl import NIXLStack

TRANSFERS: dict[str, TransferStack] = {"mori": MoRIStack(), "nixl": NIXLStack(), "mooncake": MooncakeStack()}
DEFAULT_TRANSFER = {"amd": "mori", "nvidia": "nixl", "none": "nixl"}
