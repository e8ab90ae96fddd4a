"""This module describes how a node reads a model's weights into its page cache while the engine is still starting."""

from dataclasses import dataclass
from typing import Literal

from slurm_bench.contract.memory.facts import ModelSource
from slurm_bench.contract.wire import Request

Ending = Literal[
    "finished", "engine_reading", "stopped", "too_little_memory", "no_weights", "uncached_file_system", "failed"
]
"""Why a node reads no further. docs/topics/startup.md explains each value."""


@dataclass(frozen=True)
class NodeWeights:
    """The weights that the workers of one node will load."""

    node: int
    models: list[ModelSource]
    """The models, in the order in which they are loaded."""
    reserved_gib: float
    """The host memory that is left for the node's workers, with their offloaded weights and KV caches."""
    copies_in_memory: int = 0
    """How many times the size of the weights the workers need on top of that, because they compute on CPUs."""


@dataclass(frozen=True)
class Outcome:
    ending: Ending
    read_bytes: int = 0
    """The bytes that were read, whether or not the page cache already held them."""
    total_bytes: int = 0
    seconds: float = 0


@dataclass(frozen=True)
class ReadAhead(Request[Outcome]):
    """Read the weights into the node's page cache. The response comes once the reading has ended."""

    weights: NodeWeights
    cache: str


@dataclass(frozen=True)
class StopReadingAhead(Request[None]):
    """End the reading of weights that is under way."""
