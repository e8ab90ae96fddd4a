"""This module holds the facts from which `fit` works: a model's files, and what an engine logged of its memory."""

from dataclasses import dataclass, field
from typing import Any, Optional

from slurm_bench.contract.prefetch import Weights
from slurm_bench.contract.wire import Request

RECORDS_FOLDER = "memory"
"""The folder of the cluster's cache in which jobs leave a `MemoryRecord` for each role."""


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
class MemoryPatterns:
    """The log patterns in which an engine states its memory. The group `value` of each holds the number."""

    weights_gib: str
    """If the pattern also has a group `part`, such as a model and its draft, the parts are added up."""
    kv_tokens: str
    pool_gib: Optional[str] = None
    full_requests: Optional[str] = None
    """How many requests of the length in the group `length` the KV cache holds."""

    @property
    def all(self) -> list[str]:
        return list(filter(None, (self.weights_gib, self.kv_tokens, self.pool_gib, self.full_requests)))


@dataclass(frozen=True)
class LoggedMemory:
    """What a worker stated of its memory as it started. A figure is None if the worker did not state it."""

    weights_gib: Optional[float] = None
    """The weights on the fullest GPU."""
    kv_tokens: Optional[int] = None
    """The capacity of the smallest DP rank's KV cache."""
    pool_gib: Optional[float] = None
    """The smallest memory that any GPU had left for the KV cache."""


@dataclass(frozen=True)
class MemoryKey:
    """The name under which the cluster's cache keeps what a role logged."""

    layout: str
    """A hash of the image, the model, the GPU type and the parallelism."""
    settings: str
    """A hash of the role's flags and variables."""
    args: dict[str, Any]
    """The role's flags, with which a record can be carried over to other flags."""


@dataclass(frozen=True)
class MemoryRecord:
    key: MemoryKey
    logged: LoggedMemory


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
