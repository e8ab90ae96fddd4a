"""The MoE backends, by kind."""

from slurm_bench.stack.moe.base import MoEStack
from slurm_bench.stack.moe.deepep import DeepEPStack
from slurm_bench.stack.moe.megamoe import MegaMoEStack
from slurm_bench.stack.moe.mori import MoRIStack

MOE_BACKENDS: dict[str, MoEStack] = {"mori": MoRIStack(), "megamoe": MegaMoEStack(), "deepep": DeepEPStack()}
