"""A search: what the job is told, what it asks of the client, and search.json, which holds what it has found."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Optional

from slurm_bench.contract.conditions import Condition, Excess

Axis = Literal["concurrency", "rate"]
Purpose = Literal["scout", "probe", "answer"]
"""A scout ends at the first rough figure, a probe at a verdict, and an answer only if it breaks the limit."""
Ending = Literal["limit", "bound", "peak", "outdone", "unmet", "unsettled"]
UNBOUNDED = 5.0
"""The error on the side of a figure of which nothing is known."""
_ANY = 1e10
PROBE_ERRORS = 1.6
ANSWER_ERRORS = 2.0
"""How many standard errors make a verdict clear."""


@dataclass(frozen=True)
class Estimate:
    """What a load of full length would measure. `down` and `up` are standard errors of the logarithm."""

    value: float
    down: float = 0
    up: float = 0
    rough: bool = False
    """Guessed from requests that had only begun. It chooses the next load, and is never evidence."""

    @property
    def is_two_sided(self) -> bool:
        return max(self.down, self.up) < UNBOUNDED

    @property
    def is_solid(self) -> bool:
        return self.is_two_sided and not self.rough

    def low(self, errors: float) -> float:
        return self.value * math.exp(-errors * self.down) if self.down < UNBOUNDED else 1 / _ANY

    def high(self, errors: float) -> float:
        return self.value * math.exp(errors * self.up) if self.up < UNBOUNDED else _ANY


def excess(where: str, figures: Mapping[str, Estimate], settings: Mapping[str, Any], errors: float) -> Excess:
    """By how much the condition is missed, if each figure is within that many standard errors of its estimate."""
    condition = Condition(where)
    known = {name: figures[name] for name in condition.names if name in figures}
    low = {name: estimate.low(errors) for name, estimate in known.items()}
    high = {name: estimate.high(errors) for name, estimate in known.items()}
    return condition.excess({**settings, **low}, {**settings, **high})


@dataclass(frozen=True)
class Drift:
    """How far a latency moves from one wave of requests to the next, beyond what its requests' own spread explains."""

    squares: float = 0
    freedom: int = 0


@dataclass(frozen=True)
class WatchOrder:
    """When the built-in client may end a load early, for a search."""

    where: str
    purpose: Purpose
    settings: dict[str, Any]
    """The values of the condition's other names."""
    gpus: int
    dollars_per_hour: Optional[float]
    can_cut: bool
    """Whether streams may be closed. Else they run to their end."""
    drift: dict[str, Drift]
    """By latency, as earlier probes have shown it."""


@dataclass(frozen=True)
class Reading:
    """What the client made of a load that it watched."""

    figures: dict[str, Estimate] = field(default_factory=dict)
    drift: dict[str, Drift] = field(default_factory=dict)
    is_whole: bool = False
    """It ran to its end, or until it was precise, and so is an ordinary point."""
    falls_behind: bool = False
    """At a rate, requests came faster than they were served."""


@dataclass(frozen=True)
class Trial:
    """One load of a search."""

    level: float
    """Its concurrency or rate."""
    reading: Reading
    purpose: Purpose = "probe"
    where: str = ""
    """The limit that it was watched for."""
    problem: Optional[str] = None
    """Why the servers did not stand it."""
    is_void: bool = False
    """The problem was not one of load, so the trial says nothing of the limit."""
    meets: list[str] = field(default_factory=list)
    """Of a whole and valid point: the conditions that its own figures meet."""
    id: str = ""
    digest: str = ""
    load: dict[str, Any] = field(default_factory=dict)
    """As a recipe holds it."""
    seconds: float = 0


@dataclass(frozen=True)
class Limit:
    where: str
    steering: str
    """The clauses that more load can only break. Others, such as a least throughput, are asked of the answer alone."""


@dataclass(frozen=True)
class SearchPlan:
    axis: Axis
    min: float
    max: float
    precision: float
    limits: list[Limit]
    maximize: str
    series: str
    """It begins the ids of its points."""
    label: str
    servers: str
    """The deployment's digest."""
    load: dict[str, Any]
    """As a recipe holds it, at the upper bound."""
    sizes: dict[str, str]
    """The expressions of `requests` and `warmup`, where they follow the concurrency."""
    settings: dict[str, Any]
    contest: str
    """Searches with the same are rivals: they send one model the same requests."""
    alike: dict[str, float] = field(default_factory=dict)
    """The ordinary points of its job that lie on its curve, and the level of each."""
    hints: list[Trial] = field(default_factory=list)
    """From earlier points and runs. They choose where it starts, and are never evidence."""
    earlier: list[Trial] = field(default_factory=list)
    """Those of the attempts that it goes on from."""
    yields: bool = True
    """Whether it stops once a rival is clearly better."""


@dataclass(frozen=True)
class Standing:
    """How the search for one limit stands."""

    where: str
    within: Optional[float] = None
    over: Optional[float] = None
    """The levels between which the limit lies."""
    reaches: Optional[float] = None
    """What is maximized is at least this, within the limit."""
    ending: Optional[Ending] = None
    answer: Optional[str] = None
    evidence: Optional[str] = None
    """The probe that shows why the answer is no higher."""
    message: str = ""


@dataclass(frozen=True)
class SearchRecord:
    label: str
    contest: str
    axis: Axis
    maximize: str
    gpus: int
    trials: list[Trial]
    standings: list[Standing]
