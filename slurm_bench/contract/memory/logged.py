"""This module describes what an engine logs of its memory, and how the cluster's cache keeps that."""

from dataclasses import dataclass
from typing import Any, Optional

RECORDS_FOLDER = "memory"
"""The folder of the cluster's cache in which jobs leave a `MemoryRecord` for each role."""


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
