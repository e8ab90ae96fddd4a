"""This module finds the smallest layouts in which a role would fit."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from slurm_bench.plan.fit.estimate import engine_memory, estimate
from slurm_bench.stack.base import Role
from slurm_bench.stack.memory.model import Draft, Model
from slurm_bench.stack.model_limits import splits_heads

_GPU_COUNTS = (1, 2, 4, 8, 16, 32, 64)
_MOST_NODES_FOR_TP = 2
_QUANTIZATION_BLOCK = 128
Layout = dict[str, int]
"""The values of `tp`, `dp`, `ep` and `pp` that are above 1. A single GPU is `{"tp": 1}`."""


def with_workers(role: Role, **changes: Any) -> Role:
    """Return the role with other values for fields of its workers."""
    workers = role.workers.model_copy(update=changes)
    return replace(role, deployment=role.deployment.model_copy(update={role.key: workers}))


def _splits_heads(model: Model, tp: int) -> bool:
    shape = model.architecture
    kv_heads = {layer.attention.heads for layer in shape.layers if layer.attention}
    return all(splits_heads(shape.heads, heads, tp) for heads in kv_heads or {shape.heads})


def _tensor_parallel(model: Model, tp: int) -> Layout:
    """Return TP, with EP where slicing a quantized expert would cut through its blocks."""
    shape = model.architecture
    cuts_blocks = model.quantization.fewest_bits and shape.expert_width % (tp * _QUANTIZATION_BLOCK)
    needs_ep = tp > 1 and shape.experts and shape.experts % tp == 0 and cuts_blocks
    return {"tp": tp, "ep": tp} if needs_ep and not model.quantization.only_experts else {"tp": tp}


def _candidates(model: Model, gpus: int, gpus_per_node: int) -> Iterator[Layout]:
    """Yield the usual ways to spread a model over this many GPUs."""
    shape = model.architecture
    if gpus <= _MOST_NODES_FOR_TP * gpus_per_node and _splits_heads(model, gpus):
        yield _tensor_parallel(model, gpus)
    if gpus > 1 and shape.experts and shape.experts % gpus == 0:
        yield {"dp": gpus, "ep": gpus}
    tp = max(count for count in _GPU_COUNTS if count <= min(gpus, gpus_per_node) and _splits_heads(model, count))
    if 1 < gpus // tp <= len(shape.layers):
        yield _tensor_parallel(model, tp) | {"pp": gpus // tp}


def smallest_layouts(role: Role, model: Model, drafts: Sequence[Draft], length: int) -> list[Layout]:
    """Return the layouts with the fewest GPUs in which the role, with its flags, holds a request of this length."""

    def fits(layout: Layout) -> bool:
        moe = role.workers.moe if "ep" in layout else None
        changed = with_workers(role, **{"tp": 1, "dp": 1, "ep": 1, "pp": 1, **layout}, moe=moe)
        return not estimate(engine_memory(changed), model, drafts).problem(length)

    for gpus in _GPU_COUNTS if role.hardware.vendor != "none" else ():
        if fitting := list(filter(fits, _candidates(model, gpus, max(role.hardware.gpus_per_node, 1)))):
            return fitting
    return []


def as_text(layout: Layout) -> str:
    """Return a layout as a recipe writes it."""
    return "{" + ", ".join(f"{name}: {size}" for name, size in layout.items()) + "}"
