"""Model a deployment as stages that hold requests, to estimate what a change to one of them would gain.

The estimates only choose between verdicts, and are never shown. docs/methods/bottlenecks.md has the method.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

_MOST_GAIN = 16
_BISECTIONS = 24


@dataclass(frozen=True)
class Stage:
    """A part of a request's way, such as prefill. Throughputs are multiples of the measured throughput."""

    requests: float
    """The requests that the stage holds at the throughput `at`."""
    utilization: float = 0
    """The share of its capacity that the stage uses at the throughput `at`. With 0 it is a plain delay."""
    at: float = 1

    def holds(self, throughput: float) -> float:
        """Return the requests in the stage at a throughput. They grow without bound as it nears the capacity."""
        load = throughput / self.at
        if self.utilization * load >= 1:
            return math.inf
        return self.requests * load * (1 - self.utilization) / (1 - self.utilization * load)

    def widened(self, factor: float) -> Stage:
        """Return the stage with this many times the workers."""
        return Stage(self.requests * factor, self.utilization, self.at * factor)

    def faster(self, factor: float) -> Stage:
        """Return the stage with workers that are this many times as fast."""
        return replace(self, at=self.at * factor)


def queue_utilization(requests: float) -> float:
    """Return the utilization of one server with even service times that holds so many requests (an M/D/1 queue)."""
    return 1 + requests - math.sqrt(1 + requests**2)


@dataclass(frozen=True)
class Limit:
    """The most requests that some stages may hold together."""

    stages: tuple[str, ...]
    requests: float


@dataclass(frozen=True)
class Network:
    """The stages through which a fixed number of requests circulate. Those that no stage holds wait for a limit."""

    in_flight: float
    stages: Mapping[str, Stage]
    limits: Mapping[str, Limit] = field(default_factory=dict)

    def _can_serve(self, throughput: float) -> bool:
        held = {name: stage.holds(throughput) for name, stage in self.stages.items()}
        within = (sum(held[name] for name in limit.stages) <= limit.requests for limit in self.limits.values())
        return sum(held.values()) <= self.in_flight and all(within)

    @property
    def throughput(self) -> float:
        low, high = 0.0, float(_MOST_GAIN)
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            low, high = (middle, high) if self._can_serve(middle) else (low, middle)
        return high

    def with_stage(self, name: str, stage: Stage) -> Network:
        return replace(self, stages={**self.stages, name: stage})

    def with_limits_raised(self, factor: float, *names: str) -> Network:
        raised = {name: replace(limit, requests=limit.requests * factor) for name, limit in self.limits.items()}
        return replace(self, limits={**self.limits, **{name: raised[name] for name in names if name in raised}})
