"""This module computes the weights and the KV cache on one role's GPUs, and the lower bound for a refusal."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from slurm_bench.stack.abbreviations import abbreviated, with_full_flags
from slurm_bench.stack.base import Role
from slurm_bench.stack.memory.architecture import Split
from slurm_bench.stack.memory.engine import GIB, Cache, EngineMemory
from slurm_bench.stack.memory.families import NotUnderstood
from slurm_bench.stack.memory.model import Draft, Model, Weight
from slurm_bench.stack.routers import engine_stack

_WEIGHTS_MARGIN = 0.97
"""A refusal counts this much of the weights, to allow for a miscount."""
_CACHE_MARGIN = 0.5
"""A refusal counts this much of the KV cache, because an engine may choose FP8 by itself."""


def engine_memory(role: Role) -> EngineMemory:
    """Return how the role's engine uses memory. Raise `NotUnderstood` for an engine or a flag that is not modelled."""
    engine = engine_stack(role.deployment)
    if not engine.memory:
        raise NotUnderstood(f"fit does not know how the engine `{role.deployment.engine.kind}` uses memory.")
    role = with_full_flags(role)
    for flag, names in abbreviated(role).items():
        raise NotUnderstood(f"{flag} may be short for {names[0]} or {names[1]}. Write the flag in full.")
    overrides = engine.model_overrides(role)
    memory = engine.memory(role, engine.draft_tokens(role.args), overrides)
    memory.check_flags()
    if overrides is None:
        raise NotUnderstood("With these flags, the engine may not go by the model's config.json.")
    return memory


@dataclass(frozen=True)
class Estimate:
    """One role's memory. Under pipeline parallelism, each figure is that of the stage where it is worst."""

    weights: float
    """The bytes of weights on one GPU."""
    pool: float
    """The bytes that one GPU has left for the KV cache."""
    cache: Cache
    required_context: int

    def problem(self, length: int) -> str:
        """Return why the role cannot serve one request of this length, or else an empty text."""
        if self.cache.problem:
            return self.cache.problem
        if self.pool <= 0 or not self.cache.tokens:
            return f"Its weights take {self.weights / GIB:,.1f} GiB of each GPU, which leaves no room for the KV cache."
        holds = f"Its KV cache holds {self.cache.tokens:,} tokens"
        if self.cache.requests(length or 1) < 1:
            return f"{holds}, which is too few for one request of {length:,}."
        if self.cache.tokens < self.required_context:
            return f"{holds}, and the engine starts only if it holds the context length, {self.required_context:,}."
        return ""


def _size_on_gpu(memory: EngineMemory, model: Model, weights: Iterable[Weight]) -> float:
    shards, online_bits = memory.shards, memory.online_bits(model)
    expert_growth = memory.expert_growth(model) if model.architecture.experts else 1
    total = 0.0
    for part, bits in weights:
        size = Weight(part, bits or (online_bits if part.is_linear else None)).size(memory.dtype_bytes)
        growth = expert_growth if part.split is Split.EXPERTS else 1
        total += size * growth / min(shards[part.split], part.most_shards)
    return total * model.scale


def stage_weights(memory: EngineMemory, model: Model) -> list[float]:
    """Return the bytes of the model's weights on one GPU of each pipeline stage, without any draft."""
    shape = model.architecture
    stages = [
        [weight for index in stage for weight in model.layers[index]] for stage in memory.stages(len(model.layers))
    ]
    stages[0].append(Weight(shape.embedding, None))
    if memory.loads_tower:
        stages[0].append(model.tower)
    if not shape.is_tied or len(stages) > 1:
        stages[-1].append(model.head)
    rotary_table = shape.context * shape.rotary_size * memory.dtype_bytes
    return [max(_size_on_gpu(memory, model, stage) - memory.offloaded, 0) + rotary_table for stage in stages]


def estimate(memory: EngineMemory, model: Model, drafts: Sequence[Draft], correction: float = 0) -> Estimate:
    """Return the role's memory, with `correction` added to each GPU's pool, or raise `NotUnderstood`."""
    shape, shards = model.architecture, memory.shards
    draft_size = sum(draft.size / shards[Split.EXPERTS if draft.has_experts else Split.ATTENTION] for draft in drafts)
    draft_layers = [layer for draft in drafts for layer in draft.layers]
    if memory.loads_mtp and not drafts:
        draft_size = _size_on_gpu(memory, model, (weight for layer in model.mtp_layers[:1] for weight in layer))
        draft_layers = shape.mtp_layers[:1]
    stages = memory.stages(len(shape.layers))
    if not all(stages):
        raise NotUnderstood(f"Its {len(shape.layers)} layers are too few for {len(stages)} pipeline stages.")
    sizes, pools, caches = [], [], []
    for stage, size in zip(stages, stage_weights(memory, model), strict=True):
        has_draft = stage is stages[-1]
        sizes.append(size + (draft_size if has_draft else 0))
        pools.append(memory.pool(model, size, sizes[-1] - size) + correction)
        layers = [shape.layers[index] for index in stage]
        if any(layer.attention for layer in layers):
            caches.append(memory.cache(model, layers, draft_layers if has_draft else (), pools[-1]))
    if not caches:
        raise NotUnderstood("It has no attention layers, and so no KV cache.")
    tokens, problem = min(each.tokens for each in caches), max(each.problem for each in caches)
    cache = Cache(tokens, lambda length: min(each.requests(length) for each in caches), problem)
    return Estimate(max(sizes), min(pools), cache, memory.required_context(model))


def certain_problem(memory: EngineMemory, model: Model) -> str:
    """Return why the role certainly cannot start, or else an empty text.

    This counts only what no engine can do without: the language model's weights, with every linear layer in the
    smallest format that the checkpoint has, and sharded as far as the layout allows. It counts no overhead at all.
    """
    if not (limit := memory.certain_limit):
        return ""
    shape, workers = model.architecture, memory.workers
    shards = memory.shards | dict.fromkeys((Split.SHARED_EXPERTS, Split.EMBEDDING), workers.tp * workers.dp)
    bits = memory.online_bits(model) or model.quantization.fewest_bits
    parts = [shape.embedding, *(part for layer in shape.layers for part in layer.parts)]
    sizes = [(part, Weight(part, bits if part.is_linear else None).size(2)) for part in parts]
    shrinkage = min(1, (model.checkpoint_size or float("inf")) / sum(size for _, size in sizes))
    weights = _WEIGHTS_MARGIN * shrinkage * sum(size / shards[part.split] for part, size in sizes) / workers.pp
    allowed = f"the engine can use at most {limit / GIB:,.1f} GiB"
    if weights > limit:
        return f"Its weights take at least {weights / GIB:,.1f} GiB of each GPU, and {allowed}."
    if not (context := memory.certain_context):
        return ""
    full = [layer.attention for layer in shape.layers if layer.attention and not layer.attention.window]
    needed = weights + _CACHE_MARGIN * context * sum(memory.token_bytes(model, each) for each in full) / workers.pp
    what = f"Its weights and the KV cache for the context length, {context:,} tokens,"
    return f"{what} take at least {needed / GIB:,.1f} GiB of each GPU, and {allowed}." if needed > limit else ""
