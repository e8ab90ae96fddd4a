"""This module reconciles the weights that a model's configuration describes with the size of its checkpoint."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from slurm_bench.contract.memory.facts import Checkpoint
from slurm_bench.stack.memory.architecture import Architecture, Layer, Part, Split
from slurm_bench.stack.memory.families import Config, NotUnderstood
from slurm_bench.stack.memory.quantization import Quantization, read_quantization

_UNQUANTIZED_GROUPS = ((), (Split.ATTENTION,), (Split.ATTENTION, Split.SHARED_EXPERTS, Split.MLP))
"""What checkpoints commonly leave unquantized. Each is tried for a checkpoint that lists no exceptions."""
# Ratios of the checkpoint's size to the size that the configuration describes:
_PLACEHOLDER = 0.02
"""Below this, the files are only placeholders for the weights."""
_SMALLEST = 0.9
"""Below this, the weights are stored in some way that the configuration does not tell."""
_LARGEST = 1.3
"""Above this, the size counts something twice, or is an index's `total_size` from before quantization."""
_LARGEST_WITH_TOWER = 1.8


class Weight(NamedTuple):
    """A part, and the bits of each of its parameters. The bits are None if the part takes the engine's dtype."""

    part: Part
    bits: float | None

    def size(self, dtype_bytes: int) -> float:
        return self.part.parameters * (self.bits / 8 if self.bits else dtype_bytes)


@dataclass(frozen=True)
class Model:
    """A model's layers, with the format in which its checkpoint stores each weight."""

    architecture: Architecture
    quantization: Quantization
    layers: list[list[Weight]]
    """The weights of each of the architecture's layers."""
    mtp_layers: list[list[Weight]]
    head: Weight
    tower: Weight
    scale: float = 1
    """The checkpoint's size over the counted size. It covers norms, biases and whatever else was not counted."""
    checkpoint_size: int | None = None
    note: str = ""
    """A sentence for the user, if the checkpoint's size could not be used."""

    def stored_size(self, dtype_bytes: int) -> float:
        weights = [*itertools.chain(*self.layers, *self.mtp_layers), self.tower]
        weights.append(Weight(self.architecture.embedding, None))
        if not self.architecture.is_tied:
            weights.append(self.head)
        return sum(weight.size(dtype_bytes) for weight in weights)


@contextlib.contextmanager
def _reading_config() -> Iterator[None]:
    """Report a value of an unexpected type or shape, wherever it is in the configuration, as `NotUnderstood`."""
    try:
        yield
    except NotUnderstood:
        raise
    except Exception as error:
        raise NotUnderstood(f"Its config.json is malformed ({type(error).__name__}: {error!s:.80}).") from None


def _declared_bits(name: str, part: Part, quantization: Quantization) -> float | None:
    if name in quantization.exceptions:
        return None
    if named := next((bits for modules, bits in quantization.by_module if name in modules), None):
        return named if part.is_linear or part.split is Split.HEAD else None
    is_covered = part.is_linear and (part.split is Split.EXPERTS or not quantization.only_experts)
    return quantization.bits[0] if quantization.bits and is_covered else None


def _as_declared(architecture: Architecture, quantization: Quantization) -> Model:
    def weights(index: int, layer: Layer) -> list[Weight]:
        return [Weight(part, _declared_bits(f"layers.{index}.{part.name}", part, quantization)) for part in layer.parts]

    count = len(architecture.layers)
    every_layer = list(itertools.starmap(weights, enumerate(architecture.layers + architecture.mtp_layers)))
    head = Weight(architecture.head, _declared_bits("lm_head", architecture.head, quantization))
    tower = Weight(architecture.tower, None)
    return Model(architecture, quantization, every_layer[:count], every_layer[count:], head, tower)


def _without_bits(layers: list[list[Weight]], groups: tuple[Split, ...]) -> list[list[Weight]]:
    return [[Weight(part, None if part.split in groups else bits) for part, bits in layer] for layer in layers]


def _readings(architecture: Architecture, quantization: Quantization) -> Iterator[Model]:
    """Yield each way in which the checkpoint may be stored, beginning with the one that its configuration declares."""
    lists_modules = quantization.exceptions or quantization.by_module or not quantization.bits
    choices: list[tuple[float, ...]] = [(bits,) for bits in quantization.bits]
    for choice in choices or [()]:
        declared = replace(_as_declared(architecture, replace(quantization, bits=choice)), quantization=quantization)
        mtp = declared.mtp_layers
        for groups in _UNQUANTIZED_GROUPS[:1] if lists_modules else _UNQUANTIZED_GROUPS:
            layers = _without_bits(declared.layers, groups)
            for mtp_layers in (_without_bits(mtp, groups), _without_bits(mtp, tuple(Split)), []):
                yield replace(declared, layers=layers, mtp_layers=mtp_layers)


def _reconcile(architecture: Architecture, quantization: Quantization, size: int | None) -> Model:
    """Return the reading of the configuration that is closest to the checkpoint's size, scaled to that size."""
    declared = next(_readings(architecture, quantization))
    if not size or size < _PLACEHOLDER * declared.stored_size(2):
        if len(quantization.bits) > 1:
            raise NotUnderstood("Its config.json does not give the weights' precision, and their size is unknown.")
        return replace(declared, note="The checkpoint's size is unknown, so the weights are counted from config.json.")
    # Some checkpoints store the embedding again: as a tied head, or with the head for each MTP layer.
    copies = {0, 2 * len(architecture.mtp_layers), *([1] if architecture.is_tied else [])}
    dtypes = (2, 4) if architecture.config.get("dtype", "float32") == "float32" else (2,)
    candidates = [
        (model, model.stored_size(dtype) + count * architecture.embedding.parameters * dtype, dtype)
        for model in _readings(architecture, quantization)
        for dtype in dtypes
        for count in sorted(copies)
    ]
    model, counted, dtype = min(candidates, key=lambda candidate: abs(math.log(size / candidate[1])))
    sizes = f"has {size / 1e9:,.1f} GB, and its config.json describes {counted / 1e9:,.1f} GB"
    has_tower = bool(architecture.config.get("vision_config"))
    if size < _SMALLEST * counted:
        raise NotUnderstood(f"Its checkpoint {sizes}.")
    if size > (_LARGEST_WITH_TOWER if has_tower else _LARGEST) * counted:
        return replace(declared, note=f"The checkpoint {sizes}. The weights are counted from config.json.")
    model = replace(model, checkpoint_size=size)
    if has_tower and size > counted:
        parameters = model.tower.part.parameters + int((size - counted) / dtype)
        return replace(model, tower=Weight(replace(model.tower.part, parameters=parameters), None))
    return replace(model, scale=size / counted)


def read_model(checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> Model:
    """Return the model, with an engine's overrides of its config.json. Raise `NotUnderstood` if that is impossible."""
    with _reading_config():
        original, config = (Config(checkpoint.config or {}, changes) for changes in ({}, overrides))
        architecture = Architecture(config)
        quantization = read_quantization(config.get("quantization_config", {}), checkpoint.quantization)
        is_changed = overrides and (
            "quantization_config" in overrides or Architecture(original).layers != architecture.layers
        )
        return _reconcile(architecture, quantization, None if is_changed else checkpoint.size)


@dataclass(frozen=True)
class Draft:
    """A draft model of speculative decoding."""

    size: float
    layers: list[Layer]
    has_experts: bool


def read_draft(checkpoint: Checkpoint) -> Draft:
    """Return a draft model. Drafts have many forms, so the weights are simply the checkpoint's size if it is known."""
    with _reading_config():
        raw = checkpoint.config or {}
        architecture = Architecture(Config(raw.get("transformer_layer_config") or raw, {}, is_draft=True))
        is_mtp = architecture.mtp_layers and "NextN" in str(raw.get("architectures"))
        layers = architecture.mtp_layers if is_mtp else architecture.layers
        counted = 2 * sum(part.parameters for layer in layers for part in layer.parts)
        return Draft(checkpoint.size or counted, layers, bool(architecture.experts))
