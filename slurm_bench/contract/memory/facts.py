"""This module defines the request with which the login node reads models' files and earlier jobs' records."""

from dataclasses import dataclass, field
from typing import Any, Optional

from slurm_bench.contract.memory.logged import MemoryRecord
from slurm_bench.contract.prefetch import Weights
from slurm_bench.contract.wire import Request


@dataclass(frozen=True)
class ModelSource:
    """Where a model's files are: in a folder, or else in a Hugging Face repository."""

    folder: Optional[str] = None
    repository: Optional[Weights] = None


@dataclass(frozen=True)
class Checkpoint:
    """What can be read of a model without its weights."""

    config: Optional[dict[str, Any]] = None
    """The content of config.json, or None if `problem` says why it could not be read."""
    quantization: dict[str, Any] = field(default_factory=dict)
    """The content of a separate file that describes the quantization, such as hf_quant_config.json."""
    size: Optional[int] = None
    """The bytes of one copy of the weights, if they are known."""
    problem: str = ""


@dataclass(frozen=True)
class MemoryFacts:
    checkpoints: list[Checkpoint]
    """One checkpoint for each of `ReadMemoryFacts.models`, in the same order."""
    records: list[Optional[MemoryRecord]]
    """For each key, the record with the same settings, or else the latest one with the same layout."""


@dataclass(frozen=True)
class ReadMemoryFacts(Request[MemoryFacts]):
    """Read models' configurations and earlier jobs' memory records on the login node, within `patience_s` seconds."""

    workdir: str
    models: list[ModelSource]
    keys: list[tuple[str, str]]
    """The `layout` and `settings` of each `MemoryKey`."""
    secrets: dict[str, str]
    patience_s: float
    may_ask_hub: bool = True
